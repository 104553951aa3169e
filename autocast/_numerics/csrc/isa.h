/* The inner loops that each instruction set provides. */
#ifndef AUTOCAST_ISA_H
#define AUTOCAST_ISA_H

#include "format.h"

/* c[m, n] += a[m, k] @ b[k, n]. The rows of `a` and `c` are contiguous. */
typedef struct {
    const float *a;
    const char *b;
    float *c;
    ptrdiff_t a_stride, c_stride; /* in values */
    ptrdiff_t b_stride;           /* in bytes, from one contiguous row or column to the next */
    ptrdiff_t m, n, k;
} Tile;

typedef void (*TileKernel)(const Tile *tile);

typedef struct {
    const char *name;
    bool (*supported)(void);
    void (*widen)(const Format *format, const void *codes, ptrdiff_t count, float *values);
    /* Returns whether a value overflowed. */
    bool (*narrow)(const Format *format, const float *values, ptrdiff_t count, void *codes,
                   bool saturate);
    /* `choose_neighbours` of stochastic.h */
    void (*chance)(const Format *format, const float *values, ptrdiff_t count, float *chosen,
                   uint64_t key, uint64_t position);
    /* By the kind of `b`, whose rows or columns are contiguous. Only float32 is required. */
    TileKernel by_rows[KIND_COUNT], by_columns[KIND_COUNT];
} InstructionSet;

extern const InstructionSet isa_portable;
#if defined(__x86_64__)
extern const InstructionSet isa_avx2;
#endif

/* The one in use. */
extern const InstructionSet *isa;

#endif
