/* What the two files of the Python binding share. */
#pragma once

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

extern PyMethodDef SCALAR_METHODS[];

/* Reads an argument that is a tensor's address, for the format "O&". */
static inline int address(PyObject *number, void *pointer) {
    *(void **)pointer = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}
