/* Reads numbers, arrays and variables as views, and has promotion.py promote them. */
#include <math.h>

#include "core/isa.h"
#include "python/fast_path.h"

static bool read_number(Operand *operand, PyObject *object, View *view)
{
    operand->number = PyFloat_AsDouble(object);
    view->data = (char *)&operand->number;
    view->format = &format_float64;
    view->ndim = 0;
    if (operand->number != -1 || !PyErr_Occurred())
        return true;
    PyErr_Clear(); /* an integer beyond float64, which NumPy words the error for */
    return false;
}

/* Returns a new array of the shape of `values`, over an origin that is the bytes of a row. */
static PyObject *row_from(PyObject *origin, PyArrayObject *values)
{
    PyObject *row = PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(known.float32),
                                         PyArray_NDIM(values), PyArray_DIMS(values), NULL,
                                         PyBytes_AS_STRING(origin), 0, NULL);
    if (row && PyArray_SetBaseObject((PyArrayObject *)row, Py_NewRef(origin)) < 0)
        Py_CLEAR(row);
    return row;
}

static bool read_quantized(Operand *operand, PyObject *quantized, View *view)
{
    if (!Py_IS_TYPE(quantized, known.quantized) ||
        !view_of_quantized(quantized, view, &operand->format))
        return false;
    operand->values = (PyArrayObject *)Py_NewRef(SLOT(quantized, known.blocks));
    return operand->is_ours = operand->is_quantized = true;
}

static bool read_operand(Operand *operand, PyArray_Descr *scope, View *view)
{
    PyObject *object = operand->given;
    if (Py_IS_TYPE(object, known.array)) {
        operand->values = values_of(object);
        operand->origin = operand->values ? origin_of(object) : NULL;
        operand->is_ours = true;
        operand->is_scalar = SLOT(object, known.is_scalar) == Py_True;
        if (operand->origin && PyBytes_CheckExact(operand->origin)) {
            Py_SETREF(operand->origin, row_from(operand->origin, operand->values));
            if (!operand->origin)
                return false;
        }
    } else if (Py_IS_TYPE(object, known.quantized)) {
        return read_quantized(operand, object, view);
    } else if (Py_IS_TYPE(object, known.wrapper) || Py_IS_TYPE(object, known.view)) {
        PyObject *held = cached_quantized(object);
        const bool is_cast = held == Py_None;
        const bool is_read = held && read_quantized(operand, held, view);
        Py_XDECREF(held);
        if (!is_cast)
            return is_read && arrange_as(object, view);
        operand->values = cached_cast(object, scope, &operand->origin);
        operand->is_ours = operand->is_variable = true;
    } else if (PyFloat_CheckExact(object) || PyLong_CheckExact(object) || PyBool_Check(object) ||
               Py_IS_TYPE(object, &PyDoubleArrType_Type)) {
        return read_number(operand, object, view);
    } else if (PyArray_CheckExact(object)) {
        operand->values = (PyArrayObject *)Py_NewRef(object);
    } else if (PyArray_IsScalar(object, Generic)) {
        operand->values = (PyArrayObject *)PyArray_FromScalar(object, NULL);
    }
    return operand->values && view_of(operand->values, view) &&
           (operand->is_ours || !is_narrow(view->format) || view->ndim > 0);
}

static PyObject *types_of(PyArray_Descr *const *dtypes, int count)
{
    PyObject *types = PyTuple_New(count);
    for (int i = 0; types && i < count; i++)
        PyTuple_SET_ITEM(types, i, Py_NewRef(dtypes[i]->typeobj));
    return types;
}

/* Sets the result's dtype, and whether a plain array has widened it. */
static bool promote(Operands *operands, Role role, const View *views)
{
    PyArray_Descr *scope = operands->scope, *narrow[MAX_OPERANDS], *plain[MAX_OPERANDS];
    int narrow_count = 0, plain_count = 0;
    for (int i = 0; i < operands->count; i++) {
        const Operand *operand = &operands->each[i];
        if (!operand->is_ours && !views[i].ndim && (scope || views[i].format->kind == KIND_FLOAT64))
            continue; /* It is a number. */
        if (operand->is_quantized && !scope)
            continue; /* With no narrow scope, it counts as a number too. */
        PyArray_Descr *dtype = operand->is_quantized ? scope : PyArray_DESCR(operand->values);
        if ((operand->is_quantized || is_narrow(views[i].format)) &&
            (!narrow_count || narrow[0]->type_num != dtype->type_num))
            narrow[narrow_count++] = dtype;
        if (!operand->is_ours)
            plain[plain_count++] = dtype;
    }
    operands->has_plain = plain_count > 0;
    if (!narrow_count) { /* beside a QuantizedArray */
        operands->dtype = known.float32;
        return plain_count == 1 && plain[0]->type_num == NPY_FLOAT && operands->count == 2;
    }
    if (narrow_count == 1 && !plain_count) {
        operands->dtype = narrow[0];
        return true;
    }
    PyObject *args[] = {scope ? (PyObject *)scope->typeobj : Py_None,
                        role == PRODUCT ? Py_True : Py_False, types_of(narrow, narrow_count),
                        types_of(plain, plain_count)};
    PyObject *promotion =
        args[2] && args[3] ? PyObject_Vectorcall(known.promote_types, args, 4, NULL) : NULL;
    int is_widened = 0;
    bool is_known = promotion && PyArg_ParseTuple(promotion, "O!p", &PyArrayDescr_Type,
                                                  &operands->dtype, &is_widened);
    Py_XDECREF(promotion); /* the dtype lives on in the table of formats */
    Py_XDECREF(args[2]);
    Py_XDECREF(args[3]);
    operands->is_widened = is_widened;
    if (is_widened && role == ARITHMETIC)
        note_widening();
    return is_known && operands->dtype->type_num != NPY_DOUBLE;
}

bool read_operands(Operands *operands, PyObject *const *inputs, int count, Role role, View *views)
{
    bool has_ours = false;
    operands->scope = narrow_scope();
    operands->dtype = NULL;
    operands->is_widened = false;
    operands->steps = operands->held = 0;
    for (operands->count = 0; operands->count < count;) {
        const int i = operands->count++;
        operands->each[i] = (Operand){.given = inputs[i]};
        if (!read_operand(&operands->each[i], operands->scope, &views[i]) ||
            (operands->each[i].is_quantized && role != PRODUCT))
            return false;
        has_ours |= operands->each[i].is_ours;
    }
    return has_ours && promote(operands, role, views);
}

void release_operands(Operands *operands)
{
    for (int i = 0; i < operands->count; i++) {
        Py_XDECREF(operands->each[i].values);
        Py_XDECREF(operands->each[i].origin);
    }
}

bool are_single_values(const Operands *operands, const View *views)
{
    for (int i = 0; i < operands->count; i++)
        if (views[i].ndim > 0 || (operands->each[i].is_ours && !operands->each[i].is_scalar))
            return false;
    return true;
}

/* As in origins.py: the fields of a tuple that stands for an origin. */
enum { STEPS, HELD, OWNER, NAME, OPTIONS, FIRST_OPERAND };

static bool plan_origin(Operands *operands, bool is_reduction)
{
    Py_ssize_t most_held = known.small;
    for (int i = 0; i < operands->count; i++) {
        PyObject *origin = operands->each[i].origin;
        Py_ssize_t steps = 0, held = 0;
        if (origin && PyTuple_CheckExact(origin)) {
            steps = PyLong_AsSsize_t(PyTuple_GET_ITEM(origin, STEPS));
            held = PyLong_AsSsize_t(PyTuple_GET_ITEM(origin, HELD));
        } else if (origin && PyArray_CheckExact(origin) &&
                   PyArray_TYPE((PyArrayObject *)origin) == NPY_FLOAT) {
            held = PyArray_SIZE((PyArrayObject *)origin);
        } else if (operands->each[i].values) {
            return false;
        }
        operands->steps = greater(operands->steps, steps + 1);
        operands->held += held;
        if (origin && !is_reduction)
            most_held =
                greater(most_held, known.most_held * PyArray_SIZE(operands->each[i].values));
    }
    return operands->steps < known.most_steps && operands->held <= most_held;
}

PyObject *with_origin(PyObject *result, const Operands *operands, PyObject *owner, PyObject *name,
                      PyObject *options)
{
    if (!operands->steps || !result || !Py_IS_TYPE(result, known.array))
        return result;
    PyArrayObject *values = (PyArrayObject *)SLOT(result, known.narrow);
    const Py_ssize_t held = greater(operands->held, PyArray_SIZE(values));
    PyObject *fields[FIRST_OPERAND + MAX_INPUTS] = {
        PyLong_FromSsize_t(operands->steps), PyLong_FromSsize_t(held), owner, name, options};
    for (int i = 0; i < operands->count; i++) {
        const Operand *operand = &operands->each[i];
        fields[FIRST_OPERAND + i] = operand->origin ? operand->origin : operand->given;
    }
    PyObject *origin =
        fields[STEPS] && fields[HELD] ? PyTuple_New(FIRST_OPERAND + operands->count) : NULL;
    for (int i = 0; origin && i < FIRST_OPERAND + operands->count; i++)
        PyTuple_SET_ITEM(origin, i, Py_NewRef(fields[i]));
    Py_XDECREF(fields[STEPS]);
    Py_XDECREF(fields[HELD]);
    if (origin)
        Py_SETREF(SLOT(result, known.origin), origin);
    else
        Py_CLEAR(result);
    return result;
}

bool settle_origins(Operands *operands, View *views, bool is_reduction)
{
    bool any = false, all = true, are_masters = true;
    for (int i = 0; i < operands->count; i++) {
        const Operand *operand = &operands->each[i];
        any |= operand->origin != NULL;
        all &= operand->origin || !operand->is_ours;
        /* NumPy would compute in float64 beside any other array, and so round otherwise. */
        are_masters &= views[i].ndim > 0 && views[i].format->kind < KIND_FLOAT64 &&
                       (!operand->origin || PyArray_CheckExact(operand->origin));
    }
    if (!any || !(operands->is_widened && operands->scope))
        return !all || operands->is_widened || plan_origin(operands, is_reduction);
    for (int i = 0; are_masters && i < operands->count; i++)
        if (operands->each[i].origin)
            are_masters = view_of((PyArrayObject *)operands->each[i].origin, &views[i]) &&
                          views[i].format->kind == KIND_FLOAT32;
    return are_masters;
}

/* Returns whether an operand is a float or a Python number, and what it is worth. */
static bool is_number(const View *view, double *value)
{
    const Kind kind = view->format->kind;
    if (view->ndim > 0 || (kind != KIND_FLOAT64 && kind != KIND_FLOAT32))
        return false;
    *value = kind == KIND_FLOAT64 ? *(double *)view->data : *(float *)view->data;
    return true;
}

static bool is_in_range(const Format *format, double value)
{
    return fabs(value) <= float_of(largest_bits(&format->encoding));
}

static float nearest(const Format *format, double value)
{
    float number = round_to_odd(value);
    uint16_t code;
    isa->narrow(format, &number, 1, &code, false);
    isa->widen(format, &code, 1, &number);
    return number;
}

bool numbers_round_safely(const Operands *operands, const View *views, bool are_bounds)
{
    const Format *format = format_of(operands->dtype);
    for (int i = 0; is_narrow(format) && i < operands->count; i++) {
        double value;
        if (!is_number(&views[i], &value)) {
            if (!views[i].ndim && !operands->each[i].is_ours)
                return false;
        } else if (isfinite(value)) {
            const float rounded = are_bounds ? nearest(format, value) : 2;
            if (!is_in_range(format, value) ||
                (rounded != value && (rounded == 0 || fabsf(rounded) == 1)))
                return false;
        }
    }
    return true;
}

bool prepare_test(Operands *operands, Role role, View *views)
{
    const Format *format = format_of(operands->dtype);
    for (int i = 0; i < operands->count; i++) {
        Operand *operand = &operands->each[i];
        const Kind kind = views[i].format->kind;
        double value;
        if (operand->is_variable && operands->has_plain)
            return false; /* Python compares the master. */
        if (role == PREDICATE && kind == KIND_FLOAT64)
            return false; /* 1e-300 is true, and would not be as a float32 */
        if (role == PREDICATE || operand->is_ours || (kind < KIND_FLOAT64 && operands->has_plain))
            continue;
        if (!is_narrow(format) || !is_number(&views[i], &value))
            return false;
        /* Out of range, the odd float32 is on the same side of every narrow value as `value`. */
        operand->rounded = nearest(format, value);
        if (!is_in_range(format, value) || operand->rounded == 0)
            operand->rounded = round_to_odd(value);
        views[i].data = (char *)&operand->rounded;
        views[i].format = &format_float32;
    }
    return true;
}
