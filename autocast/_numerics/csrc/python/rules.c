/* What the Python code hands down: its types, context variables, limits and table of ufuncs. */
#include "python/binding.h"

#include <structmember.h>

struct Names names;
struct Known known;

int init_rules(void)
{
#define INTERN(name)                                       \
    if (!(names.name = PyUnicode_InternFromString(#name))) \
        return -1;
    FOR_EACH_NAME(INTERN)
    known.float32 = PyArray_DescrFromType(NPY_FLOAT);
    known.intp = PyArray_DescrFromType(NPY_INTP);
    known.boolean = PyArray_DescrFromType(NPY_BOOL);
    return (known.rules = PyDict_New()) ? 0 : -1;
}

bool is_name(PyObject *object, PyObject *name)
{
    return object == name || (PyUnicode_CheckExact(object) && !PyUnicode_CHECK_INTERNED(object) &&
                              PyUnicode_Compare(object, name) == 0);
}

/* Borrowed: this thread's context, or the variable's default, holds it. */
static PyObject *value_of(PyObject *context_variable)
{
    PyObject *value = NULL;
    PyContextVar_Get(context_variable, NULL, &value); /* cannot fail for a ContextVar */
    Py_XDECREF(value);
    return value;
}

bool is_set(PyObject *context_variable) { return value_of(context_variable) != Py_None; }

PyArray_Descr *narrow_scope(void)
{
    PyObject *frame = value_of(known.scope);
    bool narrow = Py_IS_TYPE(frame, known.frame) && SLOT(frame, known.frame_narrow) == Py_True;
    return narrow ? (PyArray_Descr *)SLOT(frame, known.frame_dtype) : NULL;
}

PyObject *scope_weights(void)
{
    PyObject *frame = value_of(known.scope);
    PyObject *weights = Py_IS_TYPE(frame, known.frame) ? SLOT(frame, known.frame_weights) : NULL;
    return weights == Py_None ? NULL : weights;
}

void note_widening(void)
{
    if (!narrow_scope())
        return;
    PyObject *frame = value_of(known.scope); /* Replicas share this. */
    Py_BEGIN_CRITICAL_SECTION(frame);
    Py_XSETREF(SLOT(frame, known.frame_widened), Py_NewRef(Py_True));
    Py_END_CRITICAL_SECTION();
}

PyArray_Descr *narrow_format(PyObject *object)
{
    PyObject *dtype = Py_IS_TYPE(object, known.format) ? SLOT(object, known.format_storage) : NULL;
    const Format *format =
        dtype && PyArray_DescrCheck(dtype) ? format_of((PyArray_Descr *)dtype) : NULL;
    return format && is_narrow(format) ? (PyArray_Descr *)dtype : NULL;
}

bool find_rule(PyObject *ufunc, UfuncRule *rule)
{
    PyObject *entry = Py_IS_TYPE(ufunc, &PyUFunc_Type) ? PyDict_GetItem(known.rules, ufunc) : NULL;
    if (entry)
        memcpy(rule, PyBytes_AS_STRING(entry), sizeof *rule);
    return entry != NULL;
}

Loop find_loop(PyUFuncObject *ufunc, int output)
{
    for (int i = 0; ufunc->nout == 1 && ufunc->nin <= MAX_INPUTS && i < ufunc->ntypes; i++) {
        const char *types = ufunc->types + i * ufunc->nargs;
        bool matches = types[ufunc->nin] == output;
        for (int j = 0; j < ufunc->nin; j++)
            matches &= types[j] == NPY_FLOAT;
        if (matches && ufunc->functions)
            return (Loop){ufunc->functions[i], ufunc->data ? ufunc->data[i] : NULL, NOT_BASIC};
    }
    return (Loop){0};
}

static int add_rule(PyObject *row)
{
    static const char *const role_names[] = {"arithmetic", "predicate", "comparison", "product"};
    PyUFuncObject *ufunc;
    const char *role;
    PyObject *initial;
    int has_bounds;
    if (!PyArg_ParseTuple(row, "O!sOp", &PyUFunc_Type, &ufunc, &role, &initial, &has_bounds))
        return -1;
    UfuncRule rule = {.folds = initial != Py_None, .has_bounds = has_bounds};
    while (strcmp(role, role_names[rule.role]) != 0)
        if (++rule.role == ROLE_COUNT)
            return 0; /* a role for the general path */
    bool tests = rule.role == PREDICATE || rule.role == COMPARISON;
    rule.loop = find_loop(ufunc, tests ? NPY_BOOL : NPY_FLOAT);
    if (!rule.loop.function || (ufunc->core_enabled && rule.role != PRODUCT))
        return 0;
#define MATCH(basic_name)                      \
    if (strcmp(ufunc->name, #basic_name) == 0) \
        rule.loop.basic = BASIC_##basic_name;
    FOR_EACH_BASIC(MATCH)
    if (strcmp(ufunc->name, "square") == 0)
        rule.loop.basic = BASIC_multiply;
    if (strcmp(ufunc->name, "isnan") == 0)
        rule.loop.basic = BASIC_not_equal;
    if (rule.folds)
        rule.initial = (float)PyFloat_AsDouble(initial);
    PyObject *entry = PyBytes_FromStringAndSize((const char *)&rule, sizeof rule);
    int failed =
        !entry || PyErr_Occurred() || PyDict_SetItem(known.rules, (PyObject *)ufunc, entry);
    Py_XDECREF(entry);
    return -failed;
}

/* A converter for PyArg_ParseTuple, from the descriptor of a slot to its offset. */
static int slot(PyObject *descriptor, void *offset)
{
    const PyMemberDef *member = Py_IS_TYPE(descriptor, &PyMemberDescr_Type)
                                    ? ((PyMemberDescrObject *)descriptor)->d_member
                                    : NULL;
    if (!member || member->type != T_OBJECT_EX) {
        PyErr_Format(PyExc_TypeError, "expected the descriptor of a slot, got %R", descriptor);
        return 0;
    }
    *(Py_ssize_t *)offset = member->offset;
    return 1;
}

/* A converter that keeps an object for good. */
static int kept(PyObject *object, void *place)
{
    *(PyObject **)place = Py_NewRef(object);
    return 1;
}

/* The same for a class. */
static int kept_type(PyObject *object, void *type)
{
    if (!PyType_Check(object)) {
        PyErr_Format(PyExc_TypeError, "expected a class, got %R", object);
        return 0;
    }
    return kept(object, type);
}

PyObject *register_rules(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *scope, *observer, *promote_types, *is_library, *is_called_by_library, *rows;
    if (!PyArg_ParseTuple(args, "(O&O&O&O&O&)(O&O&)(O&O&O&O&O&)(O&O&O&)O!O!O(O&O&)(OO)O!(nnnn)",
                          kept_type, &known.array, slot, &known.narrow, slot, &known.origin,
                          slot, &known.is_scalar, slot, &known.rebinds,
                          kept_type, &known.format, slot, &known.format_storage,
                          kept_type, &known.frame, slot, &known.frame_dtype,
                          slot, &known.frame_narrow, slot, &known.frame_widened,
                          slot, &known.frame_weights,
                          kept_type, &known.quantized, slot, &known.blocks, slot, &known.layout,
                          &PyContextVar_Type, &scope, &PyContextVar_Type, &observer,
                          &promote_types, kept, &known.table_of, kept, &known.power_table,
                          &is_library, &is_called_by_library, &PyList_Type, &rows,
                          &known.most_steps, &known.most_held, &known.small, &known.long_sum))
        return NULL;
    known.scope = Py_NewRef(scope);
    known.observer = Py_NewRef(observer);
    known.is_library = Py_NewRef(is_library);
    known.is_called_by_library = Py_NewRef(is_called_by_library);
    known.promote_types = Py_NewRef(promote_types);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(rows); i++)
        if (add_rule(PyList_GET_ITEM(rows, i)) < 0)
            return NULL;
    Py_RETURN_NONE;
}

PyObject *register_variables(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *tracer;
    if (!PyArg_ParseTuple(args, "O&O&(O&O&O&O&)(O&O&O&O&)O!n",
                          kept_type, &known.wrapper, kept_type, &known.variable,
                          kept_type, &known.view, slot, &known.view_source,
                          slot, &known.view_method, slot, &known.view_arguments,
                          kept_type, &known.storage, slot, &known.latest, slot, &known.chosen,
                          slot, &known.settled,
                          &PyContextVar_Type, &tracer, &known.large_slice))
        return NULL;
    known.tracer = Py_NewRef(tracer);
    Py_RETURN_NONE;
}
