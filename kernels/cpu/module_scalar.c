/* The Python binding of scalar.h. It trusts its pointers. */
#include "binding.h"

#include "scalar.h"

/* Loading runs on several threads at once. */
#define RUN_WITHOUT_GIL(call)                   \
    Py_BEGIN_ALLOW_THREADS                      \
    const float_flags flags = standard_flags(); \
    call;                                       \
    restore_flags(flags);                       \
    Py_END_ALLOW_THREADS

/* Reads an argument that is (address, rows, depth, paired), for the format "O&". */
static int weight_rows(PyObject *tuple, void *rows) {
    void *weights;
    long long count, depth;
    int paired;
    if (!PyArg_ParseTuple(tuple, "O&LLp", address, &weights, &count, &depth, &paired)) return false;
    *(struct weight_rows *)rows = (struct weight_rows){weights, count, depth, paired};
    return true;
}

static PyObject *call_round_weights(PyObject *module, PyObject *args) {
    void *values, *factors, *out;
    long long count;
    int paired;
    if (!PyArg_ParseTuple(args, "O&O&LpO&", address, &values, address, &factors, &count, &paired, address, &out)) return NULL;
    RUN_WITHOUT_GIL(round_weights(values, factors, count, paired, out));
    Py_RETURN_NONE;
}

static PyObject *call_limit_weights(PyObject *module, PyObject *args) {
    void *weights;
    long long count;
    if (!PyArg_ParseTuple(args, "O&L", address, &weights, &count)) return NULL;
    RUN_WITHOUT_GIL(limit_weights(weights, count));
    Py_RETURN_NONE;
}

static PyObject *call_add_squares(PyObject *module, PyObject *args) {
    struct weight_rows rows;
    void *squares;
    if (!PyArg_ParseTuple(args, "O&O&", weight_rows, &rows, address, &squares)) return NULL;
    RUN_WITHOUT_GIL(add_squares(&rows, squares));
    Py_RETURN_NONE;
}

static PyObject *call_find_balance(PyObject *module, PyObject *args) {
    void *squares, *spread, *balance;
    long long depth;
    if (!PyArg_ParseTuple(args, "O&O&LO&", address, &squares, address, &spread, &depth, address, &balance)) return NULL;
    RUN_WITHOUT_GIL(find_balance(squares, spread, depth, balance));
    Py_RETURN_NONE;
}

static PyObject *call_quantise(PyObject *module, PyObject *args) {
    struct weight_rows rows;
    void *balance, *numbers, *scales, *spread;
    int encoding;
    if (!PyArg_ParseTuple(args, "O&O&iO&O&O&", weight_rows, &rows, address, &balance, &encoding, address, &numbers,
                          address, &scales, address, &spread))
        return NULL;
    RUN_WITHOUT_GIL(quantise(&rows, balance, encoding, numbers, scales, spread));
    Py_RETURN_NONE;
}

static PyObject *call_fill_rotations(PyObject *module, PyObject *args) {
    void *frequencies, *out;
    long long pairs, positions;
    double magnitude;
    if (!PyArg_ParseTuple(args, "O&LLdO&", address, &frequencies, &pairs, &positions, &magnitude, address, &out)) return NULL;
    RUN_WITHOUT_GIL(fill_rotations(frequencies, pairs, positions, magnitude, out));
    Py_RETURN_NONE;
}

/* This is brief and comes at every token, so it keeps the GIL, which it could wait long to get back. */
static PyObject *call_penalise(PyObject *module, PyObject *args) {
    void *logits, *seen, *counts, *biased, *biases;
    long long width, seen_count, biased_count;
    double repetition, frequency, presence;
    if (!PyArg_ParseTuple(args, "O&LdddO&O&LO&O&L", address, &logits, &width, &repetition, &frequency, &presence, address,
                          &seen, address, &counts, &seen_count, address, &biased, address, &biases, &biased_count))
        return NULL;
    const struct penalties penalties = {repetition, frequency, presence, seen, counts, seen_count, biased, biases, biased_count};
    const float_flags flags = standard_flags();
    const bool fitted = penalise(&penalties, logits, width);
    restore_flags(flags);
    return fitted ? Py_NewRef(Py_None) : PyErr_Format(PyExc_IndexError, "a token is not among the %lld logits", width);
}

/* For the arithmetic that Python does at load. */
static PyObject *call_with_standard_flags(PyObject *module, PyObject *function) {
    const float_flags flags = standard_flags();
    PyObject *result = PyObject_CallNoArgs(function);
    restore_flags(flags);
    return result;
}

PyMethodDef SCALAR_METHODS[] = {
    {"with_standard_flags", call_with_standard_flags, METH_O, NULL},
    {"round_weights", call_round_weights, METH_VARARGS, NULL},
    {"limit_weights", call_limit_weights, METH_VARARGS, NULL},
    {"add_squares", call_add_squares, METH_VARARGS, NULL},
    {"find_balance", call_find_balance, METH_VARARGS, NULL},
    {"quantise", call_quantise, METH_VARARGS, NULL},
    {"fill_rotations", call_fill_rotations, METH_VARARGS, NULL},
    {"penalise", call_penalise, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
