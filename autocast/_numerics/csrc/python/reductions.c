/* Reductions: settles which axes are folded. */
#include "python/binding.h"
#include "core/status.h"

/* Reads `axis` as a bit for each axis, or gives 0. */
static unsigned axes_of(PyObject *axis, int ndim)
{
    if (axis == Py_None)
        return (1u << ndim) - 1;
    const bool several = PyTuple_CheckExact(axis);
    unsigned axes = 0;
    for (Py_ssize_t i = 0; i < (several ? PyTuple_GET_SIZE(axis) : 1); i++) {
        PyObject *item = several ? PyTuple_GET_ITEM(axis, i) : axis;
        int overflow = 1;
        const long index = PyLong_CheckExact(item) ? PyLong_AsLongAndOverflow(item, &overflow) : 0;
        if (overflow || index < -ndim || index >= ndim || axes >> (index + ndim) % ndim & 1)
            return 0;
        axes |= 1u << (index + ndim) % ndim;
    }
    return axes;
}

/* Turns the input to walk its memory in order, as NumPy does, and measures [outer, length, inner].
   Fails unless the folded axes are then neighbours, and the others are still in their order. */
static bool arrange(Reduction *job, unsigned folded)
{
    View *input = &job->input;
    int order[MAX_DIMS], kept = -1;
    for (int axis = 0; axis < input->ndim; axis++)
        order[axis] = axis;
    if (job->statistic != POSITION) /* A position counts in C order. */
        order_axes(input, 1, order);
    job->outer = job->length = job->inner = 1;
    for (int i = 0; i < input->ndim; i++) {
        const ptrdiff_t length = input->shape[order[i]];
        const bool is_folded = folded >> order[i] & 1;
        if (length > 1 && (is_folded ? job->inner > 1 : order[i] < kept))
            return false;
        *(is_folded ? &job->length : job->length > 1 ? &job->inner : &job->outer) *= length;
        kept = is_folded || length == 1 ? kept : order[i];
    }
    if (job->length == 1 && job->statistic != POSITION) /* as columns, the values go together */
        job->inner = job->outer, job->outer = 1;
    view_permute(input, order);
    return job->statistic != POSITION || job->inner == 1;
}

PyObject *call_reduction(Reduction *job, const Result *result, PyObject *axis, bool keepdims)
{
    const View *input = &job->input;
    const unsigned folded = axes_of(axis, input->ndim);
    ptrdiff_t shape[MAX_DIMS];
    int ndim = 0;
    for (int i = 0; i < input->ndim; i++)
        if (!(folded >> i & 1) || keepdims)
            shape[ndim++] = folded >> i & 1 ? 1 : input->shape[i];
    if (!folded || !arrange(job, folded))
        Py_RETURN_NOTIMPLEMENTED;
    if (job->ddof >= job->length)
        Py_RETURN_NOTIMPLEMENTED;
    PyArrayObject *array = new_array(result, ndim, shape, NULL);
    if (!array)
        return NULL;
    view_of(array, &job->output);
    int status;
    RUN_KERNEL(status, view_size(input), reduction_run(job));
    if (input->format->kind == KIND_BFLOAT16 && (status & (STATUS_OVERFLOW | STATUS_UNDERFLOW))) {
        Py_DECREF(array); /* sums.py does it again in float64 */
        Py_RETURN_NOTIMPLEMENTED;
    }
    return conclude(array, status, result, false);
}
