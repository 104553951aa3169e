/* Products of two strided matrices, on one thread. */
#ifndef AUTOCAST_MATRIX_H
#define AUTOCAST_MATRIX_H

#include "kernels/kernels.h"

enum {
    PACKED_ROWS = 264, /* the most rows of `a` that are packed at once */
    /* With more rows in `a`, a value of `b` is used often enough to be packed. */
    STREAMED_BY_COLUMNS = 9,
    A_WORDS = PACKED_ROWS * PACKED_STRIDE, /* of SCRATCH_A */
    B_WORDS = 32 * 1024 /* of SCRATCH_B, so that a block of each stays in the second-level cache */
};

/* If its rows or its columns are several axes, as those of windows are, it is a part of the
   Factor `whole`, and its strides are those of the innermost axes. */
typedef struct {
    char *data;
    const Format *format;
    ptrdiff_t rows, columns, row_stride, column_stride;
    const Factor *whole;
    ptrdiff_t first_row, first_column;
} Matrix;

/* Float32 sums. Each row has room for whole panels. A product sets them, unless it `adds`. */
typedef struct {
    float *values;
    ptrdiff_t stride;
    bool adds;
    bool may_round; /* as for `product_run` */
} Sums;

/* The stride of Sums with this many columns. It keeps the rows out of one cache set. */
ALWAYS_INLINE ptrdiff_t stride_for(ptrdiff_t columns) { return round_up(columns, SLACK) + 16; }

/* The length of even parts of `length`. It and `most` are multiples of `unit`. */
ALWAYS_INLINE ptrdiff_t even_part(ptrdiff_t length, ptrdiff_t most, ptrdiff_t unit)
{
    return round_up(length <= most ? length : divide_up(length, divide_up(length, most)), unit);
}

/* At most `rows` by `columns` values, from a corner on. */
ALWAYS_INLINE Matrix part_of(Matrix m, ptrdiff_t row, ptrdiff_t rows, ptrdiff_t column,
                             ptrdiff_t columns)
{
    if (m.whole)
        m.first_row += row, m.first_column += column;
    else
        m.data += row * m.row_stride + column * m.column_stride;
    m.rows = lesser(rows, m.rows - row);
    m.columns = lesser(columns, m.columns - column);
    return m;
}

/* The Matrix must have no `whole`. */
ALWAYS_INLINE Matrix transposed(Matrix m)
{
    return (Matrix){m.data, m.format, m.columns, m.rows, m.column_stride, m.row_stride};
}

/* The same for any Matrix, which may need `whole` for as long as it is used. */
ALWAYS_INLINE Matrix transposed_part(Matrix m, Factor *whole)
{
    Matrix turned = transposed(m);
    if (m.whole) {
        *whole = (Factor){m.whole->batch, m.whole->columns, m.whole->rows};
        turned.whole = whole, turned.first_row = m.first_column, turned.first_column = m.first_row;
    }
    return turned;
}

/* packing.c */

/* Whether the values of a row are closer together than those of a column. */
bool lies_in_rows(const Matrix *matrix);

/* Whether the loops can read a matrix where it lies. */
bool is_readable(const Matrix *matrix);

/* How a matrix is packed: in float32, or in pairs along its rows or down its columns. */
typedef enum { SINGLY, PAIRS_ALONG, PAIRS_DOWN } Packing;

/* Returns a status. For pairs, it widens *seen to hold the values' exponents. */
int pack(const Matrix *matrix, Packing packing, Panels target, Exponents *seen);

/* matrix.c */

/* Whether `multiply_streamed` can read `b`, and is the faster way for so many rows of `a`. */
bool can_stream(ptrdiff_t rows, const Matrix *b);

/* Each does c = a @ b and returns a status. */
typedef int Multiplier(const Matrix *a, const Matrix *b, Sums c);
Multiplier multiply_streamed; /* reads `b` where it lies */
Multiplier multiply_packed;   /* packs it, a block at a time */
Multiplier multiply;          /* chooses between those */

int round_into(const Matrix *c, Sums sums);

/* block_products.c */

/* Whether blocks run along its rows or its columns, each of which is one axis. */
bool lies_in_blocks(const Matrix *matrix);
ALWAYS_INLINE bool blocks_run_down(const Matrix *matrix) { return matrix->row_stride == 1; }
bool can_use_integers(const Matrix *b, const Format *result);

/* These need a `b` that starts at a block, and Sums that have room for whole ones. */
Multiplier stream_blocks;     /* for as few rows as `multiply_streamed` takes */
Multiplier multiply_integers; /* for at most INTEGER_ROWS */

/* lookahead.c */

/* Notes that `b` has been streamed, and has idle workers fetch what is likely to follow. */
void look_ahead(const Matrix *b);

#endif
