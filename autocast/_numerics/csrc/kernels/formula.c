/* Formulas: load a block of each input, run every step on it, and store the outputs. */
#include "kernels/kernels.h"
#include "core/pool.h"
#include "core/scratch.h"
#include "core/status.h"

typedef struct {
    const Formula *formula;
    int blocks[MAX_VALUES];      /* the block of scratch memory that holds each value */
    int destination[MAX_VALUES]; /* a float32 output that a step writes straight to, or -1 */
} Slots;

/* A block is used again once its value is no longer needed, so that few have to stay in cache. */
static void assign_blocks(Slots *slots)
{
    const Formula *job = slots->formula;
    const int values = job->input_count + job->step_count;
    int last_use[MAX_VALUES] = {0}, busy_until[MAX_VALUES] = {0};
    for (int value = 0; value < values; value++) {
        slots->destination[value] = -1;
        last_use[value] = (int)greater(value, job->input_count);
    }
    for (int s = 0; s < job->step_count; s++)
        for (int i = 0; i < job->steps[s].input_count; i++)
            last_use[job->steps[s].inputs[i]] = job->input_count + s;
    for (int i = 0; i < job->output_count; i++) {
        last_use[job->outputs[i]] = values;
        if (!is_narrow(job->views[job->input_count + i].format))
            slots->destination[job->outputs[i]] = job->input_count + i;
    }
    for (int value = 0; value < values; value++) {
        int block = 0;
        while (busy_until[block] > value)
            block++;
        busy_until[block] = last_use[value] + 1;
        slots->blocks[value] = block;
    }
}

static int run_step(const Step *step, char *const *values, const ptrdiff_t *strides,
                    ptrdiff_t count, float *result)
{
    _Alignas(64) bool truths[BLOCK];
    char *operands[MAX_INPUTS + 1];
    ptrdiff_t steps[MAX_INPUTS + 1];
    for (int i = 0; i < step->input_count; i++) {
        operands[i] = values[step->inputs[i]];
        steps[i] = strides[step->inputs[i]];
    }
    operands[step->input_count] = step->gives_booleans ? (char *)truths : (char *)result;
    steps[step->input_count] = step->gives_booleans ? sizeof(bool) : sizeof(float);
    step->loop.function(operands, &count, steps, step->loop.data);
    for (ptrdiff_t i = 0; step->gives_booleans && i < count; i++)
        result[i] = ((unsigned char *)truths)[i];
    return status_read(); /* after each step, since some loops clear the flags */
}

static int formula_task(const void *data, ptrdiff_t index)
{
    const Slots *slots = data;
    const Formula *job = slots->formula;
    /* They have gaps, or NumPy 2.0 would take neighbours to overlap, and use other loops. */
    float(*blocks)[BLOCK + 16] = scratch(SCRATCH_FORMULA, MAX_VALUES * sizeof *blocks);
    if (!blocks)
        return STATUS_NO_MEMORY;
    char *values[MAX_VALUES];
    ptrdiff_t strides[MAX_VALUES];
    int status = 0;
    ptrdiff_t first = index * TASK_VALUES;
    ptrdiff_t last = lesser(first + TASK_VALUES, view_size(job->views));
    for (ptrdiff_t start = first; start < last; start += BLOCK) {
        const ptrdiff_t count = lesser(BLOCK, last - start);
        int value = 0;
        for (; value < job->input_count; value++) {
            const View *input = &job->views[value];
            values[value] =
                (char *)view_operand(input, start, count, blocks[slots->blocks[value]], &status);
            strides[value] = is_constant(input) ? 0 : sizeof(float);
        }
        status_clear();
        for (const Step *step = job->steps; step < job->steps + job->step_count; step++, value++) {
            const int output = slots->destination[value];
            float *result = output < 0 ? blocks[slots->blocks[value]]
                                       : (float *)job->views[output].data + start;
            status |= run_step(step, values, strides, count, result);
            values[value] = (char *)result;
            strides[value] = sizeof(float);
        }
        for (int i = 0; i < job->output_count; i++)
            if (slots->destination[job->outputs[i]] != job->input_count + i)
                status |= view_store(&job->views[job->input_count + i], start, count,
                                     values[job->outputs[i]], false);
    }
    return status;
}

int formula_run(Formula *job)
{
    Slots slots = {.formula = job};
    assign_blocks(&slots);
    const ptrdiff_t size = view_size(job->views);
    for (int i = 0; i < job->input_count + job->output_count; i++)
        view_simplify(&job->views[i]);
    return pool_run(formula_task, &slots, divide_up(size, TASK_VALUES), true);
}
