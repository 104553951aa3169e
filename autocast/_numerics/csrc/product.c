/* Thin products: a few rows against a large narrow matrix, whose bytes are the whole cost.

   A task multiplies one slab (a range of k) by one range of columns of one matrix of the batch.
   The slabs' float32 sums are then added in order, and rounded. */
#include <stdlib.h>

#include "isa.h"
#include "kernels.h"
#include "pool.h"
#include "status.h"

enum {
    IN_PLACE_ROWS = 12, /* with more rows, a value is used often enough to be widened ahead */
    MAX_SLABS = 8,
    SLAB_ROWS = 64,             /* at least so many rows of `b` for each row of sums */
    TASK_BYTES = 128 * 1024,    /* of `b` */
    A_VALUES = 32 * 1024,       /* how much of `a` is widened at once */
    PANEL_VALUES = 16 * 1024,   /* how much of `b` is, where it is not read in place */
    PADDING = 16,               /* keeps the rows of a buffer out of one cache set */
    PARALLEL_PRODUCTS = 1 << 17 /* multiplications */
};

typedef struct {
    const View *a, *b;
    View c;
    ptrdiff_t batch, m, n, k;
    bool by_rows;            /* whether `b` is read along its rows or its columns */
    TileKernel in_place;     /* NULL if `b` goes through panels */
    ptrdiff_t width, depth;  /* of a task */
    ptrdiff_t ranges, slabs; /* how many of them cover n and k */
    float *sums;             /* [slabs, batch, m, n] */
} Product;

static ptrdiff_t row_stride(const View *view) { return view->strides[view->ndim - 2]; }
static ptrdiff_t column_stride(const View *view) { return view->strides[view->ndim - 1]; }
static ptrdiff_t round_up(ptrdiff_t a, ptrdiff_t b) { return divide_up(a, b) * b; }

static char *element(const View *view, ptrdiff_t matrix, ptrdiff_t row, ptrdiff_t column)
{
    char *address = view->data + row * row_stride(view) + column * column_stride(view);
    for (int axis = view->ndim - 3; axis >= 0; axis--) {
        address += matrix % view->shape[axis] * view->strides[axis];
        matrix /= view->shape[axis];
    }
    return address;
}

/* Widens `lines` rows, or columns, of `length` values each to rows of `buffer`. */
static void widen_lines(const View *view, char *corner, bool rows, ptrdiff_t lines,
                        ptrdiff_t length, float *buffer)
{
    ptrdiff_t along = rows ? column_stride(view) : row_stride(view);
    ptrdiff_t across = rows ? row_stride(view) : column_stride(view);
    View line = {corner, view->format, 1, {length}, {along}};
    for (ptrdiff_t i = 0; i < lines; i++) {
        line.data = corner + i * across;
        view_load_into(&line, 0, length, buffer + i * (length + PADDING));
    }
}

static int multiply(TileKernel kernel, const Tile *tile)
{
    status_clear();
    kernel(tile);
    return status_read();
}

/* Multiplies a tile whose `b` the kernels cannot, or should not, read where it lies. */
static int multiply_in_panels(const Product *job, const Tile *whole, float *panel)
{
    const View *b = job->b;
    const bool rows = job->by_rows;
    const ptrdiff_t length = rows ? whole->n : whole->k, lines = rows ? whole->k : whole->n;
    const ptrdiff_t step = greater(4, PANEL_VALUES / (length + PADDING) / 4 * 4);
    int status = 0;
    for (ptrdiff_t line = 0; line < lines; line += step) {
        Tile tile = *whole;
        ptrdiff_t count = lesser(step, lines - line);
        widen_lines(b, (char *)whole->b + line * whole->b_stride, rows, count, length, panel);
        tile.b = (const char *)panel;
        tile.b_stride = (length + PADDING) * (ptrdiff_t)sizeof(float);
        if (rows) {
            tile.a += line;
            tile.k = count;
        } else {
            tile.c += line;
            tile.n = count;
        }
        status |= multiply((rows ? isa->by_rows : isa->by_columns)[KIND_FLOAT32], &tile);
    }
    return status;
}

static int multiply_task(const void *data, ptrdiff_t index)
{
    const Product *job = data;
    const ptrdiff_t column = index % job->ranges * job->width;
    const ptrdiff_t slab = index / job->ranges % job->slabs;
    const ptrdiff_t matrix = index / job->ranges / job->slabs;
    const ptrdiff_t first = slab * job->depth, last = lesser(first + job->depth, job->k);
    const ptrdiff_t m = job->m, n = lesser(job->width, job->n - column);
    const ptrdiff_t step = lesser(job->in_place ? A_VALUES / m / 64 * 64 : BLOCK, job->depth);

    const ptrdiff_t a_values = round_up(m * (step + PADDING), 16);
    const ptrdiff_t c_stride = round_up(n, 16) + PADDING;
    const ptrdiff_t values = a_values + m * c_stride + (job->in_place ? 0 : PANEL_VALUES);
    char *scratch = malloc((size_t)values * sizeof(float) + 64);
    if (!scratch)
        return STATUS_NO_MEMORY;
    float *a = (float *)(scratch + (-(uintptr_t)scratch & 63));
    float *c = a + a_values, *panel = c + m * c_stride;
    memset(c, 0, (size_t)(m * c_stride) * sizeof(float));

    int status = 0;
    for (ptrdiff_t p = first; p < last; p += step) {
        ptrdiff_t k = lesser(step, last - p);
        status_clear();
        widen_lines(job->a, element(job->a, matrix, 0, p), true, m, k, a);
        status |= status_read() & STATUS_OVERFLOW; /* float64 that does not fit float32 */
        Tile tile = {
            .a = a,
            .b = element(job->b, matrix, p, column),
            .c = c,
            .a_stride = k + PADDING,
            .b_stride = job->by_rows ? row_stride(job->b) : column_stride(job->b),
            .c_stride = c_stride,
            .m = m,
            .n = n,
            .k = k,
        };
        status |= job->in_place ? multiply(job->in_place, &tile)
                                : multiply_in_panels(job, &tile, panel);
    }
    float *sums = job->sums + (slab * job->batch + matrix) * m * job->n + column;
    for (ptrdiff_t i = 0; i < m; i++)
        memcpy(sums + i * job->n, c + i * c_stride, (size_t)n * sizeof(float));
    free(scratch);
    return status;
}

static int round_task(const void *data, ptrdiff_t index)
{
    const Product *job = data;
    const ptrdiff_t size = view_size(&job->c), last = lesser((index + 1) * TASK_VALUES, size);
    int status = 0;
    for (ptrdiff_t start = index * TASK_VALUES; start < last; start += BLOCK) {
        ptrdiff_t count = lesser(BLOCK, last - start);
        float *sums = job->sums + start;
        status_clear();
        for (ptrdiff_t slab = 1; slab < job->slabs; slab++)
            for (ptrdiff_t i = 0; i < count; i++)
                sums[i] += sums[slab * size + i];
        status |= status_read();
        status |= view_store(&job->c, start, count, sums, false);
    }
    return status;
}

/* Chooses tasks that each read long runs of `b`. */
static void plan(Product *job)
{
    const View *b = job->b;
    const ptrdiff_t size = b->format->size;
    job->by_rows = job->n > 1 && (job->k == 1 || labs(column_stride(b)) <= labs(row_stride(b)));
    if (job->m <= IN_PLACE_ROWS && (job->by_rows ? column_stride(b) : row_stride(b)) == size)
        job->in_place = (job->by_rows ? isa->by_rows : isa->by_columns)[b->format->kind];

    job->depth = job->k;
    if (job->by_rows) {
        ptrdiff_t widest = job->in_place ? greater(512, 4096 / job->m) : 256;
        job->width = round_up(divide_up(job->n, divide_up(job->n, widest)), 64);
        ptrdiff_t slabs = divide_up(MAX_SLABS, job->batch * divide_up(job->n, job->width));
        ptrdiff_t fewest_rows = greater(SLAB_ROWS * job->m, TASK_BYTES / size / job->width);
        slabs = lesser(slabs, greater(1, job->k / fewest_rows));
        job->depth = round_up(divide_up(job->k, slabs), 8);
    } else {
        job->width = round_up(greater(128, TASK_BYTES / size / job->k), 8);
    }
    job->ranges = divide_up(job->n, job->width);
    job->slabs = divide_up(job->k, job->depth);
}

int product_run(const View *a, const View *b, const View *c)
{
    const ptrdiff_t size = view_size(c);
    Product job = {.a = a, .b = b, .c = *c};
    job.m = a->shape[a->ndim - 2];
    job.k = a->shape[a->ndim - 1];
    job.n = b->shape[b->ndim - 1];
    job.batch = size / (job.m * job.n);
    plan(&job);
    view_simplify(&job.c);

    job.sums = malloc((size_t)(job.slabs * size) * sizeof(float));
    if (!job.sums)
        return STATUS_NO_MEMORY;
    bool parallel = (double)size * (double)job.k >= PARALLEL_PRODUCTS;
    int status = pool_run(multiply_task, &job, job.batch * job.slabs * job.ranges, parallel);
    if (!(status & STATUS_NO_MEMORY))
        status |= pool_run(round_task, &job, divide_up(size, TASK_VALUES), size >= PARALLEL_VALUES);
    free(job.sums);
    return status;
}
