/* Splits a batch of products into tasks, and rounds their sums.

   A task multiplies some rows by some columns, over one slab (a range of k), for one or a few
   matrices of the batch. Where there are several slabs, their float32 sums are added in order. */
#include <stdlib.h>

#include "kernels/kernels.h"
#include "kernels/matrix.h"
#include "core/pool.h"
#include "core/scratch.h"
#include "core/status.h"

enum {
    TASK_PRODUCTS = 1 << 15,     /* multiplications: fewer are not worth a task */
    PARALLEL_PRODUCTS = 1 << 17, /* nor these a second thread */
    TASK_BYTES = 128 * 1024,     /* of a `b` that is streamed */
    STREAMED_COLUMNS = 4096,
    PACKED_COLUMNS = 512,
    C_VALUES = PACKED_ROWS * (PACKED_COLUMNS + PADDING)
};

typedef struct {
    const View *a, *b, *c;
    ptrdiff_t batch, m, n, k;
    int (*multiply)(const Matrix *a, const Matrix *b, Sums c);
    ptrdiff_t matrices, height, width, depth; /* of a task */
    ptrdiff_t bands, ranges, slabs;           /* how many of them cover m, n and k */
    float *sums;                              /* [slabs, batch, m, n], if there are several slabs */
} Product;

static Matrix matrix_of(const View *view, ptrdiff_t index)
{
    const int rows = view->ndim - 2, columns = view->ndim - 1;
    Matrix matrix = {view->data,           view->format,        view->shape[rows],
                     view->shape[columns], view->strides[rows], view->strides[columns]};
    for (int axis = rows - 1; axis >= 0 && index > 0; axis--) {
        matrix.data += index % view->shape[axis] * view->strides[axis];
        index /= view->shape[axis];
    }
    return matrix;
}

static int round_into(const Matrix *c, Sums sums)
{
    int status = 0;
    View row = {c->data, c->format, 1, {c->columns}, {c->column_stride}};
    for (ptrdiff_t i = 0; i < c->rows; i++) {
        row.data = c->data + i * c->row_stride;
        for (ptrdiff_t j = 0; j < c->columns; j += BLOCK)
            status |= view_store(&row, j, lesser(BLOCK, c->columns - j),
                                 sums.values + i * sums.stride + j, false);
    }
    return status;
}

static int multiply_task(const void *data, ptrdiff_t index)
{
    const Product *job = data;
    const ptrdiff_t column = index % job->ranges * job->width;
    const ptrdiff_t row = (index /= job->ranges) % job->bands * job->height;
    const ptrdiff_t slab = (index /= job->bands) % job->slabs;
    const ptrdiff_t first = index / job->slabs * job->matrices;
    const Sums sums = {scratch(SCRATCH_C, sizeof(float[C_VALUES])),
                       round_up(job->width, PANEL) + PADDING};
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
    View c = *job->c;
    view_simplify(&c);
    const ptrdiff_t size = view_size(&c), start = index * BLOCK;
    const ptrdiff_t count = lesser(BLOCK, size - start);
    float *restrict total = job->sums + start;
    status_clear();
    for (ptrdiff_t slab = 1; slab < job->slabs; slab++) {
        const float *restrict part = job->sums + slab * size + start;
        for (ptrdiff_t i = 0; i < count; i++)
            total[i] += part[i];
    }
    const int status = status_read();
    return status | view_store(&c, start, count, total, false);
}

static ptrdiff_t tiles_of(const Product *job)
{
    return job->batch * divide_up(job->m, job->height) * divide_up(job->n, job->width);
}

/* Splits k until there are `wanted` tasks, or a slab would have under `least` rows. */
static void choose_slabs(Product *job, ptrdiff_t wanted, ptrdiff_t least)
{
    ptrdiff_t slabs = lesser(divide_up(wanted, tiles_of(job)), greater(1, job->k / least));
    job->depth = round_up(divide_up(job->k, slabs), LANES);
}

/* Smaller tiles change no sum, so they may depend on the number of threads. */
static void shrink_tiles(Product *job, ptrdiff_t least_side)
{
    const ptrdiff_t threads = pool_threads(), slabs = divide_up(job->k, job->depth);
    while (threads > 1 && tiles_of(job) * slabs < 2 * threads &&
           greater(job->height, job->width) >= 2 * least_side) {
        if (job->width >= job->height)
            job->width = round_up(job->width / 2, PANEL);
        else
            job->height = divide_up(job->height, 2);
    }
}

/* The bytes of `b` are the whole cost, so each task reads long runs of them. */
static void plan_streamed(Product *job, const Matrix *b)
{
    const ptrdiff_t task_values = TASK_BYTES / b->format->size;
    job->multiply = multiply_streamed;
    job->height = job->m;
    if (lies_in_rows(b)) {
        job->width = even_part(job->n, STREAMED_COLUMNS, 4 * PANEL);
        choose_slabs(job, 4, greater(64 * job->m, task_values / job->width));
        if (job->depth * job->width > task_values)
            shrink_tiles(job, 512);
    } else {
        job->width = round_up(lesser(BLOCK, greater(128, task_values / job->k)), PANEL);
        choose_slabs(job, 4, task_values);
    }
}

/* Each task widens its own rows and columns, which costs least for few, square tiles. */
static void plan_packed(Product *job)
{
    job->multiply = multiply_packed;
    job->height = even_part(job->m, PACKED_ROWS, 1);
    job->width = even_part(job->n, PACKED_COLUMNS, PANEL);
    choose_slabs(job, 8, 1024);
    shrink_tiles(job, 48);
}

int product_run(const View *a, const View *b, const View *c)
{
    const Matrix left = matrix_of(a, 0), right = matrix_of(b, 0);
    const ptrdiff_t size = view_size(c);
    Product job = {.a = a, .b = b, .c = c, .m = left.rows, .n = right.columns, .k = right.rows};
    job.batch = size / (job.m * job.n);
    if (can_stream(job.m, &right))
        plan_streamed(&job, &right);
    else
        plan_packed(&job);
    job.bands = divide_up(job.m, job.height);
    job.ranges = divide_up(job.n, job.width);
    job.slabs = divide_up(job.k, job.depth);
    job.matrices = greater(1, TASK_PRODUCTS / job.m / job.n / job.k);

    if (job.slabs > 1 && !(job.sums = malloc((size_t)(job.slabs * size) * sizeof(float))))
        return STATUS_NO_MEMORY;
    ptrdiff_t tasks = divide_up(job.batch, job.matrices) * job.slabs * job.bands * job.ranges;
    bool parallel = (double)size * (double)job.k >= PARALLEL_PRODUCTS;
    int status = pool_run(multiply_task, &job, tasks, parallel);
    if (job.slabs > 1 && !(status & STATUS_NO_MEMORY))
        status |= pool_run(add_slabs_task, &job, divide_up(size, BLOCK),
                           job.slabs * size >= PARALLEL_VALUES);
    free(job.sums);
    return status;
}

bool product_is_faster(ptrdiff_t m, ptrdiff_t n, ptrdiff_t k)
{
    /* Around BLAS, each operand and the result cost a pass, which a short side does not repay. */
    return lesser(lesser(m, n), k) <= isa->most_rows();
}
