/* Sums, means, variances, maxima and minima, folded in the order in which NumPy folds float32.

   A variance is a second fold, of the squared distances from a `centre` that the first finds. */
#include <math.h>

#include "kernels/kernels.h"
#include "core/pool.h"
#include "core/scratch.h"
#include "core/status.h"

enum { MAX_PIECES = 64, STAGE_ROWS = 256 };

typedef struct {
    float loaded[BLOCK], squares[BLOCK], totals[BLOCK], centres[BLOCK];
    double sums[BLOCK];
} Buffers;

/* The calling thread's, or NULL. */
static Buffers *own_buffers(void) { return scratch(SCRATCH_REDUCTION, sizeof(Buffers)); }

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

/* Returns `buffer`, with the squared distances from one centre, or from one for each value. */
ALWAYS_INLINE const float *squares_of(const float *values, ptrdiff_t count, const float *centres,
                                      ptrdiff_t step, float *buffer, int *status)
{
    status_clear();
    for (ptrdiff_t i = 0; i < count; i++) {
        float distance = values[i] - centres[i * step];
        buffer[i] = distance * distance;
    }
    *status |= status_read();
    return buffer;
}

static int fold_block(const Reduction *job, Buffers *buffers, ptrdiff_t start, ptrdiff_t count,
                      const float *centre, float *total)
{
    int status = 0;
    const float *values = view_load(&job->input, start, count, buffers->loaded, false);
    if (centre)
        values = squares_of(values, count, centre, 0, buffers->squares, &status);
    *total = job->initial;
    return status | fold(job, total, values, count);
}

static int fold_range(const Reduction *job, Buffers *buffers, ptrdiff_t start, ptrdiff_t count,
                      const float *centre, float *total)
{
    if (count <= BLOCK)
        return fold_block(job, buffers, start, count, centre, total);
    float right;
    ptrdiff_t half = left_half(count);
    int status = fold_range(job, buffers, start, half, centre, total);
    status |= fold_range(job, buffers, start + half, count - half, centre, &right);
    return status | fold(job, total, &right, 1);
}

/* Sets `count` totals, those from `first` on. */
typedef int (*Folder)(const Reduction *job, Buffers *buffers, ptrdiff_t first, ptrdiff_t count,
                      const float *centres, float *totals);

static int reduce(const Reduction *job, Folder folder, ptrdiff_t first, ptrdiff_t count)
{
    Buffers *buffers = own_buffers();
    if (!buffers)
        return STATUS_NO_MEMORY;
    float *totals = buffers->totals, *centres = buffers->centres;
    int status = folder(job, buffers, first, count, NULL, totals);
    for (ptrdiff_t i = 0; job->statistic != TOTAL && i < count; i++)
        totals[i] = centres[i] = (float)(totals[i] / (double)job->length);
    if (job->statistic >= VARIANCE) {
        status |= folder(job, buffers, first, count, centres, totals);
        for (ptrdiff_t i = 0; i < count; i++) {
            float variance = (float)(totals[i] / (double)(job->length - job->ddof));
            totals[i] = job->statistic == DEVIATION ? sqrtf(variance) : variance;
        }
    }
    return status | view_store(&job->output, first, count, totals, false);
}

/* One long row: its halves, their halves and so on are the tasks. */

typedef struct {
    const Reduction *job;
    ptrdiff_t pieces; /* a power of two */
    const float *centre;
    float *totals;
} LongRow;

static int piece_task(const void *data, ptrdiff_t index)
{
    const LongRow *row = data;
    Buffers *buffers = own_buffers();
    if (!buffers)
        return STATUS_NO_MEMORY;
    ptrdiff_t start = 0, count = row->job->length;
    for (ptrdiff_t bit = row->pieces / 2; bit > 0; bit /= 2) {
        ptrdiff_t half = left_half(count);
        start += index & bit ? half : 0;
        count = index & bit ? count - half : half;
    }
    return fold_range(row->job, buffers, start, count, row->centre, &row->totals[index]);
}

static int fold_long_row(const Reduction *job, Buffers *buffers, ptrdiff_t first, ptrdiff_t count,
                         const float *centre, float *total)
{
    (void)buffers, (void)first, (void)count;
    float totals[MAX_PIECES] = {0};
    LongRow row = {job, 1, centre, totals};
    while (row.pieces < MAX_PIECES && job->length / row.pieces > TASK_VALUES)
        row.pieces *= 2;
    int status = pool_run(piece_task, &row, row.pieces, true);
    for (ptrdiff_t step = 1; step < row.pieces; step *= 2)
        for (ptrdiff_t i = 0; i < row.pieces; i += 2 * step)
            status |= fold(job, &totals[i], &totals[i + step], 1);
    *total = totals[0];
    return status;
}

/* Many rows: a task takes some of them whole. */

static ptrdiff_t rows_per_task(const Reduction *job)
{
    return lesser(BLOCK, divide_up(TASK_VALUES, job->length));
}

static int fold_rows(const Reduction *job, Buffers *buffers, ptrdiff_t first, ptrdiff_t count,
                     const float *centres, float *totals)
{
    int status = 0;
    for (ptrdiff_t i = 0; i < count; i++)
        status |= fold_range(job, buffers, (first + i) * job->length, job->length,
                             centres ? centres + i : NULL, &totals[i]);
    return status;
}

static int rows_task(const void *data, ptrdiff_t index)
{
    const Reduction *job = data;
    const ptrdiff_t first = index * rows_per_task(job);
    return reduce(job, fold_rows, first, lesser(rows_per_task(job), job->outer - first));
}

/* Columns: a task takes a block of them, and goes down the rows. */

/* Folds the rows from `start` to `end`. */
static int fold_stage(const Reduction *job, Buffers *buffers, ptrdiff_t first, ptrdiff_t count,
                      ptrdiff_t start, ptrdiff_t end, const float *centres, float *totals)
{
    float *buffer = buffers->loaded, *squares = buffers->squares;
    const ptrdiff_t top = first / job->inner * job->length * job->inner + first % job->inner;
    const ptrdiff_t rows_at_once = count == job->inner ? BLOCK / count : 1;
    const ptrdiff_t strides[] = {sizeof(float), sizeof(float), sizeof(float)};
    for (ptrdiff_t i = 0; i < count; i++)
        totals[i] = job->initial;
    int status = 0;
    for (ptrdiff_t row = start; row < end; row += rows_at_once) {
        ptrdiff_t rows = lesser(rows_at_once, end - row);
        const float *values =
            view_load(&job->input, top + row * job->inner, rows * count, buffer, false);
        status_clear();
        for (ptrdiff_t i = 0; i < rows; i++, values += count) {
            const float *terms =
                centres ? squares_of(values, count, centres, 1, squares, &status) : values;
            char *operands[] = {(char *)totals, (char *)terms, (char *)totals};
            job->loop.function(operands, &count, strides, job->loop.data);
            status |= centres ? status_read() : 0;
        }
        status |= status_read();
    }
    return status;
}

static int add_stages(const Reduction *job, Buffers *buffers, ptrdiff_t first, ptrdiff_t count,
                      const float *centres, float *totals)
{
    double *sums = buffers->sums;
    int status = 0;
    for (ptrdiff_t row = 0; row < job->length; row += STAGE_ROWS) {
        const ptrdiff_t end = lesser(row + STAGE_ROWS, job->length);
        status |= fold_stage(job, buffers, first, count, row, end, centres, totals);
        for (ptrdiff_t i = 0; i < count; i++)
            sums[i] = row ? sums[i] + totals[i] : totals[i];
        status |= status_read();
    }
    for (ptrdiff_t i = 0; i < count; i++)
        totals[i] = (float)sums[i];
    return status | status_read();
}

static int fold_columns(const Reduction *job, Buffers *buffers, ptrdiff_t first, ptrdiff_t count,
                        const float *centres, float *totals)
{
    if (job->loop.basic == BASIC_add && job->length > job->long_column)
        return add_stages(job, buffers, first, count, centres, totals);
    return fold_stage(job, buffers, first, count, 0, job->length, centres, totals);
}

static int columns_task(const void *data, ptrdiff_t index)
{
    const Reduction *job = data;
    const ptrdiff_t blocks = divide_up(job->inner, BLOCK), column = index % blocks * BLOCK;
    return reduce(job, fold_columns, index / blocks * job->inner + column,
                  lesser(BLOCK, job->inner - column));
}

int reduction_run(Reduction *job)
{
    bool parallel = view_size(&job->input) >= PARALLEL_VALUES;
    view_simplify(&job->input);
    view_simplify(&job->output);
    if (job->inner > 1)
        return pool_run(columns_task, job, job->outer * divide_up(job->inner, BLOCK), parallel);
    if (job->outer == 1 && parallel)
        return reduce(job, fold_long_row, 0, 1);
    return pool_run(rows_task, job, divide_up(job->outer, rows_per_task(job)), parallel);
}
