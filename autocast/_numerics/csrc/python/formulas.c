/* Reads a formula that fusing.py has traced. */
#include "python/binding.h"

static bool read_number(PyObject *object, int least, int end, int *number)
{
    int overflow = 1;
    long value = PyLong_CheckExact(object) ? PyLong_AsLongAndOverflow(object, &overflow) : 0;
    *number = (int)value;
    return !overflow && value >= least && value < end;
}

/* A step is a ufunc, or None for np.where, and the numbers of values that come before it. */
static bool read_step(PyObject *row, int value, Step *step)
{
    if (!PyTuple_CheckExact(row) || PyTuple_GET_SIZE(row) < 1)
        return false;
    PyObject *ufunc = PyTuple_GET_ITEM(row, 0);
    UfuncRule rule = {.role = ARITHMETIC, .loop = {isa->choose}};
    if (ufunc != Py_None && (!find_rule(ufunc, &rule) || rule.role == PRODUCT))
        return false;
    step->loop = rule.loop;
    step->gives_booleans = rule.role != ARITHMETIC;
    step->input_count = ufunc == Py_None ? 3 : ((PyUFuncObject *)ufunc)->nin;
    bool valid = PyTuple_GET_SIZE(row) == 1 + step->input_count;
    for (int i = 0; valid && i < step->input_count; i++)
        valid = read_number(PyTuple_GET_ITEM(row, 1 + i), 0, value, &step->inputs[i]);
    return valid;
}

/* An output is the number of a step's value, and a dtype. */
static bool read_output(PyObject *row, const Formula *job, int *value, Result *result)
{
    if (!PyTuple_CheckExact(row) || PyTuple_GET_SIZE(row) != 2 ||
        !PyArray_DescrCheck(PyTuple_GET_ITEM(row, 1)))
        return false;
    result->dtype = (PyArray_Descr *)PyTuple_GET_ITEM(row, 1);
    const Format *format = format_of(result->dtype);
    return format && format->kind < KIND_FLOAT64 &&
           read_number(PyTuple_GET_ITEM(row, 0), job->input_count,
                       job->input_count + job->step_count, value);
}

static bool read_formula(PyObject *inputs, PyObject *steps, PyObject *outputs, const char *name,
                         Formula *job, Result *results)
{
    job->input_count = (int)PyTuple_GET_SIZE(inputs);
    job->step_count = (int)PyTuple_GET_SIZE(steps);
    job->output_count = (int)PyTuple_GET_SIZE(outputs);
    bool valid = true;
    for (int i = 0; valid && i < job->input_count; i++) {
        PyObject *input = PyTuple_GET_ITEM(inputs, i);
        valid = PyArray_Check(input) && view_of((PyArrayObject *)input, &job->views[i]);
    }
    for (int i = 0; valid && i < job->step_count; i++)
        valid = read_step(PyTuple_GET_ITEM(steps, i), job->input_count + i, &job->steps[i]);
    for (int i = 0; valid && i < job->output_count; i++) {
        results[i] = (Result){NULL, false, name};
        valid = read_output(PyTuple_GET_ITEM(outputs, i), job, &job->outputs[i], &results[i]);
    }
    return valid;
}

PyObject *run_formula(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    PyObject *inputs, *steps, *outputs;
    if (!PyArg_ParseTuple(args, "sO!O!O!", &name, &PyTuple_Type, &inputs, &PyTuple_Type, &steps,
                          &PyTuple_Type, &outputs))
        return NULL;
    if (!PyTuple_GET_SIZE(inputs) || !PyTuple_GET_SIZE(outputs) ||
        PyTuple_GET_SIZE(inputs) + PyTuple_GET_SIZE(outputs) > MAX_VIEWS ||
        PyTuple_GET_SIZE(inputs) + PyTuple_GET_SIZE(steps) > MAX_VALUES)
        Py_RETURN_NOTIMPLEMENTED;
    Formula *job = PyMem_Malloc(sizeof *job); /* a small thread's stack has no room for it */
    if (!job)
        return PyErr_NoMemory();
    Result results[MAX_VIEWS];
    PyObject *arrays = read_formula(inputs, steps, outputs, name, job, results)
                           ? call_formula(job, results)
                           : Py_NewRef(Py_NotImplemented);
    PyMem_Free(job);
    return arrays;
}
