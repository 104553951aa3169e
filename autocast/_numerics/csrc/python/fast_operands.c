/* Reads numbers, arrays and variables as views, and promotes them as promotion.py does. */
#include <math.h>

#include "core/isa.h"
#include "python/fast_path.h"

static bool note_narrow(Operands *operands, PyArray_Descr *dtype)
{
    if (!operands->narrow || operands->narrow->type_num == dtype->type_num) {
        operands->narrow = dtype;
        return true;
    }
    PyObject *joined = PyObject_CallFunctionObjArgs(known.join, operands->narrow->typeobj,
                                                    dtype->typeobj, NULL);
    if (!joined)
        return false;
    bool is_second = ((PyArray_Descr *)joined)->type_num == dtype->type_num;
    bool is_first = ((PyArray_Descr *)joined)->type_num == operands->narrow->type_num;
    Py_DECREF(joined);
    if (is_second)
        operands->narrow = dtype;
    return is_first || is_second;
}

static bool read_operand(Operands *operands, int i, PyObject *object, View *view, bool *has_rules)
{
    if (PyFloat_CheckExact(object) || PyLong_CheckExact(object) || PyBool_Check(object) ||
        Py_IS_TYPE(object, &PyDoubleArrType_Type)) {
        static const Format float64 = {.kind = KIND_FLOAT64, .size = 8};
        double value = operands->python_numbers[i] = PyFloat_AsDouble(object);
        view->data = (char *)&operands->python_numbers[i];
        view->format = &float64;
        view->ndim = 0;
        return value != -1 || !PyErr_Occurred();
    }
    if (!is_array(object)) {
        bool is_scalar = PyArray_IsScalar(object, Generic);
        object = operands->owned[i] =
            is_scalar ? PyArray_FromScalar(object, NULL) : cached_cast(object);
    }
    if (!object || !is_array(object) || !view_of((PyArrayObject *)object, view))
        return false;
    *has_rules |= Py_IS_TYPE(object, known.array);
    return !is_narrow(view->format) ||
           note_narrow(operands, PyArray_DESCR((PyArrayObject *)object));
}

/* Makes operand i the float32 that a comparison sees, if it is a single float64. */
static bool round_for_comparison(Operands *operands, int i, View *view)
{
    if (view->ndim > 0 || view->format->kind != KIND_FLOAT64)
        return false;
    const Format *format = format_of(operands->narrow);
    double value = *(double *)view->data;
    float *number = &operands->numbers[i], odd = round_to_odd(value);
    uint16_t code;
    isa->narrow(format, &odd, 1, &code, false);
    isa->widen(format, &code, 1, number);
    /* Out of range, `odd` is on the same side of every narrow value as `value` is. */
    if (!(fabs(value) <= float_of(largest_bits(&format->encoding))) || *number == 0)
        *number = odd;
    view->data = (char *)number;
    view->format = &format_float32;
    return true;
}

bool read_operands(Operands *operands, PyObject *const *inputs, int count, Role role, View *views)
{
    bool has_rules = false, wide = false, float64 = false;
    operands->narrow = NULL;
    for (operands->count = 0; operands->count < count;) {
        const int i = operands->count++;
        operands->owned[i] = NULL;
        if (!read_operand(operands, i, inputs[i], &views[i], &has_rules))
            return false;
        if (role == PREDICATE && views[i].format->kind == KIND_FLOAT64)
            return false; /* 1e-300 is true, and would not be as a float32 */
        float64 |= views[i].format->kind == KIND_FLOAT64 && views[i].ndim > 0;
        wide |= views[i].format->kind == KIND_FLOAT32 || float64;
    }
    bool widens = wide && !narrow_scope();
    if (!has_rules || !operands->narrow || (widens && float64))
        return false;
    operands->dtype = widens ? known.float32 : operands->narrow;
    for (int i = 0; role == COMPARISON && !widens && i < count; i++)
        if (!is_narrow(views[i].format) && !round_for_comparison(operands, i, &views[i]))
            return false;
    return true;
}

void release_operands(Operands *operands)
{
    for (int i = 0; i < operands->count; i++)
        Py_XDECREF(operands->owned[i]);
}
