/* What the Python side hands over, and what each instruction set implements. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "environment.h"

/* A cell is 32 bits of a row: one float32, or a pair of bfloat16. `paired` says which. */
typedef uint32_t __attribute__((may_alias)) cell;

enum {
    PANEL = 64,          /* a packed matrix is [columns / PANEL][cells of depth][PANEL] */
    GROUP = 64,          /* numbers of depth that share a scale in a product of integers */
    SUM_LANES = 16,      /* a sum along a row has this many running sums, however wide the registers are */
    BLOCK_ROWS = 96,     /* rows of a product that one work item covers */
    SMALL_OP_ROWS = 8,   /* rows of any other row-wise operation that one work item covers */
    QUERY_ROWS = 192,    /* query heads, over all its tokens, that one attention item covers */
    KEY_BLOCK = 128,     /* attention takes keys in blocks aligned to multiples of this position */
    MAX_HEAD_SIZE = 640, /* of a key, which in latent attention is a token's whole vector */
    MAX_EXPERTS = 1024,
    CHANNEL_BLOCK = 512, /* channels of a convolution that one work item covers */
    MAX_TAPS = 16,
    STATE_COLUMNS = 32,  /* values of a scan's state that lie together */
    MAX_STATE_SIDE = 512,
    LORA_RANK = 16,
    MOST_ADAPTER_PAGES = 8,
    PROBE_PRODUCTS = 1 << 26,
    NO_TOKEN = -1,
    LOWEST_LOGPROB = -9999, /* JSON has no infinity */
};

/* Outside these magnitudes a bfloat16 is 0 or NaN. So a product of two is exact, and no sum of them is subnormal. The
 * second is the least that would round to 2^62, so that rounding a number again never changes it. */
static const float LEAST_BF16 = 0x1p-55f, TOO_LARGE_BF16 = 0x1.ffp61f;

/* Where an instruction needs it, weights that are multiplied as integers have an offset that makes them positive. */
enum { INT8_OFFSET = 128, INT4_OFFSET = 64 };
static const uint8_t OFFSET_LEVELS[16] = {0, 14, 25, 34, 42, 49, 56, 62, 67, 73, 79, 86, 94, 102, 112, 123};
/* Twice an e2m1 is an integer. It has its offset on every instruction set. */
enum { E2M1_OFFSET = 12 };
static const uint8_t E2M1_LEVELS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

enum op_kind {
    EMBED, RMS_NORM, ACTIVATE, COPY, ADD_BIAS, PICK, REORDER, ROUND, PRODUCT,
    STORE_KV, HEAD_NORM, ATTEND,
    NORMALISE, ROTATE, STORE_ROW, CHOOSE_KEYS, ATTEND_LATENT,
    ROUTE, GROUP_BY_EXPERT, EXPERT_PRODUCT, ADD_EXPERTS,
    CONVOLVE, SCAN, SET_ASIDE,
    EMBED_PLACES, LORA,
};

enum function { IDENTITY, SILU, SIGMOID, GELU, RELU_SQUARED, CLAMPED_SILU, SOFT_CAP, ERF_GELU };
enum take { OWN_ROW, FIRST_ROW, MEAN_OF_ROWS };

struct activation {
    int64_t function;
    double limit, slope;
};

/* Rows are padded to a multiple of PANEL numbers, so loops over them need no tail. */
struct buffer {
    char *data;
    int64_t width, row_bytes;
};

/* A row that a product of integers reads is a list of these. */
struct rounded_group {
    cell numbers[GROUP / 4];
    float scale;
    int32_t starts[GROUP / 16]; /* of the dot product with each part of the group that has a scale of its own */
};

/* The scale of unsigned numbers has their zero point in its lowest byte. Those from INT4 on have four bits. */
enum encoding { FLOATS, E4M3, INT8, UINT8, INT4, UINT4, MXFP4, NVFP4 };

/* `count` matrices of one shape, packed end to end: one for each head or expert, or just one. */
struct matrices {
    int64_t count, columns, depth;
    int64_t gated; /* each panel holds the gate columns of PANEL / 2 outputs, and then their up columns */
    int64_t encoding;
    /* With these, the numbers are widened (widening.h). They are [gate, up][count][blocks][blocks of depth]. */
    const float *scales;
    int64_t block_columns, block_depth;
    int64_t integers, rotated; /* or else they may be multiplied as integers (integers.h) */
};

/* Rows that one work item multiplies by one matrix. */
struct row_block {
    int64_t matrix, first, count;
};

/* A choice is one of a row's experts, numbered `row * chosen + rank`. Its place is where it lies when all choices
 * are sorted by expert. */
struct routing {
    int64_t experts, chosen, groups, chosen_groups, sigmoid, normalise;
    int64_t *expert_of, *place_of; /* by choice */
    float *weight_of;
    int64_t *row_at;          /* by place */
    struct row_block *blocks; /* of places. Those that are left over are empty. */
};

/* As `Lora` in interface.py. */
struct lora_update {
    int64_t flag, a, first_input, inputs, first_run, run_count;
};

/* Neighbouring vectors of B, which give neighbouring columns. */
struct lora_run {
    int64_t vector, column, count, update;
};

/* What adapters may add to one product. */
struct adaptation {
    int64_t update_count, run_count, flag_count;
    int64_t picked; /* the product comes after PICK */
    const struct lora_update *updates;
    const struct lora_run *runs;
    const int64_t *flags;  /* those of the updates, each once */
    struct buffer results; /* of LORA, for the product */
};

/* A span's adapter. */
struct adapter {
    int64_t count;
    const char *pages[MOST_ADAPTER_PAGES];
};

/* structs.py mirrors these and `struct draw`. Each kind of operation uses only some of the fields. */
struct op {
    int64_t kind;
    struct buffer x, out, second, chosen; /* `second` is a second input, and `chosen` has positions from CHOOSE_KEYS */
    const void *weight;
    const float *bias, *factors; /* the latter for each position's queries, or for each expert */
    const struct adaptation *lora;
    struct activation activation;
    struct matrices matrices;
    struct routing routing;
    int64_t add, narrow; /* a product adds to `out`, or stores what the next product will read */
    int64_t query_heads, kv_heads, head_size, value_size, cache_group, layer, sliding_window;
    int64_t offset, width, interleaved; /* a part of a head, of a row, or of a token's latent vector */
    int64_t normed_heads, taps, delta_rule, gathers;
    int64_t bidirectional, take, padding; /* `padding` is a token, or NO_TOKEN */
    double epsilon, scale, least_step, most_step;
};

struct draw {
    double temperature;
    int64_t top_k;
    double top_p, min_p, uniform;
};

struct logprob {
    int32_t token;
    float value;
};

/* A sequence's pages in one cache group, from its page number `first` on. The next group's table follows. */
struct table {
    int64_t first, count, pages[];
};

struct row {
    int64_t token, position;
    const struct table *tables;
    const struct span_rows *span;
};

/* The rows of one span. Its states take in the first `settled`, and the rest are set aside from row `aside` on. */
struct span_rows {
    int64_t first, count, settled, aside;
    int64_t second_text; /* the position from which its tokens have the second type */
};

struct pool {
    char *kv; /* [page][layer][keys, values][kv head][slot][head size], or for latent attention [page][slot][width] */
    int64_t page_bytes;
};

struct step {
    bool paired;
    struct row *rows;
    int64_t *picks;  /* the rows that PICK keeps */
    int64_t *groups; /* attention takes rows groups[i] to groups[i + 1] together: one sequence's */
    int64_t group_count;
    const struct pool *pools; /* by cache group */
    int64_t page_size;
    struct span_rows *spans;
    int64_t span_count;
    const struct adapter *adapters; /* by span, or NULL if none has an adapter */
};

struct instruction_set {
    const char *name;
    bool (*supported)(void);
    bool multiplies_pairs; /* if not, the rows that a product reads are float32 whatever the weights are */
    bool signed_weights;   /* if not, weights of int8 are stored with their offset */
    size_t scratch_bytes; /* for each thread, not counting the indexer's scores */
    /* Does one of the `item_count` independent parts of an operation on `rows` rows. */
    void (*work)(const struct op *, const struct step *, int64_t rows, int64_t item, void *scratch);
    /* Returns the token, or NO_TOKEN if the logits are no distribution. `scratch` has SAMPLING_LISTS lists. */
    int64_t (*sample)(const float *logits, int64_t count, const struct draw *, void *scratch);
    /* Writes the token's log-probability, and after it the `wanted` best. */
    void (*logprobs)(const float *logits, int64_t count, int64_t token, int64_t wanted, struct logprob *out);
    /* Reads the memory, or if there is none, makes PROBE_PRODUCTS products of that kind. */
    void (*probe)(const char *memory, int64_t bytes, int encoding, bool paired);
};

extern const struct instruction_set avx512_bf16, avx512, avx2, neon_dotprod, neon, baseline;

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* The sampler's scratch is this many lists, each with room for so many numbers of 32 bits. */
enum { SAMPLING_LISTS = 4 };
static inline int64_t sampling_room(int64_t count) { return (divide_up(count, PANEL) + 1) * PANEL; }

static inline int64_t panel_count(const struct matrices *matrices) {
    return divide_up(matrices->columns, matrices->gated ? PANEL / 2 : PANEL);
}

/* The most that there can be. It must be known before the router has run. */
static inline int64_t expert_block_count(const struct routing *routing, int64_t rows) {
    return smaller(rows * routing->chosen, routing->experts + rows * routing->chosen / BLOCK_ROWS);
}

static inline int64_t item_count(const struct op *op, const struct step *step, int64_t rows) {
    switch (op->kind) {
    case PRODUCT: return panel_count(&op->matrices) * op->matrices.count * divide_up(rows, BLOCK_ROWS);
    case EXPERT_PRODUCT: return panel_count(&op->matrices) * expert_block_count(&op->routing, rows);
    case GROUP_BY_EXPERT: return 1;
    case LORA: return op->lora->update_count * rows;
    case ATTEND:
    case ATTEND_LATENT: return op->kv_heads * (op->chosen.data ? rows : step->group_count);
    case CHOOSE_KEYS: return rows;
    case CONVOLVE: return step->span_count * divide_up(op->x.width, CHANNEL_BLOCK);
    case SCAN: return step->span_count * op->query_heads;
    case SET_ASIDE: {
        const struct span_rows *last = &step->spans[step->span_count - 1];
        return last->aside + last->count > last->settled ? step->span_count : 0;
    }
    default: return divide_up(rows, SMALL_OP_ROWS);
    }
}
