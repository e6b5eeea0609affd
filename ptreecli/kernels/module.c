/* Python's way to the kernels: their arguments, the GIL, and the choice of instructions. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

enum { MOST_ARGS = 72 };
int instructions;
Kernel *kernels;
static PyObject *dtype_name, *char_name, *isnative_name;

static int best_instructions(void) {
#ifdef __x86_64__
    unsigned a, b, c, d;
    bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
    if (has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) return AVX2;
#endif
    return BASELINE;
}

/* numpy's letter for the elements of `array`, if they are in this machine's byte order. */
static int type_of(PyObject *array) {
    PyObject *dtype = PyObject_GetAttr(array, dtype_name);
    PyObject *native = dtype ? PyObject_GetAttr(dtype, isnative_name) : NULL;
    PyObject *letter = native == Py_True ? PyObject_GetAttr(dtype, char_name) : NULL;
    int type = letter ? (int)PyUnicode_ReadChar(letter, 0) : 0;
    Py_XDECREF(dtype), Py_XDECREF(native), Py_XDECREF(letter);
    return type;
}

static bool take(PyObject *value, char letter, Arg *arg, Py_buffer *view) {
    *arg = (Arg){0}, view->obj = NULL;
    if (letter == 'i') arg->integer = (int64_t)PyLong_AsUnsignedLongLongMask(value);
    if (letter == 'f') arg->real = PyFloat_AsDouble(value);
    if (letter == 'i' || letter == 'f') return !PyErr_Occurred();
    if (PyObject_GetBuffer(value, view, strchr("wO", letter) ? PyBUF_WRITABLE : PyBUF_SIMPLE)) return false;
    arg->data = view->buf, arg->size = view->len;
    arg->count = view->itemsize ? view->len / view->itemsize : 0;
    if (strchr("rw", letter)) return true;
    arg->type = type_of(value);
    return view->itemsize == (arg->type == F32 ? 4 : arg->type == BF16 || arg->type == F16 ? 2 : -1);
}

static PyObject *call(PyObject *capsule, PyObject *const *values, Py_ssize_t given) {
    const Kernel *kernel = PyCapsule_GetPointer(capsule, NULL);
    size_t count = given, named = strcspn(kernel->letters, "*"), taken = 0;
    if (count < named || (count > named && !kernel->letters[named]))
        return PyErr_Format(PyExc_TypeError, "%s takes %s", kernel->name, kernel->letters);
    Arg arg[MOST_ARGS];
    Py_buffer views[MOST_ARGS];
    bool fits = count <= MOST_ARGS;
    for (; fits && taken < count; taken++)
        fits = take(values[taken], kernel->letters[taken < named ? taken : named - 1], &arg[taken], &views[taken]);
    PyErr_Clear(); /* What is wrong with an argument, Python's function will say. */
    int64_t result = 0;
    if (fits) {
        /* Getting the GIL back takes longer than a small job, if another thread has it. */
        size_t size = 0;
        FOR(i, count) size += arg[i].size;
        PyThreadState *thread = size > 8192 ? PyEval_SaveThread() : NULL;
        result = kernel->run[instructions](arg, count);
        if (thread) PyEval_RestoreThread(thread);
    }
    FOR(i, taken) PyBuffer_Release(&views[i]);
    if (!fits || result == DECLINED) Py_RETURN_NOTIMPLEMENTED;
    if (result < 0) return PyErr_Format(PyExc_ValueError, "%s: the arguments do not fit each other", kernel->name);
    return PyLong_FromLongLong(result);
}

static PyObject *use(PyObject *module __attribute__((unused)), PyObject *number) {
    long wanted = PyLong_AsLong(number);
    if (wanted < 0 || wanted > best_instructions()) return PyErr_Format(PyExc_ValueError, "no such instructions here");
    instructions = (int)wanted;
    Py_RETURN_NONE;
}

PyMODINIT_FUNC PyInit__compiled(void) {
    static PyMethodDef caller = {"kernel", (PyCFunction)(void (*)(void))call, METH_FASTCALL, NULL};
    static PyMethodDef methods[] = {{"use", use, METH_O, NULL}, {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_compiled", .m_size = -1, .m_methods = methods};
    dtype_name = PyUnicode_InternFromString("dtype"), char_name = PyUnicode_InternFromString("char");
    isnative_name = PyUnicode_InternFromString("isnative");
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    for (Kernel *kernel = kernels; kernel && !PyErr_Occurred(); kernel = kernel->next) {
        PyObject *capsule = PyCapsule_New(kernel, NULL, NULL);
        PyObject *function = capsule ? PyCFunction_New(&caller, capsule) : NULL;
        PyModule_AddObjectRef(module, kernel->name, function);
        Py_XDECREF(capsule), Py_XDECREF(function);
    }
    if (!PyErr_Occurred()) PyModule_AddIntConstant(module, "best", instructions = best_instructions());
    if (!PyErr_Occurred()) PyModule_AddIntConstant(module, "sources", SOURCES);
    if (PyErr_Occurred()) Py_CLEAR(module);
    return module;
}
