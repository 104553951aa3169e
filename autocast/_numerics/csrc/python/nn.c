/* The kernels of autocast.nn. Python has checked the arguments, and these check only what memory
   safety needs. Each declines what the kernels do not take. */
#include "python/binding.h"
#include "core/status.h"

/* Reads an array, or None as a View of no data. */
static bool read_view(PyObject *object, View *view)
{
    if (object == Py_None)
        return view->data = NULL, view->format = &format_float32, view->ndim = 0, true;
    return PyArray_CheckExact(object) && view_of((PyArrayObject *)object, view);
}

static bool read_broadcast(PyObject *object, int ndim, const ptrdiff_t *wanted, View *view)
{
    ptrdiff_t shape[MAX_DIMS];
    memcpy(shape, wanted, (size_t)ndim * sizeof *shape);
    if (!read_view(object, view) || view->ndim > ndim || !broadcast_shape(view, ndim, shape))
        return false;
    broadcast_view(view, ndim, shape);
    return memcmp(shape, wanted, (size_t)ndim * sizeof *shape) == 0;
}

static bool has_size(const View *view, ptrdiff_t size)
{
    return !view->data || view_size(view) == size;
}

static int index_of(const char *name, const char *const *names, int count)
{
    while (--count >= 0 && strcmp(name, names[count]) != 0) {}
    return count;
}

#define QUOTE(name, ...) #name,

/* Takes over `result`, which is NULL after an error. */
static PyObject *finished(PyObject *result, int status, const char *name)
{
    if (result && status & STATUS_UNUSUAL)
        Py_SETREF(result, Py_NewRef(Py_NotImplemented));
    else if (result && report(status, name) < 0)
        Py_CLEAR(result);
    return result;
}

PyObject *run_activation(PyObject *Py_UNUSED(module), PyObject *args)
{
    static const char *const activations[] = {FOR_EACH_ACTIVATION(QUOTE)};
    Result result = {.wraps = false};
    PyObject *inputs[2] = {NULL};
    if (!PyArg_ParseTuple(args, "sO!O|O", &result.name, &PyArrayDescr_Type, &result.dtype, inputs,
                          inputs + 1))
        return NULL;
    const int which = index_of(result.name, activations, ACTIVATION_COUNT);
    Elementwise job;
    job.input_count = inputs[1] ? 2 : 1;
    job.is_masked = false;
    bool is_valid = which >= 0 && is_result(result.dtype);
    for (int i = 0; is_valid && i < job.input_count; i++)
        is_valid = inputs[i] != Py_None && read_view(inputs[i], &job.views[i]);
    if (!is_valid)
        Py_RETURN_NOTIMPLEMENTED;
    job.loop = (Loop){isa->activations[which][job.input_count - 1]};
    return call_elementwise(&job, &result, NULL);
}

PyObject *run_rows(PyObject *Py_UNUSED(module), PyObject *args)
{
    static const char *const functions[] = {FOR_EACH_ROW_KERNEL(QUOTE)};
    Result result = {.wraps = false};
    PyObject *x, *g = Py_None, *mask = Py_None, *labels = Py_None;
    PyObject *weight = Py_None, *bias = Py_None;
    RowWork job = {.epsilon = 0};
    int axes;
    if (!PyArg_ParseTuple(args, "sO!iO|OOOOOf", &result.name, &PyArrayDescr_Type, &result.dtype,
                          &axes, &x, &g, &mask, &labels, &weight, &bias, &job.epsilon))
        return NULL;
    const int which = index_of(result.name, functions, ROW_KERNEL_COUNT);
    if (which < 0 || !is_result(result.dtype) || !read_view(x, &job.x) || axes < 1 ||
        axes > job.x.ndim || !read_view(g, &job.g) || !read_view(labels, &job.labels) ||
        !read_view(weight, &job.weight) || !read_view(bias, &job.bias) ||
        !read_broadcast(mask, job.x.ndim, job.x.shape, &job.mask))
        Py_RETURN_NOTIMPLEMENTED;
    job.function = (RowFunction)which, job.count = job.length = 1;
    for (int axis = 0; axis < job.x.ndim; axis++)
        *(axis < job.x.ndim - axes ? &job.count : &job.length) *= job.x.shape[axis];
    const RowUse use = row_uses[which];
    if ((job.g.data != NULL) != (use.takes != NO_VALUES) ||
        !has_size(&job.g, job.count * values_in(use.takes, job.length)) ||
        !has_size(&job.labels, job.count) || (job.labels.data != NULL) != use.has_labels ||
        (use.has_labels && job.length > 1 << 24) || /* A float32 cannot count further. */
        !has_size(&job.weight, job.length) || !has_size(&job.bias, job.length))
        Py_RETURN_NOTIMPLEMENTED;

    PyArrayObject *y =
        new_array(&result, job.x.ndim - (use.gives == ONE_VALUE ? axes : 0), job.x.shape, NULL);
    const ptrdiff_t shape[] = {rows_tasks(&job), 2, job.length};
    const bool has_sums = use.has_weights && use.takes;
    PyArrayObject *sums =
        y && has_sums ? new_array(&(Result){known.float32}, 3, shape, NULL) : NULL;
    PyObject *found = has_sums && y ? Py_BuildValue("NN", y, sums) : (PyObject *)y;
    if (!found)
        return NULL;
    view_of(y, &job.y);
    job.sums = sums ? PyArray_DATA(sums) : NULL;
    int status;
    RUN_KERNEL(status, view_size(&job.x), rows_run(&job));
    return finished(found, status, result.name);
}

static const int heads_first[] = {0, 2, 1, 3};

/* Reads an array that is [batch, places, heads, features]. */
static bool read_heads(PyObject *array, View *view)
{
    if (!read_view(array, view) || view->ndim != 4)
        return false;
    view_permute(view, heads_first);
    return true;
}

/* Reads a bias or a mask, which broadcasts to the scores. */
static bool read_by_scores(PyObject *array, const Attention *job, View *view)
{
    const ptrdiff_t *query = job->query.shape;
    const ptrdiff_t scores[] = {query[0], query[1], query[2], job->key.shape[2]};
    return read_broadcast(array, 4, scores, view);
}

static bool read_attention(Attention *job, PyObject *const *arrays, PyObject *masks)
{
    job->mask_count = (int)lesser(PyTuple_GET_SIZE(masks), MAX_MASKS + 1);
    bool is_valid = job->mask_count <= MAX_MASKS && read_heads(arrays[0], &job->query) &&
                    read_heads(arrays[1], &job->key) && read_heads(arrays[2], &job->value) &&
                    read_by_scores(arrays[3], job, &job->bias);
    for (int i = 0; is_valid && i < job->mask_count; i++)
        is_valid =
            read_by_scores(PyTuple_GET_ITEM(masks, i), job, &job->masks[i]) && job->masks[i].data;
    const ptrdiff_t *query = job->query.shape, *key = job->key.shape;
    return is_valid && query[0] == key[0] && query[1] % key[1] == 0 && query[3] == key[3] &&
           memcmp(key, job->value.shape, 3 * sizeof *key) == 0 && labs(job->before) < INT32_MAX &&
           labs(job->after) < INT32_MAX;
}

/* A new array for `view`, with the places and heads of `like`, or NULL. */
static PyObject *new_heads(PyObject *dtype, const View *like, ptrdiff_t features, View *view)
{
    const ptrdiff_t shape[] = {like->shape[0], like->shape[2], like->shape[1], features};
    if (!PyArray_DescrCheck(dtype) || !is_result((PyArray_Descr *)dtype))
        return PyErr_Format(PyExc_TypeError, "expected float32 or a narrow dtype, got %R", dtype);
    PyObject *array = (PyObject *)new_array(&(Result){(PyArray_Descr *)dtype}, 4, shape, NULL);
    if (array)
        read_heads(array, view);
    return array;
}

static PyObject *attend(Attention *job, PyObject *dtypes, PyObject *g)
{
    const ptrdiff_t *query = job->query.shape, features = job->value.shape[3];
    const double work = (double)view_size(&job->query) * (double)job->key.shape[2];
    PyObject *each[3], *found;
    int status = 0;
    if (!g) {
        if ((found = new_heads(dtypes, &job->query, features, &job->result)))
            RUN_KERNEL(status, work, attention_run(job));
        return finished(found, status, "dot_product_attention");
    }
    if (!read_heads(g, &job->result) || memcmp(job->result.shape, query, 3 * sizeof *query) ||
        job->result.shape[3] != features)
        Py_RETURN_NOTIMPLEMENTED;
    if (!PyArg_ParseTuple(dtypes, "OOO", each, each + 1, each + 2))
        return NULL;
    each[0] = new_heads(each[0], &job->query, query[3], &job->of_query);
    each[1] = each[0] ? new_heads(each[1], &job->key, query[3], &job->of_key) : NULL;
    each[2] = each[1] ? new_heads(each[2], &job->value, features, &job->of_value) : NULL;
    if ((found = Py_BuildValue("NNN", each[0], each[1], each[2])))
        RUN_KERNEL(status, work, attention_gradient_run(job));
    return finished(found, status, "the gradient");
}

PyObject *run_attention(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *dtypes, *arrays[4], *masks, *g = NULL, *found = NULL;
    Attention *job = PyMem_Malloc(sizeof *job); /* a small thread's stack has no room for it */
    if (!job)
        return PyErr_NoMemory();
    if (PyArg_ParseTuple(args, "OOOOOO!fnn|O", &dtypes, arrays, arrays + 1, arrays + 2, arrays + 3,
                         &PyTuple_Type, &masks, &job->scale, &job->before, &job->after, &g))
        found = read_attention(job, arrays, masks) ? attend(job, dtypes, g)
                                                   : Py_NewRef(Py_NotImplemented);
    PyMem_Free(job);
    return found;
}
