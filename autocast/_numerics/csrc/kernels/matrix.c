#include "kernels/matrix.h"

#include <stdlib.h>

#include "core/scratch.h"
#include "core/status.h"

enum { STREAMED_A_VALUES = 64 * 1024 };
_Static_assert(STREAMED_A_VALUES + STREAMED_BY_COLUMNS * 2 * SLACK <= A_WORDS, "scratch too small");

bool can_stream(ptrdiff_t rows, const Matrix *b)
{
    return (is_readable(b) || lies_in_blocks(b)) &&
           rows <= (lies_in_rows(b) ? STREAMED_ROWS : STREAMED_BY_COLUMNS);
}

static bool can_pair(const Matrix *a, const Matrix *b, Sums c)
{
    const Kind left = a->format->kind, right = b->format->kind;
    const Kind other = left == KIND_BFLOAT16 ? right : left;
    return isa->pairs && (left == KIND_BFLOAT16 || right == KIND_BFLOAT16) &&
           (other == KIND_BFLOAT16 || (other == KIND_FLOAT32 && c.may_round));
}

/* Whether no product of such values, nor a block's sum of them, is subnormal or not finite. */
static bool are_ordinary(Exponents a, Exponents b)
{
    enum { BIAS = 127, DIGITS = 7, TERMS = 12 }; /* bits that a sum of 2 * MOST_DEPTH can gain */
    return a.least > 0 && b.least > 0 && a.least + b.least > BIAS + 2 * DIGITS &&
           a.most < 255 && b.most < 255 && a.most + b.most + TERMS < 3 * BIAS;
}

static Ahead ahead_of(const Matrix *m)
{
    if (m->whole)
        return (Ahead){0};
    const bool in_rows = lies_in_rows(m);
    /* The line more is for a run that starts within one. */
    return (Ahead){block_at(m->format, m->data), in_rows ? m->rows : m->columns,
                   bytes_of(m->format, in_rows ? m->columns : m->rows) + 48,
                   bytes_of(m->format, in_rows ? m->row_stride : m->column_stride)};
}

static int multiply_blocks(const Matrix *a, const Matrix *b, Sums c, bool in_pairs);

/* Finishes in float32 a product that has come to the block at (p, j), which is `depth` deep. */
static int finish_singly(const Matrix *a, const Matrix *b, Sums c, ptrdiff_t p, ptrdiff_t depth,
                         ptrdiff_t j)
{
    const ptrdiff_t k = a->columns;
    Matrix left = part_of(*a, 0, a->rows, p, depth), right = part_of(*b, p, depth, j, b->columns);
    int status = multiply_blocks(&left, &right, (Sums){c.values + j, c.stride, c.adds || p}, false);
    if (p + depth >= k)
        return status;
    left = part_of(*a, 0, a->rows, p + depth, k), right = part_of(*b, p + depth, k, 0, b->columns);
    return status | multiply_blocks(&left, &right, (Sums){c.values, c.stride, true}, false);
}

/* `a` has at most PACKED_ROWS. */
static int multiply_blocks(const Matrix *a, const Matrix *b, Sums c, bool in_pairs)
{
    float *packed_a = scratch(SCRATCH_A, sizeof(float[A_WORDS]));
    float *packed_b = scratch(SCRATCH_B, sizeof(float[B_WORDS]));
    if (!packed_a || !packed_b)
        return STATUS_NO_MEMORY;
    const ptrdiff_t per_word = in_pairs ? 2 : 1, panel = isa->panel, k = a->columns;
    /* A block of `b` has long runs of memory: it is wide if that has rows, and else deep. */
    const bool in_rows = lies_in_rows(b);
    const ptrdiff_t fitting = B_WORDS / round_up(b->columns, panel) / 16 * 16 - 16;
    const ptrdiff_t deepest = in_rows && a->rows <= 64 ? lesser(isa->depth, greater(fitting, 48))
                                                       : isa->depth;
    const ptrdiff_t words = even_part(divide_up(k, per_word), deepest, 16);
    const ptrdiff_t depth = words * per_word;
    const ptrdiff_t widest = in_rows || words < 128 ? B_WORDS / (words + 1) / panel * panel : panel;
    const ptrdiff_t width = even_part(b->columns, widest, panel);
    const Panels a_rows = {packed_a, PACKED_STRIDE, panel};
    const Panels b_panels = {packed_b, panel, (words + 1) * panel};
    int status = 0;
    for (ptrdiff_t p = 0; p < k; p += depth) {
        const Matrix a_block = part_of(*a, 0, a->rows, p, depth);
        Exponents of_a = {255, 0}, of_b = of_a;
        status |= pack(&a_block, in_pairs ? PAIRS_ALONG : SINGLY, a_rows, &of_a);
        for (ptrdiff_t j = 0; j < b->columns; j += width) {
            const Matrix b_block = part_of(*b, p, depth, j, width);
            status |= pack(&b_block, in_pairs ? PAIRS_DOWN : SINGLY, b_panels, &of_b);
            if (in_pairs && !are_ordinary(of_a, of_b))
                return status | finish_singly(a, b, c, p, depth, j);
            const Tile tile = {
                .a = packed_a, .b = (const char *)packed_b, .c = c.values + j, .c_stride = c.stride,
                .b_stride = b_panels.panel_stride * (ptrdiff_t)sizeof(float),
                .m = a->rows, .n = b_block.columns, .k = divide_up(b_block.rows, per_word),
            };
            Ahead ahead = {0};
            if (j + width < b->columns || p + depth < k) {
                const Matrix next = j + width < b->columns
                                        ? part_of(*b, p, depth, j + width, width)
                                        : part_of(*b, p + depth, depth, 0, width);
                ahead = ahead_of(&next);
            }
            vector_status_clear();
            (in_pairs ? isa->pairs->by_panels : isa->by_panels)(&tile, c.adds || p > 0, ahead);
            status |= vector_status_read();
        }
    }
    return status;
}

int multiply_packed(const Matrix *a, const Matrix *b, Sums c)
{
    int status = 0;
    for (ptrdiff_t i = 0; i < a->rows; i += PACKED_ROWS) {
        const Matrix band = part_of(*a, i, PACKED_ROWS, 0, a->columns);
        status |= multiply_blocks(&band, b, (Sums){c.values + i * c.stride, c.stride, c.adds},
                                  can_pair(a, b, c));
    }
    return status;
}

/* Multiplies packed rows by `gain`, and fills them up with zeros. Fails if a value overflows. */
static bool prepare_rows(Panels packed, ptrdiff_t rows, ptrdiff_t columns, float gain)
{
    vector_status_clear();
    for (float *row = packed.values; rows > 0; rows--, row += packed.row_stride) {
        for (ptrdiff_t j = 0; gain != 1 && j < columns; j++)
            row[j] *= gain;
        for (ptrdiff_t j = columns; j % SLACK; j++)
            row[j] = 0;
    }
    return !(vector_status_read() & STATUS_OVERFLOW);
}

/* Adds the terms from `p` on by packing them, in slices that are each less than a block deep. A
   block's depth follows the width of `b`, and for a streamed product that follows the threads. */
static int add_in_slices(const Matrix *a, const Matrix *b, Sums c, ptrdiff_t p)
{
    int status = 0;
    for (; p < a->columns; p += SLACK) {
        const Matrix left = part_of(*a, 0, a->rows, p, SLACK);
        const Matrix right = part_of(*b, p, SLACK, 0, b->columns);
        status |= multiply_blocks(&left, &right, (Sums){c.values, c.stride, true}, false);
    }
    return status;
}

int multiply_streamed(const Matrix *a, const Matrix *b, Sums c)
{
    const bool in_rows = b->row_stride != b->format->size; /* whatever this part's shape */
    const MatrixLoops *loops = &isa->matrix_loops[b->format->kind];
    const ptrdiff_t depth = lesser(STREAMED_A_VALUES / a->rows / SLACK * SLACK, a->columns);
    const Panels a_rows = {scratch(SCRATCH_A, sizeof(float[A_WORDS])), stride_for(depth),
                           isa->panel};
    if (!a_rows.values)
        return STATUS_NO_MEMORY;
    if (!c.adds)
        memset(c.values, 0, (size_t)(a->rows * c.stride) * sizeof(float));
    int status = 0;
    for (ptrdiff_t p = 0; p < a->columns; p += depth) {
        const Matrix a_block = part_of(*a, 0, a->rows, p, depth);
        status |= pack(&a_block, SINGLY, a_rows, NULL);
        if (!prepare_rows(a_rows, a_block.rows, a_block.columns, gain_of(b->format->kind)))
            return status | add_in_slices(a, b, c, p);
        const Tile tile = {
            .a = a_rows.values, .b = b->data + p * b->row_stride, .c = c.values,
            .a_stride = a_rows.row_stride, .c_stride = c.stride,
            .b_stride = in_rows ? b->row_stride : b->column_stride,
            .m = a->rows, .n = b->columns, .k = a_block.columns,
        };
        vector_status_clear();
        (in_rows ? loops->by_rows : loops->by_columns)(&tile);
        status |= vector_status_read();
    }
    return status;
}

int multiply(const Matrix *a, const Matrix *b, Sums c)
{
    return (can_stream(a->rows, b) ? multiply_streamed : multiply_packed)(a, b, c);
}

int round_into(const Matrix *c, Sums sums)
{
    int status = 0;
    View row = {c->data, c->format, 1, {c->columns}, {c->column_stride}};
    const bool is_direct = is_narrow(c->format) && c->column_stride == c->format->size;
    for (ptrdiff_t i = 0; i < c->rows; i++, sums.values += sums.stride) {
        row.data = c->data + i * c->row_stride;
        status |= is_direct ? STATUS_OVERFLOW * isa->narrow(c->format, sums.values, c->columns,
                                                            row.data, false)
                            : view_store(&row, 0, c->columns, sums.values, false);
    }
    return status;
}
