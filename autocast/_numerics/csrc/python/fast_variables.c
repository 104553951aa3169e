/* Reads of an AutoCastVariable that wraps a plain Variable. Subclasses of either may override
   reading, and so go to Python. The fields are those of storage.py and views.py. */
#include "core/isa.h"
#include "python/fast_path.h"

/* A new reference to the variable's storage, while nothing is traced, or NULL. */
static PyObject *storage_of(PyObject *wrapper)
{
    if (!Py_IS_TYPE(wrapper, known.wrapper) || is_set(known.tracer))
        return NULL;
    PyObject *found = PyObject_GenericGetAttr(wrapper, names._variable);
    if (found)
        Py_SETREF(found, Py_IS_TYPE(found, known.variable)
                             ? PyObject_GenericGetAttr(found, names._storage)
                             : NULL);
    if (found && !Py_IS_TYPE(found, known.storage))
        Py_CLEAR(found);
    return found;
}

PyObject *cached_quantized(PyObject *object)
{
    PyObject *weights = scope_weights(), *found = NULL;
    if (!weights)
        return Py_NewRef(Py_None);
    PyObject *wrapper = Py_IS_TYPE(object, known.view) ? SLOT(object, known.view_source) : object;
    PyObject *storage = wrapper ? storage_of(wrapper) : NULL;
    PyObject *chosen = storage ? load_slot(storage, known.chosen) : NULL;
    if (chosen && PyTuple_CheckExact(chosen) && PyTuple_GET_SIZE(chosen) == 2 &&
        PyTuple_GET_ITEM(chosen, 0) == weights)
        found = Py_NewRef(PyTuple_GET_ITEM(chosen, 1));
    Py_XDECREF(chosen);
    Py_XDECREF(storage);
    return found;
}

bool arrange_as(PyObject *object, View *view)
{
    if (!Py_IS_TYPE(object, known.view))
        return true;
    PyObject *method = SLOT(object, known.view_method), *axes = SLOT(object, known.view_arguments);
    if (!method || !is_name(method, names.transpose) || !axes || !PyTuple_CheckExact(axes))
        return false;
    const Py_ssize_t count = PyTuple_GET_SIZE(axes); /* With none, the axes are reversed. */
    int order[MAX_DIMS];
    for (int i = 0; i < view->ndim; i++) {
        order[i] = i < count ? (int)PyLong_AsLong(PyTuple_GET_ITEM(axes, i)) : view->ndim - 1 - i;
        if (order[i] < 0 || order[i] >= view->ndim)
            return false;
    }
    view_permute(view, order);
    return true;
}

/* getattr(cached_cast(view._source), view._method)(*view._arguments) */
static PyArrayObject *arranged_cast(PyObject *view, PyArray_Descr *scope, PyObject **origin)
{
    PyObject *source = SLOT(view, known.view_source), *method = SLOT(view, known.view_method);
    PyObject *arguments = SLOT(view, known.view_arguments);
    PyObject *found = source && method && arguments && Py_IS_TYPE(source, known.wrapper)
                          ? (PyObject *)cached_cast(source, scope, origin)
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

PyArrayObject *cached_cast(PyObject *object, PyArray_Descr *scope, PyObject **origin)
{
    if (Py_IS_TYPE(object, known.view))
        return arranged_cast(object, scope, origin);
    PyObject *storage = scope ? storage_of(object) : NULL;
    PyObject *latest = storage ? load_slot(storage, known.latest) : NULL;
    PyArrayObject *values = latest && Py_IS_TYPE(latest, known.array) ? values_of(latest) : NULL;
    if (values && PyArray_TYPE(values) == scope->type_num)
        *origin = origin_of(latest);
    else
        Py_CLEAR(values);
    Py_XDECREF(latest);
    Py_XDECREF(storage);
    return values;
}

/* Each of the next two copies master[key] to *origin, and casts the copy to an Array. It gives
   NULL, perhaps with no error, where Python is needed. Neither takes the storage's lock: if
   `master` is still the settled one after the copy, no write has begun in the meantime. */

/* A short row needs no view of NumPy's. Its origin is bytes, which cost half as much to make as an
   array. */
static PyObject *cast_row(PyObject *storage, PyArrayObject *master, npy_intp row,
                          PyArray_Descr *dtype, PyObject **origin)
{
    const npy_intp bytes = PyArray_STRIDE(master, 0);
    *origin = PyBytes_FromStringAndSize(PyArray_BYTES(master) + row * bytes, bytes);
    if (!*origin || !slot_is(storage, known.settled, (PyObject *)master))
        return NULL;
    const float *values = (const float *)PyBytes_AS_STRING(*origin);
    PyArrayObject *cast = new_array(&(Result){.dtype = dtype}, PyArray_NDIM(master) - 1,
                                    (const ptrdiff_t *)PyArray_DIMS(master) + 1, NULL);
    if (cast && isa->narrow(format_of(dtype), values, bytes / 4, PyArray_DATA(cast), false))
        Py_CLEAR(cast);
    return wrap(cast, false);
}

static PyObject *cast_any(PyObject *storage, PyArrayObject *master, PyObject *key,
                          PyArray_Descr *dtype, PyObject **origin, bool *is_slice)
{
    PyArrayObject *picked = (PyArrayObject *)(*origin = PyObject_GetItem((PyObject *)master, key));
    if (!picked || !PyArray_CheckExact(picked))
        return NULL;
    *is_slice = (uintptr_t)PyArray_DATA(picked) - (uintptr_t)PyArray_DATA(master) <
                (uintptr_t)PyArray_NBYTES(master);
    if (*is_slice && PyArray_SIZE(picked) > known.large_slice)
        return NULL;
    if (*is_slice)
        Py_SETREF(*origin, PyArray_NewCopy(picked, NPY_KEEPORDER));
    const bool is_whole = *origin && slot_is(storage, known.settled, (PyObject *)master);
    Elementwise job;
    job.saturate = false;
    if (!is_whole || !view_of((PyArrayObject *)*origin, job.views))
        return NULL;
    bool overflowed = false;
    PyObject *cast = call_convert(&job, &(Result){dtype, true, "cast"}, &overflowed);
    if (overflowed || cast == Py_NotImplemented)
        Py_CLEAR(cast);
    return cast;
}

static bool is_short_row(PyArrayObject *master, PyObject *key, npy_intp *row)
{
    int overflow = 1;
    *row = PyLong_CheckExact(key) ? PyLong_AsLongAndOverflow(key, &overflow) : 0;
    return !overflow && PyArray_NDIM(master) > 1 && PyArray_DIM(master, 0) > 1 && *row >= 0 &&
           *row < PyArray_DIM(master, 0) && PyArray_ISCARRAY_RO(master) &&
           PyArray_SIZE(master) > 0 && PyArray_STRIDE(master, 0) <= 4 * known.large_slice;
}

/* variable[key], as selections.py has it. */
PyObject *fast_select(PyObject *Py_UNUSED(detail), Call call)
{
    PyArray_Descr *dtype = narrow_scope();
    if (call.keywords || call.count != 2 || !dtype || !is_plain_key(call.args[1]))
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *held = cached_quantized(call.args[0]);
    PyObject *storage = held == Py_None ? storage_of(call.args[0]) : NULL;
    Py_XDECREF(held);
    PyArrayObject *master = storage ? (PyArrayObject *)load_slot(storage, known.settled) : NULL;
    PyObject *result = NULL, *origin = NULL;
    bool is_slice = true;
    npy_intp row;
    if (master && PyArray_CheckExact(master) && PyArray_TYPE(master) == NPY_FLOAT)
        result = is_short_row(master, call.args[1], &row)
                     ? cast_row(storage, master, row, dtype, &origin)
                     : cast_any(storage, master, call.args[1], dtype, &origin, &is_slice);
    if (result)
        Py_SETREF(SLOT(result, known.origin), Py_NewRef(origin));
    if (result && is_slice) {
        PyArray_CLEARFLAGS((PyArrayObject *)SLOT(result, known.narrow), NPY_ARRAY_WRITEABLE);
        Py_SETREF(SLOT(result, known.rebinds), Py_NewRef(Py_True));
    }
    Py_XDECREF(origin);
    Py_XDECREF(master);
    Py_XDECREF(storage);
    return result ? result : decline();
}
