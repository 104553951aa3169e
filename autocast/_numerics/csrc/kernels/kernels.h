/* The kernels. None touches Python, each returns a status (see status.h), and how each splits
   its work depends on the shapes alone, so any number of threads gives the same bits. */
#ifndef AUTOCAST_KERNELS_H
#define AUTOCAST_KERNELS_H

#include "core/isa.h"
#include "core/view.h"

enum {
    MAX_INPUTS = 3,
    TASK_VALUES = 16 * BLOCK,     /* the share of a pass over memory that a thread takes at once */
    PARALLEL_VALUES = 32 * BLOCK  /* below this, one thread is done before another has started */
};

/* One of NumPy's own float32 inner loops. */
typedef struct {
    LoopFunction *function;
    void *data;
    Basic basic; /* that it equals; a loop of one operand takes that twice */
} Loop;

/* Views of one shape, which share no memory unless they are the same view. */
typedef struct {
    Loop loop;
    int input_count;
    View views[MAX_INPUTS + 1]; /* the inputs, and then the output */
    bool saturate;              /* for convert */
    const uint32_t *table;      /* for look_up */
    bool is_masked;             /* whether the last input is `where`, for a 16-bit output */
    ptrdiff_t row, share;       /* the kernels' own: the shortest last axis, and a task's values */
} Elementwise;

/* kept = np.where(mask, values, otherwise). `step` is in bytes, and 0 for a single value. */
static inline void keep_where(const float *mask, const float *values, ptrdiff_t step,
                              float otherwise, ptrdiff_t count, float *kept)
{
    char *operands[] = {(char *)mask, (char *)values, (char *)&otherwise, (char *)kept};
    isa->choose(operands, &count, (ptrdiff_t[]){sizeof(float), step, 0, sizeof(float)}, NULL);
}

/* output = input, rounded once. The output is contiguous, and narrow or float32. */
int convert_run(Elementwise *job);

/* output = loop(inputs) */
int elementwise_run(Elementwise *job);

/* A function of one 16-bit value has few enough results to list. An entry of its table has the
   result's code, and above that its status. */
enum { TABLE_ENTRIES = 1 << 16 };

/* Fills the table of loop(x), or of loop(x, *other). */
void tabulate(Loop loop, const float *other, const Format *format, uint32_t *table);

/* output = table[input] */
int look_up_run(Elementwise *job);

uint64_t checksum_run(const char *bytes, ptrdiff_t count);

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
typedef enum {
    TOTAL,
    MEAN, /* these four fold by adding */
    VARIANCE,
    DEVIATION,
    NORM,
    POSITION /* of a maximum or a minimum, where `inner` is 1 */
} Statistic;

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

/* Rows of blocks that follow one another, and a float32 matrix of their values. */
typedef struct {
    BlockKind kind;
    char *blocks;
    View values; /* contiguous, for decoding */
} BlockCoding;

/* As `Squares` of blocks.py. */
typedef struct {
    double total, lost;
} Squares;

void encoders_init(void);
bool can_encode(BlockKind kind);
int encode_blocks_run(const BlockCoding *job, Squares *squares);
int decode_blocks_run(const BlockCoding *job);

/* A batch of matrices. Each View has the axes of one group, and the address of the first value. */
typedef struct {
    View batch, rows, columns;
} Factor;

/* c = a @ b. No operand is widened or copied as a whole. If one has very few rows or columns, it
   should be `a`, and if one is in blocks, `b`. The rows of `c` are one axis, and so are its
   columns. With `may_round`, a float32 operand may be rounded to bfloat16 for a CPU that multiplies
   those. */
int product_run(const Factor *a, const Factor *b, const Factor *c, bool may_round);

/* Whether that beats widening the operands for BLAS, and rounding its result. */
bool product_is_faster(ptrdiff_t m, ptrdiff_t n, ptrdiff_t k);

/* A RowKernel on the rows of `x`. A View that it does not use has no data. */
typedef struct {
    RowFunction function;
    ptrdiff_t count, length;
    View x, g, weight, bias, labels, y;
    View mask; /* of x's shape. Where it is false, x counts as -inf. */
    float epsilon;
    float *sums; /* NULL, or for each task two rows: its part of the weight's and bias's gradient */
} RowWork;

extern const RowUse row_uses[ROW_KERNEL_COUNT];

ALWAYS_INLINE ptrdiff_t values_in(RowSize size, ptrdiff_t length)
{
    return size == WHOLE_ROW ? length : size == ONE_VALUE;
}

ptrdiff_t rows_tasks(const RowWork *job);
int rows_run(RowWork *job);

/* Each View is [batch, heads, places, features], or for a bias or a mask [batch, heads, queries,
   keys]. Consecutive heads of the queries share one of the keys and values. */
enum { MAX_MASKS = 3 };

typedef struct {
    View query, key, value, bias, masks[MAX_MASKS]; /* a bias with no data is none */
    int mask_count;
    float scale;
    ptrdiff_t before, after; /* how far from its own place a query sees */
    View result;             /* or, for the gradient, that of the result */
    View of_query, of_key, of_value;
} Attention;

int attention_run(const Attention *job);
int attention_gradient_run(const Attention *job);

#endif
