/* The kernels. None touches Python, each returns a status (see status.h), and how each splits
   its work depends on the shapes alone, so any number of threads gives the same bits. */
#ifndef AUTOCAST_KERNELS_H
#define AUTOCAST_KERNELS_H

#include "core/isa.h"
#include "core/view.h"

enum {
    MAX_INPUTS = 3,
    TASK_VALUES = 16 * BLOCK,     /* the share of a pass over memory that a thread takes at once */
    PARALLEL_VALUES = 64 * BLOCK  /* below this, one thread is done before another has started */
};

/* One of NumPy's own float32 inner loops. */
typedef struct {
    void (*function)(char **operands, const ptrdiff_t *count, const ptrdiff_t *strides, void *data);
    void *data;
    Basic basic;
} Loop;

/* `np.where`, for a condition that is 0 or 1. */
extern const Loop choice_loop;

/* Views of one shape, which share no memory unless they are the same view. */
typedef struct {
    Loop loop;
    int input_count;
    View views[MAX_INPUTS + 1]; /* the inputs, and then the output */
    bool saturate;              /* for convert */
} Elementwise;

/* output = input, rounded once. The output is contiguous, and narrow or float32. */
int convert_run(Elementwise *job);

/* output = loop(inputs) */
int elementwise_run(Elementwise *job);

/* Several loops in a row on each block, so that only inputs and outputs travel to memory. Values
   are float32, or booleans as 0 and 1, and are numbered: the inputs, then each step's result. */
enum { MAX_VALUES = 64, MAX_VIEWS = 32 };

typedef struct {
    Loop loop;
    bool gives_booleans;
    int input_count, inputs[MAX_INPUTS];
} Step;

typedef struct {
    int input_count, output_count, step_count;
    View views[MAX_VIEWS];  /* the inputs, and then the outputs: contiguous, narrow or float32 */
    int outputs[MAX_VIEWS]; /* the number of the value that each gets */
    Step steps[MAX_VALUES];
} Formula;

int formula_run(Formula *job);

/* output = input, rounded up or down at random. The output is narrow, and in C order. */
typedef struct {
    View input, output;
    uint64_t key;
    bool saturate;
} Stochastic;

int stochastic_run(Stochastic *job);

/* Folds the middle axis of `input`, seen as [outer, length, inner], into [outer, inner]. */
typedef enum { TOTAL, MEAN, VARIANCE, DEVIATION } Statistic; /* all but the first fold by adding */

typedef struct {
    Loop loop;
    float initial; /* the first operand of every fold */
    Statistic statistic;
    ptrdiff_t ddof; /* less than `length` */
    /* A sum down a longer column than this goes in stages, whose totals are added in float64, so
       that its error does not grow with its length. */
    ptrdiff_t long_column;
    View input, output;
    ptrdiff_t outer, length, inner;
} Reduction;

int reduction_run(Reduction *job);

/* c[..., m, n] = a[..., m, k] @ b[..., k, n], with the same leading axes in all three. No operand
   is widened as a whole. If one has very few rows or columns, it should be `a`. */
int product_run(const View *a, const View *b, const View *c);

/* Whether that beats widening the operands for BLAS, and rounding its result. */
bool product_is_faster(ptrdiff_t m, ptrdiff_t n, ptrdiff_t k);

#endif
