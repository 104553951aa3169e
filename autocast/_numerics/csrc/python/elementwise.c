/* Casts, ufuncs and formulas: broadcasts their operands, and lays out results as NumPy does. */
#include "python/binding.h"
#include "core/status.h"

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

void order_axes(const View *views, int count, int *order)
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

/* Gives all views one shape, or fails. */
static bool broadcast_together(View *views, int count)
{
    ptrdiff_t shape[MAX_DIMS];
    int ndim = 0;
    for (int i = 0; i < count; i++)
        ndim = (int)greater(ndim, views[i].ndim);
    for (int axis = 0; axis < ndim; axis++)
        shape[axis] = 1;
    for (int i = 0; i < count; i++)
        if (!broadcast_shape(&views[i], ndim, shape))
            return false;
    for (int i = 0; i < count; i++)
        broadcast_view(&views[i], ndim, shape);
    return true;
}

/* A new array of the shape of `like`, whose axes lie in memory in `order`. */
static PyArrayObject *new_output(const Result *result, const View *like, const int *order,
                                 View *view)
{
    ptrdiff_t strides[MAX_DIMS];
    size_t step = (size_t)PyDataType_ELSIZE(result->dtype); /* NumPy refuses it if it wraps */
    for (int i = like->ndim - 1; i >= 0; step *= (size_t)like->shape[order[i--]])
        strides[order[i]] = (ptrdiff_t)step;
    PyArrayObject *array = new_array(result, like->ndim, like->shape, strides);
    if (array)
        view_of(array, view);
    return array;
}

/* Makes the output if `out` is NULL, and turns all views to walk it in memory order. */
static PyArrayObject *prepare_output(Elementwise *job, const Result *result, PyArrayObject *out)
{
    View *output = &job->views[job->input_count];
    int order[MAX_DIMS];
    order_axes(out ? output : job->views, out ? 1 : job->input_count, order);
    out = out ? (PyArrayObject *)Py_NewRef(out) : new_output(result, job->views, order, output);
    for (int i = 0; out && i <= job->input_count; i++)
        view_permute(&job->views[i], order);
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

/* It cannot if each axis steps over all that the axes with shorter steps span together. */
static bool may_overlap_itself(const View *view)
{
    for (int axis = 0; axis < view->ndim; axis++) {
        const ptrdiff_t step = labs(view->strides[axis]);
        ptrdiff_t span = view->format->size;
        for (int other = 0; other < view->ndim; other++)
            if (other != axis && labs(view->strides[other]) <= step)
                span += (view->shape[other] - 1) * labs(view->strides[other]);
        if (view->shape[axis] > 1 && step < span)
            return true;
    }
    return false;
}

/* Reads `out` as the job's output, if that can be written block by block. */
static bool take_output(Elementwise *job, PyArrayObject *out)
{
    const View *like = job->views;
    View *output = &job->views[job->input_count];
    if (!view_of(out, output) || !PyArray_ISWRITEABLE(out) || output->ndim != like->ndim ||
        memcmp(output->shape, like->shape, (size_t)like->ndim * sizeof(ptrdiff_t)))
        return false;
    broadcast_view(output, like->ndim, like->shape);
    if (may_overlap_itself(output))
        return false;
    for (int i = 0; i < job->input_count; i++)
        if (interferes(&job->views[i], output))
            return false;
    return true;
}

PyObject *call_convert(Elementwise *job, const Result *result, bool *overflowed)
{
    const Format *source = job->views->format, *target = format_of(result->dtype);
    if (!target || !(is_narrow(target) ? source->kind <= KIND_FLOAT64
                                       : target->kind == KIND_FLOAT32 && is_narrow(source)))
        Py_RETURN_NOTIMPLEMENTED;
    job->input_count = 1;
    PyArrayObject *array = prepare_output(job, result, NULL);
    if (!array)
        return NULL;
    int status;
    RUN_KERNEL(status, view_size(job->views), convert_run(job));
    *overflowed = status & STATUS_OVERFLOW;
    if (report(status & STATUS_NO_MEMORY, result->name) < 0)
        Py_CLEAR(array);
    return result->wraps && is_narrow(target) ? wrap(array, false) : (PyObject *)array;
}

PyObject *call_stochastic(PyArrayObject *source, PyArray_Descr *dtype, bool saturate, uint64_t key)
{
    Stochastic job = {.key = key, .saturate = saturate};
    const Format *target = format_of(dtype);
    if (!view_of(source, &job.input) || job.input.format->kind >= KIND_FLOAT64 || !target ||
        !is_narrow(target))
        Py_RETURN_NOTIMPLEMENTED;
    Result result = {dtype, false, "cast"};
    PyArrayObject *array = new_array(&result, job.input.ndim, job.input.shape, NULL);
    if (!array)
        return NULL;
    view_of(array, &job.output);
    int status;
    RUN_KERNEL(status, view_size(&job.output), stochastic_run(&job));
    if (report(status & STATUS_NO_MEMORY, result.name) < 0)
        Py_CLEAR(array);
    return Py_BuildValue("NO", array, status ? Py_True : Py_False);
}

/* Whether a view has the shape of `like`, and lies in C order with no gaps. */
static bool is_packed_as(const View *view, const View *like)
{
    ptrdiff_t step = view->format->size;
    for (int axis = view->ndim - 1; axis >= 0; step *= view->shape[axis--])
        if (view->ndim != like->ndim || view->shape[axis] != like->shape[axis] ||
            view->strides[axis] != step)
            return false;
    return true;
}

/* The usual operands are alike or single, and need no broadcasting or ordering of axes. This makes
   vectors of them and of a new output, which it returns in *array. */
static bool prepare_vectors(Elementwise *job, const Result *result, PyArrayObject **array)
{
    const View *like = job->views->ndim ? job->views : &job->views[job->input_count - 1];
    for (int i = 0; i < job->input_count; i++)
        if (!is_packed_as(&job->views[i], like))
            return false;
    const ptrdiff_t size = view_size(like);
    View *output = &job->views[job->input_count];
    if (!(*array = new_array(result, like->ndim, like->shape, NULL)))
        return true;
    output->data = PyArray_BYTES(*array);
    output->format = format_of(result->dtype);
    output->ndim = 1;
    for (View *view = job->views; view <= output; view++) {
        view->strides[0] = view->ndim ? view->format->size : 0;
        view->shape[0] = size;
        view->ndim = 1;
    }
    return true;
}

PyObject *call_elementwise(Elementwise *job, const Result *result, PyArrayObject *out)
{
    PyArrayObject *array;
    if (out || !prepare_vectors(job, result, &array)) {
        if (!broadcast_together(job->views, job->input_count) || (out && !take_output(job, out)))
            Py_RETURN_NOTIMPLEMENTED;
        array = prepare_output(job, result, out);
    }
    if (!array)
        return NULL;
    int status;
    RUN_KERNEL(status, view_size(job->views),
               (job->loop.function ? elementwise_run : look_up_run)(job));
    return conclude(array, status, result, out != NULL);
}

PyObject *call_formula(Formula *job, const Result *results)
{
    if (!broadcast_together(job->views, job->input_count))
        Py_RETURN_NOTIMPLEMENTED;
    int order[MAX_DIMS], status;
    order_axes(job->views, job->input_count, order);
    PyObject *arrays = PyList_New(job->output_count);
    for (int i = 0; arrays && i < job->output_count; i++) {
        View *view = &job->views[job->input_count + i];
        PyArrayObject *array = new_output(&results[i], job->views, order, view);
        if (array)
            PyList_SET_ITEM(arrays, i, (PyObject *)array);
        else
            Py_CLEAR(arrays);
    }
    if (!arrays)
        return NULL;
    for (int i = 0; i < job->input_count + job->output_count; i++)
        view_permute(&job->views[i], order);
    RUN_KERNEL(status, view_size(job->views), formula_run(job));
    if (report(status, results->name) < 0)
        Py_CLEAR(arrays);
    return arrays;
}
