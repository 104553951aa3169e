/* Splits a batch of products into tasks, and rounds their sums.

   A task multiplies some rows by some columns, over one slab (a range of k), for one or a few
   matrices of the batch. Where there are several slabs, their float32 sums are added in order. */
#include <assert.h>
#include <stdlib.h>

#include "kernels/matrix.h"
#include "core/pool.h"
#include "core/scratch.h"
#include "core/status.h"

enum {
    TASK_PRODUCTS = 1 << 15,     /* multiplications: fewer are not worth a task */
    PARALLEL_PRODUCTS = 1 << 16, /* nor these a second thread */
    TASK_BYTES = 128 * 1024,     /* of a `b` that is streamed */
    STREAMED_COLUMNS = 4096,
    PACKED_COLUMNS = 256, /* or more, for fewer rows */
    C_VALUES = PACKED_ROWS * (PACKED_COLUMNS + 2 * SLACK),
    TINY = 64 /* values of a matrix, of which many are multiplied by one call */
};

typedef struct {
    const Factor *a, *b, *c;
    bool may_round;
    ptrdiff_t batch, m, n, k;
    Multiplier *multiply;
    ptrdiff_t matrices, height, width, depth; /* of a task */
    ptrdiff_t bands, ranges, slabs;           /* how many of them cover m, n and k */
    float *sums;                              /* [slabs, batch, m, n], if there are several slabs */
} Product;

static Matrix matrix_of(const Factor *f, ptrdiff_t index)
{
    const View *rows = &f->rows, *columns = &f->columns;
    return (Matrix){
        view_at(&f->batch, index), f->batch.format, view_size(rows), view_size(columns),
        rows->strides[rows->ndim - 1], columns->strides[columns->ndim - 1],
        rows->ndim > 1 || columns->ndim > 1 ? f : NULL,
    };
}

/* All the values of a Factor whose matrices have two axes. */
static View whole_of(const Factor *f)
{
    View view = f->batch;
    view.shape[view.ndim] = f->rows.shape[0], view.strides[view.ndim++] = f->rows.strides[0];
    view.shape[view.ndim] = f->columns.shape[0], view.strides[view.ndim++] = f->columns.strides[0];
    view_simplify(&view);
    return view;
}

static int multiply_task(const void *data, ptrdiff_t index)
{
    const Product *job = data;
    const ptrdiff_t column = index % job->ranges * job->width;
    const ptrdiff_t row = (index /= job->ranges) % job->bands * job->height;
    const ptrdiff_t slab = (index /= job->bands) % job->slabs;
    const ptrdiff_t first = index / job->slabs * job->matrices;
    const Sums sums = {scratch(SCRATCH_C, sizeof(float[C_VALUES])), stride_for(job->width),
                       .may_round = job->may_round};
    if (!sums.values)
        return STATUS_NO_MEMORY;

    int status = 0;
    for (ptrdiff_t i = first; i < lesser(first + job->matrices, job->batch); i++) {
        const ptrdiff_t p = slab * job->depth;
        const Matrix a = part_of(matrix_of(job->a, i), row, job->height, p, job->depth);
        const Matrix b = part_of(matrix_of(job->b, i), p, job->depth, column, job->width);
        const Matrix c = part_of(matrix_of(job->c, i), row, job->height, column, job->width);
        if ((status |= job->multiply(&a, &b, sums)) & STATUS_NO_MEMORY)
            break;
        if (job->slabs == 1) {
            status |= round_into(&c, sums);
            continue;
        }
        float *kept = job->sums + ((slab * job->batch + i) * job->m + row) * job->n + column;
        for (ptrdiff_t r = 0; r < c.rows; r++)
            memcpy(kept + r * job->n, sums.values + r * sums.stride,
                   (size_t)c.columns * sizeof(float));
    }
    return status;
}

static int add_slabs_task(const void *data, ptrdiff_t index)
{
    const Product *job = data;
    const View c = whole_of(job->c);
    const ptrdiff_t size = view_size(&c), start = index * BLOCK;
    const ptrdiff_t count = lesser(BLOCK, size - start);
    float *restrict total = job->sums + start;
    vector_status_clear();
    for (ptrdiff_t slab = 1; slab < job->slabs; slab++) {
        const float *restrict part = job->sums + slab * size + start;
        for (ptrdiff_t i = 0; i < count; i++)
            total[i] += part[i];
    }
    const int status = vector_status_read();
    return status | view_store(&c, start, count, total, false);
}

/* Dot products, and products of tiny matrices, cost less than finding a matrix. So a task does
   `matrices` of them at once. */

static bool is_tiny(const Product *job)
{
    return job->batch > 1 && job->k <= 16 && job->m * job->k <= TINY && job->k * job->n <= TINY &&
           job->m * job->n <= TINY;
}

static int tiny_task(const void *data, ptrdiff_t index)
{
    const Product *job = data;
    const ptrdiff_t first = index * job->matrices;
    const ptrdiff_t count = lesser(job->matrices, job->batch - first);
    const ptrdiff_t m = job->m, n = job->n, k = job->k, room = 4 * BLOCK + SLACK;
    const View a = whole_of(job->a), b = whole_of(job->b), c = whole_of(job->c);
    float *values = scratch(SCRATCH_C, sizeof(float[C_VALUES]));
    if (!values)
        return STATUS_NO_MEMORY;
    vector_status_clear();
    view_load_into(&a, first * m * k, count * m * k, values);
    view_load_into(&b, first * k * n, count * k * n, values + room);
    int status = vector_status_read() & STATUS_OVERFLOW;
    vector_status_clear();
    isa->by_matrices(
        &(Tile){values, (char *)(values + room), values + 2 * room, .m = m, .n = n, .k = k}, count);
    status |= vector_status_read();
    return status | view_store(&c, first * m * n, count * m * n, values + 2 * room, false);
}

static bool is_dot(const Product *job, const Matrix *a, const Matrix *b)
{
    return job->m == 1 && job->n == 1 && is_readable(a) && is_readable(b) &&
           a->format->size > 1 && b->format->size > 1 && job->k > 1;
}

static int multiply_dot(const Matrix *a, const Matrix *b, Sums c)
{
    double total = 0;
    vector_status_clear();
    for (ptrdiff_t p = 0; p < a->columns; p += 4 * BLOCK)
        total += isa->dot((Patch){a->data + p * a->column_stride, a->format->kind},
                          (Patch){b->data + p * b->row_stride, b->format->kind},
                          lesser(4 * BLOCK, a->columns - p));
    *c.values = (float)total;
    return vector_status_read();
}

static int dots_task(const void *data, ptrdiff_t index)
{
    const Product *job = data;
    const ptrdiff_t first = index * job->matrices;
    const ptrdiff_t count = lesser(job->matrices, job->batch - first);
    const View *a = &job->a->batch, *b = &job->b->batch;
    float *sums = scratch(SCRATCH_C, sizeof(float[C_VALUES]));
    if (!sums)
        return STATUS_NO_MEMORY;
    vector_status_clear();
    for (ptrdiff_t i = 0; i < count; i++)
        sums[i] = isa->dot((Patch){view_at(a, first + i), a->format->kind},
                           (Patch){view_at(b, first + i), b->format->kind}, job->k);
    const int status = vector_status_read();
    return status | view_store(&job->c->batch, first, count, sums, false);
}

static ptrdiff_t tiles_of(const Product *job)
{
    return job->batch * divide_up(job->m, job->height) * divide_up(job->n, job->width);
}

/* Splits k until there are `wanted` tasks, or a slab would have under `least` rows. */
static void choose_slabs(Product *job, ptrdiff_t wanted, ptrdiff_t least)
{
    ptrdiff_t slabs = lesser(divide_up(wanted, tiles_of(job)), greater(1, job->k / least));
    job->depth = round_up(divide_up(job->k, slabs), SLACK);
}

/* Halves the tiles until there are `wanted` tasks, or a side would be under `least`. */
static void shrink_tiles(Product *job, ptrdiff_t wanted, ptrdiff_t least)
{
    const ptrdiff_t slabs = divide_up(job->k, job->depth);
    while (tiles_of(job) * slabs < wanted && greater(job->height, job->width) >= 2 * least) {
        /* Rows cost less to pack than columns do, so tiles had better be tall. */
        if (job->width >= 2 * least && 2 * job->width >= job->height)
            job->width = round_up(job->width / 2, SLACK);
        else
            job->height = round_up(job->height / 2, isa->tile_rows);
    }
}

/* The bytes of `b` are the whole cost, so each task reads long runs of them. */
static void plan_streamed(Product *job, const Matrix *b)
{
    const ptrdiff_t task_values = TASK_BYTES / b->format->size;
    job->multiply = lies_in_blocks(b) ? stream_blocks : multiply_streamed;
    job->height = job->m;
    if (lies_in_rows(b)) {
        job->width = even_part(job->n, STREAMED_COLUMNS, 4 * SLACK);
        choose_slabs(job, 4, greater(64 * job->m, task_values / job->width));
        if (job->depth * job->width > task_values && pool_threads() > 1)
            shrink_tiles(job, 2 * pool_threads(), 512); /* Here that changes no sum. */
    } else {
        /* As many for each thread, since the width changes no sum. */
        const ptrdiff_t widest = lesser(BLOCK, greater(128, task_values / job->k));
        const ptrdiff_t ranges = round_up(divide_up(job->n, widest), pool_threads());
        job->width = widest;
        choose_slabs(job, 4, task_values);
        job->width =
            round_up(divide_up(job->n, job->batch > 1 ? divide_up(job->n, widest) : ranges), 4);
    }
}

/* Each task packs its own rows and columns, which costs least for few, large tiles. */
static void plan_packed(Product *job)
{
    job->multiply = multiply_packed;
    const ptrdiff_t tallest = PACKED_ROWS / isa->tile_rows * isa->tile_rows;
    job->height = job->m <= PACKED_ROWS ? job->m : even_part(job->m, tallest, isa->tile_rows);
    const ptrdiff_t widest = (C_VALUES / greater(job->height, 64) - 16) / SLACK * SLACK;
    job->width = even_part(job->n, widest, SLACK);
    const double products = (double)job->batch * (double)job->m * (double)job->n * (double)job->k;
    const ptrdiff_t wanted = products < 1e9 ? 8 : 16;
    /* Slabs pack nothing twice, as smaller tiles do, but their sums have to be added. */
    choose_slabs(job, job->k < 8192 ? 4 : wanted, 2048);
    shrink_tiles(job, wanted, 96);
    if (products >= 16 * PARALLEL_PRODUCTS)
        shrink_tiles(job, 4, SLACK);
}

/* How many tasks there are changes no sum, and each has to turn its rows into columns. */
static void plan_integers(Product *job)
{
    job->multiply = multiply_integers;
    job->height = job->m <= INTEGER_ROWS ? job->m : even_part(job->m, INTEGER_ROWS, isa->panel);
    const ptrdiff_t widest = (C_VALUES / job->height - 16) / MOST_BLOCK_SIZE * MOST_BLOCK_SIZE;
    job->width = job->n;
    job->depth = job->k;
    const ptrdiff_t tiles = tiles_of(job), least = tiles * divide_up(job->n, widest);
    const ptrdiff_t tasks = round_up(greater(least, 2 * pool_threads()), pool_threads());
    job->width = round_up(divide_up(job->n, divide_up(tasks, tiles)), GROUP);
}

/* Makes each task start at a block. */
static void align_to_blocks(Product *job, const Matrix *b)
{
    ptrdiff_t *length = blocks_run_down(b) ? &job->depth : &job->width;
    *length = round_up(*length, block_size(b->format->block_kind));
}

/* Unless `reads_blocks`, an operand in blocks is decoded as it is packed. */
static int run(const Factor *a, const Factor *b, const Factor *c, bool may_round, bool reads_blocks)
{
    const Matrix left = matrix_of(a, 0), right = matrix_of(b, 0);
    Product job = {a, b, c, may_round, view_size(&c->batch), left.rows, right.columns, right.rows};
    const ptrdiff_t size = job.batch * job.m * job.n;
    const bool parallel = (double)size * (double)job.k >= PARALLEL_PRODUCTS;
    const bool are_dots = is_dot(&job, &left, &right), in_blocks = lies_in_blocks(&right);
    job.matrices = greater(1, TASK_PRODUCTS / job.m / job.n / job.k);
    if (is_tiny(&job) && !left.whole && !right.whole) {
        job.matrices = 4 * BLOCK / greater(job.k * greater(job.m, job.n), job.m * job.n);
        return pool_run(tiny_task, &job, divide_up(job.batch, job.matrices), parallel);
    }
    if (are_dots && job.k <= 4 * BLOCK)
        return pool_run(dots_task, &job, divide_up(job.batch, job.matrices), parallel);
    if (are_dots) {
        job.multiply = multiply_dot, job.height = job.width = 1;
        choose_slabs(&job, 16, PARALLEL_PRODUCTS);
    } else if (can_stream(job.m, &right) && (reads_blocks || !in_blocks)) {
        plan_streamed(&job, &right);
    } else if (in_blocks && reads_blocks && can_use_integers(&right, c->batch.format)) {
        plan_integers(&job);
    } else {
        plan_packed(&job);
    }
    if (in_blocks && job.multiply != multiply_packed)
        align_to_blocks(&job, &right);
    assert(job.height * stride_for(job.width) <= C_VALUES);
    job.bands = divide_up(job.m, job.height);
    job.ranges = divide_up(job.n, job.width);
    job.slabs = divide_up(job.k, job.depth);

    if (job.slabs > 1 && !(job.sums = malloc((size_t)(job.slabs * size) * sizeof(float))))
        return STATUS_NO_MEMORY;
    ptrdiff_t tasks = divide_up(job.batch, job.matrices) * job.slabs * job.bands * job.ranges;
    int status = pool_run(multiply_task, &job, tasks, parallel);
    if (job.slabs > 1 && !(status & STATUS_NO_MEMORY))
        status |= pool_run(add_slabs_task, &job, divide_up(size, BLOCK),
                           job.slabs * size >= PARALLEL_VALUES);
    free(job.sums);
    if ((job.multiply == multiply_streamed || job.multiply == stream_blocks) && job.batch == 1)
        look_ahead(&right);
    return status;
}

int product_run(const Factor *a, const Factor *b, const Factor *c, bool may_round)
{
    const int status = run(a, b, c, may_round, true);
    return status & STATUS_UNUSUAL ? run(a, b, c, may_round, false) : status;
}

bool product_is_faster(ptrdiff_t m, ptrdiff_t n, ptrdiff_t k)
{
    /* Around BLAS, each operand and the result cost a pass, which a short side does not repay. */
    return lesser(lesser(m, n), k) <= isa->most_rows;
}
