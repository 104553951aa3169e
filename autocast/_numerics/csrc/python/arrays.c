/* From NumPy's dtypes and arrays to the kernels' formats and views, and back. */
#include "python/binding.h"
#include "core/status.h"

static struct {
    int type_number;
    Format format;
    float values[256];
} narrow_formats[16];
static size_t narrow_count;

PyObject *register_format(PyObject *Py_UNUSED(module), PyObject *args)
{
#define NAME_KIND(kind, name, ...) [kind] = name,
    static const char *const kind_names[] = {FOR_EACH_VECTOR_KIND(NAME_KIND)};
    PyArray_Descr *dtype;
    const char *name, *values;
    Py_ssize_t values_size;
    Encoding e;
    if (!PyArg_ParseTuple(args, "O!s(IIIIII)y#", &PyArrayDescr_Type, &dtype, &name,
                          &e.mantissa_bits, &e.bias, &e.max_code, &e.nan_code, &e.inf_code,
                          &e.signed_zero, &values, &values_size))
        return NULL;
    if (format_of(dtype))
        Py_RETURN_NONE;

    Format format = {KIND_OTHER_FLOAT8, (int)PyDataType_ELSIZE(dtype), e, NULL};
    for (Kind kind = KIND_FLOAT16; kind < KIND_OTHER_FLOAT8; kind++)
        if (strcmp(name, kind_names[kind]) == 0)
            format.kind = kind;
    bool float8 = size_of(format.kind) < 2;
    if (narrow_count == sizeof narrow_formats / sizeof *narrow_formats ||
        format.size != (float8 ? 1 : 2) || (size_t)values_size != float8 * 256 * sizeof(float))
        return PyErr_Format(PyExc_ValueError, "the kernels cannot take the format %s", name);
    format.values = memcpy(narrow_formats[narrow_count].values, values, (size_t)values_size);
    narrow_formats[narrow_count].type_number = dtype->type_num;
    narrow_formats[narrow_count++].format = format;
    Py_RETURN_NONE;
}

const Format *format_of(PyArray_Descr *dtype)
{
#define SIZES(k) {[1] = {.kind = k, .size = 1}, [2] = {.kind = k, .size = 2}, \
                  [4] = {.kind = k, .size = 4}, [8] = {.kind = k, .size = 8}}
    static const Format boolean = {.kind = KIND_BOOL, .size = 1};
    static const Format integers[] = SIZES(KIND_SIGNED), naturals[] = SIZES(KIND_UNSIGNED);

    int number = dtype->type_num;
    if (!PyDataType_ISNOTSWAPPED(dtype))
        return NULL;
    if (number == NPY_FLOAT)
        return &format_float32;
    if (number == NPY_DOUBLE)
        return &format_float64;
    if (number == NPY_BOOL)
        return &boolean;
    if (PyTypeNum_ISINTEGER(number))
        return &(PyTypeNum_ISSIGNED(number) ? integers : naturals)[PyDataType_ELSIZE(dtype)];
    for (size_t i = 0; i < narrow_count; i++)
        if (narrow_formats[i].type_number == number)
            return &narrow_formats[i].format;
    return NULL;
}

bool is_result(PyArray_Descr *dtype)
{
    const Format *format = format_of(dtype);
    return format && format->kind < KIND_FLOAT64;
}

/* Fails for what the kernels do not take, which includes empty arrays. */
bool view_of(PyArrayObject *array, View *view)
{
    view->data = PyArray_BYTES(array);
    view->format = format_of(PyArray_DESCR(array));
    view->ndim = PyArray_NDIM(array);
    if (!view->format || view->ndim > MAX_DIMS || !PyArray_ISALIGNED(array))
        return false;
    for (int axis = 0; axis < view->ndim; axis++) {
        view->shape[axis] = PyArray_DIM(array, axis);
        view->strides[axis] = PyArray_STRIDE(array, axis);
        if (view->shape[axis] == 0)
            return false;
    }
    return true;
}

/* Its layout is that of `_layout_of` in quantized.py. */
bool view_of_quantized(PyObject *quantized, View *view, Format *format)
{
    PyObject *blocks = SLOT(quantized, known.blocks), *layout = SLOT(quantized, known.layout);
    if (layout && PyArray_CheckExact(layout))
        return view_of((PyArrayObject *)layout, view);
    if (!layout || !PyBytes_CheckExact(layout) || !blocks || !PyArray_CheckExact(blocks) ||
        !PyArray_SIZE((PyArrayObject *)blocks))
        return false;
    const ptrdiff_t *numbers = (const ptrdiff_t *)PyBytes_AS_STRING(layout);
    view->ndim = (int)(PyBytes_GET_SIZE(layout) / (Py_ssize_t)sizeof *numbers / 2);
    view->data = PyArray_BYTES((PyArrayObject *)blocks);
    view->format = format;
    *format = (Format){KIND_BLOCKS, 1, .block_kind = (BlockKind)*numbers, .blocks = view->data};
    for (int axis = 0; axis < lesser(view->ndim, MAX_DIMS); axis++) {
        view->shape[axis] = numbers[1 + axis];
        view->strides[axis] = numbers[1 + view->ndim + axis];
    }
    return view->ndim <= MAX_DIMS;
}

/* Widens `shape`, which starts as ones and has at least the view's axes, to hold the view. */
bool broadcast_shape(const View *view, int ndim, ptrdiff_t *shape)
{
    shape += ndim - view->ndim;
    for (int axis = 0; axis < view->ndim; axis++) {
        if (shape[axis] == 1)
            shape[axis] = view->shape[axis];
        else if (view->shape[axis] != 1 && view->shape[axis] != shape[axis])
            return false;
    }
    return true;
}

void broadcast_view(View *view, int ndim, const ptrdiff_t *shape)
{
    for (int axis = ndim - 1, own = view->ndim - 1; axis >= 0; axis--, own--) {
        view->strides[axis] = own >= 0 && view->shape[own] != 1 ? view->strides[own] : 0;
        view->shape[axis] = shape[axis];
    }
    view->ndim = ndim;
}

PyObject *wrap(PyArrayObject *values, bool is_scalar)
{
    PyObject *array = values ? known.array->tp_alloc(known.array, 0) : NULL;
    if (!array) {
        Py_XDECREF(values);
        return NULL;
    }
    SLOT(array, known.narrow) = (PyObject *)values;
    SLOT(array, known.origin) = Py_NewRef(Py_None);
    SLOT(array, known.is_scalar) = PyBool_FromLong(is_scalar);
    SLOT(array, known.rebinds) = PyBool_FromLong(is_scalar);
    return array;
}

int report(int status, const char *name)
{
    if (status & STATUS_NO_MEMORY) {
        PyErr_NoMemory();
        return -1;
    }
    return status ? PyUFunc_GiveFloatingpointErrors(name, status) : 0;
}

PyObject *conclude(PyArrayObject *array, int status, const Result *result, bool is_out)
{
    if (status & STATUS_UNUSUAL || report(status, result->name) < 0) {
        Py_DECREF(array);
        return status & STATUS_UNUSUAL ? Py_NewRef(Py_NotImplemented) : NULL;
    }
    if (is_out)
        return (PyObject *)array;
    if (result->wraps && is_narrow(format_of(result->dtype)))
        return wrap(array, PyArray_NDIM(array) == 0);
    return PyArray_Return(array);
}
