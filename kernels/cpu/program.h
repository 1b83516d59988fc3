/* What the Python side hands over, and what each instruction set implements. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A cell is 32 bits of a row: one float32, or a pair of bfloat16. `paired` says which. */
typedef uint32_t __attribute__((may_alias)) cell;

enum {
    PANEL = 64,          /* a packed matrix is [columns / PANEL][cells of depth][PANEL] */
    BLOCK_ROWS = 96,     /* rows of a product that one work item covers */
    SMALL_OP_ROWS = 8,   /* rows of any other row-wise operation that one work item covers */
    QUERY_ROWS = 192,    /* query heads, over all its tokens, that one attention item covers */
    KEY_BLOCK = 128,     /* attention takes keys in blocks aligned to multiples of this position */
    MAX_HEAD_SIZE = 256,
};

enum op_kind { EMBED, RMS_NORM, PRODUCT, ADD_PRODUCT, GATED_PRODUCT, STORE_KV, ATTEND, PICK, ADD_BIAS, HEAD_NORM };

/* Rows are padded to a multiple of PANEL numbers, so loops over them need no tail. */
struct buffer {
    char *data;
    int64_t width, row_bytes;
};

/* backend.py packs this and `struct draw` field by field. */
struct op {
    int64_t kind;
    struct buffer x, out;
    const void *weight;
    int64_t query_heads, kv_heads, head_size, layer;
    double epsilon;
};

struct draw {
    double temperature;
    int64_t top_k;
    double top_p, min_p, uniform;
};

struct row {
    int64_t token, position;
    const int64_t *pages;
};

struct step {
    bool paired;
    struct row *rows;
    int64_t *picks;  /* the rows that PICK keeps */
    int64_t *groups; /* attention takes rows groups[i] to groups[i + 1] together: one sequence's */
    int64_t group_count;
    char *kv; /* [page][layer][keys, values][kv head][slot][head size] */
    int64_t page_bytes, page_size;
};

struct instruction_set {
    const char *name;
    bool (*supported)(void);
    bool multiplies_pairs; /* if not, the rows that a product reads are float32 whatever the weights are */
    size_t scratch_bytes;
    /* Does one of the `item_count` independent parts of an operation on `rows` rows. */
    void (*work)(const struct op *, const struct step *, int64_t rows, int64_t item, void *scratch);
    /* Returns false if the logits are no distribution. `scratch` holds `count + PANEL` floats. */
    bool (*sample)(const float *logits, int64_t count, const struct draw *, float *scratch, int64_t *token);
};

extern const struct instruction_set avx512_bf16, avx2, baseline;

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* A gated product's panel holds half as many outputs: their gate columns, then their up columns. */
static inline int64_t panel_count(const struct op *op) {
    return divide_up(op->out.width, op->kind == GATED_PRODUCT ? PANEL / 2 : PANEL);
}

static inline int64_t item_count(const struct op *op, const struct step *step, int64_t rows) {
    switch (op->kind) {
    case PRODUCT:
    case ADD_PRODUCT:
    case GATED_PRODUCT: return panel_count(op) * divide_up(rows, BLOCK_ROWS);
    case ATTEND: return op->kv_heads * step->group_count;
    default: return divide_up(rows, SMALL_OP_ROWS);
    }
}
