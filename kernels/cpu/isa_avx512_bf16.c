/* AVX-512 with BF16, where one instruction multiplies and adds 32 numbers of bfloat16. */
#if defined(__x86_64__)
#include "x86.h"

static bool supported(void) {
    return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vnni");
}

BEGIN_TARGET("avx512bf16,avx512vnni,avx512bw,avx512dq,avx512vl")

#include "avx512.h"

enum { MULTIPLIES_PAIRS = true };

INLINE floats dot_pairs(cells a, cells b, floats sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
INLINE halves narrow(floats x) { return (halves)_mm512_cvtneps_pbh(x); }
INLINE cells narrow_pairs(floats low, floats high) { return widen(narrow(low)) | widen(narrow(high)) << 16; }

#include "kernels.h"

END_TARGET

const struct instruction_set avx512_bf16 = {"avx512-bf16", supported, MULTIPLIES_PAIRS,
                                            sizeof(union scratch), work, sample, probe};
#endif
