/* Softmax, the norms and their kin: load some rows, run a RowKernel on them, and round. */
#include <math.h>
#include <stdlib.h>

#include "kernels/kernels.h"
#include "core/pool.h"
#include "core/status.h"

#define LIST_USE(name, ...) {__VA_ARGS__},
const RowUse row_uses[] = {FOR_EACH_ROW_KERNEL(LIST_USE)};

static ptrdiff_t rows_per_task(const RowWork *job)
{
    /* With sums of its own, a task has enough rows that those are few beside them. */
    const bool has_sums = row_uses[job->function].has_weights && row_uses[job->function].takes;
    return greater(has_sums ? 32 : 1, TASK_VALUES / 2 / job->length);
}

ptrdiff_t rows_tasks(const RowWork *job) { return divide_up(job->count, rows_per_task(job)); }

/* Takes room for `count` values, and their slack, from *memory. */
static float *taken(float **memory, ptrdiff_t count)
{
    float *values = *memory;
    *memory += round_up(count, SLACK) + SLACK;
    memset(values + count, 0, (size_t)(*memory - values - count) * sizeof(float));
    return values;
}

static const float *row_of(const View *view, float otherwise, ptrdiff_t length, float *values)
{
    if (view->data)
        view_load_into(view, 0, length, values);
    for (ptrdiff_t i = 0; !view->data && i < length; i++)
        values[i] = otherwise;
    return values;
}

static int rows_task(const void *data, ptrdiff_t index)
{
    const RowWork *job = data;
    const ptrdiff_t n = job->length, first = index * rows_per_task(job);
    const ptrdiff_t last = lesser(first + rows_per_task(job), job->count);
    const ptrdiff_t together = lesser(last - first, greater(1, 2 * BLOCK / n));
    const RowUse use = row_uses[job->function];
    const ptrdiff_t takes = values_in(use.takes, n), gives = values_in(use.gives, n);
    const ptrdiff_t affine = use.has_weights ? n : 0, summed = job->sums ? n : 0;
    const ptrdiff_t masked = job->mask.data ? n : 0;
    const ptrdiff_t total =
        together * (n + takes + gives + masked + 1) + 2 * (affine + summed) + 18 * SLACK;
    float *const allocated = aligned_alloc(64, (size_t)round_up(total, 16) * sizeof(float));
    if (!allocated)
        return STATUS_NO_MEMORY;
    float *memory = allocated, *x = taken(&memory, together * n);
    float *g = taken(&memory, together * takes);
    float *labels = taken(&memory, together), *mask = taken(&memory, together * masked);
    Rows rows = {.length = n, .x = x, .g = g, .labels = labels, .epsilon = job->epsilon};
    rows.y = taken(&memory, together * gives);
    rows.weight = row_of(&job->weight, 1, affine, taken(&memory, affine));
    rows.bias = row_of(&job->bias, 0, affine, taken(&memory, affine));
    rows.of_weight = memset(taken(&memory, summed), 0, (size_t)summed * sizeof(float));
    rows.of_bias = memset(taken(&memory, summed), 0, (size_t)summed * sizeof(float));

    const float left_out = job->function == ROWS_log_softmax ? -INFINITY : 0;
    int status = 0;
    for (ptrdiff_t row = first; row < last; row += together) {
        rows.count = lesser(together, last - row);
        view_load_into(&job->x, row * n, rows.count * n, x);
        if (takes)
            view_load_into(&job->g, row * takes, rows.count * takes, g);
        if (job->labels.data)
            view_load_into(&job->labels, row, rows.count, labels);
        if (masked) {
            view_load_into(&job->mask, row * n, rows.count * n, mask);
            keep_where(mask, x, 4, -INFINITY, rows.count * n, x);
        }
        if (masked && use.takes == WHOLE_ROW)
            keep_where(mask, g, 4, 0, rows.count * n, g);
        if (!isa->row_kernels[job->function](&rows))
            status |= STATUS_UNUSUAL;
        if (masked && use.gives == WHOLE_ROW)
            keep_where(mask, rows.y, 4, left_out, rows.count * n, rows.y);
        status |= view_store(&job->y, row * gives, rows.count * gives, rows.y, false);
    }
    if (job->sums) {
        memcpy(job->sums + 2 * index * n, rows.of_weight, (size_t)n * sizeof(float));
        memcpy(job->sums + (2 * index + 1) * n, rows.of_bias, (size_t)n * sizeof(float));
    }
    free(allocated);
    return status;
}

int rows_run(RowWork *job)
{
    View *views[] = {&job->x, &job->g, &job->weight, &job->bias, &job->labels, &job->y, &job->mask};
    for (size_t i = 0; i < sizeof views / sizeof *views; i++)
        view_simplify(views[i]);
    return pool_run(rows_task, job, rows_tasks(job), true);
}
