/* Casts and ufuncs: widen a block, compute on it, round it. */
#include "kernels.h"
#include "pool.h"
#include "status.h"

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

const Loop choice_loop = {choice, NULL};

static int convert_task(const void *data, ptrdiff_t index)
{
    const Elementwise *job = data;
    const View *input = &job->views[0], *output = &job->views[1];
    ptrdiff_t first = index * TASK_VALUES, last = lesser(first + TASK_VALUES, view_size(output));
    if (output->format->kind == KIND_FLOAT32) {
        view_load_into(input, first, last - first, (float *)output->data + first);
        return 0;
    }
    _Alignas(64) float buffer[BLOCK];
    int status = 0;
    for (ptrdiff_t start = first; start < last; start += BLOCK) {
        ptrdiff_t count = lesser(BLOCK, last - start);
        const float *values = view_load(input, start, count, buffer, true);
        status |= view_store(output, start, count, values, job->saturate);
    }
    return status;
}

static int elementwise_task(const void *data, ptrdiff_t index)
{
    const Elementwise *job = data;
    const int inputs = job->input_count;
    const View *output = &job->views[inputs];
    const bool narrow = is_narrow(output->format);
    _Alignas(64) float buffers[MAX_INPUTS + 1][BLOCK];
    char *operands[MAX_INPUTS + 1];
    ptrdiff_t strides[MAX_INPUTS + 1];
    strides[inputs] = narrow ? (ptrdiff_t)sizeof(float) : output->format->size;

    int status = 0;
    ptrdiff_t first = index * TASK_VALUES, last = lesser(first + TASK_VALUES, view_size(output));
    for (ptrdiff_t start = first; start < last; start += BLOCK) {
        ptrdiff_t count = lesser(BLOCK, last - start);
        for (int i = 0; i < inputs; i++) {
            operands[i] = (char *)view_operand(&job->views[i], start, count, buffers[i], &status);
            strides[i] = is_constant(&job->views[i]) ? 0 : sizeof(float);
        }
        char *in_place = narrow ? NULL : view_run(output, start, count);
        operands[inputs] = in_place ? in_place : (char *)buffers[inputs];
        status_clear();
        job->loop.function(operands, &count, strides, job->loop.data);
        status |= status_read();
        if (!in_place)
            status |= view_store(output, start, count, buffers[inputs], false);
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
