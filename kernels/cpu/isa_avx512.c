/* AVX-512 with VNNI and without BF16, as on Cascade Lake and Ice Lake. */
#if defined(__x86_64__)
#include <immintrin.h>

#include "program.h"
#include "target.h"

static bool supported(void) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}

BEGIN_TARGET("avx512vnni,avx512bw,avx512dq,avx512vl")

#include "avx512.h"

INLINE halves shorten(cells x) { return (halves)_mm512_cvtepi32_epi16((__m512i)x); }

#include "soft_bf16.h"

#include "kernels.h"

END_TARGET

const struct instruction_set avx512 = INSTRUCTION_SET("avx512");
#endif
