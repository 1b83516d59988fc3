/* Makes calls of the extension for emulator.py, on memory that both have at one address.
 *
 * A line of input has a function's name and the address of its arguments. The result is printed as a Python literal. */
#include <Python.h>
#include <inttypes.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>

PyObject *PyInit__native(void);

static PyMethodDef methods[64];
static int method_count;

PyObject *new_object(int kind, int64_t integer, int64_t size) {
    PyObject *object = malloc(sizeof *object);
    *object = (PyObject){kind, {integer}, size};
    return object;
}

PyObject *PyUnicode_FromString(const char *text) { return new_object(TEXT, (int64_t)text, 0); }

PyObject *PyModule_Create(struct PyModuleDef *module) {
    PyModule_AddFunctions(NULL, module->m_methods);
    return Py_None;
}

int PyModule_AddFunctions(PyObject *module, PyMethodDef *more) {
    while (more->name) methods[method_count++] = *more++;
    return 0;
}

int PyList_SetItem(PyObject *list, Py_ssize_t index, PyObject *item) {
    ((PyObject *)list->address)[index] = *item;
    return 0;
}

int PyList_Append(PyObject *list, PyObject *item) {
    list->address = realloc(list->address, ++list->size * sizeof *item);
    return PyList_SetItem(list, list->size - 1, item);
}

int PyArg_ParseTuple(PyObject *tuple, const char *format, ...) {
    va_list out;
    va_start(out, format);
    for (PyObject *item = tuple->address; *format; format++, item++) {
        if (format[1] == '&') {
            int (*convert)(PyObject *, void *) = va_arg(out, int (*)(PyObject *, void *));
            convert(item, va_arg(out, void *));
        } else if (*format == 'O') *va_arg(out, PyObject **) = item;
        else if (*format == 'i' || *format == 'p') *va_arg(out, int *) = item->integer;
        else if (*format == 'd') *va_arg(out, double *) = item->kind == REAL ? item->real : item->integer;
        else if (*format == 'L') *va_arg(out, long long *) = item->integer;
        else if (*format == 's' || *format == 'y') *va_arg(out, const char **) = item->address;
        else abort();
        if (format[1] == '#') *va_arg(out, Py_ssize_t *) = item->size;
        format += format[1] == '&' || format[1] == '#';
    }
    va_end(out);
    return true;
}

static void print(const PyObject *object) {
    switch (object->kind) {
    case NONE: printf("None"); break;
    case NUMBER: printf("%" PRId64, object->integer); break;
    case REAL: abort();
    case TEXT: printf("'%s'", (char *)object->address); break;
    case BYTES:
        printf("b'");
        for (int64_t i = 0; i < object->size; i++) printf("\\x%02x", ((uint8_t *)object->address)[i]);
        printf("'");
        break;
    case LIST:
        printf("[");
        for (int64_t i = 0; i < object->size; i++) print((PyObject *)object->address + i), printf(",");
        printf("]");
    }
}

/* Every call comes from a thread that flushes subnormals and rounds towards zero, and must leave it so. */
static PyObject *call_with_odd_flags(const PyMethodDef *method, PyObject *arguments) {
    uint64_t odd = 1 << 24 | 3 << 22, after;
    __asm__ volatile("msr fpcr, %0" : : "r"(odd) : "memory");
    PyObject *result = method->call(NULL, method->style == METH_O ? arguments->address : arguments);
    __asm__ volatile("mrs %0, fpcr" : "=r"(after) : : "memory");
    return after == odd ? result : PyErr_Format(PyExc_AssertionError, "%s changed its caller's flags", method->name);
}

/* The arguments are the shared memory's address, size and file descriptor. */
int main(int count, char **words) {
    void *shared = (void *)atol(words[1]), *arguments;
    if (mmap(shared, atol(words[2]), PROT_READ | PROT_WRITE, MAP_SHARED, atoi(words[3]), 0) != shared) return 1;
    PyInit__native();
    for (char name[64]; scanf("%63s %p", name, &arguments) == 2; printf("\n"), fflush(stdout)) {
        const PyMethodDef *method = methods;
        while (strcmp(method->name, name)) method++;
        const PyObject *result = call_with_odd_flags(method, arguments);
        if (!result) return 1;
        print(result);
    }
    return 0;
}
