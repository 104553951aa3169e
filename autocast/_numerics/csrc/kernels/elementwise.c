/* Casts and ufuncs: widen a block, compute on it, round it. */
#include <math.h>

#include "kernels/kernels.h"
#include "core/pool.h"
#include "core/scratch.h"
#include "core/status.h"

enum { COMBINED = 2 * BLOCK }; /* values at once, where the operands need no buffers as a rule */

typedef struct {
    float inputs[MAX_INPUTS][COMBINED], output[COMBINED];
    bool truths[COMBINED];
} Buffers;

static int convert_task(const void *data, ptrdiff_t index)
{
    const Elementwise *job = data;
    const View *input = &job->views[0], *output = &job->views[1];
    ptrdiff_t first = index * job->share, last = lesser(first + job->share, view_size(output));
    const char *run = view_run(input, first, last - first);
    if (output->format->kind == KIND_FLOAT32) {
        view_load_into(input, first, last - first, (float *)output->data + first);
        return 0;
    }
    if (run && input->format->kind == KIND_FLOAT32)
        return view_store(output, first, last - first, run, job->saturate);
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

static Patch operand_of(const View *view, ptrdiff_t start, ptrdiff_t rows, ptrdiff_t length,
                        float *buffer, int *status)
{
    Patch patch;
    if (view_patch(view, start, rows, length, &patch))
        return patch;
    const bool may_overflow = view->format->kind == KIND_FLOAT64, is_single = is_constant(view);
    if (may_overflow)
        vector_status_clear();
    view_load_into(view, start, is_single ? 1 : rows * length, buffer);
    if (may_overflow)
        *status |= vector_status_read() & STATUS_OVERFLOW;
    return (Patch){(char *)buffer, KIND_FLOAT32, is_single ? 0 : length * 4, is_single};
}

/* Does a block by a loop of our own. */
static int combine(const Elementwise *job, ptrdiff_t start, ptrdiff_t rows, ptrdiff_t length,
                   Buffers *buffers)
{
    const View *output = &job->views[job->input_count];
    const Kind kind = output->format->kind;
    const ptrdiff_t count = rows * length;
    char *run = is_narrow(output->format) ? NULL : view_run(output, start, count);
    int status = 0;
    Combination block = {job->loop.basic, .rows = rows, .length = length, .stride = length};
    block.a = block.b = operand_of(job->views, start, rows, length, buffers->inputs[0], &status);
    if (job->input_count == 2)
        block.b = operand_of(job->views + 1, start, rows, length, buffers->inputs[1], &status);
    if (block.basic >= BASIC_greater_equal)
        block = (Combination){block.basic == BASIC_greater ? BASIC_less : BASIC_less_equal, block.b,
                              block.a, rows, length, .stride = length};
    block.values = run && kind == KIND_FLOAT32 ? (float *)run : buffers->output;
    status |= isa->combine(&block);
    if (kind == KIND_BOOL)
        isa->to_truths(block.values, count, run ? (bool *)run : buffers->truths);
    const void *values = kind == KIND_BOOL ? (void *)buffers->truths : buffers->output;
    return run ? status : status | view_store(output, start, count, values, false);
}

static int call_loop(const Elementwise *job, ptrdiff_t start, ptrdiff_t count, Buffers *buffers)
{
    const int inputs = job->input_count;
    const View *output = &job->views[inputs];
    char *operands[MAX_INPUTS + 1];
    ptrdiff_t strides[MAX_INPUTS + 1];
    int status = 0;
    for (int i = 0; i < inputs; i++) {
        operands[i] =
            (char *)view_operand(&job->views[i], start, count, buffers->inputs[i], &status);
        strides[i] = is_constant(&job->views[i]) ? 0 : sizeof(float);
    }
    char *run = is_narrow(output->format) ? NULL : view_run(output, start, count);
    operands[inputs] = run ? run : (char *)buffers->output;
    strides[inputs] = output->format->kind == KIND_BOOL ? sizeof(bool) : sizeof(float);
    status_clear();
    job->loop.function(operands, &count, strides, job->loop.data);
    status |= status_read();
    return run ? status : status | view_store(output, start, count, buffers->output, false);
}

static int elementwise_task(const void *data, ptrdiff_t index)
{
    const Elementwise *job = data;
    Buffers *buffers = scratch(SCRATCH_ELEMENTWISE, sizeof *buffers);
    if (!buffers)
        return STATUS_NO_MEMORY;
    int status = 0;
    const ptrdiff_t first = index * job->share;
    const ptrdiff_t last = lesser(first + job->share, view_size(job->views));
    for (ptrdiff_t start = first, count; start < last; start += count) {
        /* Whole rows, or else a part of one. Shorter rows than a vector are run together. */
        const ptrdiff_t row = job->row < isa->lanes ? last : job->row;
        const ptrdiff_t most = lesser(COMBINED, last - start);
        const ptrdiff_t length = lesser(most, row - start % row);
        const ptrdiff_t rows = length == row ? most / row : 1;
        if (job->loop.basic && length >= isa->lanes) {
            count = rows * length;
            status |= combine(job, start, rows, length, buffers);
        } else {
            count = lesser(BLOCK, job->loop.basic ? length : most);
            status |= call_loop(job, start, count, buffers);
        }
    }
    return status;
}

/* Where the mask is false the operands are quiet NaN, which raises no flag, and the output keeps
   its bits. */
static int masked_task(const void *data, ptrdiff_t index)
{
    const Elementwise *job = data;
    const int inputs = job->input_count - 1;
    const View *output = &job->views[inputs + 1];
    Buffers *buffers = scratch(SCRATCH_ELEMENTWISE, sizeof *buffers);
    if (!buffers)
        return STATUS_NO_MEMORY;
    int status = 0;
    const ptrdiff_t first = index * job->share;
    const ptrdiff_t last = lesser(first + job->share, view_size(output));
    for (ptrdiff_t start = first; start < last; start += BLOCK) {
        const ptrdiff_t count = lesser(BLOCK, last - start);
        float *mask = buffers->inputs[inputs], *values = buffers->output;
        uint16_t *codes = (uint16_t *)(mask + BLOCK), *old = codes + BLOCK;
        char *operands[MAX_INPUTS];
        view_load_into(&job->views[inputs], start, count, mask);
        for (int i = 0; i < inputs; i++) {
            const View *view = &job->views[i];
            const float *given = view_operand(view, start, count, values, &status);
            operands[i] = (char *)buffers->inputs[i];
            keep_where(mask, given, is_constant(view) ? 0 : 4, NAN, count, buffers->inputs[i]);
        }
        operands[inputs] = (char *)values;
        status_clear();
        job->loop.function(operands, &count, (ptrdiff_t[]){4, 4, 4}, job->loop.data);
        status |= status_read();
        keep_where(mask, values, 4, 0, count, values); /* NaN would make the rounding slow */
        status |= isa->narrow(output->format, values, count, codes, false) ? STATUS_OVERFLOW : 0;
        view_gather(output, start, count, old);
        for (ptrdiff_t i = 0; i < count; i++)
            codes[i] = (uint16_t)choose(bits_of(mask[i]) != 0, codes[i], old[i]);
        view_scatter(output, start, count, codes);
    }
    return status;
}

static int look_up_task(const void *data, ptrdiff_t index)
{
    const Elementwise *job = data;
    const View *input = &job->views[0], *output = &job->views[1];
    const uint32_t *table = job->table;
    Buffers *buffers = scratch(SCRATCH_ELEMENTWISE, sizeof *buffers);
    if (!buffers)
        return STATUS_NO_MEMORY;
    uint32_t seen = 0;
    const ptrdiff_t first = index * job->share, last = lesser(first + job->share, view_size(input));
    for (ptrdiff_t start = first; start < last; start += COMBINED) {
        const ptrdiff_t count = lesser(COMBINED, last - start);
        char *from = view_run(input, start, count), *to = view_run(output, start, count);
        if (!from)
            view_gather(input, start, count, from = (char *)buffers->inputs);
        seen |= isa->look_up(table, (uint16_t *)from, count,
                             (uint16_t *)(to ? to : (char *)buffers->output));
        if (!to)
            view_scatter(output, start, count, buffers->output);
    }
    return (int)(seen >> 16);
}

static int run(Task task, Elementwise *job, ptrdiff_t parallel_from)
{
    const ptrdiff_t size = job->row = view_size(job->views);
    for (int i = 0; i <= job->input_count; i++) {
        View *view = &job->views[i];
        view_simplify(view);
        job->row = lesser(job->row, view->shape[view->ndim - 1]);
    }
    const bool parallel = size >= parallel_from;
    job->share = parallel ? lesser(TASK_VALUES, round_up(size / 8, BLOCK)) : TASK_VALUES;
    return pool_run(task, job, divide_up(size, job->share), parallel);
}

int convert_run(Elementwise *job) { return run(convert_task, job, PARALLEL_VALUES); }

int look_up_run(Elementwise *job) { return run(look_up_task, job, TASK_VALUES); }

int elementwise_run(Elementwise *job)
{
    if (job->is_masked)
        return run(masked_task, job, TASK_VALUES);
    return run(elementwise_task, job, job->loop.basic ? PARALLEL_VALUES : TASK_VALUES);
}
