/* As much of Python's C interface as the extension uses, so that it runs without an interpreter. Nothing is freed. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef int64_t Py_ssize_t;

/* emulator.py mirrors this. A string, a tuple or a list is an address and a size. */
typedef struct {
    enum { NONE, NUMBER, REAL, BYTES, TEXT, LIST } kind;
    union {
        int64_t integer;
        double real;
        void *address;
    };
    int64_t size;
} PyObject;

typedef struct {
    const char *name;
    PyObject *(*call)(PyObject *module, PyObject *arguments);
    enum { METH_NOARGS, METH_O, METH_VARARGS } style;
    const char *doc;
} PyMethodDef;

struct PyModuleDef {
    int m_base;
    const char *m_name;
    PyMethodDef *m_methods;
};

PyObject *new_object(int kind, int64_t integer, int64_t size);
PyObject *PyUnicode_FromString(const char *text);
PyObject *PyModule_Create(struct PyModuleDef *module);
int PyModule_AddFunctions(PyObject *module, PyMethodDef *methods);
int PyArg_ParseTuple(PyObject *tuple, const char *format, ...);
int PyList_SetItem(PyObject *list, Py_ssize_t index, PyObject *item);
int PyList_Append(PyObject *list, PyObject *item);

#define PyModuleDef_HEAD_INIT 0
#define PyMODINIT_FUNC PyObject *
#define PyModule_AddIntConstant(module, name, value) false
#define Py_BEGIN_ALLOW_THREADS {
#define Py_END_ALLOW_THREADS }
#define Py_NewRef(object) (object)
#define Py_XDECREF(object) (void)(object)
#define Py_CLEAR(object) ((object) = NULL)

#define Py_None new_object(NONE, 0, 0)
#define Py_RETURN_NONE return Py_None
#define PyLong_FromLongLong(value) new_object(NUMBER, value, 0)
#define PyBool_FromLong PyLong_FromLongLong
#define PyLong_AsVoidPtr(number) (number)->address
#define PyCapsule_New(pointer, name, stop) ((void)stop, PyLong_FromLongLong((int64_t)(pointer)))
#define PyCapsule_GetPointer(capsule, name) (capsule)->address
#define PyBytes_FromStringAndSize(nothing, size) new_object(BYTES, (int64_t)malloc(size), size)
#define PyBytes_AsString(bytes) (bytes)->address
#define PyList_New(size) new_object(LIST, (int64_t)calloc(size, sizeof(PyObject)), size)
#define PyObject_CallNoArgs(function) (abort(), Py_None)

#define PyErr_Occurred() false
#define PyErr_Format(kind, ...) (fprintf(stderr, __VA_ARGS__), (PyObject *)NULL)
#define PyErr_NoMemory() PyErr_Format(PyExc_MemoryError, "out of memory")
