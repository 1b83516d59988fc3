/* AVX-512 with BF16, where one instruction multiplies and adds 32 numbers of bfloat16. */
#if defined(__x86_64__)
#include <immintrin.h>

#include "program.h"
#include "target.h"

/* The instruction for pairs must be two fused multiply-adds, the second number first. In the first lane the other order
 * gives another sum, and in the second lane so does rounding only once. */
__attribute__((target("avx512bf16"))) static bool adds_pairs_in_order(void) {
    volatile float large = 0x1p24f; /* so that the processor adds, and not the compiler */
    const __m512i ones = _mm512_set1_epi32(0x3f803f80);
    const __m512i pairs = _mm512_setr4_epi32(0x3f804000, 0x3f803f80, 0, 0); /* (2, 1) and (1, 1) */
    const __m512 sums = _mm512_dpbf16_ps(_mm512_set1_ps(large), (__m512bh)pairs, (__m512bh)ones);
    return sums[0] == large + 2 && sums[1] == large;
}

static bool supported(void) {
    return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vnni") && adds_pairs_in_order();
}

BEGIN_TARGET("avx512bf16,avx512vnni,avx512bw,avx512dq,avx512vl")

#include "avx512.h"

enum { MULTIPLIES_PAIRS = true };

INLINE floats dot_pairs(cells a, cells b, floats sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
INLINE halves narrow(floats x) { return (halves)_mm512_cvtneps_pbh(x); }
INLINE cells narrow_pairs(floats low, floats high) { return widen(narrow(low)) | widen(narrow(high)) << 16; }

#include "kernels.h"

END_TARGET

const struct instruction_set avx512_bf16 = INSTRUCTION_SET("avx512-bf16");
#endif
