/* Fast paths: the usual calls on Arrays and variables, done without running Python code.

   Which calls go where comes from the tables in Python, and what a fast path declines, wrong calls
   included, goes to the general path there. test_fast_paths.py holds the two to the same answers. */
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

#define FOR_EACH_HANDLER(X)                                                                      \
    X(ufunc) X(operator) X(reflected) X(dot) X(where) /* fast_ufuncs.c */                    \
    X(total) X(mean) X(var) X(std)                    /* fast_reductions.c */                \
    X(function) X(move) X(join) X(getitem) X(setitem) /* fast_moves.c */                     \
    X(astype) X(cast)                                 /* fast_casts.c */                     \
    X(select)                                         /* fast_variables.c */
#define DECLARE_HANDLER(name) Handler fast_##name;
FOR_EACH_HANDLER(DECLARE_HANDLER)

/* fast_path.c */

extern PyTypeObject fast_path_type;

static inline bool is_array(PyObject *object)
{
    return Py_IS_TYPE(object, known.array) || PyArray_CheckExact(object);
}

static inline bool is_float32(PyObject *dtype)
{
    return dtype == (PyObject *)known.float32 || dtype == (PyObject *)&PyFloatArrType_Type;
}

/* Forgets any error: the general path meets the same fault, and reports it. */
PyObject *decline(void);

typedef enum { OUT = 1, AXIS = 2, KEEPDIMS = 4, DDOF = 8, DTYPE = 16 } Option;

typedef struct {
    PyObject *out, *axis; /* NULL where not given */
    bool keepdims, in_float32;
    ptrdiff_t ddof;
} Options;

/* Takes the keywords that are `allowed` (of dtypes, only float32), `out=None` and `where=True`. */
bool read_options(Call call, int allowed, Options *options);

/* fast_operands.c */

typedef struct {
    int count;
    double python_numbers[MAX_INPUTS];
    float numbers[MAX_INPUTS];
    PyObject *owned[MAX_INPUTS];
    PyArray_Descr *narrow; /* the dtype that the narrow operands promote to */
    PyArray_Descr *dtype;  /* and that all do */
} Operands;

/* Fills in `views`, which last until `release_operands`. That is due even if this fails. */
bool read_operands(Operands *operands, PyObject *const *inputs, int count, Role role, View *views);
void release_operands(Operands *operands);

/* fast_reductions.c */

PyObject *reduce(PyObject *ufunc, Statistic statistic, PyObject *input, const Options *options);

/* fast_variables.c */

/* A new reference to the cast that a variable, or a view of one, would be read as. NULL, perhaps
   with an error, if there is none in the cache or the read would have to do more. */
PyObject *cached_cast(PyObject *object);

#endif
