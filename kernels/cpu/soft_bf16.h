/* bfloat16 for processors that have none: it is the upper half of a float32.
 *
 * Weights and KV stay in pairs, and are taken apart as they are loaded. The other operand of a product is used far
 * more often than it is made, so it is kept as float32. */

enum { MULTIPLIES_PAIRS = false };

INLINE floats dot_pairs(cells a, cells b, floats sum) { __builtin_unreachable(); }

/* Rounds to the nearest, ties to even. */
INLINE halves narrow(floats x) {
    cells bits = (cells)x;
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, halves);
}

INLINE cells widen(halves x) { return __builtin_convertvector(x, cells); }
