/* Casts of one array. The general path reports an overflow, and keeps a scalar a scalar. */
#include "python/fast_path.h"

static PyObject *cast(PyObject *array, PyArray_Descr *dtype)
{
    Elementwise job;
    job.saturate = false;
    if (!view_of(values_of(array), job.views) || job.views->ndim == 0)
        Py_RETURN_NOTIMPLEMENTED;
    bool overflowed = false;
    PyObject *result = call_convert(&job, &(Result){dtype, true, "cast"}, &overflowed);
    if (overflowed)
        Py_SETREF(result, Py_NewRef(Py_NotImplemented));
    return result;
}

/* Widening alone. */
PyObject *fast_astype(PyObject *Py_UNUSED(detail), Call call)
{
    if (call.keywords || call.count != 2 || !values_of(call.args[0]) || !is_float32(call.args[1]))
        Py_RETURN_NOTIMPLEMENTED;
    return cast(call.args[0], known.float32);
}

/* (array, dtype), where `resolve` makes a dtype of the argument. */
PyObject *fast_cast(PyObject *resolve, Call call)
{
    if (call.keywords || call.count != 2 || !values_of(call.args[0]))
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *dtype = PyObject_CallOneArg(resolve, call.args[1]);
    if (!dtype && PyErr_ExceptionMatches(PyExc_TypeError))
        PyErr_Clear(); /* the cache cannot hash it, and `cast` words that better */
    PyObject *result =
        dtype && PyArray_DescrCheck(dtype) ? cast(call.args[0], (PyArray_Descr *)dtype) : decline();
    Py_XDECREF(dtype);
    return result;
}
