/* The module autocast._numerics._native. Its functions are described in _native.pyi. */
#define BINDING_IMPORTS_NUMPY
#include "python/binding.h"
#include "core/blas_threads.h"
#include "core/isa.h"
#include "core/pool.h"
#include "core/scratch.h"
#include "python/fast_path.h"

/* Best first. */
static const InstructionSet *const instruction_sets[] = {
#if defined(__x86_64__)
    &isa_avx2,
#elif defined(__aarch64__)
    &isa_neon,
#endif
    &isa_portable,
};

static PyObject *use_instruction_set(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    if (!PyArg_ParseTuple(args, "z", &name))
        return NULL;
    for (size_t i = 0; i < sizeof instruction_sets / sizeof *instruction_sets; i++) {
        const InstructionSet *candidate = instruction_sets[i];
        if (candidate->supported() && (!name || strcmp(name, candidate->name) == 0)) {
            isa = candidate;
            return PyUnicode_FromString(isa->name);
        }
    }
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

static PyObject *product(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyArrayObject *a, *b;
    Result result = {.wraps = false};
    if (!PyArg_ParseTuple(args, "sO!O!O!", &result.name, &PyArray_Type, &a, &PyArray_Type, &b,
                          &PyArrayDescr_Type, &result.dtype))
        return NULL;
    const Format *format = format_of(result.dtype);
    View left, right;
    if (!format || format->kind >= KIND_FLOAT64 || !view_of(a, &left) || !view_of(b, &right))
        Py_RETURN_NOTIMPLEMENTED;
    return call_product(left, right, &result);
}

#define FASTCALL(function) (PyCFunction)(void (*)(void))function, METH_FASTCALL

static PyMethodDef methods[] = {
    {"register_format", register_format, METH_VARARGS, NULL},
    {"use_instruction_set", use_instruction_set, METH_VARARGS, NULL},
    {"set_threads", set_threads, METH_VARARGS, NULL},
    {"limit_this_thread", limit_this_thread, METH_VARARGS, NULL},
    {"find_blas_threads", find_blas_threads, METH_VARARGS, NULL},
    {"register_rules", register_rules, METH_VARARGS, NULL},
    {"register_variables", register_variables, METH_VARARGS, NULL},
    {"convert", FASTCALL(convert), NULL},
    {"stochastic", stochastic, METH_VARARGS, NULL},
    {"product", product, METH_VARARGS, NULL},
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
    if (PyArray_ImportNumPyAPI() < 0 || PyUFunc_ImportUFuncAPI() < 0 || init_rules() < 0)
        return NULL;
    if ((errno = pool_init()) != 0 || (errno = scratch_init()) != 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &fast_path_type) < 0)
        Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) < 0)
        Py_CLEAR(module);
#endif
    return module;
}
