/* The portable kernels on four lanes: NEON on Arm, and whatever the compiler assumes elsewhere. */
#include "program.h"

static bool supported(void) { return true; }

enum { LANES = 4, TILE_ROWS = 4, ACCUMULATORS = 16 };
#include "types.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#define NAME "neon"
INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
#else
#define NAME "baseline"
INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }
#endif

INLINE floats maximum(floats a, floats b) { return choose(a > b, a, b); }
INLINE cells zip_low(cells a, cells b) { return (cells){a[0], b[0], a[1], b[1]}; }
INLINE cells zip_high(cells a, cells b) { return (cells){a[2], b[2], a[3], b[3]}; }

INLINE cells look_up(const uint8_t table[16], cells places) {
    cells found;
    for (size_t i = 0; i < sizeof found; i++) ((uint8_t *)&found)[i] = table[((uint8_t *)&places)[i]];
    return found;
}

INLINE ints dot_bytes(const bool small, cells a, cells x, cells b, cells y, ints sum) {
    UNROLLED for (int bit = 0; bit < 32; bit += 8)
        sum += (ints)(a >> bit & 255) * ((ints)(x << (24 - bit)) >> 24) +
               (ints)(b >> bit & 255) * ((ints)(y << (24 - bit)) >> 24);
    return sum;
}

INLINE cells widen(halves x) { return __builtin_convertvector(x, cells); }
INLINE halves shorten(cells x) { return __builtin_convertvector(x, halves); }

#include "soft_bf16.h"

#include "kernels.h"

const struct instruction_set baseline = {NAME, supported, MULTIPLIES_PAIRS, sizeof(union scratch), work, sample, probe};
