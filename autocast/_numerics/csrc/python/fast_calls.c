/* Calls of Python functions that take plain narrow arrays, past the dispatcher. */
#include "python/fast_path.h"

/* Whether an argument is an axis, a shape, a name, a number or the like, or plain integers. */
static bool is_setting(PyObject *arg)
{
    if (PyArray_CheckExact(arg))
        return PyArray_ISINTEGER((PyArrayObject *)arg) || PyArray_ISBOOL((PyArrayObject *)arg);
    return is_sequence(arg)
               ? all_items(arg, is_integer)
               : is_integer(arg) || PyFloat_CheckExact(arg) || PyUnicode_CheckExact(arg);
}

/* Calls one of plain_calls.py's functions, with Arrays of one dtype as plain arrays. The first
   argument is such an Array, and any argument that is not one is a setting. */
PyObject *fast_plain(PyObject *function, Call call)
{
    const Py_ssize_t total = call.count + (call.keywords ? PyTuple_GET_SIZE(call.keywords) : 0);
    PyObject *args[MAX_ARGUMENTS], *result = NULL;
    Py_ssize_t taken = 0;
    for (; call.count > 0 && taken < total && total <= MAX_ARGUMENTS; taken++) {
        PyObject *arg = call.args[taken];
        PyArrayObject *values = taken < call.count ? movable(arg) : NULL;
        if (values && taken && PyArray_TYPE(values) != PyArray_TYPE((PyArrayObject *)args[0]))
            Py_CLEAR(values);
        if (values)
            args[taken] = (PyObject *)values;
        else if (taken > 0 && is_setting(arg))
            args[taken] = Py_NewRef(arg);
        else
            break;
    }
    if (taken > 0 && taken == total)
        result = wrapped(PyObject_Vectorcall(function, args, (size_t)call.count, call.keywords));
    while (taken > 0)
        Py_DECREF(args[--taken]);
    return result ? result : decline();
}

/* (kernel, is_product, settings, *operands), of which some may be None. Calls one of autocast.nn's
   kernels with the result's dtype, the settings, and the operands as plain arrays. */
PyObject *fast_fused(PyObject *Py_UNUSED(detail), Call call)
{
    enum { KERNEL, IS_PRODUCT, SETTINGS, FIRST };
    if (call.keywords || call.count <= FIRST || call.count > FIRST + MAX_OPERANDS ||
        !PyDict_CheckExact(call.args[SETTINGS]))
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *inputs[MAX_OPERANDS], *args[1 + MAX_OPERANDS], *result = NULL;
    int count = 0;
    for (Py_ssize_t i = FIRST; i < call.count; i++)
        if (call.args[i] != Py_None)
            inputs[count++] = call.args[i];
    const bool is_product = call.args[IS_PRODUCT] == Py_True;
    Operands operands;
    View views[MAX_OPERANDS];
    bool is_usual =
        read_operands(&operands, inputs, count, is_product ? PRODUCT : ARITHMETIC, views);
    bool has_origin = false, has_activation = false;
    for (int i = 0; is_usual && i < count; i++) {
        is_usual = views[i].ndim > 0 && !operands.each[i].is_quantized;
        has_origin |= operands.each[i].origin != NULL;
        has_activation |= operands.each[i].is_ours && !operands.each[i].origin;
    }
    if (is_usual && (is_product || !has_origin || (has_activation && !operands.is_widened))) {
        args[0] = (PyObject *)operands.dtype;
        for (Py_ssize_t i = FIRST, next = 0; i < call.count; i++)
            args[1 + i - FIRST] =
                call.args[i] == Py_None ? Py_None : (PyObject *)operands.each[next++].values;
        result = wrapped(PyObject_VectorcallDict(
            call.args[KERNEL], args, (size_t)(1 + call.count - FIRST), call.args[SETTINGS]));
    }
    release_operands(&operands);
    return result ? result : decline();
}
