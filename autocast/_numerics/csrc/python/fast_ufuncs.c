/* Ufuncs, operators, np.dot and np.where. */
#include "python/fast_path.h"

static const Options no_options;

static bool can_take_result(PyArrayObject *out, Role role)
{
    const Format *format = format_of(PyArray_DESCR(out));
    if (role == ARITHMETIC)
        return format && format->kind < KIND_FLOAT64;
    return role != PRODUCT && PyArray_TYPE(out) == NPY_BOOL;
}

static PyObject *apply(PyObject *ufunc, PyObject *const *inputs, Py_ssize_t count,
                       const Options *options)
{
    Rule rule;
    PyArrayObject *out = (PyArrayObject *)options->out;
    if (!find_rule(ufunc, &rule) || count != ((PyUFuncObject *)ufunc)->nin ||
        (out && !can_take_result(out, rule.role)))
        Py_RETURN_NOTIMPLEMENTED;
    const bool tests = rule.role == PREDICATE || rule.role == COMPARISON;
    if (tests && options->in_float32)
        Py_RETURN_NOTIMPLEMENTED;

    Elementwise job;
    Operands operands;
    PyObject *value;
    job.loop = rule.loop;
    job.input_count = (int)count;
    if (read_operands(&operands, inputs, job.input_count, rule.role, job.views)) {
        Result result = {tests                 ? known.boolean
                         : options->in_float32 ? known.float32
                                               : operands.dtype,
                         known.array, ((PyUFuncObject *)ufunc)->name};
        value = rule.role == PRODUCT ? call_product(job.views[0], job.views[1], &result)
                                     : call_elementwise(&job, &result, out);
    } else {
        value = decline();
    }
    release_operands(&operands);
    return value;
}

/* __array_ufunc__(self, ufunc, method, *inputs, **options) */
PyObject *fast_ufunc(PyObject *Py_UNUSED(detail), Call call)
{
    Options options = {0};
    if (call.count > 3 && is_name(call.args[2], names.__call__) &&
        read_options(call, OUT | DTYPE, &options))
        return apply(call.args[1], call.args + 3, call.count - 3, &options);
    if (call.count == 4 && is_name(call.args[2], names.reduce) &&
        read_options(call, AXIS | KEEPDIMS | DTYPE, &options) && options.axis)
        return reduce(call.args[1], TOTAL, call.args[3], &options);
    Py_RETURN_NOTIMPLEMENTED;
}

PyObject *fast_operator(PyObject *ufunc, Call call)
{
    if (call.keywords)
        Py_RETURN_NOTIMPLEMENTED;
    return apply(ufunc, call.args, call.count, &no_options);
}

PyObject *fast_reflected(PyObject *ufunc, Call call)
{
    if (call.keywords || call.count != 2)
        Py_RETURN_NOTIMPLEMENTED;
    return apply(ufunc, (PyObject *[]){call.args[1], call.args[0]}, 2, &no_options);
}

/* With a vector or a matrix on the right, np.dot is `matmul`. */
PyObject *fast_dot(PyObject *matmul, Call call)
{
    if (call.keywords || call.count != 2)
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *right = is_array(call.args[1]) ? Py_NewRef(call.args[1]) : cached_cast(call.args[1]);
    PyObject *value = right && PyArray_NDIM((PyArrayObject *)right) <= 2
                          ? apply(matmul, (PyObject *[]){call.args[0], right}, 2, &no_options)
                          : decline();
    Py_XDECREF(right);
    return value;
}

PyObject *fast_where(PyObject *Py_UNUSED(detail), Call call)
{
    Elementwise job;
    if (call.keywords || call.count != 3 || !PyArray_CheckExact(call.args[0]) ||
        !view_of((PyArrayObject *)call.args[0], job.views) ||
        job.views->format->kind != KIND_BOOL || job.views->ndim == 0)
        Py_RETURN_NOTIMPLEMENTED;
    job.loop = choice_loop;
    job.input_count = 3;
    Operands operands;
    PyObject *value =
        read_operands(&operands, call.args + 1, 2, ARITHMETIC, job.views + 1)
            ? call_elementwise(&job, &(Result){operands.dtype, known.array, "where"}, NULL)
            : decline();
    release_operands(&operands);
    return value;
}
