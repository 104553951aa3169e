/* Array functions, methods and indexing, where NumPy moves narrow values and nothing is computed.

   An Array that has an origin is left to Python, which passes that on. */
#include "python/fast_path.h"

/* __array_function__(self, function, types, args, kwargs), by a table of fast paths. */
PyObject *fast_function(PyObject *table, Call call)
{
    if (call.count != 5 || !PyDict_CheckExact(table) || !PyTuple_CheckExact(call.args[3]) ||
        !PyDict_CheckExact(call.args[4]))
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *fast_path = PyDict_GetItemWithError(table, call.args[1]);
    return fast_path ? PyObject_Call(fast_path, call.args[3], call.args[4]) : decline();
}

/* Whether the arguments after the first are all axes, shapes, counts and the like. */
static bool has_only_settings(Call call)
{
    Py_ssize_t total = call.count + (call.keywords ? PyTuple_GET_SIZE(call.keywords) : 0);
    for (Py_ssize_t i = 1; i < total && total <= MAX_ARGUMENTS; i++) {
        PyObject *arg = call.args[i];
        if (!(is_sequence(arg) ? all_items(arg, is_integer) : is_integer(arg)))
            return false;
    }
    return call.count > 0 && total <= MAX_ARGUMENTS;
}

PyObject *wrapped(PyObject *result)
{
    const bool is_scalar = result && PyArray_IsScalar(result, Generic);
    if (is_scalar || (result && PyArray_CheckExact(result))) {
        PyObject *array = is_scalar ? PyArray_FromScalar(result, NULL) : Py_NewRef(result);
        const Format *format = array ? format_of(PyArray_DESCR((PyArrayObject *)array)) : NULL;
        if (array && !(format && is_narrow(format)))
            Py_DECREF(array);
        else
            Py_SETREF(result, wrap((PyArrayObject *)array, is_scalar));
    } else if (result && is_sequence(result)) {
        PyObject *parts = PySequence_List(result);
        for (Py_ssize_t i = 0; parts && i < PyList_GET_SIZE(parts); i++) {
            PyObject *part = wrapped(Py_NewRef(PyList_GET_ITEM(parts, i)));
            if (!part || PyList_SetItem(parts, i, part) < 0)
                Py_CLEAR(parts);
        }
        if (parts && PyTuple_CheckExact(result))
            Py_SETREF(parts, PyList_AsTuple(parts));
        Py_SETREF(result, parts);
    }
    return result;
}

/* Makes the call with `first`, which it takes over, in place of the first argument. */
static PyObject *call_on_plain(PyObject *implementation, Call call, PyObject *first)
{
    PyObject *args[MAX_ARGUMENTS];
    Py_ssize_t total = call.count + (call.keywords ? PyTuple_GET_SIZE(call.keywords) : 0);
    memcpy(args, call.args, (size_t)total * sizeof *args);
    args[0] = first;
    PyObject *result = PyObject_Vectorcall(implementation, args, (size_t)call.count, call.keywords);
    if (result == first)
        Py_SETREF(result, Py_NewRef(call.args[0]));
    else
        result = wrapped(result);
    Py_DECREF(first);
    return result;
}

PyObject *fast_move(PyObject *implementation, Call call)
{
    PyArrayObject *values = has_only_settings(call) ? movable(call.args[0]) : NULL;
    return values ? call_on_plain(implementation, call, (PyObject *)values) : decline();
}

/* Of a function that needs an Array's shape and dtype alone. */
PyObject *fast_like(PyObject *implementation, Call call)
{
    if (!has_only_settings(call) || !Py_IS_TYPE(call.args[0], known.array))
        Py_RETURN_NOTIMPLEMENTED;
    PyArrayObject *values = values_of(call.args[0]);
    return values ? call_on_plain(implementation, call, (PyObject *)values) : decline();
}

/* Of parts that all have one dtype. */
PyObject *fast_join(PyObject *implementation, Call call)
{
    if (!has_only_settings(call) || !is_sequence(call.args[0]))
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *parts = PySequence_List(call.args[0]);
    for (Py_ssize_t i = 0; parts && i < PyList_GET_SIZE(parts); i++) {
        PyArrayObject *values = movable(PyList_GET_ITEM(parts, i));
        if (!values || PyList_SetItem(parts, i, (PyObject *)values) < 0 ||
            PyArray_TYPE(values) != PyArray_TYPE((PyArrayObject *)PyList_GET_ITEM(parts, 0)))
            Py_CLEAR(parts);
    }
    if (parts && PyTuple_CheckExact(call.args[0])) /* `np.block` tells them apart */
        Py_SETREF(parts, PyList_AsTuple(parts));
    return parts ? call_on_plain(implementation, call, parts) : decline();
}

PyObject *fast_getitem(PyObject *Py_UNUSED(detail), Call call)
{
    PyArrayObject *values = !call.keywords && call.count == 2 ? movable(call.args[0]) : NULL;
    PyObject *result = values && is_plain_key(call.args[1])
                           ? wrapped(PyObject_GetItem((PyObject *)values, call.args[1]))
                           : decline();
    Py_XDECREF(values);
    return result;
}

static bool lies_within(const char *address, PyArrayObject *array)
{
    npy_intp low = 0, high = 0, offset = (npy_intp)address - (npy_intp)PyArray_DATA(array);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        const npy_intp reach = (PyArray_DIM(array, axis) - 1) * PyArray_STRIDE(array, axis);
        *(reach < 0 ? &low : &high) += reach;
    }
    return offset >= low && offset <= high;
}

static PyObject *set_item(PyArrayObject *target, PyObject *key, PyArrayObject *values)
{
    if (PyArray_TYPE(target) != PyArray_TYPE(values) || !PyArray_ISWRITEABLE(target) ||
        !is_plain_key(key))
        Py_RETURN_NOTIMPLEMENTED;
    if (PyLong_CheckExact(key) && lies_within(PyArray_BYTES(values), target))
        Py_RETURN_NOTIMPLEMENTED; /* it may be NumPy's shuffle: see disguise.py */
    if (PyObject_SetItem((PyObject *)target, key, (PyObject *)values) < 0)
        return NULL;
    Py_RETURN_NONE;
}

/* A new reference to what is to be assigned, as a narrow array of `dtype`, or NULL. */
static PyArrayObject *assignable(PyObject *object, PyArray_Descr *dtype)
{
    if (Py_IS_TYPE(object, known.array))
        return values_of(object);
    Elementwise job;
    job.saturate = false;
    double number = PyFloat_CheckExact(object) ? PyFloat_AS_DOUBLE(object) : 0;
    if (PyFloat_CheckExact(object) || (PyLong_CheckExact(object) && !PyObject_IsTrue(object)))
        job.views[0] = (View){(char *)&number, &format_float64};
    else if (!PyArray_CheckExact(object) || !view_of((PyArrayObject *)object, job.views))
        return NULL;
    bool overflowed = false;
    PyObject *values = call_convert(&job, &(Result){dtype, false, "cast"}, &overflowed);
    if (overflowed || values == Py_NotImplemented)
        Py_CLEAR(values);
    return (PyArrayObject *)values;
}

PyObject *fast_setitem(PyObject *Py_UNUSED(detail), Call call)
{
    PyArrayObject *target = !call.keywords && call.count == 3 ? movable(call.args[0]) : NULL;
    PyArrayObject *values = target ? assignable(call.args[2], PyArray_DESCR(target)) : NULL;
    PyObject *result = values ? set_item(target, call.args[1], values) : decline();
    Py_XDECREF(target);
    Py_XDECREF(values);
    return result;
}

/* An Array's Format, from the table of them. */
PyObject *fast_dtype(PyObject *formats, Call call)
{
    PyArrayObject *values = call.count == 1 ? values_of(call.args[0]) : NULL;
    PyObject *format =
        values ? PyObject_GetItem(formats, (PyObject *)PyArray_DESCR(values)->typeobj) : decline();
    Py_XDECREF(values);
    return format;
}
