/* Products of two strided matrices, on one thread. */
#ifndef AUTOCAST_MATRIX_H
#define AUTOCAST_MATRIX_H

#include "core/isa.h"

enum {
    PADDING = PANEL,   /* keeps the rows of a buffer out of one cache set */
    PACKED_ROWS = 258, /* the most rows that multiply_packed takes */
};

typedef struct {
    char *data;
    const Format *format;
    ptrdiff_t rows, columns, row_stride, column_stride;
} Matrix;

/* Float32 sums. Each row has room for whole panels. */
typedef struct {
    float *values;
    ptrdiff_t stride;
} Sums;

/* The length of even parts of `length`. It and `most` are multiples of `unit`. */
ALWAYS_INLINE ptrdiff_t even_part(ptrdiff_t length, ptrdiff_t most, ptrdiff_t unit)
{
    return round_up(divide_up(length, divide_up(length, most)), unit);
}

/* At most `rows` by `columns` values, from a corner on. */
ALWAYS_INLINE Matrix part_of(Matrix whole, ptrdiff_t row, ptrdiff_t rows, ptrdiff_t column,
                             ptrdiff_t columns)
{
    whole.data += row * whole.row_stride + column * whole.column_stride;
    whole.rows = lesser(rows, whole.rows - row);
    whole.columns = lesser(columns, whole.columns - column);
    return whole;
}

/* Whether the values of a row are closer together than those of a column. */
bool lies_in_rows(const Matrix *matrix);

/* Whether `multiply_streamed` can read `b`, and is the faster way for so many rows of `a`. */
bool can_stream(ptrdiff_t rows, const Matrix *b);

/* Each sets c = a @ b and returns a status. The order of a sum depends on which is used and on the
   length of the sum, but not on its place in `c`. */
int multiply_streamed(const Matrix *a, const Matrix *b, Sums c); /* reads `b` where it lies */
int multiply_packed(const Matrix *a, const Matrix *b, Sums c);   /* widens it, a block at a time */

#endif
