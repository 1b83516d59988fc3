/* bfloat16 for processors that have none: it is the upper half of a float32.
 *
 * Weights and KV stay in pairs, and are taken apart as they are loaded. The other operand of a product is used far
 * more often than it is made, so it is rounded to bfloat16 and then kept as float32. */

enum { MULTIPLIES_PAIRS = false };

INLINE floats dot_pairs(cells a, cells b, floats sum) { __builtin_unreachable(); }

/* Rounds the upper half to the nearest, ties to even. */
INLINE cells round_upper(floats x) { return (cells)x + 0x7fff + ((cells)x >> 16 & 1); }

INLINE halves narrow(floats x) { return shorten(round_upper(x) >> 16); }
INLINE cells narrow_pairs(floats low, floats high) { return round_upper(low) >> 16 | (round_upper(high) & 0xffff0000); }
