/* Strided arrays, read and written as float32 one block at a time. */
#ifndef AUTOCAST_VIEW_H
#define AUTOCAST_VIEW_H

#include "core/isa.h"

enum {
    MAX_DIMS = 12,
    BLOCK = 1024 /* values: the blocks of one operation fit the first-level cache together */
};

/* Aligned values in native byte order. Positions count them in C order. */
typedef struct {
    char *data;
    const Format *format;
    int ndim;
    ptrdiff_t shape[MAX_DIMS], strides[MAX_DIMS];
} View;

ptrdiff_t view_size(const View *view);

/* Describes the same values in as few axes as possible, and at least one. */
void view_simplify(View *view);

/* Makes axis order[i] the i-th. */
void view_permute(View *view, const int *order);

/* The address of `count` values from `start` if they lie side by side, else NULL. */
char *view_run(const View *view, ptrdiff_t start, ptrdiff_t count);

/* Describes `rows` rows of `length` values from `start`, if loops can read them where they lie. */
bool view_patch(const View *view, ptrdiff_t start, ptrdiff_t rows, ptrdiff_t length, Patch *patch);

/* The address of a position. */
char *view_at(const View *view, ptrdiff_t position);

/* Copies any number of values, unconverted, to where they lie side by side. */
void view_gather(const View *view, ptrdiff_t start, ptrdiff_t count, void *packed);

/* The other way. */
void view_scatter(const View *view, ptrdiff_t start, ptrdiff_t count, const void *packed);

/* Up to BLOCK values as float32, in `buffer` or in place. With `to_odd`, float64 values are
   rounded so that narrowing them next amounts to a single rounding. */
const float *view_load(const View *view, ptrdiff_t start, ptrdiff_t count, float *buffer,
                       bool to_odd);

/* Whether a simplified view has one value in all its places. */
ALWAYS_INLINE bool is_constant(const View *view) { return view->ndim == 1 && !view->strides[0]; }

/* As `view_load`, of a single value if the view is constant. Adds any overflow to *status. */
const float *view_operand(const View *view, ptrdiff_t start, ptrdiff_t count, float *buffer,
                          int *status);

/* Any number of values, always into `values`. No other function here reads blocks. */
void view_load_into(const View *view, ptrdiff_t start, ptrdiff_t count, float *values);

/* Writes any number of values and returns a status. A narrow view takes float32 values and rounds
   them; any other takes values of its own format. */
int view_store(const View *view, ptrdiff_t start, ptrdiff_t count, const void *values,
               bool saturate);

#endif
