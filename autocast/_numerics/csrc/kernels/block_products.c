/* Products whose `b` is in blocks, by the loops that read those where they lie.

   They scale sums and not values, and compute on the padding too. So where anything but finite
   numbers comes of it, they say STATUS_UNUSUAL, and the product is done again on decoded values. */
#include "core/scratch.h"
#include "core/status.h"
#include "kernels/matrix.h"

enum {
    LINES = 4, /* that are decoded at once, as the loops for few rows read them */
    DECODED = BLOCK, /* values of each */
    STREAMED_DEPTH = 8 * DECODED,
    INTEGER_DEPTH = 768 /* whole blocks, and the rows that deep stay in the second-level cache */
};
_Static_assert(INTEGER_DEPTH * INTEGER_ROWS <= A_WORDS, "scratch too small");
_Static_assert((STREAMED_DEPTH + SLACK) * STREAMED_BY_COLUMNS <= A_WORDS, "scratch too small");
_Static_assert(INTEGER_WORK_BYTES <= sizeof(float[B_WORDS]), "scratch too small");

bool lies_in_blocks(const Matrix *m)
{
    return m->format->kind == KIND_BLOCKS && !m->whole &&
           (m->row_stride == 1 || m->column_stride == 1);
}

bool can_use_integers(const Matrix *b, const Format *result)
{
    return isa->integers && isa->integers->supported() && is_narrow(result) &&
           b->columns >= JUDGED_COLUMNS && trait_of(b->format->block_kind) != FLOAT_CODES;
}

/* The bytes from one line of blocks to the next. A single line may have any stride. */
static ptrdiff_t line_stride(const Matrix *b)
{
    return greater(1, bytes_of(b->format, blocks_run_down(b) ? b->column_stride : b->row_stride));
}

static int judge(int flags, Sums c, ptrdiff_t rows, ptrdiff_t columns)
{
    uint32_t carries = 0;
    for (ptrdiff_t i = 0; i < rows; i++)
        for (ptrdiff_t j = 0; j < columns; j++)
            carries |= (bits_of(c.values[i * c.stride + j]) & FLOAT32_INF) + (1 << 23);
    return flags || carries & FLOAT32_SIGN ? STATUS_UNUSUAL : 0;
}

/* For a few rows: decodes a few lines at a time, for the loops of float32. */
static void add_decoded(const Matrix *b, Tile t, float *decoded)
{
    const bool along_sum = blocks_run_down(b);
    const ptrdiff_t lines = along_sum ? t.n : t.k, length = along_sum ? t.k : t.n;
    const ptrdiff_t stride = stride_for(DECODED);
    const MatrixLoops *loops = &isa->matrix_loops[KIND_FLOAT32];
    Decoder *decode = isa->block_loops[b->format->block_kind].decode;
    for (ptrdiff_t line = 0; line < lines; line += LINES)
        for (ptrdiff_t at = 0; at < length; at += DECODED) {
            const ptrdiff_t some = lesser(LINES, lines - line), run = lesser(DECODED, length - at);
            for (ptrdiff_t i = 0; i < some; i++)
                decode(t.b + (line + i) * t.b_stride, at / GROUP, divide_up(run, GROUP),
                       2 * LINES * t.b_stride, decoded + i * stride);
            (along_sum ? loops->by_columns : loops->by_rows)(&(Tile){
                t.a + (along_sum ? at : line), (char *)decoded, t.c + (along_sum ? line : at),
                t.a_stride, t.c_stride, stride * (ptrdiff_t)sizeof(float),
                .m = t.m, .n = along_sum ? some : run, .k = along_sum ? run : some});
        }
}

int stream_blocks(const Matrix *a, const Matrix *b, Sums c)
{
    const BlockKind kind = b->format->block_kind;
    const BlockLoops *loops = &isa->block_loops[kind];
    const ptrdiff_t depth = lesser(STREAMED_DEPTH, round_up(a->columns, block_size(kind)));
    const Panels rows = {scratch(SCRATCH_A, sizeof(float[A_WORDS])), stride_for(depth), isa->panel};
    float *decoded = scratch(SCRATCH_B, sizeof(float[B_WORDS]));
    if (!rows.values || !decoded)
        return STATUS_NO_MEMORY;
    memset(c.values, 0, (size_t)(a->rows * c.stride) * sizeof(float));
    int flags = 0;
    for (ptrdiff_t p = 0; p < a->columns; p += depth) {
        const Matrix part = part_of(*a, 0, a->rows, p, depth);
        const ptrdiff_t k = part.columns;
        flags |= pack(&part, SINGLY, rows, NULL);
        for (ptrdiff_t i = 0; i < a->rows; i++)
            memset(rows.values + i * rows.row_stride + k, 0,
                   (size_t)(round_up(k, block_size(kind)) - k) * sizeof(float));
        const Tile tile = {rows.values, block_at(b->format, b->data + p * b->row_stride), c.values,
                           rows.row_stride, c.stride, line_stride(b), a->rows, b->columns, k};
        vector_status_clear();
        if (a->rows > 1)
            add_decoded(b, tile, decoded);
        else
            (blocks_run_down(b) ? loops->by_columns : loops->by_rows)(&tile);
        flags |= vector_status_read();
    }
    return judge(flags, c, a->rows, b->columns);
}

/* Packs the rows of `a` as columns, filled up with zeros to whole panels and groups. */
static int pack_across(const Matrix *a, float *packed)
{
    const ptrdiff_t panel = isa->panel, depth = round_up(a->columns, GROUP);
    Factor whole;
    const Matrix turned = transposed_part(*a, &whole);
    const int status = pack(&turned, SINGLY, (Panels){packed, panel, depth * panel}, NULL);
    for (ptrdiff_t i = 0; i < a->rows; i += panel, packed += depth * panel) {
        for (ptrdiff_t p = 0, used = a->rows - i; used < panel && p < a->columns; p++)
            memset(packed + p * panel + used, 0, (size_t)(panel - used) * sizeof(float));
        memset(packed + a->columns * panel, 0,
               (size_t)((depth - a->columns) * panel) * sizeof(float));
    }
    return status;
}

int multiply_integers(const Matrix *a, const Matrix *b, Sums c)
{
    float *packed = scratch(SCRATCH_A, sizeof(float[A_WORDS]));
    void *work = scratch(SCRATCH_B, sizeof(float[B_WORDS]));
    if (!packed || !work)
        return STATUS_NO_MEMORY;
    int flags = 0;
    for (ptrdiff_t p = 0; p < a->columns; p += INTEGER_DEPTH) {
        const Matrix part = part_of(*a, 0, a->rows, p, INTEGER_DEPTH);
        flags |= pack_across(&part, packed);
        const Tile tile = {packed, block_at(b->format, b->data + p * b->row_stride), c.values, 0,
                           c.stride, line_stride(b), a->rows, b->columns, part.columns};
        vector_status_clear();
        if (!isa->integers->multiply(&tile, b->format->block_kind, blocks_run_down(b), p > 0, work))
            return STATUS_UNUSUAL;
        flags |= vector_status_read();
    }
    return judge(flags, c, a->rows, b->columns);
}
