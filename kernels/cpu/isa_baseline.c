/* The portable kernels on four lanes, with only the instructions that the compiler assumes. */
#include "program.h"

static bool supported(void) { return true; }

enum { LANES = 4, TILE_ROWS = 4, ACCUMULATORS = 16 };
#include "types.h"

#if defined(__x86_64__)
#include "soft_fma.h"
#else
INLINE floats multiply_add(floats a, floats b, floats c) {
    UNROLLED for (int lane = 0; lane < LANES; lane++) c[lane] = fmaf(a[lane], b[lane], c[lane]);
    return c;
}
#endif

INLINE floats multiply_add_exact(floats a, floats b, floats c) { return a * b + c; }
INLINE floats maximum(floats a, floats b) { return choose(a > b, a, b); }
INLINE cells zip_low(cells a, cells b) { return (cells){a[0], b[0], a[1], b[1]}; }
INLINE cells zip_high(cells a, cells b) { return (cells){a[2], b[2], a[3], b[3]}; }

/* It goes byte by byte, and a copy of that for each use would take minutes to compile. */
static __attribute__((noinline)) cells look_up(const uint8_t table[16], cells places) {
    cells found;
    for (size_t i = 0; i < sizeof found; i++) ((uint8_t *)&found)[i] = table[((uint8_t *)&places)[i]];
    return found;
}

#if defined(__x86_64__)
/* SSE2 multiplies numbers of sixteen bits, so the even bytes and the odd ones are widened in turn. */
INLINE ints dot_quads(cells weights, cells x) {
    const __m128i even = _mm_srai_epi16(_mm_slli_epi16((__m128i)x, 8), 8), odd = _mm_srai_epi16((__m128i)x, 8);
    return (ints)_mm_madd_epi16((__m128i)(weights & 0x00ff00ff), even) +
           (ints)_mm_madd_epi16(_mm_srli_epi16((__m128i)weights, 8), odd);
}
#else
INLINE ints dot_quads(cells weights, cells x) {
    ints sum = {0};
    UNROLLED for (int bit = 0; bit < 32; bit += 8) sum += (ints)(weights >> bit & 255) * ((ints)(x << (24 - bit)) >> 24);
    return sum;
}
#endif

INLINE ints dot_bytes(const bool small, cells a, cells x, cells b, cells y, ints sum) {
    return sum + dot_quads(a, x) + dot_quads(b, y);
}

INLINE cells widen(halves x) { return __builtin_convertvector(x, cells); }
INLINE halves shorten(cells x) { return __builtin_convertvector(x, halves); }

#include "soft_bf16.h"

#include "kernels.h"

const struct instruction_set baseline = INSTRUCTION_SET("baseline");
