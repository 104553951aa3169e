/* Array functions and indexing, where NumPy moves narrow values and nothing is computed. */
#include "python/fast_path.h"

enum { MAX_ARGUMENTS = 8 };

/* __array_function__(self, function, types, args, kwargs), by a table of fast paths. */
PyObject *fast_function(PyObject *table, Call call)
{
    if (call.count != 5 || !PyDict_CheckExact(table) || !PyTuple_CheckExact(call.args[3]) ||
        !PyDict_CheckExact(call.args[4]))
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *fast_path = PyDict_GetItem(table, call.args[1]);
    return fast_path ? PyObject_Call(fast_path, call.args[3], call.args[4]) : decline();
}

static bool holds_narrow(PyObject *array)
{
    const Format *format = format_of(PyArray_DESCR((PyArrayObject *)array));
    return format && is_narrow(format);
}

static bool is_narrow_array(PyObject *object)
{
    return Py_IS_TYPE(object, known.array) && holds_narrow(object);
}

static bool is_sequence(PyObject *object)
{
    return PyList_CheckExact(object) || PyTuple_CheckExact(object);
}

static bool is_number(PyObject *object) { return object == Py_None || PyLong_Check(object); }

/* Whether the arguments after the first are all axes, shapes, counts and the like. */
static bool has_only_settings(Call call)
{
    Py_ssize_t total = call.count + (call.keywords ? PyTuple_GET_SIZE(call.keywords) : 0);
    for (Py_ssize_t i = 1; i < total && total <= MAX_ARGUMENTS; i++) {
        PyObject *arg = call.args[i];
        for (Py_ssize_t j = 0; is_sequence(arg) && j < PySequence_Fast_GET_SIZE(arg); j++)
            if (!is_number(PySequence_Fast_GET_ITEM(arg, j)))
                return false;
        if (!is_sequence(arg) && !is_number(arg))
            return false;
    }
    return call.count > 0 && total <= MAX_ARGUMENTS;
}

/* A new reference to `object`, or to a list or tuple of them, with narrow arrays seen as `type`.
   Anything else, such as a scalar, is declined. */
static PyObject *seen_as(PyObject *object, PyTypeObject *type)
{
    if (is_array(object) && holds_narrow(object))
        return PyArray_View((PyArrayObject *)object, NULL, type);
    if (!is_sequence(object))
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *views = PySequence_List(object);
    for (Py_ssize_t i = 0; views && i < PyList_GET_SIZE(views); i++) {
        PyObject *item = PyList_GET_ITEM(views, i);
        PyObject *view = is_sequence(item) ? Py_NewRef(Py_NotImplemented) : seen_as(item, type);
        if (!view || view == Py_NotImplemented) {
            Py_DECREF(views);
            return view;
        }
        PyList_SetItem(views, i, view);
    }
    if (views && PyTuple_CheckExact(object))
        Py_SETREF(views, PyList_AsTuple(views));
    return views;
}

static PyObject *call_on_plain(PyObject *implementation, Call call)
{
    PyObject *args[MAX_ARGUMENTS];
    Py_ssize_t total = call.count + (call.keywords ? PyTuple_GET_SIZE(call.keywords) : 0);
    memcpy(args, call.args, (size_t)total * sizeof *args);
    args[0] = seen_as(call.args[0], &PyArray_Type);
    if (!args[0] || args[0] == Py_NotImplemented)
        return args[0];
    PyObject *moved = PyObject_Vectorcall(implementation, args, (size_t)call.count, call.keywords);
    Py_DECREF(args[0]);
    if (moved)
        Py_SETREF(moved, seen_as(moved, known.array));
    return moved;
}

PyObject *fast_move(PyObject *implementation, Call call)
{
    if (!has_only_settings(call) || !is_narrow_array(call.args[0]))
        Py_RETURN_NOTIMPLEMENTED;
    return call_on_plain(implementation, call);
}

/* Of parts that all have one dtype. */
PyObject *fast_join(PyObject *implementation, Call call)
{
    if (!has_only_settings(call) || !is_sequence(call.args[0]))
        Py_RETURN_NOTIMPLEMENTED;
    PyObject **parts = PySequence_Fast_ITEMS(call.args[0]);
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(call.args[0]); i++)
        if (!is_narrow_array(parts[i]) ||
            PyArray_TYPE((PyArrayObject *)parts[i]) != PyArray_TYPE((PyArrayObject *)parts[0]))
            Py_RETURN_NOTIMPLEMENTED;
    return call_on_plain(implementation, call);
}

/* A single value goes to `wrap`. */
PyObject *fast_getitem(PyObject *wrap, Call call)
{
    if (call.keywords || call.count != 2 || !PyArray_Check(call.args[0]))
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *item = PyArray_Type.tp_as_mapping->mp_subscript(call.args[0], call.args[1]);
    if (item && !Py_IS_TYPE(item, known.array))
        Py_SETREF(item, PyObject_CallOneArg(wrap, item));
    return item;
}

PyObject *fast_setitem(PyObject *Py_UNUSED(detail), Call call)
{
    if (call.keywords || call.count != 3 || !PyArray_Check(call.args[0]) ||
        !Py_IS_TYPE(call.args[2], known.array) ||
        PyArray_DESCR((PyArrayObject *)call.args[0]) !=
            PyArray_DESCR((PyArrayObject *)call.args[2]))
        Py_RETURN_NOTIMPLEMENTED;
    if (PyArray_Type.tp_as_mapping->mp_ass_subscript(call.args[0], call.args[1], call.args[2]) < 0)
        return NULL;
    Py_RETURN_NONE;
}
