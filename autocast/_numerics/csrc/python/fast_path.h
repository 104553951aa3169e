/* Fast paths: the usual calls on Arrays and variables, done without running Python code.

   Which calls go where comes from the tables in Python, and what a fast path declines goes to the
   dispatcher there. test_fast_paths.py holds the two to the same answers. */
#ifndef AUTOCAST_FAST_PATH_H
#define AUTOCAST_FAST_PATH_H

#include "python/binding.h"

/* `count` positional arguments, and after them the values of `keywords`, which may be NULL. */
typedef struct {
    PyObject *const *args;
    Py_ssize_t count;
    PyObject *keywords;
} Call;

/* `detail` is what the fast path was made with: a ufunc, a function or a table. */
typedef PyObject *Handler(PyObject *detail, Call call);

#define FOR_EACH_HANDLER(X)                                                                     \
    X(ufunc) X(operator) X(reflected) X(in_place) X(power) X(where)         /* fast_ufuncs.c */ \
    X(einsum) X(contract)                                                 /* fast_products.c */ \
    X(total) X(mean) X(var) X(std) X(norm) X(position)                  /* fast_reductions.c */ \
    X(function) X(move) X(like) X(join) X(getitem) X(setitem) X(dtype)       /* fast_moves.c */ \
    X(plain) X(fused)                                                        /* fast_calls.c */ \
    X(astype) X(cast)                                                        /* fast_casts.c */ \
    X(select)                                                            /* fast_variables.c */ \
    X(class)                                                                  /* fast_path.c */
#define DECLARE_HANDLER(name) Handler fast_##name;
FOR_EACH_HANDLER(DECLARE_HANDLER)

/* fast_path.c */

extern PyTypeObject fast_path_type;

/* A new reference to the plain array that an object is, or holds as an Array, or NULL. Setting an
   Array's shape replaces that. */
static inline PyArrayObject *values_of(PyObject *object)
{
    PyObject *values =
        Py_IS_TYPE(object, known.array) ? load_slot(object, known.narrow) : Py_NewRef(object);
    if (values && !PyArray_CheckExact(values))
        Py_CLEAR(values);
    return (PyArrayObject *)values;
}

/* A new reference to the origin of an Array (see origins.py), or NULL. Even a read of the Array,
   in any thread, may replace that. */
static inline PyObject *origin_of(PyObject *array)
{
    PyObject *origin = load_slot(array, known.origin);
    if (origin == Py_None)
        Py_CLEAR(origin);
    return origin;
}

/* Whether an object is an Array that is no scalar and has no origin. */
static inline bool is_simple_array(PyObject *object)
{
    return Py_IS_TYPE(object, known.array) && SLOT(object, known.is_scalar) == Py_False &&
           slot_is(object, known.origin, Py_None);
}

/* A new reference to the values of an Array that is no scalar and has no origin, or NULL. */
static inline PyArrayObject *movable(PyObject *object)
{
    return is_simple_array(object) ? values_of(object) : NULL;
}

static inline bool is_sequence(PyObject *object)
{
    return PyList_CheckExact(object) || PyTuple_CheckExact(object);
}

static inline bool is_integer(PyObject *object)
{
    return object == Py_None || PyLong_Check(object);
}

/* Whether `test`, which must run no Python code, holds for every item of a list or a tuple. */
static inline bool all_items(PyObject *sequence, bool (*test)(PyObject *))
{
    bool holds = true;
    Py_BEGIN_CRITICAL_SECTION(sequence);
    for (Py_ssize_t i = 0; holds && i < PySequence_Fast_GET_SIZE(sequence); i++)
        holds = test(PySequence_Fast_GET_ITEM(sequence, i));
    Py_END_CRITICAL_SECTION();
    return holds;
}

static inline bool is_float32(PyObject *dtype)
{
    return dtype == (PyObject *)known.float32 || dtype == (PyObject *)&PyFloatArrType_Type;
}

/* Returns NotImplemented, or NULL if there has been an error. */
PyObject *decline(void);

/* Whether indexing with `key` runs no Python code, and so involves no variable. */
bool is_plain_key(PyObject *key);

typedef enum { OUT = 1, AXIS = 2, KEEPDIMS = 4, DDOF = 8, DTYPE = 16, WHERE = 32 } Option;

typedef struct {
    PyObject *out, *axis, *where; /* NULL where not given */
    PyArray_Descr *dtype; /* likewise */
    bool keepdims;
    ptrdiff_t ddof;
} Options;

/* Takes the keywords that are `allowed` (of dtypes, float32 and Formats), `out=None` and
   `where=True`. */
bool read_options(Call call, int allowed, Options *options);

/* fast_operands.c */

enum { MAX_OPERANDS = 4 };

typedef struct {
    PyObject *given;       /* borrowed */
    PyArrayObject *values; /* NULL for one of Python's numbers */
    PyObject *origin;      /* NULL if it has none; a plain array is the master's values */
    bool is_ours, is_variable, is_scalar;
    bool is_quantized; /* and then `values` are its blocks */
    Format format;     /* of those */
    double number;
    float rounded;
} Operand;

typedef struct {
    int count;
    Operand each[MAX_OPERANDS];
    PyArray_Descr *scope; /* as `narrow_scope` gives it */
    PyArray_Descr *dtype; /* that they promote to */
    bool has_plain, is_widened;
    Py_ssize_t steps, held; /* of the result's origin; `steps` is 0 if it is to have none */
} Operands;

/* Fills in `views`, which last until `release_operands`. That is due even if this fails. */
bool read_operands(Operands *operands, PyObject *const *inputs, int count, Role role, View *views);
void release_operands(Operands *operands);

/* Whether a product may round its plain operand to bfloat16, as products.py has it. */
static inline bool may_round(const Operands *operands, PyArray_Descr *dtype)
{
    return operands->scope && format_of(dtype)->kind == KIND_BFLOAT16;
}

bool are_single_values(const Operands *operands, const View *views);

/* Takes over a new `result`, and gives it the origin getattr(owner, name)(*operands, **options),
   if `settle_origins` has asked for one. An `owner` of None stands for NumPy. */
PyObject *with_origin(PyObject *result, const Operands *operands, PyObject *owner, PyObject *name,
                      PyObject *options);

/* Each of these returns false if the operation needs Python's rules. */

/* Puts masters in place of casts if the result is widened, or else plans the result's origin. */
bool settle_origins(Operands *operands, View *views, bool is_reduction);
/* Whether no number would change, as in numbers.py. They are bounds, or the choices of `where`. */
bool numbers_round_safely(const Operands *operands, const View *views, bool are_bounds);
/* Rounds the numbers of a comparison, and sees that it or a predicate is exact in float32. */
bool prepare_test(Operands *operands, Role role, View *views);

/* fast_moves.c */

enum { MAX_ARGUMENTS = 8 };

/* Takes over `result`, which may be NULL, and makes Arrays of what is narrow in it. */
PyObject *wrapped(PyObject *result);

/* fast_reductions.c */

PyObject *reduce(PyObject *ufunc, Statistic statistic, PyObject *input, const Options *options);

/* fast_variables.c */

/* New references to the cast that a variable, or a view of one, would be read as, and its origin.
   NULL, perhaps with an error, if there is none in the cache or the read would have to do more. */
PyArrayObject *cached_cast(PyObject *object, PyArray_Descr *scope, PyObject **origin);

/* A new reference to the QuantizedArray that a variable, or the one that a view is of, would be
   read as. None if the scope leaves it alone, and NULL if the cache does not say. */
PyObject *cached_quantized(PyObject *object);

/* Arranges a view of a variable's values as `object` has them, if that takes only a transpose. */
bool arrange_as(PyObject *object, View *view);

#endif
