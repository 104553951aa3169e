/* The tables of functions of one 16-bit value. tables.py says which functions have one. */
#include "python/binding.h"

PyObject *make_table(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyUFuncObject *ufunc;
    PyArray_Descr *dtype;
    float other = 0;
    if (!PyArg_ParseTuple(args, "O!O!|f", &PyUFunc_Type, &ufunc, &PyArrayDescr_Type, &dtype,
                          &other))
        return NULL;
    const Format *format = format_of(dtype);
    const Loop loop = find_loop(ufunc, NPY_FLOAT);
    if (!format || !is_narrow(format) || format->size != 2 || !loop.function ||
        ufunc->core_enabled || ufunc->nin != PyTuple_GET_SIZE(args) - 1)
        Py_RETURN_NONE;
    PyObject *table = PyBytes_FromStringAndSize(NULL, sizeof(uint32_t[TABLE_ENTRIES]));
    if (table)
        tabulate(loop, ufunc->nin == 2 ? &other : NULL, format,
                 (uint32_t *)PyBytes_AS_STRING(table));
    if (PyErr_Occurred()) /* another library's loop may raise */
        Py_CLEAR(table);
    return table;
}

PyObject *find_table(PyObject *ufunc, PyArray_Descr *dtype, PyObject *exponent)
{
    PyObject *args[] = {ufunc, (PyObject *)dtype->typeobj, exponent};
    PyObject *table = exponent ? PyObject_Vectorcall(known.power_table, args + 1, 2, NULL)
                               : PyObject_Vectorcall(known.table_of, args, 2, NULL);
    if (table &&
        !(PyBytes_CheckExact(table) && PyBytes_GET_SIZE(table) == sizeof(uint32_t[TABLE_ENTRIES])))
        Py_CLEAR(table);
    return table;
}
