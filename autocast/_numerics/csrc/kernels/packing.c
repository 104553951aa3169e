/* Packs a block of any matrix. One that the loops cannot read is first copied, in pieces. */
#include <stdlib.h>

#include "kernels/matrix.h"
#include "core/scratch.h"
#include "core/status.h"

enum { LINES = 2 * SLACK, PIECE = 256 }; /* of a piece, which is whole panels even in pairs */

bool lies_in_rows(const Matrix *m)
{
    return m->columns > 1 && (m->rows == 1 || labs(m->column_stride) <= labs(m->row_stride));
}

bool is_readable(const Matrix *m)
{
    const ptrdiff_t step = lies_in_rows(m) ? m->column_stride : m->row_stride;
    return !m->whole && size_of(m->format->kind) && step == m->format->size;
}

static void pack_readable(const Matrix *m, bool in_rows, Packing packing, Panels target,
                          Exponents *seen)
{
    const ptrdiff_t stride = in_rows ? m->row_stride : m->column_stride;
    if (packing == SINGLY) {
        const MatrixLoops *loops = &isa->matrix_loops[m->format->kind];
        (in_rows ? loops->pack_rows : loops->pack_columns)(m->data, stride, m->rows, m->columns,
                                                           target);
        return;
    }
    const PairSource source = {
        m->data, m->format->kind, in_rows ? m->rows : m->columns, in_rows ? m->columns : m->rows,
        stride, .pairs_across = in_rows == (packing == PAIRS_DOWN), .is_turned = !in_rows,
    };
    const Exponents own = isa->pairs->pack(&source, target);
    *seen = (Exponents){(int)lesser(seen->least, own.least), (int)greater(seen->most, own.most)};
}

/* Copies a piece's rows, or its columns, to lines of `copy` that are `stride` bytes apart. */
static void copy_lines(const Matrix *m, bool in_rows, bool widens, char *copy, ptrdiff_t stride)
{
    const ptrdiff_t lines = in_rows ? m->rows : m->columns, length = in_rows ? m->columns : m->rows;
    View across = {m->data, m->format, 1, {lines}, {in_rows ? m->row_stride : m->column_stride}};
    View along = {m->data, m->format, 1, {length}, {in_rows ? m->column_stride : m->row_stride}};
    if (m->whole) {
        across = in_rows ? m->whole->rows : m->whole->columns;
        along = in_rows ? m->whole->columns : m->whole->rows;
        across.data = m->data;
    }
    const ptrdiff_t first = in_rows ? m->first_row : m->first_column;
    const ptrdiff_t start = in_rows ? m->first_column : m->first_row;
    const int last = across.ndim - 1;
    for (ptrdiff_t i = 0, left = 0; i < lines; i++, left--, copy += stride) {
        if (left == 0) { /* the lines that follow along the innermost axis need no search */
            along.data = view_at(&across, first + i);
            left = across.shape[last] - (first + i) % across.shape[last];
        } else {
            along.data += across.strides[last];
        }
        if (widens)
            view_load_into(&along, start, length, (float *)copy);
        else
            view_gather(&along, start, length, copy);
    }
}

int pack(const Matrix *matrix, Packing packing, Panels target, Exponents *seen)
{
    const bool in_rows = lies_in_rows(matrix), widens = !size_of(matrix->format->kind);
    if (is_readable(matrix))
        return pack_readable(matrix, in_rows, packing, target, seen), 0;
    char *copy = scratch(SCRATCH_PIECE, sizeof(float[LINES][PIECE]));
    if (!copy)
        return STATUS_NO_MEMORY;
    const Format *format = widens ? &format_float32 : matrix->format;
    const ptrdiff_t height = in_rows ? LINES : PIECE, width = in_rows ? PIECE : LINES;
    const ptrdiff_t stride = PIECE * format->size;
    vector_status_clear();
    for (ptrdiff_t i = 0; i < matrix->rows; i += height)
        for (ptrdiff_t j = 0; j < matrix->columns; j += width) {
            const Matrix piece = part_of(*matrix, i, height, j, width);
            copy_lines(&piece, in_rows, widens, copy, stride);
            const Matrix copied = {copy, format, piece.rows, piece.columns, stride, stride};
            Panels place = target;
            place.values += (packing == PAIRS_DOWN ? i / 2 : i) * target.row_stride +
                            (packing == PAIRS_ALONG ? j / 2 : j) / isa->panel * target.panel_stride;
            pack_readable(&copied, in_rows, packing, place, seen);
        }
    return vector_status_read() & STATUS_OVERFLOW; /* float64 that does not fit float32 */
}
