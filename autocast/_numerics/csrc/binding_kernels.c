/* For each kernel: settle the shapes, make the result, run without the GIL, report errors. */
#include "binding.h"
#include "status.h"

/* Takes over `array`. A new 0-d result becomes a scalar, or an Array that stands for one. */
static PyObject *conclude(PyArrayObject *array, int status, const Result *result, bool is_out)
{
    if (status & STATUS_NO_MEMORY) {
        PyErr_NoMemory();
    } else if (!status || PyUFunc_GiveFloatingpointErrors(result->name, status) == 0) {
        if (is_out || PyArray_NDIM(array) > 0)
            return (PyObject *)array;
        if (PyArray_CheckExact(array))
            return PyArray_Return(array);
        if (PyObject_SetAttrString((PyObject *)array, "_is_scalar", Py_True) == 0)
            return (PyObject *)array;
    }
    Py_DECREF(array);
    return NULL;
}

/* Elementwise */

/* Whether the views that move along both axes all take longer steps along `inner`. */
static bool belongs_outside(const View *views, int count, int inner, int outer)
{
    bool outside = false;
    for (const View *view = views; view < views + count; view++) {
        if (view->strides[inner] == 0 || view->strides[outer] == 0)
            continue;
        if (labs(view->strides[inner]) <= labs(view->strides[outer]))
            return false;
        outside = true;
    }
    return outside;
}

/* The axes from outermost to innermost in memory, as order="K" has them. */
static void order_axes(const View *views, int count, int *order)
{
    const int ndim = views->ndim;
    int placed = 0;
    for (int axis = 0; axis < ndim; axis++) /* these may go anywhere, so get them out of the way */
        if (views->shape[axis] == 1)
            order[placed++] = axis;
    for (int axis = 0; axis < ndim; axis++) {
        if (views->shape[axis] == 1)
            continue;
        int slot = placed++;
        for (; slot > 0 && belongs_outside(views, count, axis, order[slot - 1]); slot--)
            order[slot] = order[slot - 1];
        order[slot] = axis;
    }
}

static void permute(View *view, const int *order)
{
    if (view->ndim < 2)
        return;
    const View original = *view;
    for (int axis = 0; axis < view->ndim; axis++) {
        view->shape[axis] = original.shape[order[axis]];
        view->strides[axis] = original.strides[order[axis]];
    }
}

/* Makes the output if `out` is NULL, and turns all views to walk it in memory order. */
static PyArrayObject *prepare_output(Elementwise *job, const Result *result, PyArrayObject *out)
{
    const View *first = &job->inputs[0];
    int order[MAX_DIMS];
    if (out) {
        order_axes(&job->output, 1, order);
        Py_INCREF(out);
    } else {
        ptrdiff_t strides[MAX_DIMS];
        size_t step = (size_t)PyDataType_ELSIZE(result->dtype); /* NumPy refuses it if it wraps */
        order_axes(job->inputs, job->input_count, order);
        for (int i = first->ndim - 1; i >= 0; step *= (size_t)first->shape[order[i--]])
            strides[order[i]] = (ptrdiff_t)step;
        if (!(out = new_array(result, first->ndim, first->shape, strides)))
            return NULL;
        view_of(out, &job->output);
    }
    for (int i = 0; i < job->input_count; i++)
        permute(&job->inputs[i], order);
    permute(&job->output, order);
    return out;
}

static void extent(const View *view, const char **low, const char **high)
{
    *low = view->data;
    *high = view->data + view->format->size;
    for (int axis = 0; axis < view->ndim; axis++)
        *(view->strides[axis] < 0 ? low : high) += (view->shape[axis] - 1) * view->strides[axis];
}

/* Whether writing `output` block by block could change what is still to be read of `input`. */
static bool interferes(const View *input, const View *output)
{
    if (input->data == output->data && input->format == output->format &&
        !memcmp(input->strides, output->strides, (size_t)input->ndim * sizeof(ptrdiff_t)))
        return false;
    const char *input_low, *input_high, *output_low, *output_high;
    extent(input, &input_low, &input_high);
    extent(output, &output_low, &output_high);
    return input_low < output_high && output_low < input_high;
}

PyObject *call_convert(PyArrayObject *source, PyArray_Descr *dtype, bool saturate)
{
    Elementwise job;
    job.input_count = 1;
    job.saturate = saturate;
    const Format *target = format_of(dtype);
    if (!view_of(source, job.inputs) || !target)
        Py_RETURN_NOTIMPLEMENTED;
    Kind kind = job.inputs->format->kind;
    bool widens = is_narrow(job.inputs->format) && target->kind == KIND_FLOAT32;
    if (!widens && !(is_narrow(target) && kind <= KIND_FLOAT64))
        Py_RETURN_NOTIMPLEMENTED;

    Result result = {dtype, &PyArray_Type, "cast"};
    PyArrayObject *array = prepare_output(&job, &result, NULL);
    if (!array)
        return NULL;
    int status;
    RUN_KERNEL(status, view_size(&job.output), convert_run(&job));
    return Py_BuildValue("NO", array, status ? Py_True : Py_False);
}

PyObject *call_stochastic(PyArrayObject *source, PyArray_Descr *dtype, bool saturate, uint64_t key)
{
    Stochastic job = {.key = key, .saturate = saturate};
    const Format *target = format_of(dtype);
    if (!view_of(source, &job.input) || job.input.format->kind >= KIND_FLOAT64 || !target ||
        !is_narrow(target))
        Py_RETURN_NOTIMPLEMENTED;
    Result result = {dtype, &PyArray_Type, "cast"};
    PyArrayObject *array = new_array(&result, job.input.ndim, job.input.shape, NULL);
    if (!array)
        return NULL;
    view_of(array, &job.output);
    int status;
    RUN_KERNEL(status, view_size(&job.output), stochastic_run(&job));
    return Py_BuildValue("NO", array, status ? Py_True : Py_False);
}

PyObject *call_elementwise(Elementwise *job, const Result *result, PyArrayObject *out)
{
    const View *inputs_end = job->inputs + job->input_count;
    ptrdiff_t shape[MAX_DIMS];
    int ndim = 0;
    for (View *input = job->inputs; input < inputs_end; input++)
        ndim = (int)greater(ndim, input->ndim);
    for (int axis = 0; axis < ndim; axis++)
        shape[axis] = 1;
    for (View *input = job->inputs; input < inputs_end; input++)
        if (!broadcast_shape(input, ndim, shape))
            Py_RETURN_NOTIMPLEMENTED;
    for (View *input = job->inputs; input < inputs_end; input++)
        broadcast_view(input, ndim, shape);

    if (out) {
        View *output = &job->output;
        if (!view_of(out, output) || !PyArray_ISWRITEABLE(out) || output->ndim != ndim ||
            memcmp(output->shape, shape, (size_t)ndim * sizeof *shape))
            Py_RETURN_NOTIMPLEMENTED;
        broadcast_view(output, ndim, shape);
        for (int axis = 0; axis < ndim; axis++)
            if (output->strides[axis] == 0 && shape[axis] > 1)
                Py_RETURN_NOTIMPLEMENTED;
        for (View *input = job->inputs; input < inputs_end; input++)
            if (interferes(input, output))
                Py_RETURN_NOTIMPLEMENTED;
    }
    PyArrayObject *array = prepare_output(job, result, out);
    if (!array)
        return NULL;
    int status;
    RUN_KERNEL(status, view_size(&job->output), elementwise_run(job));
    return conclude(array, status, result, out != NULL);
}

/* Reductions */

/* Reads `axis` as the range [*first, *last) of axes. */
static bool neighbouring_axes(PyObject *axis, int ndim, int *first, int *last)
{
    *first = 0;
    *last = ndim;
    if (axis == Py_None)
        return true;
    bool several = PyTuple_CheckExact(axis);
    Py_ssize_t count = several ? PyTuple_GET_SIZE(axis) : 1;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = several ? PyTuple_GET_ITEM(axis, i) : axis;
        int overflow = 1;
        long index = PyLong_CheckExact(item) ? PyLong_AsLongAndOverflow(item, &overflow) : 0;
        if (overflow || index < -ndim || index >= ndim)
            return false;
        index += index < 0 ? ndim : 0;
        if (i == 0)
            *first = (int)index;
        else if (index != *last)
            return false;
        *last = (int)index + 1;
    }
    return count > 0;
}

PyObject *call_reduction(Reduction *job, const Result *result, PyObject *axis, bool keepdims)
{
    const View *input = &job->input;
    int first, last, ndim = 0;
    View simple = *input;
    view_simplify(&simple);
    bool scattered = view_size(input) > BLOCK && !view_run(&simple, 0, 2); /* slow in C order */
    if (input->ndim == 0 || scattered || !neighbouring_axes(axis, input->ndim, &first, &last))
        Py_RETURN_NOTIMPLEMENTED;

    ptrdiff_t shape[MAX_DIMS];
    job->outer = job->length = job->inner = 1;
    for (int i = 0; i < input->ndim; i++) {
        bool folded = i >= first && i < last;
        *(folded ? &job->length : i < first ? &job->outer : &job->inner) *= input->shape[i];
        if (!folded || keepdims)
            shape[ndim++] = folded ? 1 : input->shape[i];
    }
    PyArrayObject *array = new_array(result, ndim, shape, NULL);
    if (!array)
        return NULL;
    view_of(array, &job->output);
    int status;
    RUN_KERNEL(status, view_size(input), reduction_run(job));
    return conclude(array, status, result, false);
}

/* Products */

static void transpose(View *view)
{
    int order[MAX_DIMS], last = view->ndim - 1;
    for (int axis = 0; axis <= last; axis++)
        order[axis] = axis < last - 1 ? axis : 2 * last - 1 - axis;
    permute(view, order);
}

/* Makes a batch of `a` against a single `b` into more rows, so that `b` is read once. */
static void fold_batch(View *a, View *b, View *c)
{
    View rows = *a, matrices = *b;
    rows.ndim -= 1;
    matrices.ndim -= 2;
    view_simplify(&rows);
    view_simplify(&matrices);
    if (rows.ndim > 1 || matrices.ndim > 1 || matrices.strides[0] != 0)
        return;
    const int last = a->ndim - 1;
    const ptrdiff_t m = rows.shape[0], k = a->shape[last], n = b->shape[last];
    *a = (View){a->data, a->format, 2, {m, k}, {rows.strides[0], a->strides[last]}};
    *b = (View){b->data, b->format, 2, {k, n}, {b->strides[last - 1], b->strides[last]}};
    *c = (View){c->data, c->format, 2, {m, n}, {n * c->format->size, c->format->size}};
}

PyObject *call_product(View a, View b, const Result *result)
{
    if (a.ndim == 0 || b.ndim == 0)
        Py_RETURN_NOTIMPLEMENTED;
    const bool a_is_vector = a.ndim == 1, b_is_vector = b.ndim == 1;
    if (a_is_vector)
        a = (View){a.data, a.format, 2, {1, a.shape[0]}, {0, a.strides[0]}};
    if (b_is_vector)
        b = (View){b.data, b.format, 2, {b.shape[0], 1}, {b.strides[0], 0}};
    const ptrdiff_t m = a.shape[a.ndim - 2], k = a.shape[a.ndim - 1], n = b.shape[b.ndim - 1];
    if (k != b.shape[b.ndim - 2])
        Py_RETURN_NOTIMPLEMENTED;

    const int ndim = (int)greater(a.ndim, b.ndim), rows = ndim - 2, columns = ndim - 1;
    View c = {NULL, format_of(result->dtype), ndim, {0}, {0}}, a_batch = a, b_batch = b;
    a_batch.ndim -= 2;
    b_batch.ndim -= 2;
    for (int axis = 0; axis < rows; axis++)
        c.shape[axis] = 1;
    if (!broadcast_shape(&a_batch, rows, c.shape) || !broadcast_shape(&b_batch, rows, c.shape))
        Py_RETURN_NOTIMPLEMENTED;
    c.shape[rows] = m, c.shape[columns] = k;
    broadcast_view(&a, ndim, c.shape);
    c.shape[rows] = k, c.shape[columns] = n;
    broadcast_view(&b, ndim, c.shape);
    c.shape[rows] = m;
    size_t step = (size_t)c.format->size;
    for (int axis = columns; axis >= 0; step *= (size_t)c.shape[axis--])
        c.strides[axis] = (ptrdiff_t)step;

    ptrdiff_t shape[MAX_DIMS];
    int kept = 0;
    for (int axis = 0; axis < ndim; axis++)
        if (!(axis == rows && a_is_vector) && !(axis == columns && b_is_vector))
            shape[kept++] = c.shape[axis];

    /* The larger operand is the one to stream; if that is `a`, compute the transpose. */
    fold_batch(&a, &b, &c);
    const ptrdiff_t a_rows = a.shape[a.ndim - 2];
    if (a_rows > n || (a_rows == n && !is_narrow(b.format))) {
        View streamed = a;
        a = b;
        b = streamed;
        transpose(&a);
        transpose(&b);
        transpose(&c);
    }
    if (lesser(a_rows, n) > THIN_ROWS || !is_narrow(b.format))
        Py_RETURN_NOTIMPLEMENTED;

    PyArrayObject *array = new_array(result, kept, shape, NULL);
    if (!array)
        return NULL;
    c.data = PyArray_BYTES(array);
    int status;
    RUN_KERNEL(status, (double)view_size(&c) * (double)k, product_run(&a, &b, &c));
    return conclude(array, status, result, false);
}
