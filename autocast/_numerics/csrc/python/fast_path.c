/* The type of fast paths, which act as functions and as methods, and the reading of keywords. */
#include "python/fast_path.h"

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    Handler *handler;
    PyObject *detail, *general, *dict;
} FastPath;

PyObject *decline(void) { return PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented); }

static bool is_int(PyObject *object) { return PyLong_CheckExact(object); }

static bool is_plain_index(PyObject *index)
{
    if (PyList_CheckExact(index))
        return all_items(index, is_int);
    return is_int(index) || PySlice_Check(index) || PyArray_CheckExact(index) ||
           PyArray_IsScalar(index, Integer) || index == Py_None || index == Py_Ellipsis;
}

bool is_plain_key(PyObject *key)
{
    for (Py_ssize_t i = 0; PyTuple_CheckExact(key) && i < PyTuple_GET_SIZE(key); i++)
        if (!is_plain_index(PyTuple_GET_ITEM(key, i)))
            return false;
    return PyTuple_CheckExact(key) || is_plain_index(key);
}

static bool read_option(PyObject *name, PyObject *value, int allowed, Options *options)
{
    if (is_name(name, names.axis) && (allowed & AXIS) && !options->axis)
        return (options->axis = value);
    if (is_name(name, names.keepdims) && (allowed & KEEPDIMS)) {
        options->keepdims = value == Py_True;
        return PyBool_Check(value);
    }
    if (is_name(name, names.ddof) && (allowed & DDOF)) {
        int overflow = 1;
        options->ddof = PyLong_CheckExact(value) ? PyLong_AsLongAndOverflow(value, &overflow) : 0;
        return !overflow && options->ddof >= 0;
    }
    if (is_name(name, names.out) && (allowed & OUT) && PyTuple_CheckExact(value) &&
        PyTuple_GET_SIZE(value) == 1)
        return (options->out = PyTuple_GET_ITEM(value, 0));
    if (is_name(name, names.where) && (allowed & WHERE) && PyArray_CheckExact(value))
        return (options->where = value);
    if (is_name(name, names.dtype) && (allowed & DTYPE)) {
        options->dtype = is_float32(value) ? known.float32 : narrow_format(value);
        return options->dtype || value == Py_None;
    }
    return (is_name(name, names.out) && value == Py_None) ||
           (is_name(name, names.where) && value == Py_True);
}

bool read_options(Call call, int allowed, Options *options)
{
    for (Py_ssize_t i = 0; call.keywords && i < PyTuple_GET_SIZE(call.keywords); i++)
        if (!read_option(PyTuple_GET_ITEM(call.keywords, i), call.args[call.count + i], allowed,
                         options))
            return false;
    return true;
}

/* What a table of disguise.py's has for the module of the calling code: True or False, which are
   never freed, or NULL. */
static PyObject *for_caller(PyObject *table)
{
    PyObject *globals = PyEval_GetGlobals(), *module = NULL, *found = NULL;
    if (globals && PyDict_GetItemRef(globals, names.__name__, &module) > 0 &&
        PyUnicode_CheckExact(module) && PyDict_CheckExact(table))
        (void)PyDict_GetItemRef(table, module, &found);
    Py_XDECREF(module);
    Py_XDECREF(found);
    return found;
}

/* The __class__ of an Array or a variable, if disguise.py has told the calling module before. */
PyObject *fast_class(PyObject *poses, Call call)
{
    PyObject *found = call.count == 1 ? for_caller(poses) : NULL;
    if (!found)
        return decline();
    return Py_NewRef(found == Py_True ? &PyArray_Type : Py_TYPE(call.args[0]));
}

/* An audit has to see each operation, and a library's own code gets float32. */
static bool needs_dispatcher(void)
{
    if (!known.observer || is_set(known.observer))
        return true;
    PyObject *is_library = for_caller(known.is_library);
    if (is_library || PyErr_Occurred())
        return is_library != Py_False;
    is_library = PyObject_CallNoArgs(known.is_called_by_library);
    Py_XDECREF(is_library); /* a bool, or NULL */
    return is_library != Py_False;
}

static PyObject *fast_path_call(PyObject *object, PyObject *const *args, size_t count,
                               PyObject *keywords)
{
    const FastPath *self = (FastPath *)object;
    const Call call = {args, PyVectorcall_NARGS(count), keywords};
    const bool may_try = self->handler == fast_class || !needs_dispatcher();
    PyObject *result = may_try ? self->handler(self->detail, call) : decline();
    if (result != Py_NotImplemented || self->general == Py_None)
        return result;
    Py_DECREF(result);
    return PyObject_Vectorcall(self->general, args, count, keywords);
}

static PyObject *fast_path_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    const char *name;
    PyObject *detail, *general;
    if (!PyArg_ParseTuple(args, "sOO", &name, &detail, &general))
        return NULL;
    Handler *handler = NULL;
#define MATCH(known_name)                 \
    if (strcmp(name, #known_name) == 0) \
        handler = fast_##known_name;
    FOR_EACH_HANDLER(MATCH)
    if (!handler)
        return PyErr_Format(PyExc_ValueError, "there is no fast path named '%s'", name);
    FastPath *self = (FastPath *)type->tp_alloc(type, 0);
    if (self) {
        self->vectorcall = fast_path_call;
        self->handler = handler;
        self->detail = Py_NewRef(detail);
        self->general = Py_NewRef(general);
    }
    return (PyObject *)self;
}

static int fast_path_traverse(PyObject *object, visitproc visit, void *arg)
{
    FastPath *self = (FastPath *)object;
    Py_VISIT(self->detail);
    Py_VISIT(self->general);
    Py_VISIT(self->dict);
    return 0;
}

static void fast_path_dealloc(PyObject *object)
{
    FastPath *self = (FastPath *)object;
    PyObject_GC_UnTrack(object);
    Py_XDECREF(self->detail);
    Py_XDECREF(self->general);
    Py_XDECREF(self->dict);
    Py_TYPE(object)->tp_free(object);
}

static PyObject *fast_path_bind(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(type))
{
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

/* Pickled and copied by name, as a function is. */
static PyObject *fast_path_reduce(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return PyObject_GetAttrString(self, "__qualname__");
}

PyTypeObject fast_path_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "autocast._numerics._native.FastPath",
    .tp_basicsize = sizeof(FastPath),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_new = fast_path_new,
    .tp_traverse = fast_path_traverse,
    .tp_dealloc = fast_path_dealloc,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(FastPath, vectorcall),
    .tp_descr_get = fast_path_bind,
    .tp_dictoffset = offsetof(FastPath, dict),
    .tp_methods = (PyMethodDef[]){{"__reduce__", fast_path_reduce, METH_NOARGS, NULL}, {0}},
    .tp_getset = (PyGetSetDef[]){{"__dict__", PyObject_GenericGetDict, NULL, NULL, NULL}, {0}},
};
