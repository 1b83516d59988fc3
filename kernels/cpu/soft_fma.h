/* Fused multiply-add on four lanes, for x86 processors that have none. */
#include <emmintrin.h>

/* The product is exact in float64, but the sum may not be. If it is not, it is rounded to the neighbour whose last bit
 * is 1. That can never look like a tie, so rounding it again to float32 gives what one rounding would have. */
INLINE __m128d add_to_odd(__m128d product, __m128d c) {
    const __m128d sum = product + c, part = sum - product, error = (product - (sum - part)) + (c - part);
    const cell_pairs inexact = (cell_pairs)(error * error > 0) >> 63;
    const cell_pairs too_large = ((cell_pairs)sum ^ (cell_pairs)error) >> 63 & inexact;
    return (__m128d)(((cell_pairs)sum - too_large) | inexact);
}

INLINE __m128d lower(floats x) { return _mm_cvtps_pd(x); }
INLINE __m128d upper(floats x) { return _mm_cvtps_pd(_mm_movehl_ps(x, x)); }
INLINE floats joined(__m128d low, __m128d high) { return _mm_movelh_ps(_mm_cvtpd_ps(low), _mm_cvtpd_ps(high)); }

static __attribute__((noinline, cold)) floats multiply_add_carefully(floats a, floats b, floats c) {
    return joined(add_to_odd(lower(a) * lower(b), lower(c)), add_to_odd(upper(a) * upper(b), upper(c)));
}

/* Rounding twice can go wrong only where the first rounding lands on a tie of the second. Its last 29 bits show that,
 * unless the result is subnormal. */
INLINE floats multiply_add(floats a, floats b, floats c) {
    const __m128d low = lower(a) * lower(b) + lower(c), high = upper(a) * upper(b) + upper(c);
    const floats sum = joined(low, high);
    const ints is_tie = (cells)_mm_shuffle_ps((__m128)low, (__m128)high, 0x88) << 3 == 0x80000000;
    const ints is_subnormal = (ints)(((cells)sum << 1) + 0x7fffffff) < INT32_MIN + (1 << 24);
    return __builtin_expect(_mm_movemask_ps((__m128)(is_tie | is_subnormal)), 0) ? multiply_add_carefully(a, b, c) : sum;
}
