/* Products: settles their shapes, and which operand is streamed. */
#include "python/binding.h"
#include "core/isa.h"

static void transpose(View *view)
{
    int order[MAX_DIMS], last = view->ndim - 1;
    for (int axis = 0; axis <= last; axis++)
        order[axis] = axis < last - 1 ? axis : 2 * last - 1 - axis;
    view_permute(view, order);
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

    fold_batch(&a, &b, &c);
    const ptrdiff_t a_rows = a.shape[a.ndim - 2];
    if (!product_is_faster(a_rows, n, k))
        Py_RETURN_NOTIMPLEMENTED;
    if (n < a_rows && n < LANES) { /* too few columns to fill a vector, so compute the transpose */
        View streamed = a;
        a = b;
        b = streamed;
        transpose(&a);
        transpose(&b);
        transpose(&c);
    }

    PyArrayObject *array = new_array(result, kept, shape, NULL);
    if (!array)
        return NULL;
    c.data = PyArray_BYTES(array);
    int status;
    RUN_KERNEL(status, (double)view_size(&c) * (double)k, product_run(&a, &b, &c));
    return conclude(array, status, result, false);
}
