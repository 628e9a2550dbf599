/* loaders.reading._kernel: turns Python's arguments into a plan, and runs it with the GIL released. */

#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <limits.h>

#include "plan.h"

/* Python 3.10's limited API has no Py_buffer. These two older functions are in the stable ABI for good, though newer
 * headers leave them out. They lock nothing, so the caller must not resize or close a buffer during a call. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
PyAPI_FUNC(int) PyObject_AsReadBuffer(PyObject *object, const void **data, Py_ssize_t *size);
PyAPI_FUNC(int) PyObject_AsWriteBuffer(PyObject *object, void **data, Py_ssize_t *size);

static const struct vectors *usable[3]; /* what this processor can run, fastest first */
static Py_ssize_t usable_count;

static void find_usable_vectors(void)
{
    usable_count = 0;
#ifdef __x86_64__
    /* Every processor with AVX2 has F16C. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("avx512f"))
        usable[usable_count++] = &avx512_vectors;
    if (__builtin_cpu_supports("avx2"))
        usable[usable_count++] = &avx2_vectors;
#endif
    usable[usable_count++] = &baseline_vectors;
}

static bool refuse(const char *message)
{
    PyErr_SetString(PyExc_ValueError, message);
    return false;
}

static bool parse_table(PyObject *array, Py_ssize_t columns, struct table *table)
{
    const void *data;
    Py_ssize_t size, row_bytes = columns * (Py_ssize_t)sizeof(int64_t);
    if (PyObject_AsReadBuffer(array, &data, &size) < 0)
        return false;
    *table = (struct table){data, size / row_bytes, columns};
    return size % row_bytes == 0 || refuse("A table of the plan ends in the middle of a row.");
}

static bool parse_strided_table(PyObject *array, Py_ssize_t columns, struct table *table)
{
    if (columns < FIRST_AXIS || columns > FIRST_AXIS + AXIS_COLUMNS * MAX_AXES || (columns - FIRST_AXIS) % AXIS_COLUMNS)
        return refuse("A table of copies or fills has a wrong number of columns.");
    return parse_table(array, columns, table);
}

static bool parse_shards(PyObject *tuple, struct shard *shards)
{
    for (Py_ssize_t number = 0; number < PyTuple_Size(tuple); number++) {
        PyObject *item = PyTuple_GetItem(tuple, number);
        if (PyLong_Check(item)) {
            long fd = PyLong_AsLong(item);
            if (fd < 0 || fd > INT_MAX)
                return refuse("A file descriptor is out of range.");
            shards[number] = (struct shard){.is_file = true, .fd = (int)fd};
        } else {
            const void *data;
            Py_ssize_t size;
            if (PyObject_AsReadBuffer(item, &data, &size) < 0)
                return false;
            shards[number] = (struct shard){.memory = {(char *)data, size}};
        }
    }
    return true;
}

static bool parse_outputs(PyObject *tuple, struct memory *outputs)
{
    for (Py_ssize_t number = 0; number < PyTuple_Size(tuple); number++) {
        void *data;
        Py_ssize_t size;
        if (PyObject_AsWriteBuffer(PyTuple_GetItem(tuple, number), &data, &size) < 0)
            return false;
        outputs[number] = (struct memory){data, size};
    }
    return true;
}

/* Shards and outputs come as tuples, which no other thread can change while the GIL is released. */
static PyObject *run(PyObject *module, PyObject *arguments)
{
    (void)module;
    PyObject *shard_tuple, *reads, *copies, *fills, *output_tuple;
    Py_ssize_t copy_columns, fill_columns, instructions;
    int verify, timed;
    if (!PyArg_ParseTuple(arguments, "O!OOnOnO!ppn", &PyTuple_Type, &shard_tuple, &reads, &copies, &copy_columns,
                          &fills, &fill_columns, &PyTuple_Type, &output_tuple, &verify, &timed, &instructions))
        return NULL;
    if (instructions < 0 || instructions >= usable_count)
        return PyErr_Format(PyExc_ValueError, "This processor has no instruction set number %zd.", instructions);

    struct plan plan = {
        .shard_count = PyTuple_Size(shard_tuple),
        .output_count = PyTuple_Size(output_tuple),
        .verify = verify,
        .timed = timed,
        .vectors = usable[instructions],
    };
    struct shard *shards = PyMem_Calloc((size_t)plan.shard_count, sizeof *shards);
    struct memory *outputs = PyMem_Calloc((size_t)plan.output_count, sizeof *outputs);
    PyObject *result = NULL;
    if (!shards || !outputs) {
        PyErr_NoMemory();
    } else if (parse_table(reads, READ_COLUMNS, &plan.reads) && parse_strided_table(copies, copy_columns, &plan.copies) &&
               parse_strided_table(fills, fill_columns, &plan.fills) && parse_shards(shard_tuple, shards) &&
               parse_outputs(output_tuple, outputs)) {
        plan.shards = shards;
        plan.outputs = outputs;
        PyThreadState *thread = PyEval_SaveThread();
        struct outcome outcome = run_plan(&plan);
        PyEval_RestoreThread(thread);
        result = Py_BuildValue("iLiLL", (int)outcome.fault, (long long)outcome.row, outcome.error_number,
                               (long long)outcome.check_nanoseconds, (long long)outcome.copy_nanoseconds);
    }
    PyMem_Free(shards);
    PyMem_Free(outputs);
    return result;
}

static PyObject *instruction_sets(PyObject *module, PyObject *nothing)
{
    (void)module;
    (void)nothing;
    PyObject *names = PyTuple_New(usable_count);
    for (Py_ssize_t number = 0; names && number < usable_count; number++) {
        PyObject *name = PyUnicode_FromString(usable[number]->name);
        if (!name || PyTuple_SetItem(names, number, name) < 0)
            Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef functions[] = {
    {"run", run, METH_VARARGS, "Run a CopyPlan. loaders.reading.kernel is its only caller."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "Name the instruction sets that can run here, fastest first."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = functions};

PyMODINIT_FUNC PyInit__kernel(void)
{
    find_usable_vectors();
    return PyModule_Create(&definition);
}
