/* The kernels. None touches Python, each returns a status (see status.h), and how each splits
   its work depends on the shapes alone, so any number of threads gives the same bits. */
#ifndef AUTOCAST_KERNELS_H
#define AUTOCAST_KERNELS_H

#include "view.h"

enum {
    MAX_INPUTS = 3,
    TASK_VALUES = 16 * BLOCK,     /* the share of a pass over memory that a thread takes at once */
    PARALLEL_VALUES = 64 * BLOCK, /* below this, one thread is done before another has started */
    THIN_ROWS = 64                /* above this, widening for BLAS is the faster way */
};

/* One of NumPy's own float32 inner loops. */
typedef struct {
    void (*function)(char **operands, const ptrdiff_t *count, const ptrdiff_t *strides, void *data);
    void *data;
} Loop;

/* Views of one shape, which share no memory unless they are the same view. */
typedef struct {
    Loop loop;
    int input_count;
    View inputs[MAX_INPUTS], output;
    bool saturate; /* for convert */
} Elementwise;

/* output = inputs[0], rounded once. The output is contiguous, and narrow or float32. */
int convert_run(Elementwise *job);

/* output = loop(inputs) */
int elementwise_run(Elementwise *job);

/* output = input, rounded up or down by chance. The output is narrow, and in C order. */
typedef struct {
    View input, output;
    uint64_t key;
    bool saturate;
} Stochastic;

int stochastic_run(Stochastic *job);

/* Folds the middle axis of `input`, seen as [outer, length, inner], into [outer, inner]. */
typedef struct {
    Loop loop;
    float initial; /* the first operand of every fold */
    bool mean;
    View input, output;
    ptrdiff_t outer, length, inner;
} Reduction;

int reduction_run(Reduction *job);

/* c[..., m, n] = a[..., m, k] @ b[..., k, n], with m <= THIN_ROWS and the same leading axes in all
   three. Each value of `b` is read once, and never widened as a whole. */
int product_run(const View *a, const View *b, const View *c);

#endif
