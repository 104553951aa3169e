/* The inner loops that each instruction set provides. They are written once, in isa/loops. */
#ifndef AUTOCAST_ISA_H
#define AUTOCAST_ISA_H

#include "core/format.h"

enum {
    /* Two of the widest vectors. Where a loop is said to *overrun* a buffer, it reads or writes up
       to this many values past the end, and does not mind what they are. */
    SLACK = 32,
    STREAMED_ROWS = 6, /* the most that `by_rows` takes */
    MOST_DEPTH = 512,  /* the words in a packed row */
    /* The words from one packed row to the next. The slack keeps rows out of one cache set. */
    PACKED_STRIDE = MOST_DEPTH + 16
};

/* Rows of values that lie side by side, or else of one value in all places of each row. */
typedef struct {
    const char *data;
    Kind kind; /* float32 or a 16-bit one */
    ptrdiff_t stride; /* in bytes, from one row to the next */
    bool is_constant;
} Patch;

/* The ufuncs that have loops of our own, by their names. The tests come last. */
#define FOR_EACH_ARITHMETIC(X) X(add) X(subtract) X(multiply) X(divide) X(maximum) X(minimum)
#define FOR_EACH_BASIC(X) \
    FOR_EACH_ARITHMETIC(X) X(less) X(less_equal) X(equal) X(not_equal) X(isfinite) \
    X(greater_equal) X(greater)
#define LIST_BASIC(name) BASIC_##name,
typedef enum { NOT_BASIC, FOR_EACH_BASIC(LIST_BASIC) } Basic;

/* values[rows, length] = basic(a, b), which has NumPy's float32 bits. A test gives 32-bit
   masks, and none may be `greater` or `greater_equal`. `length` is at least a vector's, and the
   values may lie just where an operand does. */
typedef struct {
    Basic basic;
    Patch a, b;
    ptrdiff_t rows, length;
    float *values;
    ptrdiff_t stride; /* in values */
} Combination;

/* As one of NumPy's float32 inner loops. */
typedef void LoopFunction(char **operands, const ptrdiff_t *count, const ptrdiff_t *strides,
                          void *data);

/* Products */

/* c[m, n] += a[m, k] @ b[k, n]. Rows of `a` and `c` are contiguous, and `c` has whole panels. */
typedef struct {
    const float *a;
    const char *b;
    float *c;
    ptrdiff_t a_stride, c_stride; /* in values */
    ptrdiff_t b_stride;           /* in bytes, from one row, column or panel to the next */
    ptrdiff_t m, n, k;
} Tile;

/* Where a packed matrix goes, as *words* of 32 bits: the one at (i, j) to
   values[i * row_stride + j / panel * panel_stride + j % panel].
   The last panel is filled up with quiet NaN, on which no arithmetic raises a flag. */
typedef struct {
    float *values;
    ptrdiff_t row_stride, panel_stride;
} Panels;

/* Memory that will be packed next, and is fetched while a tile is multiplied. */
typedef struct {
    const char *start;
    ptrdiff_t runs, bytes, stride; /* of each run */
} Ahead;

typedef void TileKernel(const Tile *tile);
typedef void PackKernel(const char *source, ptrdiff_t stride, ptrdiff_t rows, ptrdiff_t columns,
                        Panels target);
/* `b` is in panels, and the rows of `a` are PACKED_STRIDE apart. Unless `adds`, `c` is set. */
typedef void PanelKernel(const Tile *tile, bool adds, Ahead ahead);

/* The loops that read a matrix of one kind whose rows, or columns, are contiguous. */
typedef struct {
    TileKernel *by_rows, *by_columns; /* read b / gain */
    PackKernel *pack_rows, *pack_columns;
} MatrixLoops;

/* The least and the greatest exponent, as float32 biases it, among values that are not zero. */
typedef struct {
    int least, most;
} Exponents;

/* A matrix of bfloat16 or float32 values, whose *lines* are contiguous. */
typedef struct {
    const char *data;
    Kind kind;
    ptrdiff_t lines, length, stride;
    bool pairs_across; /* whether a pair is from two lines, and not from within one */
    bool is_turned;    /* whether the lines become columns, and not rows */
} PairSource;

/* For a CPU that multiplies bfloat16 itself. A word is then two values that follow one another in
   the sum. Those instructions flush subnormals and raise no flags, so the caller must rule out
   both from the exponents. */
typedef struct {
    Exponents (*pack)(const PairSource *source, Panels target);
    PanelKernel *by_panels;
} PairLoops;

/* Decodes `count` groups, from group `first` on, and fetches what lies `ahead` of them. */
typedef void Decoder(const char *blocks, ptrdiff_t first, ptrdiff_t count, ptrdiff_t ahead,
                     float *values);

/* The loops of one block format. */
typedef struct {
    Decoder *decode;
    TileKernel *by_rows, *by_columns; /* for one row of `a` */
} BlockLoops;

enum { INTEGER_ROWS = 128, JUDGED_COLUMNS = 8, INTEGER_WORK_BYTES = 32 * 1024 };

/* For a CPU that multiplies 16-bit integers faster than floats. `b` is in blocks. `a` has at most
   INTEGER_ROWS, as the columns of panels that are whole groups deep, and is overwritten. It
   returns false if rounding `a` would show in the result. */
typedef struct {
    bool (*supported)(void);
    bool (*multiply)(const Tile *tile, BlockKind kind, bool along_sum, bool adds, void *work);
} IntegerLoops;

/* The functions of autocast.nn */

/* Each has a loop of x, and one of a gradient and x. They raise no flags. */
#define FOR_EACH_ACTIVATION(X) X(sigmoid) X(silu) X(gelu) X(gelu_by_tanh)
#define LIST_ACTIVATION(name) ACTIVATION_##name,
typedef enum { FOR_EACH_ACTIVATION(LIST_ACTIVATION) ACTIVATION_COUNT } Activation;

/* Float32 rows that follow one another. All these buffers are overrun. */
typedef struct {
    ptrdiff_t count, length;
    const float *x;
    const float *g; /* a result's gradient: a row for each row of x, or for some one value */
    const float *weight, *bias; /* one row each */
    const float *labels;        /* one place for each row */
    float epsilon;
    float *y;                     /* a row, or for some one value, for each row of x */
    float *of_weight, *of_bias;   /* one row each, to which their gradients are added */
} Rows;

/* Returns false where float32's range is not enough. */
typedef bool RowKernel(const Rows *rows);

typedef enum { NO_VALUES, ONE_VALUE, WHOLE_ROW } RowSize;

typedef struct {
    RowSize takes, gives; /* as `g`, and as `y` */
    bool has_labels, has_weights;
} RowUse;

/* X(name, the fields of its RowUse) */
#define FOR_EACH_ROW_KERNEL(X)                                \
    X(softmax, NO_VALUES, WHOLE_ROW)                          \
    X(softmax_gradient, WHOLE_ROW, WHOLE_ROW)                 \
    X(log_softmax, NO_VALUES, WHOLE_ROW)                      \
    X(log_softmax_gradient, WHOLE_ROW, WHOLE_ROW)             \
    X(logsumexp, NO_VALUES, ONE_VALUE)                        \
    X(logsumexp_gradient, ONE_VALUE, WHOLE_ROW)               \
    X(cross_entropy, NO_VALUES, ONE_VALUE, true)              \
    X(cross_entropy_gradient, ONE_VALUE, WHOLE_ROW, true)     \
    X(layer_norm, NO_VALUES, WHOLE_ROW, false, true)          \
    X(layer_norm_gradient, WHOLE_ROW, WHOLE_ROW, false, true) \
    X(rms_norm, NO_VALUES, WHOLE_ROW, false, true)            \
    X(rms_norm_gradient, WHOLE_ROW, WHOLE_ROW, false, true)
#define LIST_ROW_KERNEL(name, ...) ROWS_##name,
typedef enum { FOR_EACH_ROW_KERNEL(LIST_ROW_KERNEL) ROW_KERNEL_COUNT } RowFunction;

typedef struct {
    const char *name, *description;
    bool (*supported)(void); /* NULL in a build for another architecture */

    ptrdiff_t lanes, panel; /* the float32 values in a vector, and in two */
    ptrdiff_t tile_rows;    /* that are multiplied by a panel at once */
    ptrdiff_t depth;        /* the words of a sum that are packed at once, at most MOST_DEPTH */
    ptrdiff_t most_rows; /* the longest that a product's shortest side can be before BLAS wins */

    /* conversions.h */
    void (*widen)(const Format *format, const void *codes, ptrdiff_t count, float *values);
    /* Returns whether a value overflowed. */
    bool (*narrow)(const Format *format, const float *values, ptrdiff_t count, void *codes,
                   bool saturate);
    /* `choose_neighbours` of stochastic.h */
    void (*round_randomly)(const Format *format, const float *values, ptrdiff_t count,
                           float *chosen, uint64_t key, uint64_t position);

    /* elementwise.h */
    int (*combine)(const Combination *job); /* returns a status */
    void (*to_truths)(const float *masks, ptrdiff_t count, bool *truths);
    /* Gives the lower half of each code's entry, and returns the union of the entries' bits. */
    uint32_t (*look_up)(const uint32_t *table, const uint16_t *codes, ptrdiff_t count,
                        uint16_t *results);
    /* Of `count` words of 64 bits, the first of which is at `place`. */
    uint64_t (*checksum)(const char *bytes, ptrdiff_t count, uint64_t place);
    LoopFunction *choose; /* `np.where`, for a condition that is 0 or 1 */

    /* folds.h: each gives a result for each row. With `centres`, a sum is of the squared distances
       from them. Sums are grouped as NumPy groups them. */
    void (*sum)(Patch values, ptrdiff_t rows, ptrdiff_t length, const float *centres, float *sums);
    void (*extreme)(Basic basic, Patch values, ptrdiff_t rows, ptrdiff_t length, float *found);
    /* The dot product of two rows. */
    float (*dot)(Patch a, Patch b, ptrdiff_t length);
    /* The first place of a row's extreme, which is NaN if the row has that. */
    ptrdiff_t (*find)(Patch row, ptrdiff_t length, float extreme);

    /* packing.h, panels.h and streams.h */
    PanelKernel *by_panels;
    MatrixLoops matrix_loops[KIND_COUNT]; /* of the kinds in FOR_EACH_VECTOR_KIND */
    /* c = a @ b for `count` float32 matrices that follow one another. It overruns `b` and `c`. */
    void (*by_matrices)(const Tile *tile, ptrdiff_t count);
    const PairLoops *pairs; /* or NULL */

    /* blocks.h and integers.h */
    BlockLoops block_loops[BLOCK_KIND_COUNT];
    const IntegerLoops *integers; /* or NULL */

    /* activations.h and rows.h */
    LoopFunction *activations[ACTIVATION_COUNT][2];
    RowKernel *row_kernels[ROW_KERNEL_COUNT];
    /* In place, on one row, which they overrun. The first is a softmax, but 0 where all is -inf. */
    void (*attend)(float *scores, ptrdiff_t length);
    void (*attend_back)(const float *shares, float *gradient, ptrdiff_t length, float scale);
} InstructionSet;

/* The best first, and then NULL. */
extern const InstructionSet *const instruction_sets[];

/* The one in use. */
extern const InstructionSet *isa;

#endif
