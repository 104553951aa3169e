/* Ufuncs, operators, np.dot and np.where. */
#include "python/fast_path.h"

static const Options no_options;

/* A new reference to the values of `out` if a kernel can put its result there, or NULL. */
static PyArrayObject *output_of(PyObject *out, Role role)
{
    PyArrayObject *values = PyArray_CheckExact(out) || is_simple_array(out) ? values_of(out) : NULL;
    const Format *format = values && role != PRODUCT ? format_of(PyArray_DESCR(values)) : NULL;
    if (!format || !(role == ARITHMETIC ? format->kind < KIND_FLOAT64 : format->kind == KIND_BOOL))
        Py_CLEAR(values);
    return values;
}

/* Applies the rules that are particular to arithmetic. Returns false if they need Python. */
static bool prepare_arithmetic(Operands *operands, const Rule *rule, PyArray_Descr *asked,
                               View *views)
{
    if (!rule->has_bounds && are_single_values(operands, views)) {
        operands->dtype = known.float32;
        operands->is_widened = true;
    }
    operands->dtype = asked ? asked : operands->dtype;
    if (rule->has_bounds && !numbers_round_safely(operands, views, true))
        return false;
    /* A result whose dtype was asked for gets no origin, and is not wide if that is narrow. */
    if (asked && (is_narrow(format_of(asked)) || !operands->is_widened))
        return true;
    return settle_origins(operands, views, false);
}

static PyObject *apply(PyObject *ufunc, PyObject *const *inputs, Py_ssize_t count,
                       const Options *options)
{
    Rule rule;
    if (!find_rule(ufunc, &rule) || count != ((PyUFuncObject *)ufunc)->nin)
        Py_RETURN_NOTIMPLEMENTED;
    const bool tests = rule.role == PREDICATE || rule.role == COMPARISON;
    if (options->dtype && (tests || options->out))
        Py_RETURN_NOTIMPLEMENTED;
    PyArrayObject *out = options->out ? output_of(options->out, rule.role) : NULL;
    if (options->out && !out)
        Py_RETURN_NOTIMPLEMENTED;

    PyArray_Descr *asked = out ? PyArray_DESCR(out) : options->dtype;
    Elementwise job;
    Operands operands;
    PyObject *value;
    job.loop = rule.loop;
    job.input_count = (int)count;
    if (read_operands(&operands, inputs, job.input_count, rule.role, job.views) &&
        (tests ? prepare_test(&operands, rule.role, job.views)
               : rule.role == PRODUCT || prepare_arithmetic(&operands, &rule, asked, job.views))) {
        Result result = {tests ? known.boolean : asked ? asked : operands.dtype,
                         true, ((PyUFuncObject *)ufunc)->name};
        value = rule.role == PRODUCT ? call_product(job.views[0], job.views[1], &result)
                                     : call_elementwise(&job, &result, out);
        if (out && value == (PyObject *)out)
            Py_SETREF(value, Py_NewRef(options->out));
        else
            value = with_origin(value, &operands, ufunc, names.__call__, Py_None);
    } else {
        value = decline();
    }
    release_operands(&operands);
    Py_XDECREF(out);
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

PyObject *fast_in_place(PyObject *ufunc, Call call)
{
    if (call.keywords || call.count != 2 || !Py_IS_TYPE(call.args[0], known.array) ||
        SLOT(call.args[0], known.rebinds) != Py_False)
        Py_RETURN_NOTIMPLEMENTED;
    return apply(ufunc, call.args, 2, &(Options){.out = call.args[0]});
}

/* x ** 2 */
PyObject *fast_square(PyObject *square, Call call)
{
    int overflow;
    if (call.keywords || call.count != 2 || !PyLong_CheckExact(call.args[1]) ||
        PyLong_AsLongAndOverflow(call.args[1], &overflow) != 2)
        Py_RETURN_NOTIMPLEMENTED;
    return apply(square, call.args, 1, &no_options);
}

/* With a vector or a matrix on the right, np.dot is `matmul`. */
PyObject *fast_dot(PyObject *matmul, Call call)
{
    if (call.keywords || call.count != 2)
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *origin = NULL;
    PyArrayObject *right = values_of(call.args[1]);
    right = right ? right : cached_cast(call.args[1], narrow_scope(), &origin);
    const bool is_matmul = right && PyArray_NDIM(right) <= 2;
    Py_XDECREF(right);
    Py_XDECREF(origin);
    return is_matmul ? apply(matmul, call.args, 2, &no_options) : decline();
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
    View *choices = job.views + 1;
    const bool is_usual = read_operands(&operands, call.args + 1, 2, ARITHMETIC, choices) &&
                          numbers_round_safely(&operands, choices, false) &&
                          settle_origins(&operands, choices, false) && !operands.steps;
    const Result result = {is_usual ? operands.dtype : NULL, true, "where"};
    PyObject *value = is_usual ? call_elementwise(&job, &result, NULL) : decline();
    release_operands(&operands);
    return value;
}
