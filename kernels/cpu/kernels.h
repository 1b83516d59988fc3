/* The kernels, compiled once for each instruction set. All give the bits that docs/arithmetic.md defines. The
 * including file has defined:
 *
 *   LANES, TILE_ROWS, ACCUMULATORS   the vector width, and the tile that fits the registers
 *   multiply_add                     on floats, with one rounding
 *   multiply_add_exact               the same, where the product is known to need no rounding
 *   maximum                          gives NaN if its second argument is NaN
 *   zip_low, zip_high                interleave the lower or upper halves of two vectors
 *   narrow, narrow_pairs, widen      bfloat16
 *   MULTIPLIES_PAIRS, dot_pairs      whether one instruction multiplies pairs of those, and that instruction
 *   dot_bytes                        adds to each lane the products of eight unsigned bytes and eight signed ones;
 *                                    `small` promises that the unsigned ones are below 128
 *   look_up                          replaces each byte by that entry of a table
 *
 * With BY_LANE, it has multiply_add_lane for tile.h, and in place of dot_bytes what integers.h makes of it. */

#include "vector.h"
#include "ranking.h"
#include "tile.h"
#include "addresses.h"
#include "activations.h"
#include "rowwise.h"
#include "widening.h"
#include "integers.h"
#include "lora.h"
#include "product.h"
#include "experts.h"
#include "attention.h"
#include "indexer.h"
#include "recurrent.h"
#include "sample.h"
#include "logprobs.h"
#include "probes.h"

union scratch {
    struct product_scratch product;
    struct attention_scratch attention;
    struct scan_scratch scan;
};

static void work(const struct op *op, const struct step *step, int64_t rows, int64_t item, void *scratch) {
    switch (op->kind) {
    case PRODUCT:
    case EXPERT_PRODUCT: product(op, step, rows, item, scratch); return;
    case LORA: step->paired ? make_update(true, op, step, rows, item) : make_update(false, op, step, rows, item); return;
    case GROUP_BY_EXPERT: group_by_expert(&op->routing, rows); return;
    case CHOOSE_KEYS: choose_keys(op, step, item, scratch, (ints *)((union scratch *)scratch + 1)); return;
    case CONVOLVE: convolve(op, step, item); return;
    case SCAN: scan(op, step, item, scratch); return;
    case SET_ASIDE: set_aside(op, &step->spans[item]); return;
    case ATTEND:
    case ATTEND_LATENT:
        step->paired ? attend(true, op, step, rows, item, scratch) : attend(false, op, step, rows, item, scratch);
        return;
    }
    for (int64_t row = item * SMALL_OP_ROWS; row < smaller((item + 1) * SMALL_OP_ROWS, rows); row++)
        switch (op->kind) {
        case EMBED: embed(op, step, row); break;
        case EMBED_PLACES: embed_places(op, step, row); break;
        case RMS_NORM: rms_norm(op, step->paired, row); break;
        case ACTIVATE: activate(op, step->paired, row); break;
        case COPY: copy_columns(op, row); break;
        case REORDER: reorder(op, step->paired, row); break;
        case ROUND: round_row(op, step->paired, row); break;
        case ADD_BIAS: add_bias(op, row); break;
        case PICK: pick(op, step, row); break;
        case STORE_KV: store_kv(op, step, row); break;
        case HEAD_NORM: head_norm(op, row); break;
        case NORMALISE: normalise_part(op, row); break;
        case ROTATE: rotate_parts(op, step, row); break;
        case STORE_ROW: store_row(op, step, row); break;
        case ROUTE: route(op, row); break;
        case ADD_EXPERTS: add_experts(op, row); break;
        }
}

#define INSTRUCTION_SET(name) \
    {name, supported, MULTIPLIES_PAIRS, SIGNED_WEIGHTS, sizeof(union scratch), work, sample, logprobs, probe}
