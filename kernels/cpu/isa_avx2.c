/* The portable kernels on eight lanes, with fused multiply-add. */
#if defined(__x86_64__)
#include <immintrin.h>

#include "program.h"
#include "target.h"

static bool supported(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

BEGIN_TARGET("avx2,fma")

enum { LANES = 8, TILE_ROWS = 6, ACCUMULATORS = 8 };
#include "types.h"

/* A tile needs all sixteen registers. Given the intrinsic, GCC moves the sums between them, and spills some. */
INLINE floats multiply_add(floats a, floats b, floats c) {
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}

INLINE floats multiply_add_exact(floats a, floats b, floats c) { return multiply_add(a, b, c); }
INLINE floats maximum(floats a, floats b) { return _mm256_max_ps(a, b); }

#define ZIP(a, b, halves) _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), halves)
INLINE cells zip_low(cells a, cells b) { return (cells)ZIP((floats)a, (floats)b, 0x20); }
INLINE cells zip_high(cells a, cells b) { return (cells)ZIP((floats)a, (floats)b, 0x31); }

INLINE cells look_up(const uint8_t table[16], cells places) {
    return (cells)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)places);
}

INLINE __m256i dot_neighbours(cells weights, cells x) { return _mm256_maddubs_epi16((__m256i)weights, (__m256i)x); }

/* As volatile assembly it stays where it is written, between the prefetches, and its sum stays in one register. */
INLINE ints add_widened(__m256i shorts, ints sum) {
    __asm__ volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(shorts, _mm256_set1_epi16(1))));
    return sum;
}

/* The way that activations are rounded keeps these sums within sixteen bits. With small weights, two of them fit. */
INLINE ints dot_bytes(const bool small, cells a, cells x, cells b, cells y, ints sum) {
    if (small) return add_widened(_mm256_add_epi16(dot_neighbours(a, x), dot_neighbours(b, y)), sum);
    return add_widened(dot_neighbours(b, y), add_widened(dot_neighbours(a, x), sum));
}

INLINE cells widen(halves x) { return (cells)_mm256_cvtepu16_epi32((__m128i)x); }

INLINE halves shorten(cells x) {
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}

#include "soft_bf16.h"

#include "kernels.h"

END_TARGET

const struct instruction_set avx2 = INSTRUCTION_SET("avx2");
#endif
