/* Products: settles their shapes, and which operand is streamed. */
#include "python/binding.h"

/* The axes from `first` on, as few as describe them. */
static void take_axes(View *part, const View *view, int first, int count)
{
    part->data = view->data, part->format = view->format, part->ndim = count;
    for (int axis = 0; axis < count; axis++) {
        part->shape[axis] = view->shape[first + axis];
        part->strides[axis] = view->strides[first + axis];
    }
    view_simplify(part);
}

static void split(Factor *factor, const View *view, int batch, int rows)
{
    take_axes(&factor->batch, view, 0, batch);
    take_axes(&factor->rows, view, batch, rows);
    take_axes(&factor->columns, view, batch + rows, view->ndim - batch - rows);
}

static void transpose(Factor *factor)
{
    const View rows = factor->rows;
    factor->rows = factor->columns, factor->columns = rows;
}

/* Puts the summed axes in the order in which they lie in the larger operand. */
static void order_sum(View *a, View *b, Groups groups)
{
    View *const views[] = {a, b};
    const int firsts[] = {groups.batch + groups.rows, groups.batch};
    const int larger = view_size(b) > view_size(a);
    const ptrdiff_t *strides = views[larger]->strides + firsts[larger];
    for (int i = 1; i < groups.summed; i++)
        for (int j = i; j > 0 && labs(strides[j]) > labs(strides[j - 1]); j--)
            for (int v = 0; v < 2; v++) {
                ptrdiff_t *shape = views[v]->shape + firsts[v] + j;
                ptrdiff_t *steps = views[v]->strides + firsts[v] + j;
                const ptrdiff_t length = shape[0], step = steps[0];
                shape[0] = shape[-1], steps[0] = steps[-1], shape[-1] = length, steps[-1] = step;
            }
}

/* Whether a Factor's blocks run across its matrices, or along an outer axis of them, so that each
   would be decoded for one value. */
static bool cuts_blocks(const Factor *f)
{
    return f->batch.format->kind == KIND_BLOCKS && f->rows.strides[f->rows.ndim - 1] != 1 &&
           f->columns.strides[f->columns.ndim - 1] != 1;
}

PyObject *call_contraction(View *a, View *b, Groups groups, const Result *result)
{
    const int free_axes = groups.batch + groups.rows;
    const int columns = b->ndim - groups.batch - groups.summed;
    const int ndim = free_axes + columns;
    if (a->ndim != free_axes + groups.summed || columns < 0 || ndim > MAX_DIMS ||
        groups.batch > MAX_DIMS - 2 ||
        memcmp(a->shape, b->shape, (size_t)groups.batch * sizeof(ptrdiff_t)) ||
        memcmp(a->shape + free_axes, b->shape + groups.batch,
               (size_t)groups.summed * sizeof(ptrdiff_t)))
        Py_RETURN_NOTIMPLEMENTED;
    ptrdiff_t shape[MAX_DIMS];
    for (int axis = 0; axis < ndim; axis++)
        shape[axis] = axis < free_axes ? a->shape[axis] : b->shape[b->ndim - ndim + axis];
    if (groups.summed > 1)
        order_sum(a, b, groups);

    /* Batches that share one `b` are more rows, so that it is read once. */
    int batch = groups.batch;
    while (batch > 0 && (b->strides[batch - 1] == 0 || b->shape[batch - 1] == 1))
        batch--;
    Factor factors[3], *left = factors, *right = factors + 1, *c = factors + 2;
    split(left, a, batch, free_axes - batch);
    split(right, b, groups.batch, groups.summed);
    take_axes(&right->batch, b, 0, batch);
    const ptrdiff_t m = view_size(&left->rows), n = view_size(&right->columns);
    const ptrdiff_t k = view_size(&left->columns);
    if (!product_is_faster(m, n, k) || cuts_blocks(left) || cuts_blocks(right))
        Py_RETURN_NOTIMPLEMENTED;

    PyArrayObject *array = new_array(result, ndim, shape, NULL);
    if (!array)
        return NULL;
    View output;
    view_of(array, &output);
    split(c, &output, batch, free_axes - batch);
    /* Blocks are read fastest as `b`, and too few columns cannot fill a vector. */
    const bool blocks_first = a->format->kind == KIND_BLOCKS;
    if (blocks_first != (b->format->kind == KIND_BLOCKS) ? blocks_first : n < m && n < isa->lanes) {
        for (int i = 0; i < 3; i++)
            transpose(&factors[i]);
        left = factors + 1, right = factors;
    }
    int status;
    RUN_KERNEL(status, (double)view_size(&output) * (double)k,
               product_run(left, right, c, result->may_round));
    return conclude(array, status, result, false);
}

/* Broadcasts all but the last axes of each, and returns how many are broadcast, or -1. */
static int broadcast_batch(View *a, int a_core, View *b, int b_core)
{
    const int batch = (int)greater(a->ndim - a_core, b->ndim - b_core);
    View *const views[] = {a, b};
    const int cores[] = {a_core, b_core};
    ptrdiff_t shape[MAX_DIMS];
    for (int axis = 0; axis < batch; axis++)
        shape[axis] = 1;
    bool fits = batch + 2 <= MAX_DIMS;
    for (int v = 0; fits && v < 2; v++) {
        views[v]->ndim -= cores[v];
        fits = broadcast_shape(views[v], batch, shape);
        views[v]->ndim += cores[v];
    }
    for (int v = 0; fits && v < 2; v++) {
        for (int axis = 0; axis < cores[v]; axis++)
            shape[batch + axis] = views[v]->shape[views[v]->ndim - cores[v] + axis];
        broadcast_view(views[v], batch + cores[v], shape);
    }
    return fits ? batch : -1;
}

PyObject *call_product(View *a, View *b, int most_core, const Result *result)
{
    const int a_core = (int)lesser(a->ndim, most_core), b_core = (int)lesser(b->ndim, most_core);
    const int batch = a_core && b_core ? broadcast_batch(a, a_core, b, b_core) : -1;
    if (batch < 0)
        Py_RETURN_NOTIMPLEMENTED;
    return call_contraction(a, b, (Groups){batch, a_core - 1, 1}, result);
}

static bool view_of_factor(PyObject *factor, View *view, Format *format)
{
    return PyArray_Check(factor) ? view_of((PyArrayObject *)factor, view)
                                 : Py_IS_TYPE(factor, known.quantized) &&
                                       view_of_quantized(factor, view, format);
}

PyObject *run_product(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *a, *b;
    Result result = {.wraps = false};
    Groups groups = {.summed = -1};
    int may_round;
    if (!PyArg_ParseTuple(args, "sOOO!p|(iii)", &result.name, &a, &b, &PyArrayDescr_Type,
                          &result.dtype, &may_round, &groups.batch, &groups.rows, &groups.summed))
        return NULL;
    result.may_round = may_round;
    View left, right;
    Format formats[2];
    if (!is_result(result.dtype) || !view_of_factor(a, &left, formats) ||
        !view_of_factor(b, &right, formats + 1) || groups.batch < 0 || groups.rows < 0)
        Py_RETURN_NOTIMPLEMENTED;
    return groups.summed < 0 ? call_product(&left, &right, 2, &result)
                             : call_contraction(&left, &right, groups, &result);
}
