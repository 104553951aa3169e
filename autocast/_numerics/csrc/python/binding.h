/* What the files that talk to Python and NumPy share.

   A function that returns an object may decline, by returning NotImplemented with nothing changed.
   The caller then takes the general path in Python, which also words every error.

   None of this needs the GIL. Static data is written only while autocast is imported, and a
   reference is borrowed only from what no other thread can change. */
#ifndef AUTOCAST_BINDING_H
#define AUTOCAST_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL autocast_array_api
#define PY_UFUNC_UNIQUE_SYMBOL autocast_ufunc_api
#ifndef BINDING_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#define NO_IMPORT_UFUNC
#endif
#include <numpy/arrayobject.h>
#include <numpy/ufuncobject.h>

#include "kernels/kernels.h"

#if PY_VERSION_HEX < 0x030D0000 /* These came with the builds that have no GIL. */
#define Py_BEGIN_CRITICAL_SECTION(object) {
#define Py_END_CRITICAL_SECTION() }
static inline int PyDict_GetItemRef(PyObject *dict, PyObject *key, PyObject **value)
{
    *value = Py_XNewRef(PyDict_GetItemWithError(dict, key));
    return *value ? 1 : PyErr_Occurred() ? -1 : 0;
}
#endif

/* Evaluates `call` into `status`, without the GIL if there are enough `values` to be worth it. */
#define RUN_KERNEL(status, values, call)                                         \
    do {                                                                         \
        PyThreadState *saved = (values) >= TASK_VALUES ? PyEval_SaveThread() : NULL; \
        (status) = (call);                                                       \
        if (saved)                                                               \
            PyEval_RestoreThread(saved);                                         \
    } while (0)

/* What a kernel returns, and how. */
typedef struct {
    PyArray_Descr *dtype; /* borrowed */
    bool wraps;           /* whether a narrow result is an Array, and not plain */
    const char *name;     /* of the operation, for np.errstate's messages */
    bool may_round;       /* as for `product_run` */
} Result;

/* arrays.c */

PyObject *register_format(PyObject *module, PyObject *args);
const Format *format_of(PyArray_Descr *dtype); /* NULL if the kernels do not read it */
bool is_result(PyArray_Descr *dtype);          /* whether they write it: narrow, or float32 */
bool view_of(PyArrayObject *array, View *view);
/* Of a QuantizedArray, which only a product can read. The view may point to `format`. */
bool view_of_quantized(PyObject *quantized, View *view, Format *format);
bool broadcast_shape(const View *view, int ndim, ptrdiff_t *shape);
void broadcast_view(View *view, int ndim, const ptrdiff_t *shape);
/* Takes over `values`, which are narrow or NULL, and returns an Array of them. */
PyObject *wrap(PyArrayObject *values, bool is_scalar);
/* Does what np.errstate asks for. Returns -1 if that is an exception. */
int report(int status, const char *name);
/* Takes over `array`. A new 0-d result becomes a scalar, or an Array that stands for one. An
   unusual status declines. */
PyObject *conclude(PyArrayObject *array, int status, const Result *result, bool is_out);

/* memory.c */

int init_memory(void);
PyArrayObject *new_array(const Result *result, int ndim, const ptrdiff_t *shape,
                         const ptrdiff_t *strides);

/* elementwise.c, reductions.c, products.c, formulas.c, tables.c, nn.c, blocks.c */

/* The axes from outermost to innermost in memory, as order="K" has them. */
void order_axes(const View *views, int count, int *order);
PyObject *call_convert(Elementwise *job, const Result *result, bool *overflowed); /* of views[0] */
PyObject *call_stochastic(PyArrayObject *source, PyArray_Descr *dtype, bool saturate, uint64_t key);
/* A job whose loop has no function looks its results up in its table. */
PyObject *call_elementwise(Elementwise *job, const Result *result, PyArrayObject *out);
PyObject *call_formula(Formula *job, const Result *results);
PyObject *call_reduction(Reduction *job, const Result *result, PyObject *axis, bool keepdims);

/* The axes of a contraction: `a` has [batch, rows, summed], and `b` [batch, summed, columns]. */
typedef struct {
    int batch, rows, summed;
} Groups;

/* These two change their views. A `most_core` of 2 is for `matmul`, and 1 for `vecdot`. */
PyObject *call_contraction(View *a, View *b, Groups groups, const Result *result);
PyObject *call_product(View *a, View *b, int most_core, const Result *result);

/* A new reference to the bytes of a table, or NULL. Only `np.power` has an `exponent`. */
PyObject *find_table(PyObject *ufunc, PyArray_Descr *dtype, PyObject *exponent);

typedef PyObject *ModuleFunction(PyObject *module, PyObject *args);
ModuleFunction run_formula, run_product, make_table, run_activation, run_rows, run_attention,
    list_block_kinds, run_encode_blocks, run_decode_blocks;

/* rules.c: what the Python code has handed down. All of it lives as long as the process. */

typedef enum { ARITHMETIC, PREDICATE, COMPARISON, PRODUCT, ROLE_COUNT } Role;

/* A row of ufunc_table.py. */
typedef struct {
    Role role;
    Loop loop;
    bool folds, has_bounds;
    float initial;
} UfuncRule;

#define FOR_EACH_NAME(X)                                                                    \
    X(__call__) X(__name__) X(_storage) X(_variable) X(axis) X(ddof) X(dtype) X(keepdims) X(out) \
    X(axes) X(mean) X(optimize) X(reduce) X(std) X(transpose) X(var) X(where)
#define DECLARE_NAME(name) PyObject *name;

extern struct Names {
    FOR_EACH_NAME(DECLARE_NAME)
} names;

/* A field in the __slots__ of a Python class, by the offset that its descriptor gave at import.
   Use this directly only for a field that never changes, or an object that no other thread has. */
#define SLOT(object, offset) (*(PyObject **)((char *)(object) + (offset)))

/* A new reference to a field, or NULL. Python holds the same lock while it assigns to one. */
static inline PyObject *load_slot(PyObject *object, Py_ssize_t offset)
{
    PyObject *value;
    Py_BEGIN_CRITICAL_SECTION(object);
    value = Py_XNewRef(SLOT(object, offset));
    Py_END_CRITICAL_SECTION();
    return value;
}

static inline bool slot_is(PyObject *object, Py_ssize_t offset, PyObject *value)
{
    bool is_same;
    Py_BEGIN_CRITICAL_SECTION(object);
    is_same = SLOT(object, offset) == value;
    Py_END_CRITICAL_SECTION();
    return is_same;
}

extern struct Known {
    PyTypeObject *array, *frame, *format;
    Py_ssize_t narrow, origin, is_scalar, rebinds; /* the slots of an Array */
    Py_ssize_t frame_dtype, frame_narrow, frame_widened, frame_weights, format_storage;
    PyTypeObject *quantized;
    Py_ssize_t blocks, layout; /* its slots, which never change */
    PyTypeObject *wrapper, *variable, *view, *storage; /* these are NULL at first */
    Py_ssize_t view_source, view_method, view_arguments;
    Py_ssize_t latest, chosen, settled;  /* the slots of a Storage */
    PyObject *scope, *observer, *tracer; /* context variables */
    PyObject *promote_types;             /* of promotion.py */
    PyObject *table_of, *power_table;    /* of tables.py */
    PyObject *is_library, *is_called_by_library; /* of disguise.py */
    PyObject *rules;                     /* maps a ufunc to the bytes of its UfuncRule */
    Py_ssize_t most_steps, most_held, small; /* the limits of origins.py */
    Py_ssize_t long_sum, large_slice;        /* those of sums.py and storage.py */
    PyArray_Descr *float32, *boolean, *intp;
} known;

int init_rules(void);
PyObject *register_rules(PyObject *module, PyObject *args);
PyObject *register_variables(PyObject *module, PyObject *args);
bool find_rule(PyObject *ufunc, UfuncRule *rule);
/* The loop that takes float32 and gives `output`; its function is NULL if there is none. */
Loop find_loop(PyUFuncObject *ufunc, int output);
bool is_name(PyObject *object, PyObject *name);
bool is_set(PyObject *context_variable); /* to anything but None */
PyArray_Descr *narrow_scope(void);       /* borrowed, or NULL outside a narrow scope */
PyObject *scope_weights(void);           /* borrowed, or NULL if the scope has none */
void note_widening(void);                /* in the frame of a narrow scope */
PyArray_Descr *narrow_format(PyObject *object); /* borrowed, or NULL if it is no narrow Format */

#endif
