/* Sums, means, maxima and minima, folded in the order in which NumPy folds float32. */
#include "kernels.h"
#include "pool.h"
#include "status.h"

enum { MAX_PIECES = 64 };

/* Folds `count` values into *total. */
static int fold(const Reduction *job, float *total, const float *values, ptrdiff_t count)
{
    char *operands[] = {(char *)total, (char *)values, (char *)total};
    const ptrdiff_t strides[] = {0, sizeof(float), 0};
    status_clear();
    job->loop.function(operands, &count, strides, job->loop.data);
    return status_read();
}

/* Where NumPy's pairwise sum splits a range. */
static ptrdiff_t left_half(ptrdiff_t count) { return count / 2 / 8 * 8; }

static int fold_range(const Reduction *job, ptrdiff_t start, ptrdiff_t count, float *total)
{
    if (count <= BLOCK) {
        _Alignas(64) float buffer[BLOCK];
        *total = job->initial;
        return fold(job, total, view_load(&job->input, start, count, buffer, false), count);
    }
    float right;
    ptrdiff_t half = left_half(count);
    int status = fold_range(job, start, half, total);
    status |= fold_range(job, start + half, count - half, &right);
    return status | fold(job, total, &right, 1);
}

static int finish(const Reduction *job, ptrdiff_t start, ptrdiff_t count, float *totals)
{
    for (ptrdiff_t i = 0; job->mean && i < count; i++)
        totals[i] = (float)(totals[i] / (double)job->length);
    return view_store(&job->output, start, count, totals, false);
}

/* One long row: its halves, their halves and so on are the tasks. */

typedef struct {
    const Reduction *job;
    ptrdiff_t pieces; /* a power of two */
    float *totals;
} LongRow;

static int piece_task(const void *data, ptrdiff_t index)
{
    const LongRow *row = data;
    ptrdiff_t start = 0, count = row->job->length;
    for (ptrdiff_t bit = row->pieces / 2; bit > 0; bit /= 2) {
        ptrdiff_t half = left_half(count);
        start += index & bit ? half : 0;
        count = index & bit ? count - half : half;
    }
    return fold_range(row->job, start, count, &row->totals[index]);
}

static int fold_long_row(const Reduction *job)
{
    float totals[MAX_PIECES];
    LongRow row = {job, 1, totals};
    while (row.pieces < MAX_PIECES && job->length / row.pieces > TASK_VALUES)
        row.pieces *= 2;
    int status = pool_run(piece_task, &row, row.pieces, true);
    for (ptrdiff_t step = 1; step < row.pieces; step *= 2)
        for (ptrdiff_t i = 0; i < row.pieces; i += 2 * step)
            status |= fold(job, &totals[i], &totals[i + step], 1);
    return status | finish(job, 0, 1, totals);
}

/* Many rows: a task takes some of them whole. */

static ptrdiff_t rows_per_task(const Reduction *job)
{
    return lesser(BLOCK, divide_up(TASK_VALUES, job->length));
}

static int rows_task(const void *data, ptrdiff_t index)
{
    const Reduction *job = data;
    float totals[BLOCK];
    ptrdiff_t first = index * rows_per_task(job);
    ptrdiff_t count = lesser(rows_per_task(job), job->outer - first);
    int status = 0;
    for (ptrdiff_t i = 0; i < count; i++)
        status |= fold_range(job, (first + i) * job->length, job->length, &totals[i]);
    return status | finish(job, first, count, totals);
}

/* Columns: a task takes a block of them, and goes down the rows. */

static int columns_task(const void *data, ptrdiff_t index)
{
    const Reduction *job = data;
    _Alignas(64) float totals[BLOCK], buffer[BLOCK];
    const ptrdiff_t blocks = divide_up(job->inner, BLOCK);
    const ptrdiff_t outer = index / blocks, first = index % blocks * BLOCK;
    const ptrdiff_t count = lesser(BLOCK, job->inner - first);
    const ptrdiff_t rows_at_once = count == job->inner ? BLOCK / count : 1;
    const ptrdiff_t strides[] = {sizeof(float), sizeof(float), sizeof(float)};
    for (ptrdiff_t i = 0; i < count; i++)
        totals[i] = job->initial;
    int status = 0;
    for (ptrdiff_t row = 0; row < job->length; row += rows_at_once) {
        ptrdiff_t rows = lesser(rows_at_once, job->length - row);
        ptrdiff_t start = (outer * job->length + row) * job->inner + first;
        const float *values = view_load(&job->input, start, rows * count, buffer, false);
        status_clear();
        for (ptrdiff_t i = 0; i < rows; i++) {
            char *operands[] = {(char *)totals, (char *)(values + i * count), (char *)totals};
            job->loop.function(operands, &count, strides, job->loop.data);
        }
        status |= status_read();
    }
    return status | finish(job, outer * job->inner + first, count, totals);
}

int reduction_run(Reduction *job)
{
    bool parallel = view_size(&job->input) >= PARALLEL_VALUES;
    view_simplify(&job->input);
    view_simplify(&job->output);
    if (job->inner > 1)
        return pool_run(columns_task, job, job->outer * divide_up(job->inner, BLOCK), parallel);
    if (job->outer == 1 && parallel)
        return fold_long_row(job);
    return pool_run(rows_task, job, divide_up(job->outer, rows_per_task(job)), parallel);
}
