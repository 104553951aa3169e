/* Reads of an AutoCastVariable that wraps a plain Variable. Subclasses of either may read in their
   own ways, and so go to Python. The fields are those of storage.py and views.py. */
#include "python/fast_path.h"

enum { LARGE_SLICE = 1 << 14 }; /* values, as in storage.py */

/* A new reference to a field of the variable's storage, while nothing is traced, or NULL. */
static PyObject *stored(PyObject *wrapper, Py_ssize_t slot)
{
    if (!Py_IS_TYPE(wrapper, known.wrapper) || is_set(known.tracer))
        return NULL;
    PyObject *found = PyObject_GenericGetAttr(wrapper, names._variable);
    if (found)
        Py_SETREF(found, Py_IS_TYPE(found, known.variable)
                             ? PyObject_GenericGetAttr(found, names._storage)
                             : NULL);
    if (found)
        Py_SETREF(found, Py_IS_TYPE(found, known.storage) ? Py_XNewRef(SLOT(found, slot)) : NULL);
    return found;
}

/* getattr(cached_cast(view._source), view._method)(*view._arguments) */
static PyArrayObject *arranged_cast(PyObject *view, PyObject **origin)
{
    PyObject *source = SLOT(view, known.view_source), *method = SLOT(view, known.view_method);
    PyObject *arguments = SLOT(view, known.view_arguments);
    PyObject *found = source && method && arguments && Py_IS_TYPE(source, known.wrapper)
                          ? (PyObject *)cached_cast(source, origin)
                          : NULL;
    if (*origin) /* it is not arranged, so only says that there is one */
        Py_SETREF(*origin, Py_NewRef(Py_True));
    if (found)
        Py_SETREF(found, PyObject_GetAttr(found, method));
    if (found)
        Py_SETREF(found, PyObject_CallObject(found, arguments));
    if (found && !PyArray_CheckExact(found))
        Py_CLEAR(found);
    return (PyArrayObject *)found;
}

PyArrayObject *cached_cast(PyObject *object, PyObject **origin)
{
    if (Py_IS_TYPE(object, known.view))
        return arranged_cast(object, origin);
    PyArray_Descr *scope = narrow_scope();
    PyObject *latest = scope ? stored(object, known.latest) : NULL;
    PyArrayObject *values = latest && Py_IS_TYPE(latest, known.array) ? values_of(latest) : NULL;
    if (values && PyArray_TYPE(values) == scope->type_num) {
        Py_INCREF(values);
        *origin = Py_XNewRef(origin_of(latest));
    } else {
        values = NULL;
    }
    Py_XDECREF(latest);
    return values;
}

/* A copy of master[row], made with no view of NumPy's in between. */
static PyArrayObject *copy_row(PyArrayObject *master, long row)
{
    PyArray_Descr *dtype = (PyArray_Descr *)Py_NewRef(PyArray_DESCR(master));
    PyArrayObject *copy = (PyArrayObject *)PyArray_NewFromDescr(
        &PyArray_Type, dtype, PyArray_NDIM(master) - 1, PyArray_DIMS(master) + 1, NULL, NULL, 0,
        NULL);
    if (copy)
        memcpy(PyArray_DATA(copy), PyArray_BYTES(master) + row * PyArray_STRIDE(master, 0),
               (size_t)PyArray_STRIDE(master, 0));
    return copy;
}

/* master[key] in memory of its own, or NULL. It `is_slice` if NumPy would give a view. */
static PyArrayObject *pick(PyArrayObject *master, PyObject *key, bool *is_slice)
{
    int overflow = 1;
    long row = PyLong_CheckExact(key) ? PyLong_AsLongAndOverflow(key, &overflow) : 0;
    const npy_intp rows = PyArray_NDIM(master) > 1 ? PyArray_DIM(master, 0) : 0;
    *is_slice = true;
    if (!overflow && row >= 0 && row < rows && rows > 1 && PyArray_IS_C_CONTIGUOUS(master) &&
        PyArray_NBYTES(master) > 0 && PyArray_STRIDE(master, 0) <= 4 * LARGE_SLICE)
        return copy_row(master, row);
    PyArrayObject *picked = (PyArrayObject *)PyObject_GetItem((PyObject *)master, key);
    if (!picked || !PyArray_CheckExact(picked)) {
        Py_XDECREF(picked);
        return NULL;
    }
    *is_slice = (size_t)((uintptr_t)PyArray_DATA(picked) - (uintptr_t)PyArray_DATA(master)) <
                (size_t)PyArray_NBYTES(master);
    if (*is_slice)
        Py_SETREF(picked, PyArray_SIZE(picked) > LARGE_SLICE
                              ? NULL
                              : (PyArrayObject *)PyArray_NewCopy(picked, NPY_KEEPORDER));
    return picked;
}

/* variable[key], as selections.py has it. It takes no lock, but looks whether a write has begun in
   the meantime. */
PyObject *fast_select(PyObject *Py_UNUSED(detail), Call call)
{
    PyArray_Descr *dtype = narrow_scope();
    if (call.keywords || call.count != 2 || !dtype || !is_plain_key(call.args[1]))
        Py_RETURN_NOTIMPLEMENTED;
    Elementwise job;
    job.saturate = false;
    bool overflowed = false, is_slice = false;
    PyObject *master = stored(call.args[0], known.settled), *result = NULL;
    const bool is_float32 =
        master && PyArray_CheckExact(master) && PyArray_TYPE((PyArrayObject *)master) == NPY_FLOAT;
    PyArrayObject *picked =
        is_float32 ? pick((PyArrayObject *)master, call.args[1], &is_slice) : NULL;
    PyObject *afterwards = picked ? stored(call.args[0], known.settled) : NULL;
    if (picked && afterwards == master && view_of(picked, job.views))
        result = call_convert(&job, &(Result){dtype, true, "cast"}, &overflowed);
    if (result && (overflowed || result == Py_NotImplemented))
        Py_CLEAR(result);
    if (result)
        Py_SETREF(SLOT(result, known.origin), Py_NewRef(picked));
    if (result && is_slice) {
        PyArray_CLEARFLAGS(values_of(result), NPY_ARRAY_WRITEABLE);
        Py_SETREF(SLOT(result, known.rebinds), Py_NewRef(Py_True));
    }
    Py_XDECREF(afterwards);
    Py_XDECREF(picked);
    Py_XDECREF(master);
    return result ? result : decline();
}
