/* NEON, which every 64-bit Arm processor has. */
#if defined(__aarch64__)
#include <arm_neon.h>

#include "program.h"

static bool supported(void) { return true; }

enum { LANES = 4, TILE_ROWS = 4, ACCUMULATORS = 16 };
#include "types.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats multiply_add_exact(floats a, floats b, floats c) { return multiply_add(a, b, c); }
INLINE floats maximum(floats a, floats b) { return vmaxq_f32(a, b); }
INLINE cells zip_low(cells a, cells b) { return vzip1q_u32(a, b); }
INLINE cells zip_high(cells a, cells b) { return vzip2q_u32(a, b); }
INLINE cells look_up(const uint8_t table[16], cells places) { return (cells)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)places); }

INLINE ints dot_quads(cells weights, cells x) {
    ints sum = {0};
    UNROLLED for (int bit = 0; bit < 32; bit += 8) sum += (ints)(weights >> bit & 255) * ((ints)(x << (24 - bit)) >> 24);
    return sum;
}

INLINE ints dot_bytes(const bool small, cells a, cells x, cells b, cells y, ints sum) {
    return sum + dot_quads(a, x) + dot_quads(b, y);
}

INLINE cells widen(halves x) { return vmovl_u16(x); }
INLINE halves shorten(cells x) { return vmovn_u32(x); }

#include "soft_bf16.h"

#include "kernels.h"

const struct instruction_set neon = INSTRUCTION_SET("neon");
#endif
