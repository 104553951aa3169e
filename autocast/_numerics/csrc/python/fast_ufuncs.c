/* Ufuncs, operators and np.where. */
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
static bool prepare_arithmetic(Operands *operands, const UfuncRule *rule, PyArray_Descr *asked,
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

/* A new reference to the table that gives a call's results, or NULL. */
static PyObject *table_for(PyObject *ufunc, const UfuncRule *rule, const Operands *operands,
                           const View *views, PyArray_Descr *dtype)
{
    const Format *format = views->format;
    if (rule->role != ARITHMETIC || rule->loop.basic || format != format_of(dtype) ||
        !is_narrow(format) || format->size != 2 || !views->ndim)
        return NULL;
    if (operands->count == 1)
        return find_table(ufunc, dtype, NULL);
    const bool is_power = strcmp(((PyUFuncObject *)ufunc)->name, "power") == 0;
    return is_power && !operands->each[1].values ? find_table(ufunc, dtype, operands->each[1].given)
                                                 : NULL;
}

static PyObject *compute(PyObject *ufunc, const UfuncRule *rule, const Operands *operands,
                         Elementwise *job, Result *result, PyArrayObject *out, PyObject *where)
{
    if ((job->is_masked = where != NULL)) {
        View *mask = &job->views[operands->count];
        job->loop = rule->loop, job->input_count = operands->count + 1;
        const bool is_usual =
            out && PyArray_ITEMSIZE(out) == 2 && rule->loop.basic && operands->count < MAX_INPUTS &&
            view_of((PyArrayObject *)where, mask) && mask->format->kind == KIND_BOOL;
        return is_usual ? call_elementwise(job, result, out) : decline();
    }
    if (rule->role == PRODUCT) {
        result->may_round = may_round(operands, result->dtype);
        return call_product(job->views, job->views + 1, strcmp(result->name, "vecdot") ? 2 : 1,
                            result);
    }
    /* Another library's table may decline halfway, so it cannot write to `out`. */
    PyObject *table = rule->loop.function || !out
                          ? table_for(ufunc, rule, operands, job->views, result->dtype)
                          : NULL;
    if (!table && (!rule->loop.function || PyErr_Occurred()))
        return decline();
    job->loop = table ? (Loop){0} : rule->loop;
    job->input_count = table ? 1 : operands->count;
    job->table = table ? (const uint32_t *)PyBytes_AS_STRING(table) : NULL;
    PyObject *value = call_elementwise(job, result, out);
    Py_XDECREF(table);
    return value;
}

static PyObject *apply(PyObject *ufunc, PyObject *const *inputs, Py_ssize_t count,
                       const Options *options)
{
    UfuncRule rule = {ARITHMETIC}; /* with no loop, for another library's ufunc */
    if (!(find_rule(ufunc, &rule) || (Py_IS_TYPE(ufunc, &PyUFunc_Type) && count == 1)) ||
        count != ((PyUFuncObject *)ufunc)->nin)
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
    if (read_operands(&operands, inputs, (int)count, rule.role, job.views) &&
        (tests ? prepare_test(&operands, rule.role, job.views)
               : rule.role == PRODUCT || prepare_arithmetic(&operands, &rule, asked, job.views))) {
        Result result = {tests ? known.boolean : asked ? asked : operands.dtype,
                         true, ((PyUFuncObject *)ufunc)->name};
        value = compute(ufunc, &rule, &operands, &job, &result, out, options->where);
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
        read_options(call, OUT | DTYPE | WHERE, &options))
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

/* x ** number. As for an ndarray, some exponents have ufuncs of their own: `ufuncs` maps those, and
   None to `np.power`. */
PyObject *fast_power(PyObject *ufuncs, Call call)
{
    if (call.keywords || call.count != 2 ||
        !(PyLong_CheckExact(call.args[1]) || PyFloat_CheckExact(call.args[1])))
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *ufunc = PyDict_GetItem(ufuncs, call.args[1]);
    return apply(ufunc ? ufunc : PyDict_GetItem(ufuncs, Py_None), call.args, ufunc ? 1 : 2,
                 &no_options);
}

PyObject *fast_where(PyObject *Py_UNUSED(detail), Call call)
{
    Elementwise job;
    if (call.keywords || call.count != 3 || !PyArray_CheckExact(call.args[0]) ||
        !view_of((PyArrayObject *)call.args[0], job.views) ||
        job.views->format->kind != KIND_BOOL || job.views->ndim == 0)
        Py_RETURN_NOTIMPLEMENTED;
    job.loop = (Loop){isa->choose};
    job.input_count = 3;
    job.is_masked = false;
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
