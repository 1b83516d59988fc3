/* bfloat16 for processors that have none: it is the upper half of a float32. */

INLINE floats dot_pairs(cells a, cells b, floats sum) {
    sum = multiply_add((floats)(a << 16), (floats)(b << 16), sum);
    return multiply_add((floats)(a & 0xffff0000), (floats)(b & 0xffff0000), sum);
}

/* Rounds to the nearest, ties to even. */
INLINE halves narrow(floats x) {
    cells bits = (cells)x;
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, halves);
}

INLINE cells widen(halves x) { return __builtin_convertvector(x, cells); }
