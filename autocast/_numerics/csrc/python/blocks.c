/* Encoding and decoding of block formats. */
#include "python/binding.h"

PyObject *list_block_kinds(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
#define AS_STRING(name, ...) "s"
#define NAME_OF(name, ...) , #name
    return Py_BuildValue("[" FOR_EACH_BLOCK_KIND(AS_STRING) "]" FOR_EACH_BLOCK_KIND(NAME_OF));
}

/* Raises ValueError unless `blocks` has a row of bytes for each of the job's rows. */
static bool take_blocks(BlockCoding *job, int kind, PyArrayObject *blocks, ptrdiff_t rows,
                        ptrdiff_t length)
{
    job->kind = (BlockKind)kind, job->blocks = PyArray_BYTES(blocks);
    if (kind >= 0 && kind < BLOCK_KIND_COUNT && length > 0 && rows > 0 &&
        PyArray_IS_C_CONTIGUOUS(blocks) && PyArray_NDIM(blocks) == 2 &&
        PyArray_ITEMSIZE(blocks) == 1 && PyArray_DIM(blocks, 0) == rows &&
        PyArray_DIM(blocks, 1) == divide_up(length, block_size(job->kind)) * block_bytes(job->kind))
        return true;
    PyErr_SetString(PyExc_ValueError, "the blocks do not fit the format and the values");
    return false;
}

PyObject *run_encode_blocks(PyObject *Py_UNUSED(module), PyObject *args)
{
    int kind, status;
    PyArrayObject *rows, *blocks;
    if (!PyArg_ParseTuple(args, "iO!O!", &kind, &PyArray_Type, &rows, &PyArray_Type, &blocks))
        return NULL;
    BlockCoding job;
    if (!view_of(rows, &job.values) || job.values.format != &format_float32 || job.values.ndim != 2)
        Py_RETURN_NOTIMPLEMENTED;
    if (!take_blocks(&job, kind, blocks, job.values.shape[0], job.values.shape[1]) ||
        PyArray_FailUnlessWriteable(blocks, "blocks") < 0)
        return NULL;
    if (!can_encode(job.kind))
        Py_RETURN_NOTIMPLEMENTED;
    Squares squares;
    RUN_KERNEL(status, view_size(&job.values), encode_blocks_run(&job, &squares));
    return report(status, "quantize") < 0 ? NULL : Py_BuildValue("dd", squares.total, squares.lost);
}

PyObject *run_decode_blocks(PyObject *Py_UNUSED(module), PyObject *args)
{
    int kind, status;
    PyArrayObject *blocks;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "iO!n", &kind, &PyArray_Type, &blocks, &length))
        return NULL;
    BlockCoding job;
    const ptrdiff_t shape[] = {PyArray_NDIM(blocks) ? PyArray_DIM(blocks, 0) : 0, length};
    const Result result = {known.float32, false, "dequantize"};
    if (!take_blocks(&job, kind, blocks, shape[0], length))
        return NULL;
    PyArrayObject *values = new_array(&result, 2, shape, NULL);
    if (!values)
        return NULL;
    view_of(values, &job.values);
    RUN_KERNEL(status, view_size(&job.values), decode_blocks_run(&job));
    return conclude(values, status, &result, false);
}
