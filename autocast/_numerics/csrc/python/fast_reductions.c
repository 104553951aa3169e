/* sum, max, min, mean, var, std, norm, argmax and argmin, as functions and as methods. */
#include "python/fast_path.h"

/* As `with_origin`, for a reduction. */
static PyObject *with_options(PyObject *result, const Operands *operands, PyObject *ufunc,
                              Statistic statistic, const Options *options)
{
    PyObject *const functions[] = {names.reduce, names.mean, names.var, names.std};
    PyObject *given = Py_BuildValue(statistic >= VARIANCE ? "{OOOOOn}" : "{OOOO}", names.axis,
                                    options->axis ? options->axis : Py_None, names.keepdims,
                                    options->keepdims ? Py_True : Py_False, names.ddof,
                                    (Py_ssize_t)options->ddof);
    if (given)
        result = with_origin(result, operands, statistic == TOTAL ? ufunc : Py_None,
                             functions[statistic], given);
    else
        Py_CLEAR(result);
    Py_XDECREF(given);
    return result;
}

PyObject *reduce(PyObject *ufunc, Statistic statistic, PyObject *input, const Options *options)
{
    UfuncRule rule;
    if (!find_rule(ufunc, &rule) || !rule.folds)
        Py_RETURN_NOTIMPLEMENTED;
    Reduction job = {rule.loop, rule.initial, statistic, options->ddof, known.long_sum};
    Operands operands;
    PyObject *value;
    if (read_operands(&operands, &input, 1, ARITHMETIC, &job.input) &&
        (options->dtype || statistic == POSITION || settle_origins(&operands, &job.input, true)) &&
        !(statistic == NORM && operands.steps)) {
        PyArray_Descr *dtype = options->dtype ? options->dtype : operands.dtype;
        Result result = {statistic == POSITION ? known.intp : dtype, true, "reduce"};
        value = call_reduction(&job, &result, options->axis ? options->axis : Py_None,
                               options->keepdims);
        if (operands.steps && value)
            value = with_options(value, &operands, ufunc, statistic, options);
    } else {
        value = decline();
    }
    release_operands(&operands);
    return value;
}

/* (array, axis=None, **options) */
static PyObject *reduce_as(PyObject *ufunc, Statistic statistic, Call call)
{
    Options options = {.axis = call.count == 2 ? call.args[1] : NULL};
    const int allowed = AXIS | KEEPDIMS |
                        (statistic >= MEAN && statistic <= DEVIATION ? DTYPE : 0) |
                        (statistic == VARIANCE || statistic == DEVIATION ? DDOF : 0);
    if (call.count < 1 || call.count > 2 || !read_options(call, allowed, &options))
        Py_RETURN_NOTIMPLEMENTED;
    /* A norm's second argument is its order, and with no axis NumPy takes it by a product. */
    const bool has_one_axis = options.axis && PyLong_CheckExact(options.axis);
    if ((statistic == NORM && (call.count == 2 || !has_one_axis)) ||
        (statistic == POSITION && options.axis && PyTuple_Check(options.axis)))
        Py_RETURN_NOTIMPLEMENTED;
    return reduce(ufunc, statistic, call.args[0], &options);
}

PyObject *fast_total(PyObject *ufunc, Call call) { return reduce_as(ufunc, TOTAL, call); }
PyObject *fast_mean(PyObject *add, Call call) { return reduce_as(add, MEAN, call); }
PyObject *fast_var(PyObject *add, Call call) { return reduce_as(add, VARIANCE, call); }
PyObject *fast_std(PyObject *add, Call call) { return reduce_as(add, DEVIATION, call); }
PyObject *fast_norm(PyObject *add, Call call) { return reduce_as(add, NORM, call); }
PyObject *fast_position(PyObject *ufunc, Call call) { return reduce_as(ufunc, POSITION, call); }
