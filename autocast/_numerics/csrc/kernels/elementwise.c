/* Casts and ufuncs: widen a block, compute on it, round it. */
#include "kernels/kernels.h"
#include "core/pool.h"
#include "core/scratch.h"
#include "core/status.h"

typedef struct {
    float inputs[MAX_INPUTS][BLOCK], output[BLOCK];
} Buffers;

ALWAYS_INLINE void choose_each(const float *condition, const float *yes, ptrdiff_t yes_step,
                               const float *no, ptrdiff_t no_step, ptrdiff_t count, float *chosen)
{
    for (ptrdiff_t i = 0; i < count; i++)
        chosen[i] = float_of(choose(bits_of(condition[i]) != 0, bits_of(yes[i * yes_step]),
                                    bits_of(no[i * no_step])));
}

static void choice(char **operands, const ptrdiff_t *count, const ptrdiff_t *strides, void *unused)
{
    (void)unused;
    const float *condition = (float *)operands[0], *yes = (float *)operands[1];
    const float *no = (float *)operands[2];
    float *chosen = (float *)operands[3];
    if (strides[0] == 0) {
        const int taken = bits_of(*condition) ? 1 : 2;
        for (ptrdiff_t i = 0; i < *count; i++)
            memcpy(chosen + i, operands[taken] + i * strides[taken], sizeof(float));
    } else if (strides[1] && strides[2]) { /* each case is a vector loop of its own */
        choose_each(condition, yes, 1, no, 1, *count, chosen);
    } else if (strides[1]) {
        choose_each(condition, yes, 1, no, 0, *count, chosen);
    } else if (strides[2]) {
        choose_each(condition, yes, 0, no, 1, *count, chosen);
    } else {
        choose_each(condition, yes, 0, no, 0, *count, chosen);
    }
}

const Loop choice_loop = {.function = choice};

static int convert_task(const void *data, ptrdiff_t index)
{
    const Elementwise *job = data;
    const View *input = &job->views[0], *output = &job->views[1];
    ptrdiff_t first = index * TASK_VALUES, last = lesser(first + TASK_VALUES, view_size(output));
    const char *run = view_run(input, first, last - first);
    void *target = output->data + first * output->format->size;
    if (run && input->format->kind == KIND_FLOAT32)
        return STATUS_OVERFLOW *
               isa->narrow(output->format, (const float *)run, last - first, target, job->saturate);
    if (output->format->kind == KIND_FLOAT32) {
        if (run)
            isa->widen(input->format, run, last - first, target);
        else
            view_load_into(input, first, last - first, target);
        return 0;
    }
    Buffers *buffers = scratch(SCRATCH_ELEMENTWISE, sizeof *buffers);
    if (!buffers)
        return STATUS_NO_MEMORY;
    int status = 0;
    for (ptrdiff_t start = first; start < last; start += BLOCK) {
        ptrdiff_t count = lesser(BLOCK, last - start);
        const float *values = view_load(input, start, count, buffers->output, true);
        status |= view_store(output, start, count, values, job->saturate);
    }
    return status;
}

/* Does a block with no buffer for its operands, if they allow that. */
static bool combine(const Elementwise *job, ptrdiff_t start, ptrdiff_t count, float *values,
                    int *status)
{
    const Format *format = job->views[0].format;
    if (!job->loop.basic || !isa->combine || count % LANES || format != job->views[1].format ||
        !is_narrow(format) || format->size != 2)
        return false;
    const char *a = view_run(&job->views[0], start, count);
    const char *b = view_run(&job->views[1], start, count);
    if (a && b)
        *status |= isa->combine(job->loop.basic, format->kind, a, b, count, values);
    return a && b;
}

static int call_loop(const Elementwise *job, ptrdiff_t start, ptrdiff_t count,
                     float buffers[][BLOCK], char *values)
{
    const int inputs = job->input_count;
    char *operands[MAX_INPUTS + 1];
    ptrdiff_t strides[MAX_INPUTS + 1];
    int status = 0;
    for (int i = 0; i < inputs; i++) {
        operands[i] = (char *)view_operand(&job->views[i], start, count, buffers[i], &status);
        strides[i] = is_constant(&job->views[i]) ? 0 : sizeof(float);
    }
    operands[inputs] = values;
    strides[inputs] = job->views[inputs].format->kind == KIND_BOOL ? sizeof(bool) : sizeof(float);
    status_clear();
    job->loop.function(operands, &count, strides, job->loop.data);
    return status | status_read();
}

static int elementwise_task(const void *data, ptrdiff_t index)
{
    const Elementwise *job = data;
    const View *output = &job->views[job->input_count];
    Buffers *buffers = scratch(SCRATCH_ELEMENTWISE, sizeof *buffers);
    if (!buffers)
        return STATUS_NO_MEMORY;
    int status = 0;
    ptrdiff_t first = index * TASK_VALUES, last = lesser(first + TASK_VALUES, view_size(output));
    for (ptrdiff_t start = first; start < last; start += BLOCK) {
        const ptrdiff_t count = lesser(BLOCK, last - start);
        char *in_place = is_narrow(output->format) ? NULL : view_run(output, start, count);
        char *values = in_place ? in_place : (char *)buffers->output;
        if (!combine(job, start, count, (float *)values, &status))
            status |= call_loop(job, start, count, buffers->inputs, values);
        if (!in_place)
            status |= view_store(output, start, count, buffers->output, false);
    }
    return status;
}

static int run(Task task, Elementwise *job)
{
    ptrdiff_t size = view_size(job->views);
    for (int i = 0; i <= job->input_count; i++)
        view_simplify(&job->views[i]);
    return pool_run(task, job, divide_up(size, TASK_VALUES), size >= PARALLEL_VALUES);
}

int convert_run(Elementwise *job) { return run(convert_task, job); }

int elementwise_run(Elementwise *job) { return run(elementwise_task, job); }
