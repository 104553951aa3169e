/* Array.__array_ufunc__ for the usual calls: one narrow format, beside numbers and plain arrays.

   This is a shortcut through ufuncs.py and decides nothing of its own. Which ufuncs it takes, and
   as what, comes from the tables there, and every other call goes there. */
#include <math.h>

#include "binding.h"
#include "isa.h"

enum { FRAME_IS_NARROW = 1 }; /* the field's place in state.Frame */

typedef enum { ARITHMETIC, PREDICATE, COMPARISON, PRODUCT } Role;

typedef struct {
    Role role;
    Loop loop;
    bool folds;
    float initial;
} Shortcut;

static PyTypeObject *array_type, *readable_type;
static PyObject *general_path, *scope, *observer, *read_method, *call_method;
static PyObject *shortcuts; /* maps each ufunc to the bytes of its Shortcut */
static PyArray_Descr *float32_dtype, *bool_dtype;
static Loop add_loop;

typedef struct {
    int count;
    View views[MAX_INPUTS];
    double python_numbers[MAX_INPUTS];
    float numbers[MAX_INPUTS];
    PyObject *owned[MAX_INPUTS];
    PyArray_Descr *narrow; /* the dtype of the narrow operands */
    PyArray_Descr *dtype;  /* the dtype that all promote to */
} Operands;

static bool is_name(PyObject *object, const char *name)
{
    return PyUnicode_Check(object) && PyUnicode_CompareWithASCIIString(object, name) == 0;
}

static bool is_array(PyObject *object)
{
    return Py_IS_TYPE(object, array_type) || PyArray_CheckExact(object);
}

static bool in_narrow_scope(void)
{
    PyObject *frame;
    if (PyContextVar_Get(scope, NULL, &frame) < 0 || !frame)
        return false;
    bool narrow = PyTuple_GET_ITEM(frame, FRAME_IS_NARROW) == Py_True;
    Py_DECREF(frame);
    return narrow;
}

/* An audit has to see each operation, and so needs the general path. */
static bool is_observed(void)
{
    PyObject *current;
    if (PyContextVar_Get(observer, NULL, &current) < 0 || !current)
        return false;
    Py_DECREF(current);
    return current != Py_None;
}

static bool read_operand(Operands *operands, int i, PyObject *object)
{
    View *view = &operands->views[i];
    if (PyFloat_CheckExact(object) || PyLong_CheckExact(object) || PyBool_Check(object) ||
        Py_IS_TYPE(object, &PyDoubleArrType_Type)) {
        static const Format float64 = {.kind = KIND_FLOAT64, .size = 8};
        double value = operands->python_numbers[i] = PyFloat_AsDouble(object);
        view->data = (char *)&operands->python_numbers[i];
        view->format = &float64;
        view->ndim = 0;
        return value != -1 || !PyErr_Occurred();
    }
    if (PyArray_IsScalar(object, Generic))
        object = operands->owned[i] = PyArray_FromScalar(object, NULL);
    if (!object || !is_array(object) || !view_of((PyArrayObject *)object, view))
        return false;
    if (!is_narrow(view->format))
        return true;
    PyArray_Descr *dtype = PyArray_DESCR((PyArrayObject *)object);
    if (operands->narrow && operands->narrow->type_num != dtype->type_num)
        return false;
    operands->narrow = dtype;
    return true;
}

/* Makes operand i the float32 that a comparison sees, if it is a single float64. */
static bool round_for_comparison(Operands *operands, int i)
{
    View *view = &operands->views[i];
    if (view->ndim > 0 || view->format->kind != KIND_FLOAT64)
        return false;
    const Format *format = format_of(operands->narrow);
    double value = *(double *)view->data;
    float *number = &operands->numbers[i], odd = round_to_odd(value);
    uint16_t code;
    isa->narrow(format, &odd, 1, &code, false);
    isa->widen(format, &code, 1, number);
    /* Out of range, `odd` is on the same side of every narrow value as `value` is. */
    uint16_t max_code = (uint16_t)format->encoding.max_code;
    uint8_t max_byte = (uint8_t)max_code;
    float max;
    isa->widen(format, format->size == 1 ? (void *)&max_byte : (void *)&max_code, 1, &max);
    if (!(fabs(value) <= max) || *number == 0)
        *number = odd;
    view->data = (char *)number;
    view->format = &format_float32;
    return true;
}

static bool read_operands(Operands *operands, PyObject *const *inputs, Role role)
{
    bool wide = false, float64 = false;
    for (int i = 0; i < operands->count; i++) {
        if (!read_operand(operands, i, inputs[i]))
            return false;
        const View *view = &operands->views[i];
        float64 |= view->format->kind == KIND_FLOAT64 && view->ndim > 0;
        wide |= view->format->kind == KIND_FLOAT32 || float64;
    }
    bool widens = wide && !in_narrow_scope();
    if (!operands->narrow || (widens && float64))
        return false;
    operands->dtype = widens ? float32_dtype : operands->narrow;
    for (int i = 0; role == COMPARISON && !widens && i < operands->count; i++)
        if (!is_narrow(operands->views[i].format) && !round_for_comparison(operands, i))
            return false;
    return true;
}

typedef struct {
    PyObject *out, *axis; /* NULL where not given */
    bool keepdims;
} Options;

/* Fails for an option that only the general path knows. */
static bool read_options(Options *options, PyObject *const *values, PyObject *names, bool reduce)
{
    for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); i++) {
        PyObject *name = PyTuple_GET_ITEM(names, i), *value = values[i];
        if (reduce && is_name(name, "axis"))
            options->axis = value;
        else if (reduce && is_name(name, "keepdims") && PyBool_Check(value))
            options->keepdims = value == Py_True;
        else if (!reduce && is_name(name, "out") && PyTuple_Check(value) &&
                 PyTuple_GET_SIZE(value) == 1 && is_array(PyTuple_GET_ITEM(value, 0)))
            options->out = PyTuple_GET_ITEM(value, 0);
        else if (!(value == Py_None && is_name(name, "dtype")) &&
                 !(value == Py_True && is_name(name, "where")))
            return false;
    }
    return true;
}

static PyObject *run_shortcut(const Shortcut *shortcut, PyUFuncObject *ufunc, bool reduce,
                              const Operands *operands, const Options *options)
{
    Result result = {operands->dtype, array_type, reduce ? "reduce" : ufunc->name};
    PyArrayObject *out = (PyArrayObject *)options->out;
    if (reduce) {
        if (!shortcut->folds || !options->axis)
            Py_RETURN_NOTIMPLEMENTED;
        Reduction job = {shortcut->loop, shortcut->initial, .input = operands->views[0]};
        return call_reduction(&job, &result, options->axis, options->keepdims);
    }
    if (shortcut->role == PRODUCT) {
        if (out)
            Py_RETURN_NOTIMPLEMENTED;
        return call_product(operands->views[0], operands->views[1], &result);
    }
    if (shortcut->role != ARITHMETIC)
        result.dtype = bool_dtype;
    if (out) {
        const Format *format = format_of(PyArray_DESCR(out));
        bool takes_floats = format && (is_narrow(format) || format->kind == KIND_FLOAT32);
        if (shortcut->role == ARITHMETIC ? !takes_floats : PyArray_TYPE(out) != NPY_BOOL)
            Py_RETURN_NOTIMPLEMENTED;
    }
    Elementwise job;
    job.loop = shortcut->loop;
    job.input_count = operands->count;
    memcpy(job.inputs, operands->views, (size_t)operands->count * sizeof(View));
    return call_elementwise(&job, &result, out);
}

/* `args` are the ufunc, the method's name, the inputs, and the values of `names`. */
static PyObject *try_shortcut(PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    if (count < 3 || !Py_IS_TYPE(args[0], &PyUFunc_Type) || is_observed())
        Py_RETURN_NOTIMPLEMENTED;
    PyUFuncObject *ufunc = (PyUFuncObject *)args[0];
    PyObject *entry = PyDict_GetItem(shortcuts, args[0]);
    bool reduce = !is_name(args[1], "__call__");
    Options options = {0};
    if (!entry || (reduce && !is_name(args[1], "reduce")) ||
        count - 2 != (reduce ? 1 : ufunc->nin) ||
        !read_options(&options, args + count, names, reduce))
        Py_RETURN_NOTIMPLEMENTED;

    Shortcut shortcut;
    memcpy(&shortcut, PyBytes_AS_STRING(entry), sizeof shortcut);
    Operands operands;
    operands.count = (int)count - 2;
    operands.narrow = NULL;
    memset(operands.owned, 0, sizeof operands.owned);
    PyObject *result;
    if (read_operands(&operands, args + 2, shortcut.role)) {
        result = run_shortcut(&shortcut, ufunc, reduce, &operands, &options);
    } else {
        PyErr_Clear(); /* the general path meets the same fault, and reports it */
        result = Py_NewRef(Py_NotImplemented);
    }
    for (int i = 0; i < operands.count; i++)
        Py_XDECREF(operands.owned[i]);
    return result;
}

static bool is_variable(PyObject *object)
{
    return !is_array(object) && PyObject_TypeCheck(object, readable_type);
}

/* Reads the variables of a call with no options. If this declines, NumPy asks them next. */
static PyObject *try_with_variables(PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    PyObject *values[2 + MAX_INPUTS];
    if (names || count > 2 + MAX_INPUTS || !is_name(args[1], "__call__") ||
        !PyDict_GetItem(shortcuts, args[0]))
        Py_RETURN_NOTIMPLEMENTED;
    Py_ssize_t ready = 0;
    for (; ready < count; ready++) {
        PyObject *arg = args[ready];
        values[ready] =
            is_variable(arg) ? PyObject_CallMethodNoArgs(arg, read_method) : Py_NewRef(arg);
        if (!values[ready])
            break;
    }
    PyObject *result = ready == count ? try_shortcut(values, count, NULL) : NULL;
    while (ready > 0)
        Py_DECREF(values[--ready]);
    return result;
}

static PyObject *array_ufunc(PyObject *self, PyObject *const *args, Py_ssize_t count,
                             PyObject *names)
{
    for (Py_ssize_t i = 2; i < count; i++)
        if (is_variable(args[i]))
            return try_with_variables(args, count, names);
    PyObject *result = try_shortcut(args, count, names);
    if (result != Py_NotImplemented)
        return result;
    Py_DECREF(result);
    PyObject *method = PyMethod_New(general_path, self);
    if (!method)
        return NULL;
    result = PyObject_Vectorcall(method, args, (size_t)count, names);
    Py_DECREF(method);
    return result;
}

PyObject *dispatch_binary(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 3 || !(Py_IS_TYPE(args[1], array_type) || Py_IS_TYPE(args[2], array_type)))
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *call[] = {args[0], call_method, args[1], args[2]};
    return try_shortcut(call, 4, NULL);
}

PyObject *dispatch_mean(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    Reduction job = {.loop = add_loop, .mean = true};
    if (count != 3 || !add_loop.function || !is_array(args[0]) || !PyBool_Check(args[2]) ||
        !view_of((PyArrayObject *)args[0], &job.input) || !is_narrow(job.input.format) ||
        is_observed())
        Py_RETURN_NOTIMPLEMENTED;
    Result result = {PyArray_DESCR((PyArrayObject *)args[0]), array_type, "reduce"};
    return call_reduction(&job, &result, args[1], args[2] == Py_True);
}

/* The loop that takes float32 and gives `output`; its function is NULL if there is none. */
static Loop find_loop(PyUFuncObject *ufunc, int output)
{
    for (int i = 0; ufunc->nout == 1 && ufunc->nin <= MAX_INPUTS && i < ufunc->ntypes; i++) {
        const char *types = ufunc->types + i * ufunc->nargs;
        bool matches = types[ufunc->nin] == output;
        for (int j = 0; j < ufunc->nin; j++)
            matches &= types[j] == NPY_FLOAT;
        if (matches && ufunc->functions)
            return (Loop){ufunc->functions[i], ufunc->data ? ufunc->data[i] : NULL};
    }
    return (Loop){NULL, NULL};
}

static int add_shortcut(PyObject *row)
{
    static const char *const role_names[] = {"arithmetic", "predicate", "comparison", "product"};
    PyUFuncObject *ufunc;
    PyObject *role, *initial;
    if (!PyArg_ParseTuple(row, "O!UO", &PyUFunc_Type, &ufunc, &role, &initial))
        return -1;
    Shortcut shortcut = {.folds = initial != Py_None};
    while (!is_name(role, role_names[shortcut.role]))
        if (++shortcut.role > PRODUCT)
            return 0; /* a role for the general path */
    shortcut.loop = find_loop(ufunc, shortcut.role == PREDICATE || shortcut.role == COMPARISON
                                         ? NPY_BOOL
                                         : NPY_FLOAT);
    if (!shortcut.loop.function || (ufunc->core_enabled && shortcut.role != PRODUCT))
        return 0;
    if (shortcut.folds)
        shortcut.initial = (float)PyFloat_AsDouble(initial);
    if (strcmp(ufunc->name, "add") == 0)
        add_loop = shortcut.loop;
    PyObject *entry = PyBytes_FromStringAndSize((const char *)&shortcut, sizeof shortcut);
    int failed = !entry || PyErr_Occurred() || PyDict_SetItem(shortcuts, (PyObject *)ufunc, entry);
    Py_XDECREF(entry);
    return -failed;
}

PyObject *install_dispatch(PyObject *Py_UNUSED(module), PyObject *args)
{
    static PyMethodDef method = {"__array_ufunc__", (PyCFunction)(void (*)(void))array_ufunc,
                                 METH_FASTCALL | METH_KEYWORDS, NULL};
    PyObject *array, *readable, *general, *variable, *watching, *rows;
    if (!PyArg_ParseTuple(args, "O!O!OO!O!O!", &PyType_Type, &array, &PyType_Type, &readable,
                          &general, &PyContextVar_Type, &variable, &PyContextVar_Type, &watching,
                          &PyList_Type, &rows))
        return NULL;
    /* These live as long as the process. */
    array_type = (PyTypeObject *)Py_NewRef(array);
    readable_type = (PyTypeObject *)Py_NewRef(readable);
    general_path = Py_NewRef(general);
    scope = Py_NewRef(variable);
    observer = Py_NewRef(watching);
    float32_dtype = PyArray_DescrFromType(NPY_FLOAT);
    bool_dtype = PyArray_DescrFromType(NPY_BOOL);
    if (!(read_method = PyUnicode_InternFromString("_operand")) ||
        !(call_method = PyUnicode_InternFromString("__call__")) || !(shortcuts = PyDict_New()))
        return NULL;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(rows); i++)
        if (add_shortcut(PyList_GET_ITEM(rows, i)) < 0)
            return NULL;
    return PyDescr_NewMethod(array_type, &method);
}
