/* The Python binding. It trusts its pointers: bounds.py checks every size and index first. */
#include "binding.h"

#include <stdlib.h>

#include "program.h"
#include "team.h"

/* Fastest first. */
static const struct instruction_set *const INSTRUCTION_SETS[] = {
#if defined(__x86_64__)
    &avx512_bf16, &avx512, &avx2,
#elif defined(__aarch64__)
    &neon_dotprod, &neon,
#endif
    &baseline, NULL,
};

struct machine {
    const struct instruction_set *isa;
    struct team *team;
};

static PyObject *run_job(struct machine *machine, const struct job *job) {
    bool ran;
    Py_BEGIN_ALLOW_THREADS
    ran = team_run(machine->team, job);
    Py_END_ALLOW_THREADS
    return ran ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (const struct instruction_set *const *isa = INSTRUCTION_SETS; names && *isa; isa++) {
        if (!(*isa)->supported()) continue;
        PyObject *name = PyUnicode_FromString((*isa)->name);
        if (!name || PyList_Append(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static void stop(PyObject *capsule) {
    struct machine *machine = PyCapsule_GetPointer(capsule, NULL);
    team_stop(machine->team);
    free(machine);
}

static PyObject *start(PyObject *module, PyObject *args) {
    const char *name;
    int threads;
    if (!PyArg_ParseTuple(args, "si", &name, &threads)) return NULL;
    const struct instruction_set *const *isa = INSTRUCTION_SETS;
    while (*isa && (strcmp((*isa)->name, name) || !(*isa)->supported())) isa++;
    if (!*isa || threads < 1) return PyErr_Format(PyExc_ValueError, "cannot run %s on %d threads here", name, threads);

    struct machine *machine = malloc(sizeof *machine);
    if (machine) *machine = (struct machine){*isa, team_start(threads)};
    if (machine && machine->team) return PyCapsule_New(machine, NULL, stop);
    free(machine);
    return PyErr_NoMemory();
}

static PyObject *multiplies_pairs(PyObject *module, PyObject *capsule) {
    struct machine *machine = PyCapsule_GetPointer(capsule, NULL);
    return machine ? PyBool_FromLong(machine->isa->multiplies_pairs) : NULL;
}

static PyObject *signed_weights(PyObject *module, PyObject *capsule) {
    struct machine *machine = PyCapsule_GetPointer(capsule, NULL);
    return machine ? PyBool_FromLong(machine->isa->signed_weights) : NULL;
}

/* A step */

enum { SCORES_AT_A_TIME = 64 * KEY_BLOCK };

struct forward {
    const struct instruction_set *isa;
    const struct op *ops;
    const int64_t *rows; /* how many each operation runs on */
    struct step step;
};

static void forward_item(const void *context, int64_t stage, int64_t item, void *scratch) {
    const struct forward *forward = context;
    forward->isa->work(&forward->ops[stage], &forward->step, forward->rows[stage], item, scratch);
}

/* A span as backend.py lays it out: this header, then its tokens, then its tables. */
struct span {
    int64_t token_count, table_numbers, start, outputs, tentative, second_text, numbers[];
};

/* Lays out the step's spans, rows, picks and groups, and returns how many rows are picked. */
static int64_t lay_out(const struct span *span, int64_t row_count, int64_t group_rows, struct step *step) {
    int64_t picked = 0, aside = 0;
    for (int64_t row = 0; row < row_count; span = (const void *)(span->numbers + span->token_count + span->table_numbers)) {
        struct span_rows *own = &step->spans[step->span_count++];
        *own = (struct span_rows){row, span->token_count, span->token_count - span->tentative, aside, span->second_text};
        aside += span->tentative;
        for (int64_t i = 0; i < span->token_count; i++, row++) {
            const struct table *tables = (const void *)(span->numbers + span->token_count);
            step->rows[row] = (struct row){span->numbers[i], span->start + i, tables, own};
            if (span->token_count - i <= span->outputs) step->picks[picked++] = row;
            if (i % group_rows == 0) step->groups[step->group_count++] = row;
        }
    }
    step->groups[step->group_count] = row_count;
    return picked;
}

static PyObject *run(PyObject *module, PyObject *args) {
    PyObject *capsule;
    const char *op_bytes, *spans, *pools, *adapters;
    Py_ssize_t op_size, span_size, pools_size, adapters_size;
    long long row_count, page_size;
    int after_pick, paired;
    if (!PyArg_ParseTuple(args, "Oy#ppy#Ly#Ly#", &capsule, &op_bytes, &op_size, &after_pick, &paired, &spans, &span_size,
                          &row_count, &pools, &pools_size, &page_size, &adapters, &adapters_size))
        return NULL;
    struct machine *machine = PyCapsule_GetPointer(capsule, NULL);
    if (!machine) return NULL;

    const struct op *ops = (const struct op *)op_bytes;
    const int64_t op_count = op_size / sizeof *ops;
    int64_t sharing = 1, longest = 0;
    for (int64_t i = 0; i < op_count; i++)
        if (ops[i].kind == ATTEND || ops[i].kind == ATTEND_LATENT)
            sharing = larger(sharing, ops[i].query_heads / ops[i].kv_heads);

    struct row *rows = malloc(row_count * (sizeof *rows + sizeof(struct span_rows)) + (2 * row_count + 1 + 2 * op_count) * sizeof(int64_t));
    if (!rows) return PyErr_NoMemory();
    struct span_rows *span_rows = (void *)(rows + row_count);
    int64_t *picks = (int64_t *)(span_rows + row_count), *groups = picks + row_count;
    int64_t *op_rows = groups + row_count + 1, *items = op_rows + op_count;

    struct step step = {paired, rows, picks, groups, 0, (const void *)pools, page_size, span_rows, 0};
    step.adapters = adapters_size ? (const void *)adapters : NULL;
    const int64_t picked = lay_out((const void *)spans, row_count, QUERY_ROWS / sharing, &step);
    for (int64_t i = 0, live = after_pick ? picked : row_count; i < op_count; i++) {
        if (ops[i].kind == PICK) live = picked;
        op_rows[i] = ops[i].kind == ROUND || ops[i].kind == REORDER ? live * larger(ops[i].routing.chosen, 1) : live;
        items[i] = item_count(&ops[i], &step, op_rows[i]);
        for (int64_t row = 0; ops[i].kind == CHOOSE_KEYS && row < live; row++)
            longest = larger(longest, rows[row].position);
    }
    struct forward forward = {machine->isa, ops, op_rows, step};
    /* The indexer's scores follow the rest. Their room grows in large steps, so that it is seldom allocated again. */
    const size_t score_bytes = (longest / SCORES_AT_A_TIME + 1) * SCORES_AT_A_TIME * sizeof(float);
    struct job job = {op_count, items, forward_item, &forward, machine->isa->scratch_bytes + score_bytes};
    PyObject *result = run_job(machine, &job);
    free(rows);
    return result;
}

/* Sampling */

struct sampling {
    const struct instruction_set *isa;
    const float *logits;
    int64_t stride, width;
    const struct draw *draws;
    int64_t *choices;
};

static void sampling_item(const void *context, int64_t stage, int64_t row, void *scratch) {
    const struct sampling *s = context;
    s->choices[row] = s->isa->sample(s->logits + row * s->stride, s->width, &s->draws[row], scratch);
}

static PyObject *sample(PyObject *module, PyObject *args) {
    PyObject *capsule;
    long long logits, stride, width;
    const char *draws;
    Py_ssize_t draw_size;
    if (!PyArg_ParseTuple(args, "OLLLy#", &capsule, &logits, &stride, &width, &draws, &draw_size)) return NULL;
    struct machine *machine = PyCapsule_GetPointer(capsule, NULL);
    if (!machine) return NULL;

    const int64_t rows = draw_size / sizeof(struct draw);
    int64_t *choices = calloc(rows + 1, sizeof *choices);
    if (!choices) return PyErr_NoMemory();
    struct sampling sampling = {machine->isa, (void *)(intptr_t)logits, stride, width, (const void *)draws, choices};
    struct job job = {1, &rows, sampling_item, &sampling, SAMPLING_LISTS * sampling_room(width) * sizeof(cell)};
    PyObject *ran = run_job(machine, &job);

    PyObject *tokens = ran ? PyList_New(rows) : NULL;
    for (int64_t row = 0; tokens && row < rows; row++) {
        PyObject *token = choices[row] == NO_TOKEN ? Py_NewRef(Py_None) : PyLong_FromLongLong(choices[row]);
        if (!token || PyList_SetItem(tokens, row, token)) Py_CLEAR(tokens);
    }
    Py_XDECREF(ran);
    free(choices);
    return tokens;
}

static PyObject *logprobs(PyObject *module, PyObject *args) {
    PyObject *capsule;
    void *logits;
    long long width, token, wanted;
    if (!PyArg_ParseTuple(args, "OO&LLL", &capsule, address, &logits, &width, &token, &wanted)) return NULL;
    struct machine *machine = PyCapsule_GetPointer(capsule, NULL);
    PyObject *found = machine ? PyBytes_FromStringAndSize(NULL, (1 + wanted) * sizeof(struct logprob)) : NULL;
    if (!found) return NULL;
    const float_flags flags = standard_flags();
    machine->isa->logprobs(logits, width, token, wanted, (struct logprob *)PyBytes_AsString(found));
    restore_flags(flags);
    return found;
}

/* The hardware's limits */

struct probing {
    const struct instruction_set *isa;
    long long memory, item_bytes;
    int encoding, paired;
};

static void probing_item(const void *context, int64_t stage, int64_t item, void *scratch) {
    const struct probing *p = context;
    p->isa->probe((const char *)(intptr_t)(p->memory + item * p->item_bytes), p->item_bytes, p->encoding, p->paired);
}

static PyObject *probe(PyObject *module, PyObject *args) {
    PyObject *capsule;
    struct probing p;
    long long count;
    if (!PyArg_ParseTuple(args, "OLLLip", &capsule, &count, &p.memory, &p.item_bytes, &p.encoding, &p.paired)) return NULL;
    struct machine *machine = PyCapsule_GetPointer(capsule, NULL);
    if (!machine) return NULL;
    p.isa = machine->isa;
    return run_job(machine, &(struct job){1, &(int64_t){count}, probing_item, &p, 0});
}

static PyMethodDef METHODS[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"start", start, METH_VARARGS, NULL},
    {"multiplies_pairs", multiplies_pairs, METH_O, NULL},
    {"signed_weights", signed_weights, METH_O, NULL},
    {"run", run, METH_VARARGS, NULL},
    {"sample", sample, METH_VARARGS, NULL},
    {"logprobs", logprobs, METH_VARARGS, NULL},
    {"probe", probe, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef MODULE = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = METHODS};

enum { OP_BYTES = sizeof(struct op), ROUNDED_GROUP_BYTES = sizeof(struct rounded_group) };

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&MODULE);
    if (module && PyModule_AddFunctions(module, SCALAR_METHODS)) Py_CLEAR(module);
#define EXPORT(name) if (module && PyModule_AddIntConstant(module, #name, name)) Py_CLEAR(module)
    EXPORT(PANEL); EXPORT(QUERY_ROWS); EXPORT(MAX_HEAD_SIZE); EXPORT(MAX_EXPERTS); EXPORT(OP_BYTES);
    EXPORT(ROUNDED_GROUP_BYTES); EXPORT(PROBE_PRODUCTS); EXPORT(FLOATS); EXPORT(E4M3); EXPORT(INT8); EXPORT(INT4);
    EXPORT(UINT8); EXPORT(UINT4); EXPORT(MXFP4); EXPORT(NVFP4); EXPORT(REORDER);
    EXPORT(LORA); EXPORT(EMBED_PLACES); EXPORT(NO_TOKEN);
    EXPORT(EMBED); EXPORT(RMS_NORM); EXPORT(ADD_BIAS); EXPORT(PICK); EXPORT(ROUND); EXPORT(PRODUCT);
    EXPORT(STORE_KV); EXPORT(HEAD_NORM); EXPORT(ATTEND);
    EXPORT(NORMALISE); EXPORT(ROTATE); EXPORT(STORE_ROW); EXPORT(CHOOSE_KEYS); EXPORT(ATTEND_LATENT);
    EXPORT(ROUTE); EXPORT(GROUP_BY_EXPERT); EXPORT(EXPERT_PRODUCT); EXPORT(ADD_EXPERTS);
    EXPORT(ACTIVATE); EXPORT(COPY); EXPORT(CONVOLVE); EXPORT(SCAN); EXPORT(SET_ASIDE); EXPORT(MAX_TAPS); EXPORT(MAX_STATE_SIDE);
    return module;
}
