/* NEON with dot products, where one instruction multiplies and adds 16 bytes, as on every Mac and from Graviton 2 on. */
#if defined(__aarch64__)
#include <stdbool.h>

#include "target.h"

#if defined(__linux__)
#include <sys/auxv.h>
static bool supported(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__APPLE__) || defined(__ARM_FEATURE_DOTPROD)
static bool supported(void) { return true; }
#else
static bool supported(void) { return false; }
#endif

/* GCC's assembler wants the architecture to be named. That takes away any other extension that the build has asked for,
 * and GCC inlines nothing that was declared with more. So for GCC the target begins before the headers. */
#if !defined(__clang__)
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
#include <arm_neon.h>

#include "program.h"
#if defined(__clang__)
BEGIN_TARGET("dotprod")
#endif

#include "neon.h"

typedef uint32x2_t octet;
INLINE octet octet_at(const cell *x) { return (octet)vld1_u8((const uint8_t *)x); }

/* Before version 16, Clang has the intrinsic only if the whole build may use the instruction. And as volatile
 * assembly it stays where it is written, between the loads. */
INLINE ints add_dots(const bool small, cells a, cells b, octet x, ints sum) {
    __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(a), "w"(x));
    __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[1]" : "+w"(sum) : "w"(b), "w"(x));
    return sum;
}

#include "kernels.h"

END_TARGET

const struct instruction_set neon_dotprod = INSTRUCTION_SET("neon-dotprod");
#endif
