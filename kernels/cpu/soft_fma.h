/* Fused multiply-add on four lanes, for processors that have none. */

typedef double doubles __attribute__((vector_size(16)));
typedef double four_doubles __attribute__((vector_size(32)));

/* The product is exact in float64, but the sum may not be. If it is not, it is rounded to the neighbour whose last bit
 * is 1. That can never look like a tie, so rounding it again to float32 gives what one rounding would have. */
INLINE doubles multiply_add_to_odd(doubles a, doubles b, doubles c) {
    const doubles product = a * b, sum = product + c, part = sum - product;
    const doubles error = (product - (sum - part)) + (c - part);
    const cell_pairs inexact = (cell_pairs)(error * error > 0) >> 63;
    const cell_pairs too_large = ((cell_pairs)sum ^ (cell_pairs)error) >> 63 & inexact;
    return (doubles)(((cell_pairs)sum - too_large) | inexact);
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    union halved {
        four_doubles whole;
        doubles half[2];
    } x = {__builtin_convertvector(a, four_doubles)}, y = {__builtin_convertvector(b, four_doubles)},
      sum = {__builtin_convertvector(c, four_doubles)};
    UNROLLED for (int i = 0; i < 2; i++) sum.half[i] = multiply_add_to_odd(x.half[i], y.half[i], sum.half[i]);
    return __builtin_convertvector(sum.whole, floats);
}

INLINE floats multiply_add_exact(floats a, floats b, floats c) { return a * b + c; }
