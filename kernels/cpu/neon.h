/* The primitives that both kinds of NEON share. An instruction can take an operand from one lane of a register, so
 * nothing is broadcast, and it multiplies signed bytes by signed ones, so weights have no offset. */
#define BY_LANE

enum { LANES = 4, TILE_ROWS = 6, ACCUMULATORS = 24, SIGNED_WEIGHTS = true };
#include "types.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats multiply_add_exact(floats a, floats b, floats c) { return multiply_add(a, b, c); }

/* As volatile assembly it stays where it is written, between the loads, so the compilers spill no sums. */
INLINE floats multiply_add_lane(floats a, float b, floats c) {
    __asm__ volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(c) : "w"(a), "w"(b));
    return c;
}

INLINE floats maximum(floats a, floats b) { return vmaxq_f32(a, b); }
INLINE cells zip_low(cells a, cells b) { return vzip1q_u32(a, b); }
INLINE cells zip_high(cells a, cells b) { return vzip2q_u32(a, b); }
INLINE cells widen(halves x) { return vmovl_u16(x); }
INLINE halves shorten(cells x) { return vmovn_u32(x); }

INLINE cells look_up(const uint8_t table[16], cells places) { return (cells)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)places); }

INLINE cells levels_of(cells packed, const bool upper) {
    const uint8x16_t bytes = (uint8x16_t)packed;
    return (cells)vqtbl1q_u8(vld1q_u8(OFFSET_LEVELS) - INT4_OFFSET, upper ? bytes >> 4 : bytes & 15);
}

#include "soft_bf16.h"
