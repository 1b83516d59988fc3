/* NEON, which every 64-bit Arm processor has. */
#if defined(__aarch64__)
#include <arm_neon.h>

#include "program.h"

static bool supported(void) { return true; }

#include "neon.h"

typedef uint32x4x2_t octet;
INLINE octet octet_at(const cell *x) { return (octet){{vdupq_n_u32(x[0]), vdupq_n_u32(x[1])}}; }

INLINE ints add_widened(cells shorts, ints sum) {
    __asm__ volatile("sadalp %0.4s, %1.8h" : "+w"(sum) : "w"(shorts));
    return sum;
}

/* Sixteen bits have room for two products, or for four with small weights. As volatile assembly this stays where it is
 * written. The compilers would make all of a tile's products first, and spill them. */
INLINE ints add_dots(const bool small, cells a, cells b, octet x, ints sum) {
    cells low, high; /* four numbers of sixteen bits for each of two columns */
    __asm__ volatile("smull %0.8h, %2.8b, %3.8b\n smull2 %1.8h, %2.16b, %3.16b\n"
                     "smlal %0.8h, %4.8b, %5.8b\n smlal2 %1.8h, %4.16b, %5.16b"
                     : "=&w"(low), "=&w"(high) : "w"(a), "w"(x.val[0]), "w"(b), "w"(x.val[1]));
    if (small) return add_widened((cells)vpaddq_s16((int16x8_t)low, (int16x8_t)high), sum);
    return add_widened(vuzp2q_u32(low, high), add_widened(vuzp1q_u32(low, high), sum));
}

#include "kernels.h"

const struct instruction_set neon = INSTRUCTION_SET("neon");
#endif
