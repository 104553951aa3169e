#include "kernels/matrix.h"

#include <stdlib.h>

#include "core/scratch.h"
#include "core/status.h"
#include "core/view.h"

enum {
    /* With more rows in `a`, a value of `b` is used often enough to be widened ahead. */
    STREAMED_BY_ROWS = MOST_ROWS,
    STREAMED_BY_COLUMNS = 18,
    STREAMED_A_VALUES = 64 * 1024,
    /* A packed panel of `b` stays in the first-level cache, and the blocks in the second. */
    DEPTH = 256,
    B_VALUES = 32 * 1024,
    A_VALUES = PACKED_ROWS * (DEPTH + PADDING),
    PIECE = 256
};
_Static_assert(STREAMED_A_VALUES + STREAMED_BY_COLUMNS * PADDING <= A_VALUES, "scratch too small");

bool lies_in_rows(const Matrix *m)
{
    return m->columns > 1 && (m->rows == 1 || labs(m->column_stride) <= labs(m->row_stride));
}

/* The loops that can read a matrix where it lies, or NULL. */
static const MatrixLoops *readers_of(const Matrix *matrix)
{
    const MatrixLoops *loops = &isa->matrix_loops[matrix->format->kind];
    ptrdiff_t step = lies_in_rows(matrix) ? matrix->column_stride : matrix->row_stride;
    return loops->by_rows && step == matrix->format->size ? loops : NULL;
}

bool can_stream(ptrdiff_t rows, const Matrix *b)
{
    return readers_of(b) && rows <= (lies_in_rows(b) ? STREAMED_BY_ROWS : STREAMED_BY_COLUMNS);
}

/* Packs any matrix, by first copying small pieces of it to float32. */
static int pack_in_pieces(const Matrix *matrix, Panels target)
{
    float(*copy)[PIECE] = scratch(SCRATCH_PIECE, PANEL * sizeof *copy);
    if (!copy)
        return STATUS_NO_MEMORY;
    const MatrixLoops *loops = &isa->matrix_loops[KIND_FLOAT32];
    const bool in_rows = lies_in_rows(matrix);
    const ptrdiff_t height = in_rows ? PANEL : PIECE, width = in_rows ? PIECE : PANEL;
    status_clear();
    for (ptrdiff_t i = 0; i < matrix->rows; i += height)
        for (ptrdiff_t j = 0; j < matrix->columns; j += width) {
            const Matrix piece = part_of(*matrix, i, height, j, width);
            View line = {piece.data, piece.format, 1, {in_rows ? piece.columns : piece.rows},
                         {in_rows ? piece.column_stride : piece.row_stride}};
            for (ptrdiff_t n = 0; n < (in_rows ? piece.rows : piece.columns); n++) {
                line.data = piece.data + n * (in_rows ? piece.row_stride : piece.column_stride);
                view_load_into(&line, 0, line.shape[0], copy[n]);
            }
            Panels place = target;
            place.values += i * target.row_stride + j / PANEL * target.panel_stride;
            (in_rows ? loops->pack_rows : loops->pack_columns)(
                (const char *)copy, sizeof *copy, piece.rows, piece.columns, place);
        }
    return status_read() & STATUS_OVERFLOW; /* float64 that does not fit float32 */
}

static int pack(const Matrix *matrix, Panels target)
{
    const MatrixLoops *loops = readers_of(matrix);
    if (!loops)
        return pack_in_pieces(matrix, target);
    if (lies_in_rows(matrix))
        loops->pack_rows(matrix->data, matrix->row_stride, matrix->rows, matrix->columns, target);
    else
        loops->pack_columns(matrix->data, matrix->column_stride, matrix->rows, matrix->columns,
                            target);
    return 0;
}

int multiply_packed(const Matrix *a, const Matrix *b, Sums c)
{
    float *wide_a = scratch(SCRATCH_A, sizeof(float[A_VALUES]));
    float *wide_b = scratch(SCRATCH_B, sizeof(float[B_VALUES]));
    if (!wide_a || !wide_b)
        return STATUS_NO_MEMORY;
    const ptrdiff_t depth = even_part(a->columns, DEPTH, LANES);
    const ptrdiff_t width = lies_in_rows(b) ? B_VALUES / (depth + 1) / PANEL * PANEL : PANEL;
    const Panels a_rows = {wide_a, round_up(depth, PANEL) + PADDING, PANEL};
    const Panels b_panels = {wide_b, PANEL, (depth + 1) * PANEL};
    int status = 0;
    for (ptrdiff_t p = 0; p < a->columns; p += depth) {
        const Matrix a_block = part_of(*a, 0, a->rows, p, depth);
        status |= pack(&a_block, a_rows);
        for (ptrdiff_t j = 0; j < b->columns; j += width) {
            const Matrix b_block = part_of(*b, p, depth, j, width);
            status |= pack(&b_block, b_panels);
            const Tile tile = {
                .a = wide_a, .b = (const char *)wide_b, .c = c.values + j,
                .a_stride = a_rows.row_stride, .c_stride = c.stride,
                .b_stride = b_panels.panel_stride * (ptrdiff_t)sizeof(float),
                .m = a->rows, .n = b_block.columns, .k = b_block.rows,
            };
            status_clear();
            isa->by_panels(&tile, p > 0);
            status |= status_read();
        }
    }
    return status;
}

/* Multiplies packed rows by `gain`, and fills them up with zeros. Fails if a value overflows. */
static bool prepare_rows(Panels packed, ptrdiff_t rows, ptrdiff_t columns, float gain)
{
    status_clear();
    for (float *row = packed.values; rows > 0; rows--, row += packed.row_stride) {
        for (ptrdiff_t j = 0; gain != 1 && j < columns; j++)
            row[j] *= gain;
        for (ptrdiff_t j = columns; j % PANEL; j++)
            row[j] = 0;
    }
    return !(status_read() & STATUS_OVERFLOW);
}

int multiply_streamed(const Matrix *a, const Matrix *b, Sums c)
{
    const bool in_rows = b->row_stride != b->format->size; /* whatever this part's shape */
    const MatrixLoops *loops = &isa->matrix_loops[b->format->kind];
    const ptrdiff_t depth = lesser(STREAMED_A_VALUES / a->rows / PANEL * PANEL, a->columns);
    const Panels a_rows = {scratch(SCRATCH_A, sizeof(float[A_VALUES])),
                           round_up(depth, PANEL) + PADDING, PANEL};
    if (!a_rows.values)
        return STATUS_NO_MEMORY;
    memset(c.values, 0, (size_t)(a->rows * c.stride) * sizeof(float));
    int status = 0;
    for (ptrdiff_t p = 0; p < a->columns; p += depth) {
        const Matrix a_block = part_of(*a, 0, a->rows, p, depth);
        status |= pack(&a_block, a_rows);
        if (!prepare_rows(a_rows, a_block.rows, a_block.columns, loops->gain))
            return multiply_packed(a, b, c);
        const Tile tile = {
            .a = a_rows.values, .b = b->data + p * b->row_stride, .c = c.values,
            .a_stride = a_rows.row_stride, .c_stride = c.stride,
            .b_stride = in_rows ? b->row_stride : b->column_stride,
            .m = a->rows, .n = b->columns, .k = a_block.columns,
        };
        status_clear();
        (in_rows ? loops->by_rows : loops->by_columns)(&tile);
        status |= status_read();
    }
    return status;
}
