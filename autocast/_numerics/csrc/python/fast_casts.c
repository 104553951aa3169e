/* Casts of one array. The general path reports an overflow, and keeps a scalar a scalar. */
#include "python/fast_path.h"

static PyObject *cast(PyArrayObject *values, PyArray_Descr *dtype)
{
    Elementwise job;
    job.saturate = false;
    if (!view_of(values, job.views) || job.views->ndim == 0)
        Py_RETURN_NOTIMPLEMENTED;
    bool overflowed = false;
    PyObject *result = call_convert(&job, &(Result){dtype, true, "cast"}, &overflowed);
    if (result && overflowed)
        Py_SETREF(result, Py_NewRef(Py_NotImplemented));
    return result;
}

/* Widening alone. */
PyObject *fast_astype(PyObject *Py_UNUSED(detail), Call call)
{
    if (call.keywords || call.count != 2 || !is_float32(call.args[1]))
        Py_RETURN_NOTIMPLEMENTED;
    PyArrayObject *values = values_of(call.args[0]);
    PyObject *result = values ? cast(values, known.float32) : decline();
    Py_XDECREF(values);
    return result;
}

/* (array, dtype), where `resolve` makes a dtype of the argument. */
PyObject *fast_cast(PyObject *resolve, Call call)
{
    PyArrayObject *values = !call.keywords && call.count == 2 ? values_of(call.args[0]) : NULL;
    if (!values)
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *dtype = PyObject_CallOneArg(resolve, call.args[1]);
    if (!dtype && PyErr_ExceptionMatches(PyExc_TypeError))
        PyErr_Clear(); /* the cache cannot hash it, and `cast` words that better */
    PyObject *result =
        dtype && PyArray_DescrCheck(dtype) ? cast(values, (PyArray_Descr *)dtype) : decline();
    Py_DECREF(values);
    Py_XDECREF(dtype);
    return result;
}
