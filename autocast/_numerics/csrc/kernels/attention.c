/* Attention, for a block of queries at a time, so that only their scores are ever held. The
   gradient computes those again. All between the operands and the result is float32. */
#include <math.h>
#include <stdlib.h>

#include "kernels/matrix.h"
#include "core/pool.h"
#include "core/status.h"

enum {
    MOST_QUERIES = 96,       /* in a block: enough to repay packing the keys */
    MOST_SCORES = 128 * 1024 /* so that they stay in cache, unless that leaves too few queries */
};

typedef struct {
    const Attention *given;
    ptrdiff_t heads, group, queries, keys;
    ptrdiff_t height, blocks; /* of the queries */
    ptrdiff_t per_task;       /* blocks, of any heads */
} Split;

/* Some queries of one head, and the keys that any of them sees. */
typedef struct {
    ptrdiff_t batch, head, first, count, first_key, keys;
} Block;

static Split split_of(const Attention *job)
{
    Split split = {job, job->query.shape[1], job->query.shape[1] / job->key.shape[1],
                   job->query.shape[2], job->key.shape[2]};
    const ptrdiff_t fitting = MOST_SCORES / split.keys / isa->tile_rows * isa->tile_rows;
    /* Where each query sees other keys, shorter blocks waste fewer scores. */
    const ptrdiff_t most =
        job->after < split.keys && split.keys < 512 ? MOST_QUERIES / 2 : MOST_QUERIES;
    split.height = even_part(split.queries, lesser(most, greater(fitting, 4 * isa->tile_rows)), 1);
    split.blocks = divide_up(split.queries, split.height);
    split.per_task = greater(1, 32 * BLOCK / (split.height * split.keys * job->query.shape[3]));
    return split;
}

static Block block_of(const Split *split, ptrdiff_t index)
{
    const ptrdiff_t first = index % split->blocks * split->height, pair = index / split->blocks;
    Block b = {pair / split->heads, pair % split->heads, first,
               lesser(split->height, split->queries - first)};
    /* At least one key, so that every product has a depth. */
    b.first_key = lesser(greater(0, first - split->given->before), split->keys - 1);
    b.keys = greater(1, lesser(split->keys, first + b.count + split->given->after) - b.first_key);
    return b;
}

static Matrix places_of(const View *v, ptrdiff_t batch, ptrdiff_t head, ptrdiff_t first,
                        ptrdiff_t count)
{
    char *data = v->data + batch * v->strides[0] + head * v->strides[1] + first * v->strides[2];
    return (Matrix){data, v->format, count, v->shape[3], v->strides[2], v->strides[3]};
}

static Matrix by_query(const View *view, Block b)
{
    return places_of(view, b.batch, b.head, b.first, b.count);
}

static Matrix by_key(const Split *split, const View *view, Block b)
{
    return places_of(view, b.batch, b.head / split->group, b.first_key, b.keys);
}

static Matrix as_matrix(Sums sums, Block b)
{
    return (Matrix){(char *)sums.values, &format_float32, b.count, b.keys, 4 * sums.stride, 4};
}

static void load_row(const View *view, Block b, ptrdiff_t query, float *values)
{
    const View row = {places_of(view, b.batch, b.head, b.first + query, 1).data, view->format, 1,
                      {view->shape[3]}, {view->strides[3]}};
    view_load_into(&row, b.first_key, b.keys, values);
}

/* Sets how much each query attends to each key. `spare` has room for a row. */
static int find_shares(const Split *split, Block b, Sums shares, float *spare)
{
    const Attention *job = split->given;
    const Matrix query = by_query(&job->query, b), key = transposed(by_key(split, &job->key, b));
    int status = multiply(&query, &key, shares);
    const ptrdiff_t padded = round_up(b.keys, isa->lanes);
    const Patch scores = {(char *)shares.values, KIND_FLOAT32, 4 * shares.stride};
    const Patch scale = {(char *)&job->scale, KIND_FLOAT32, .is_constant = true};
    float *row = shares.values;
    const Combination all = {BASIC_multiply, scores, scale, b.count, padded, row, shares.stride};
    status |= isa->combine(&all);
    for (ptrdiff_t i = 0; i < b.count; i++, row += shares.stride) {
        if (job->bias.data) {
            load_row(&job->bias, b, i, spare);
            const Patch scaled = {(char *)row, KIND_FLOAT32}, bias = {(char *)spare, KIND_FLOAT32};
            status |= isa->combine(&(Combination){BASIC_add, scaled, bias, 1, padded, row});
        }
        for (int m = 0; m < job->mask_count; m++) {
            load_row(&job->masks[m], b, i, spare);
            keep_where(spare, row, 4, -INFINITY, b.keys, row);
        }
        const ptrdiff_t own = b.first + i - b.first_key;
        for (ptrdiff_t j = 0; j < lesser(own - job->before, b.keys); j++)
            row[j] = -INFINITY;
        for (ptrdiff_t j = greater(0, own + job->after + 1); j < b.keys; j++)
            row[j] = -INFINITY;
        isa->attend(row, b.keys);
    }
    return status;
}

/* Float32's own overflow needs a wider reference. What else a product raises is no error here. */
static int of_products(int status)
{
    return (status & STATUS_NO_MEMORY) | (status & STATUS_OVERFLOW ? STATUS_UNUSUAL : 0);
}

/* Sets `count` Sums of these shapes in one new piece of memory, which it returns. */
static float *allocate(int count, const ptrdiff_t shapes[][2], Sums *sums)
{
    ptrdiff_t total = 0;
    for (int i = 0; i < count; i++)
        total += shapes[i][0] * stride_for(shapes[i][1]);
    float *const memory = aligned_alloc(64, (size_t)total * sizeof(float)), *next = memory;
    for (int i = 0; memory && i < count; next += shapes[i][0] * sums[i].stride, i++)
        sums[i] = (Sums){next, stride_for(shapes[i][1])};
    return memory;
}

static int attention_task(const void *data, ptrdiff_t index)
{
    const Split *split = data;
    const Attention *job = split->given;
    enum { SHARES, SPARE, RESULT, COUNT };
    const ptrdiff_t shapes[][2] = {
        {split->height, split->keys}, {1, split->keys}, {split->height, job->value.shape[3]}};
    Sums sums[COUNT];
    float *memory = allocate(COUNT, shapes, sums);
    if (!memory)
        return STATUS_NO_MEMORY;
    int status = 0;
    const ptrdiff_t all = job->query.shape[0] * split->heads * split->blocks;
    const ptrdiff_t end = lesser((index + 1) * split->per_task, all);
    for (ptrdiff_t i = index * split->per_task; i < end; i++) {
        const Block b = block_of(split, i);
        const Matrix shares = as_matrix(sums[SHARES], b), value = by_key(split, &job->value, b);
        const Matrix result = by_query(&job->result, b);
        status |= of_products(find_shares(split, b, sums[SHARES], sums[SPARE].values));
        status |= of_products(multiply(&shares, &value, sums[RESULT]));
        status |= round_into(&result, sums[RESULT]);
    }
    free(memory);
    return status;
}

int attention_run(const Attention *job)
{
    const Split split = split_of(job);
    const ptrdiff_t all = job->query.shape[0] * split.heads * split.blocks;
    return pool_run(attention_task, &split, divide_up(all, split.per_task), true);
}

/* sums[the block's keys] += a.T @ b */
static int add_by_key(Matrix a, const Matrix *b, Sums sums, Block block)
{
    a = transposed(a);
    return multiply(&a, b, (Sums){sums.values + block.first_key * sums.stride, sums.stride, true});
}

/* A task has one head of the keys and values, whose gradients it adds up over their queries. */
static int gradient_task(const void *data, ptrdiff_t index)
{
    const Split *split = data;
    const Attention *job = split->given;
    const ptrdiff_t features = job->key.shape[3], blocks = split->group * split->blocks;
    enum { SHARES, OF_SCORES, SPARE, OF_QUERY, OF_KEY, OF_VALUE, COUNT };
    const ptrdiff_t shapes[][2] = {
        {split->height, split->keys}, {split->height, split->keys}, {1, split->keys},
        {split->height, features}, {split->keys, features}, {split->keys, job->value.shape[3]}};
    Sums sums[COUNT];
    float *memory = allocate(COUNT, shapes, sums);
    if (!memory)
        return STATUS_NO_MEMORY;
    for (int i = OF_KEY; i <= OF_VALUE; i++)
        memset(sums[i].values, 0, (size_t)(split->keys * sums[i].stride) * sizeof(float));
    int status = 0, rounding = 0;
    for (ptrdiff_t i = index * blocks; i < (index + 1) * blocks; i++) {
        const Block b = block_of(split, i);
        const Matrix g = by_query(&job->result, b), query = by_query(&job->query, b);
        const Matrix key = by_key(split, &job->key, b);
        const Matrix value = transposed(by_key(split, &job->value, b));
        const Matrix of_scores = as_matrix(sums[OF_SCORES], b);
        const Matrix of_query = by_query(&job->of_query, b);
        status |= find_shares(split, b, sums[SHARES], sums[SPARE].values);
        status |= add_by_key(as_matrix(sums[SHARES], b), &g, sums[OF_VALUE], b);
        status |= multiply(&g, &value, sums[OF_SCORES]);
        for (ptrdiff_t at = 0; at < b.count * sums[SHARES].stride; at += sums[SHARES].stride)
            isa->attend_back(sums[SHARES].values + at, sums[OF_SCORES].values + at, b.keys,
                             job->scale);
        status |= add_by_key(of_scores, &query, sums[OF_KEY], b);
        status |= multiply(&of_scores, &key, sums[OF_QUERY]);
        rounding |= round_into(&of_query, sums[OF_QUERY]);
    }
    Block all = block_of(split, index * blocks);
    all.first_key = 0, all.keys = split->keys;
    const Matrix of_key = by_key(split, &job->of_key, all);
    const Matrix of_value = by_key(split, &job->of_value, all);
    rounding |= round_into(&of_key, sums[OF_KEY]) | round_into(&of_value, sums[OF_VALUE]);
    free(memory);
    return of_products(status) | rounding;
}

int attention_gradient_run(const Attention *job)
{
    const Split split = split_of(job);
    return pool_run(gradient_task, &split, job->key.shape[0] * job->key.shape[1], true);
}
