/* The inner loops that each instruction set provides. */
#ifndef AUTOCAST_ISA_H
#define AUTOCAST_ISA_H

#include "core/format.h"

enum {
    LANES = 8,         /* float32 values in a vector */
    PANEL = 2 * LANES, /* columns that the product kernels take together */
    MOST_ROWS = 6      /* and rows, whose sums then take 12 of 16 vector registers */
};

/* c[m, n] += a[m, k] @ b[k, n]. Rows of `a` and `c` are contiguous, and `c` has whole panels. */
typedef struct {
    const float *a;
    const char *b;
    float *c;
    ptrdiff_t a_stride, c_stride; /* in values */
    ptrdiff_t b_stride;           /* in bytes, from one row, column or panel to the next */
    ptrdiff_t m, n, k;
} Tile;

/* Where a widened matrix goes: the value at (i, j) to
   values[i * row_stride + j / PANEL * panel_stride + j % PANEL].
   The last panel is filled up with quiet NaN, on which no arithmetic raises a flag. */
typedef struct {
    float *values;
    ptrdiff_t row_stride, panel_stride;
} Panels;

/* The ufuncs that cost less than widening their operands into a buffer, by their names. */
#define FOR_EACH_BASIC(X) X(add) X(subtract) X(multiply) X(divide) X(maximum) X(minimum)
#define LIST_BASIC(name) BASIC_##name,
typedef enum { NOT_BASIC, FOR_EACH_BASIC(LIST_BASIC) } Basic;

typedef void (*TileKernel)(const Tile *tile);
typedef void (*PackKernel)(const char *source, ptrdiff_t stride, ptrdiff_t rows, ptrdiff_t columns,
                           Panels target);

/* The loops that read a matrix of one kind whose rows, or columns, are contiguous. */
typedef struct {
    TileKernel by_rows, by_columns; /* read b / gain; the first takes at most MOST_ROWS */
    PackKernel pack_rows, pack_columns;
    float gain;
} MatrixLoops;

typedef struct {
    const char *name;
    bool (*supported)(void);
    /* The longest that a product's shortest side can be before BLAS is faster. */
    ptrdiff_t (*most_rows)(void);
    void (*widen)(const Format *format, const void *codes, ptrdiff_t count, float *values);
    /* Returns whether a value overflowed. */
    bool (*narrow)(const Format *format, const float *values, ptrdiff_t count, void *codes,
                   bool saturate);
    /* Optional: NumPy's float32 results for whole vectors of 16-bit codes. Returns a status. */
    int (*combine)(Basic basic, Kind kind, const char *a, const char *b, ptrdiff_t count,
                   float *values);
    /* `choose_neighbours` of stochastic.h */
    void (*round_randomly)(const Format *format, const float *values, ptrdiff_t count,
                           float *chosen, uint64_t key, uint64_t position);
    /* `b` is in float32 panels of contiguous rows. Unless `adds`, `c` is overwritten. */
    void (*by_panels)(const Tile *tile, bool adds);
    MatrixLoops matrix_loops[KIND_COUNT]; /* only float32's are required */
} InstructionSet;

extern const InstructionSet isa_portable;
#if defined(__x86_64__)
extern const InstructionSet isa_avx2;
#elif defined(__aarch64__)
extern const InstructionSet isa_neon;
#endif

/* The one in use. */
extern const InstructionSet *isa;

#endif
