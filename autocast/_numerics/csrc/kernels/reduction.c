/* Sums, means, variances, norms, maxima and minima, in the order of NumPy's float32 ones.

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

/* Folds another total into *total. */
static int fold(const Reduction *job, float *total, float other)
{
    char *operands[] = {(char *)total, (char *)&other, (char *)total};
    const ptrdiff_t count = 1, strides[] = {0, sizeof(float), 0};
    status_clear();
    job->loop.function(operands, &count, strides, job->loop.data);
    return status_read();
}

/* Finds `rows` rows of `length` values, or loads them. Fails if they would not fit the buffer. */
static bool find_rows(const Reduction *job, Buffers *buffers, ptrdiff_t start, ptrdiff_t rows,
                      ptrdiff_t length, Patch *patch)
{
    if (view_patch(&job->input, start, rows, length, patch) && !patch->is_constant)
        return true;
    if (rows * length > BLOCK)
        return false;
    const float *values = view_load(&job->input, start, rows * length, buffers->loaded, false);
    *patch = (Patch){(const char *)values, KIND_FLOAT32, length * 4, false};
    return true;
}

/* Sets a total for each row, by halves until those can be read. */
static int fold_range(const Reduction *job, Buffers *buffers, ptrdiff_t start, ptrdiff_t rows,
                      ptrdiff_t length, const float *centres, float *totals)
{
    Patch patch;
    if (find_rows(job, buffers, start, rows, length, &patch)) {
        if (job->loop.basic != BASIC_add)
            return isa->extreme(job->loop.basic, patch, rows, length, totals), 0;
        vector_status_clear();
        isa->sum(patch, rows, length, centres, totals);
        return vector_status_read();
    }
    if (rows > 1) {
        const ptrdiff_t half = rows / 2;
        return fold_range(job, buffers, start, half, length, centres, totals) |
               fold_range(job, buffers, start + half * length, rows - half, length,
                          centres ? centres + half : NULL, totals + half);
    }
    float right;
    const ptrdiff_t half = left_half(length);
    int status = fold_range(job, buffers, start, 1, half, centres, totals);
    status |= fold_range(job, buffers, start + half, 1, length - half, centres, &right);
    return status | fold(job, totals, right);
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
    int status = job->statistic == NORM ? 0 : folder(job, buffers, first, count, NULL, totals);
    for (ptrdiff_t i = 0; job->statistic != TOTAL && i < count; i++)
        totals[i] = centres[i] =
            job->statistic == NORM ? 0 : (float)(totals[i] / (double)job->length);
    if (job->statistic >= VARIANCE) {
        const double divisor = job->statistic == NORM ? 1 : (double)(job->length - job->ddof);
        status |= folder(job, buffers, first, count, centres, totals);
        for (ptrdiff_t i = 0; i < count; i++) {
            const float variance = (float)(totals[i] / divisor);
            totals[i] = job->statistic == VARIANCE ? variance : sqrtf(variance);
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
    return fold_range(row->job, buffers, start, 1, count, row->centre, &row->totals[index]);
}

static int fold_long_row(const Reduction *job, Buffers *buffers, ptrdiff_t first, ptrdiff_t count,
                         const float *centre, float *total)
{
    (void)buffers, (void)first, (void)count;
    float totals[MAX_PIECES] = {0};
    LongRow row = {job, 1, centre, totals};
    while (row.pieces < MAX_PIECES && job->length / row.pieces > 4 * TASK_VALUES)
        row.pieces *= 2;
    int status = pool_run(piece_task, &row, row.pieces, true);
    for (ptrdiff_t step = 1; step < row.pieces; step *= 2)
        for (ptrdiff_t i = 0; i < row.pieces; i += 2 * step)
            status |= fold(job, &totals[i], totals[i + step]);
    *total = totals[0];
    return status;
}

/* Many rows: a task takes some of them whole. */

static ptrdiff_t rows_per_task(const Reduction *job)
{
    return lesser(BLOCK, divide_up(TASK_VALUES / 2, job->length));
}

static int fold_rows(const Reduction *job, Buffers *buffers, ptrdiff_t first, ptrdiff_t count,
                     const float *centres, float *totals)
{
    return fold_range(job, buffers, first * job->length, count, job->length, centres, totals);
}

static int rows_task(const void *data, ptrdiff_t index)
{
    const Reduction *job = data;
    const ptrdiff_t first = index * rows_per_task(job);
    return reduce(job, fold_rows, first, lesser(rows_per_task(job), job->outer - first));
}

/* The first place of a row's extreme, or of NaN. Only the block that has it is read twice. */
static ptrdiff_t position_in(const Reduction *job, Buffers *buffers, ptrdiff_t start)
{
    const float sign = job->loop.basic == BASIC_maximum ? 1 : -1;
    ptrdiff_t block = 0;
    float best = job->initial, found;
    for (ptrdiff_t i = 0; i < job->length && best == best; i += BLOCK) {
        fold_range(job, buffers, start + i, 1, lesser(BLOCK, job->length - i), NULL, &found);
        if (!(sign * found <= sign * best))
            best = found, block = i;
    }
    Patch patch;
    const ptrdiff_t length = lesser(BLOCK, job->length - block);
    find_rows(job, buffers, start + block, 1, length, &patch);
    return block + isa->find(patch, length, best);
}

static int positions_task(const void *data, ptrdiff_t index)
{
    const Reduction *job = data;
    Buffers *buffers = own_buffers();
    if (!buffers)
        return STATUS_NO_MEMORY;
    const ptrdiff_t first = index * rows_per_task(job);
    for (ptrdiff_t row = first; row < lesser(first + rows_per_task(job), job->outer); row++)
        ((ptrdiff_t *)job->output.data)[row] = position_in(job, buffers, row * job->length);
    return 0;
}

/* Columns: a task takes a block of them, and goes down the rows. */

static const float *squares_of(const float *values, ptrdiff_t count, const float *centres,
                               float *buffer, int *status)
{
    status_clear();
    for (ptrdiff_t i = 0; i < count; i++) {
        float distance = values[i] - centres[i];
        buffer[i] = distance * distance;
    }
    *status |= status_read();
    return buffer;
}

/* Folds the rows from `start` to `end`. */
static int fold_stage(const Reduction *job, Buffers *buffers, ptrdiff_t first, ptrdiff_t count,
                      ptrdiff_t start, ptrdiff_t end, const float *centres, float *totals)
{
    float *buffer = buffers->loaded, *squares = buffers->squares;
    const ptrdiff_t top = first / job->inner * job->length * job->inner + first % job->inner;
    const ptrdiff_t rows_at_once = count == job->inner ? BLOCK / count : 1;
    const ptrdiff_t strides[] = {sizeof(float), sizeof(float), sizeof(float)};
    const float initial = job->initial;
    for (ptrdiff_t i = 0; i < count; i++)
        totals[i] = initial;
    Combination all = {job->loop.basic, {(char *)totals, KIND_FLOAT32}, .rows = end - start,
                       .length = count, .values = totals};
    if (!centres && count >= isa->lanes && job->input.ndim == 1 &&
        view_patch(&job->input, top + start * job->inner, 1, count, &all.b)) {
        all.b.stride = job->inner * job->input.strides[0];
        return isa->combine(&all);
    }
    int status = 0;
    for (ptrdiff_t row = start; row < end; row += rows_at_once) {
        ptrdiff_t rows = lesser(rows_at_once, end - row);
        const float *values =
            view_load(&job->input, top + row * job->inner, rows * count, buffer, false);
        status_clear();
        for (ptrdiff_t i = 0; i < rows; i++, values += count) {
            const float *terms =
                centres ? squares_of(values, count, centres, squares, &status) : values;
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
        status |= vector_status_read();
    }
    for (ptrdiff_t i = 0; i < count; i++)
        totals[i] = (float)sums[i];
    return status | vector_status_read();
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
    /* A short row costs as much as a long one of this many values. */
    const bool parallel = view_size(&job->input) + 128 * job->outer >=
                          (job->statistic == POSITION ? 1 : 3) * PARALLEL_VALUES;
    view_simplify(&job->input);
    view_simplify(&job->output);
    if (job->inner > 1)
        return pool_run(columns_task, job, job->outer * divide_up(job->inner, BLOCK), parallel);
    if (job->statistic == POSITION)
        return pool_run(positions_task, job, divide_up(job->outer, rows_per_task(job)), parallel);
    if (job->outer == 1 && parallel)
        return reduce(job, fold_long_row, 0, 1);
    return pool_run(rows_task, job, divide_up(job->outer, rows_per_task(job)), parallel);
}
