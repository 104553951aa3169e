/* The module autocast._numerics._native. Its functions are described in _native.pyi. */
#define BINDING_IMPORTS_NUMPY
#include "python/binding.h"
#include "core/blas_threads.h"
#include "core/blocks.h"
#include "core/isa.h"
#include "core/pool.h"
#include "core/scratch.h"
#include "python/fast_path.h"

static PyObject *list_instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    PyObject *list = PyList_New(0);
    for (const InstructionSet *const *set = instruction_sets; list && *set; set++) {
        PyObject *pair = Py_BuildValue("sz", (*set)->name, (*set)->description);
        if (!pair || PyList_Append(list, pair) < 0)
            Py_CLEAR(list);
        Py_XDECREF(pair);
    }
    return list;
}

static PyObject *use_instruction_set(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    if (!PyArg_ParseTuple(args, "z", &name))
        return NULL;
    for (const InstructionSet *const *set = instruction_sets; *set; set++)
        if ((*set)->supported && (*set)->supported() && (!name || strcmp(name, (*set)->name) == 0))
            return PyUnicode_FromString((isa = *set)->name);
    Py_RETURN_NONE;
}

static PyObject *set_threads(PyObject *Py_UNUSED(module), PyObject *args)
{
    int threads, within_affinity, blas_threads = 0;
    if (!PyArg_ParseTuple(args, "ip|i", &threads, &within_affinity, &blas_threads))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    pool_configure((int)greater(threads, 1), within_affinity, blas_threads);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *limit_this_thread(PyObject *Py_UNUSED(module), PyObject *args)
{
    int threads;
    if (!PyArg_ParseTuple(args, "i", &threads))
        return NULL;
    pool_limit_caller(threads);
    Py_RETURN_NONE;
}

static PyObject *find_blas_threads(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path;
    unsigned long long get_limit;
    if (!PyArg_ParseTuple(args, "yK", &path, &get_limit))
        return NULL;
    blas_threads_find(path);
    pool_follow_blas((int (*)(void))(uintptr_t)get_limit);
    Py_RETURN_NONE;
}

static PyObject *convert(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 3 || !PyArray_Check(args[0]) || !PyArray_DescrCheck(args[1]) ||
        !PyBool_Check(args[2]))
        return PyErr_Format(PyExc_TypeError, "convert takes an array, a dtype and a bool");
    Result result = {(PyArray_Descr *)args[1], false, "cast"};
    Elementwise job;
    job.saturate = args[2] == Py_True;
    if (!view_of((PyArrayObject *)args[0], job.views))
        Py_RETURN_NOTIMPLEMENTED;
    bool overflowed;
    PyObject *array = call_convert(&job, &result, &overflowed);
    if (!array || array == Py_NotImplemented)
        return array;
    return Py_BuildValue("NO", array, overflowed ? Py_True : Py_False);
}

static PyObject *stochastic(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyArrayObject *array;
    PyArray_Descr *dtype;
    int saturate;
    unsigned long long key;
    if (!PyArg_ParseTuple(args, "O!O!pK", &PyArray_Type, &array, &PyArrayDescr_Type, &dtype,
                          &saturate, &key))
        return NULL;
    return call_stochastic(array, dtype, saturate, key);
}

static PyObject *checksum(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer memory;
    if (!PyArg_ParseTuple(args, "y*", &memory))
        return NULL;
    uint64_t sum;
    RUN_KERNEL(sum, memory.len, checksum_run(memory.buf, memory.len));
    PyBuffer_Release(&memory);
    return PyLong_FromUnsignedLongLong(sum);
}

#define FASTCALL(function) (PyCFunction)(void (*)(void))function, METH_FASTCALL

static PyMethodDef methods[] = {
    {"register_format", register_format, METH_VARARGS, NULL},
    {"instruction_sets", list_instruction_sets, METH_NOARGS, NULL},
    {"use_instruction_set", use_instruction_set, METH_VARARGS, NULL},
    {"set_threads", set_threads, METH_VARARGS, NULL},
    {"limit_this_thread", limit_this_thread, METH_VARARGS, NULL},
    {"find_blas_threads", find_blas_threads, METH_VARARGS, NULL},
    {"register_rules", register_rules, METH_VARARGS, NULL},
    {"register_variables", register_variables, METH_VARARGS, NULL},
    {"convert", FASTCALL(convert), NULL},
    {"stochastic", stochastic, METH_VARARGS, NULL},
    {"block_kinds", list_block_kinds, METH_NOARGS, NULL},
    {"encode_blocks", run_encode_blocks, METH_VARARGS, NULL},
    {"decode_blocks", run_decode_blocks, METH_VARARGS, NULL},
    {"product", run_product, METH_VARARGS, NULL},
    {"checksum", checksum, METH_VARARGS, NULL},
    {"table", make_table, METH_VARARGS, NULL},
    {"activation", run_activation, METH_VARARGS, NULL},
    {"rows", run_rows, METH_VARARGS, NULL},
    {"attention", run_attention, METH_VARARGS, NULL},
    {"formula", run_formula, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "autocast._numerics._native",
    .m_size = -1,
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void)
{
    if (PyArray_ImportNumPyAPI() < 0 || PyUFunc_ImportUFuncAPI() < 0 || init_rules() < 0 ||
        init_memory() < 0)
        return NULL;
    if ((errno = pool_init()) != 0 || (errno = scratch_init()) != 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    blocks_init();
    encoders_init();
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &fast_path_type) < 0)
        Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) < 0)
        Py_CLEAR(module);
#endif
    return module;
}
