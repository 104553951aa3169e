/* Casts and ufuncs: widen a block, compute on it, round it. */
#include "kernels.h"
#include "pool.h"
#include "status.h"

static int convert_task(const void *data, ptrdiff_t index)
{
    const Elementwise *job = data;
    const View *input = &job->inputs[0], *output = &job->output;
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
    const View *output = &job->output;
    const int inputs = job->input_count;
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
            const View *input = &job->inputs[i];
            bool constant = input->ndim == 1 && input->strides[0] == 0;
            bool float64 = input->format->kind == KIND_FLOAT64; /* may not fit float32 */
            if (float64)
                status_clear();
            operands[i] = (char *)view_load(input, start, constant ? 1 : count, buffers[i], false);
            strides[i] = constant ? 0 : sizeof(float);
            if (float64)
                status |= status_read() & STATUS_OVERFLOW;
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
    ptrdiff_t size = view_size(&job->output);
    for (int i = 0; i < job->input_count; i++)
        view_simplify(&job->inputs[i]);
    view_simplify(&job->output);
    return pool_run(task, job, divide_up(size, TASK_VALUES), size >= PARALLEL_VALUES);
}

int convert_run(Elementwise *job) { return run(convert_task, job); }

int elementwise_run(Elementwise *job) { return run(elementwise_task, job); }
