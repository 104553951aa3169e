/* Reads of an AutoCastVariable that wraps a plain Variable. Subclasses of either may read in their
   own ways, and so go to Python. The attributes are those of storage.py and views.py. */
#include "python/fast_path.h"

enum { CAST_DTYPE, CAST_ARRAY, CAST_OVERFLOWED }; /* the fields of storage._Cast */

/* A new reference, while nothing is traced. */
static PyObject *storage_of(PyObject *wrapper)
{
    if (!Py_IS_TYPE(wrapper, known.wrapper) || is_set(known.tracer))
        return NULL;
    PyObject *found = PyObject_GenericGetAttr(wrapper, names._variable);
    if (found)
        Py_SETREF(found, Py_IS_TYPE(found, known.variable)
                             ? PyObject_GenericGetAttr(found, names._storage)
                             : NULL);
    return found;
}

/* getattr(cached_cast(view._source), view._method)(*view._arguments) */
static PyObject *arranged_cast(PyObject *view)
{
    PyObject *found = PyObject_GetAttr(view, names._source);
    if (found)
        Py_SETREF(found, Py_IS_TYPE(found, known.wrapper) ? cached_cast(found) : NULL);
    PyObject *method = found ? PyObject_GetAttr(view, names._method) : NULL;
    PyObject *arguments = method ? PyObject_GetAttr(view, names._arguments) : NULL;
    if (found)
        Py_SETREF(found, arguments ? PyObject_GetAttr(found, method) : NULL);
    if (found)
        Py_SETREF(found, PyObject_CallObject(found, arguments));
    Py_XDECREF(method);
    Py_XDECREF(arguments);
    return found;
}

PyObject *cached_cast(PyObject *object)
{
    if (Py_IS_TYPE(object, known.view))
        return arranged_cast(object);
    PyObject *casts = storage_of(object), *array = NULL;
    if (casts)
        Py_SETREF(casts, PyObject_GenericGetAttr(casts, names.casts));
    if (casts && PyTuple_GET_SIZE(casts) > 0) {
        PyObject *latest = PyTuple_GET_ITEM(casts, 0);
        if (PyTuple_GET_ITEM(latest, CAST_DTYPE) == (PyObject *)narrow_scope() &&
            PyTuple_GET_ITEM(latest, CAST_OVERFLOWED) == Py_False)
            array = Py_NewRef(PyTuple_GET_ITEM(latest, CAST_ARRAY));
    }
    Py_XDECREF(casts);
    return array;
}

/* Whether indexing with `key` runs no Python code, and so can be done twice. */
static bool is_plain_key(PyObject *key, bool outermost)
{
    if (PyList_CheckExact(key) || (outermost && PyTuple_CheckExact(key))) {
        for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(key); i++) {
            PyObject *item = PySequence_Fast_GET_ITEM(key, i);
            if (PyList_CheckExact(key) ? !PyLong_CheckExact(item) : !is_plain_key(item, false))
                return false;
        }
        return true;
    }
    return PyLong_CheckExact(key) || PySlice_Check(key) || PyArray_CheckExact(key) ||
           PyArray_IsScalar(key, Integer) || key == Py_None || key == Py_Ellipsis;
}

/* Sets `view` to master[key], and returns a new reference to what holds its values, or NULL. */
static PyObject *pick(PyObject *master, PyObject *key, View *view)
{
    int overflow = 1;
    long row = PyLong_CheckExact(key) ? PyLong_AsLongAndOverflow(key, &overflow) : 0;
    if (!overflow && view_of((PyArrayObject *)master, view) && view->ndim > 1 && row >= 0 &&
        row < view->shape[0]) { /* which needs no array of NumPy's */
        view->data += row * view->strides[0];
        view->ndim--;
        for (int axis = 0; axis < view->ndim; axis++) {
            view->shape[axis] = view->shape[axis + 1];
            view->strides[axis] = view->strides[axis + 1];
        }
        return Py_NewRef(master);
    }
    PyObject *picked = PyObject_GetItem(master, key);
    if (picked && !(PyArray_CheckExact(picked) && view_of((PyArrayObject *)picked, view)))
        Py_CLEAR(picked);
    return picked;
}

/* variable[key]. It takes no lock, but looks whether a write has begun in the meantime. */
PyObject *fast_select(PyObject *Py_UNUSED(detail), Call call)
{
    PyArray_Descr *dtype = narrow_scope();
    if (call.keywords || call.count != 2 || !dtype || !is_plain_key(call.args[1], true))
        Py_RETURN_NOTIMPLEMENTED;
    Elementwise job;
    job.saturate = false;
    bool overflowed = false;
    PyObject *storage = storage_of(call.args[0]);
    PyObject *master = storage ? PyObject_GenericGetAttr(storage, names.settled) : NULL;
    PyObject *picked = master && is_array(master) ? pick(master, call.args[1], job.views) : NULL;
    PyObject *cast =
        picked ? call_convert(&job, &(Result){dtype, known.array, "cast"}, &overflowed) : NULL;
    PyObject *afterwards = cast ? PyObject_GenericGetAttr(storage, names.settled) : NULL;
    if (overflowed || afterwards != master)
        Py_CLEAR(cast);
    Py_XDECREF(afterwards);
    Py_XDECREF(picked);
    Py_XDECREF(master);
    Py_XDECREF(storage);
    return cast ? cast : decline();
}
