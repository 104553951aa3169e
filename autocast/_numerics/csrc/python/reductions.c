/* Reductions: settles which axes are folded. */
#include "python/binding.h"
#include "core/status.h"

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

    ptrdiff_t shape[MAX_DIMS], outer_step = PTRDIFF_MAX;
    job->outer = job->length = job->inner = 1;
    for (int i = 0; i < input->ndim; i++) {
        bool folded = i >= first && i < last;
        *(folded ? &job->length : i < first ? &job->outer : &job->inner) *= input->shape[i];
        if (!folded || keepdims)
            shape[ndim++] = folded ? 1 : input->shape[i];
        if (folded || input->shape[i] == 1)
            continue;
        if (labs(input->strides[i]) > outer_step) /* NumPy's result would not be in C order */
            Py_RETURN_NOTIMPLEMENTED;
        outer_step = labs(input->strides[i]);
    }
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
