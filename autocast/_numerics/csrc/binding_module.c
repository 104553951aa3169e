/* The module autocast._numerics._native. Its functions are described in _native.pyi. */
#define BINDING_IMPORTS_NUMPY
#include "binding.h"
#include "isa.h"
#include "pool.h"

/* Best first. */
static const InstructionSet *const instruction_sets[] = {
#if defined(__x86_64__)
    &isa_avx2,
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
    int threads, within_affinity;
    if (!PyArg_ParseTuple(args, "ip", &threads, &within_affinity))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    pool_configure((int)greater(threads, 1), within_affinity);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *convert(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 3 || !PyArray_Check(args[0]) || !PyArray_DescrCheck(args[1]) ||
        !PyBool_Check(args[2]))
        return PyErr_Format(PyExc_TypeError, "convert takes an array, a dtype and a bool");
    return call_convert((PyArrayObject *)args[0], (PyArray_Descr *)args[1], args[2] == Py_True);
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

static PyObject *thin_product(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyArrayObject *a, *b;
    if (!PyArg_ParseTuple(args, "O!O!", &PyArray_Type, &a, &PyArray_Type, &b))
        return NULL;
    View a_view, b_view;
    if (!view_of(a, &a_view) || !view_of(b, &b_view))
        Py_RETURN_NOTIMPLEMENTED;
    Result result = {PyArray_DescrFromType(NPY_FLOAT), &PyArray_Type, "matmul"};
    PyObject *product = call_product(a_view, b_view, &result);
    Py_DECREF(result.dtype);
    return product;
}

#define FASTCALL(function) (PyCFunction)(void (*)(void))function, METH_FASTCALL

static PyMethodDef methods[] = {
    {"register_format", register_format, METH_VARARGS, NULL},
    {"use_instruction_set", use_instruction_set, METH_VARARGS, NULL},
    {"set_threads", set_threads, METH_VARARGS, NULL},
    {"install_dispatch", install_dispatch, METH_VARARGS, NULL},
    {"convert", FASTCALL(convert), NULL},
    {"stochastic", stochastic, METH_VARARGS, NULL},
    {"thin_product", thin_product, METH_VARARGS, NULL},
    {"binary", FASTCALL(dispatch_binary), NULL},
    {"mean", FASTCALL(dispatch_mean), NULL},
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
    if (PyArray_ImportNumPyAPI() < 0 || PyUFunc_ImportUFuncAPI() < 0)
        return NULL;
    if ((errno = pool_init()) != 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    return PyModule_Create(&definition);
}
