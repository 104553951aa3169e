/* Reads of an AutoCastVariable that wraps a plain Variable. Subclasses of either may read in their
   own ways, and so go to Python. The attributes are those of storage.py and views.py. */
#include "shortcut.h"

enum { CAST_DTYPE, CAST_ARRAY, CAST_OVERFLOWED }; /* the fields of storage._Cast */

/* The attribute `name` of the storage, while nothing is traced. */
static PyObject *from_storage(PyObject *wrapper, PyObject *name)
{
    if (!Py_IS_TYPE(wrapper, known.wrapper) || is_set(known.tracer))
        return NULL;
    PyObject *found = PyObject_GenericGetAttr(wrapper, names._variable);
    if (found)
        Py_SETREF(found, Py_IS_TYPE(found, known.variable)
                             ? PyObject_GenericGetAttr(found, names._storage)
                             : NULL);
    if (found)
        Py_SETREF(found, PyObject_GenericGetAttr(found, name));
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
    PyObject *casts = from_storage(object, names.casts), *array = NULL;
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

/* variable[key]. It takes no lock, but looks whether a write has begun in the meantime. */
PyObject *attempt_select(PyObject *Py_UNUSED(detail), Call call)
{
    PyArray_Descr *dtype = narrow_scope();
    if (call.keywords || call.count != 2 || !dtype || !is_plain_key(call.args[1], true))
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *master = from_storage(call.args[0], names.settled), *cast = NULL;
    PyObject *picked = master && master != Py_None ? PyObject_GetItem(master, call.args[1]) : NULL;
    bool overflowed = false;
    if (picked && PyArray_CheckExact(picked))
        cast = call_convert((PyArrayObject *)picked, &(Result){dtype, known.array, "cast"}, false,
                            &overflowed);
    PyObject *afterwards = cast ? from_storage(call.args[0], names.settled) : NULL;
    if (overflowed || afterwards != master)
        Py_CLEAR(cast);
    Py_XDECREF(afterwards);
    Py_XDECREF(picked);
    Py_XDECREF(master);
    return cast ? cast : decline();
}
