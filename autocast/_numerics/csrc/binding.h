/* What the files that talk to Python and NumPy share.

   A function that returns an object may decline, by returning NotImplemented with nothing changed.
   The caller then takes the general path in Python, which also words every error. */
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

#include "kernels.h"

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
    PyTypeObject *type;
    const char *name; /* of the operation, for np.errstate's messages */
} Result;

/* binding_arrays.c */

extern const Format format_float32;
PyObject *register_format(PyObject *module, PyObject *args);
const Format *format_of(PyArray_Descr *dtype); /* NULL if the kernels do not read it */
bool view_of(PyArrayObject *array, View *view);
bool broadcast_shape(const View *view, int ndim, ptrdiff_t *shape);
void broadcast_view(View *view, int ndim, const ptrdiff_t *shape);
PyArrayObject *new_array(const Result *result, int ndim, const ptrdiff_t *shape,
                         const ptrdiff_t *strides);

/* binding_kernels.c */

PyObject *call_convert(PyArrayObject *source, PyArray_Descr *dtype, bool saturate);
PyObject *call_stochastic(PyArrayObject *source, PyArray_Descr *dtype, bool saturate, uint64_t key);
PyObject *call_elementwise(Elementwise *job, const Result *result, PyArrayObject *out);
PyObject *call_reduction(Reduction *job, const Result *result, PyObject *axis, bool keepdims);
PyObject *call_product(View a, View b, const Result *result);

/* binding_dispatch.c */

PyObject *install_dispatch(PyObject *module, PyObject *args);
PyObject *dispatch_binary(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *dispatch_mean(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
