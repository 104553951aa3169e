/* `dot`, `einsum` and their kin, of two operands. */
#include "python/fast_path.h"

static PyObject *permuted(PyObject *result, PyObject *order)
{
    if (order == Py_None || !result || result == Py_NotImplemented)
        return result;
    const bool is_ours = Py_IS_TYPE(result, known.array);
    PyObject *view = PyObject_CallMethodOneArg(is_ours ? SLOT(result, known.narrow) : result,
                                               names.transpose, order);
    Py_DECREF(result);
    return is_ours ? wrap((PyArrayObject *)view, false) : view;
}

/* Puts the axes in the order that some bytes give. */
static bool arrange(View *view, const char *bytes, Py_ssize_t count)
{
    int order[MAX_DIMS];
    for (int axis = 0; axis < view->ndim; axis++)
        if (count != view->ndim || (order[axis] = (unsigned char)bytes[axis]) >= count)
            return false;
    view_permute(view, order);
    return true;
}

/* contraction_of(setting, a.ndim, b.ndim) gives a Contraction of products.py, or None. */
static PyObject *contract(PyObject *contraction_of, PyObject *setting, PyObject *const *inputs)
{
    Operands operands;
    View views[2];
    PyObject *found = NULL, *result = NULL, *order;
    if (read_operands(&operands, inputs, 2, PRODUCT, views))
        found = PyObject_CallFunction(contraction_of, "Oii", setting, views[0].ndim, views[1].ndim);
    const char *left, *right;
    Py_ssize_t counts[2];
    Groups groups;
    Result kind = {operands.dtype, true};
    if (found && found != Py_None &&
        PyArg_ParseTuple(found, "sy#y#(iii)O", &kind.name, &left, counts, &right, counts + 1,
                         &groups.batch, &groups.rows, &groups.summed, &order) &&
        arrange(views, left, counts[0]) && arrange(views + 1, right, counts[1])) {
        kind.may_round = may_round(&operands, operands.dtype);
        result = permuted(call_contraction(views, views + 1, groups, &kind), order);
    }
    Py_XDECREF(found);
    release_operands(&operands);
    return result ? result : decline();
}

/* (subscripts, a, b, optimize=...) */
PyObject *fast_einsum(PyObject *contraction_of, Call call)
{
    const bool is_usual =
        !call.keywords || (PyTuple_GET_SIZE(call.keywords) == 1 &&
                           is_name(PyTuple_GET_ITEM(call.keywords, 0), names.optimize) &&
                           PyBool_Check(call.args[call.count]));
    if (call.count != 3 || !is_usual || !PyUnicode_CheckExact(call.args[0]))
        Py_RETURN_NOTIMPLEMENTED;
    return contract(contraction_of, call.args[0], call.args + 1);
}

/* A new reference to integers in lists and tuples, all in tuples so that they hash, or NULL. */
static PyObject *hashable(PyObject *axes, int depth)
{
    if (PyLong_CheckExact(axes))
        return Py_NewRef(axes);
    PyObject *items = depth && (PyList_CheckExact(axes) || PyTuple_CheckExact(axes))
                          ? PySequence_List(axes)
                          : NULL;
    for (Py_ssize_t i = 0; items && i < PyList_GET_SIZE(items); i++) {
        PyObject *item = hashable(PyList_GET_ITEM(items, i), depth - 1);
        if (!item || PyList_SetItem(items, i, item) < 0)
            Py_CLEAR(items);
    }
    if (items)
        Py_SETREF(items, PyList_AsTuple(items));
    return items;
}

/* (a, b) or (a, b, axes) */
PyObject *fast_contract(PyObject *contraction_of, Call call)
{
    const Py_ssize_t named = call.keywords ? PyTuple_GET_SIZE(call.keywords) : 0;
    if (call.count < 2 || call.count + named > 3 ||
        (named && !is_name(PyTuple_GET_ITEM(call.keywords, 0), names.axes)))
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *axes = call.count + named == 3 ? hashable(call.args[2], 2) : Py_NewRef(Py_None);
    PyObject *result = axes ? contract(contraction_of, axes, call.args) : decline();
    Py_XDECREF(axes);
    return result;
}
