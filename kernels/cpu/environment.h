/* What docs/arithmetic.md needs of the compiler and of a thread's floating-point flags. */
#pragma once

#include <float.h>
#include <stdint.h>

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2
#error "This compiler would not round as IEEE 754 says. Leave out -ffast-math, and build for a 64-bit processor."
#endif

/* Another library may have told a thread to flush subnormals, or to round another way. Whatever computes begins with
 * `standard_flags`, and gives what that returns to `restore_flags` when it is done. */
#if defined(__x86_64__)
typedef uint32_t float_flags;

static inline void restore_flags(float_flags flags) { __asm__ volatile("ldmxcsr %0" : : "m"(flags) : "memory"); }

static inline float_flags standard_flags(void) {
    float_flags before;
    __asm__ volatile("stmxcsr %0" : "=m"(before));
    restore_flags(0x1f80);
    return before;
}
#elif defined(__aarch64__)
typedef uint64_t float_flags;

static inline void restore_flags(float_flags flags) { __asm__ volatile("msr fpcr, %0" : : "r"(flags) : "memory"); }

static inline float_flags standard_flags(void) {
    float_flags before;
    __asm__ volatile("mrs %0, fpcr" : "=r"(before));
    restore_flags(0);
    return before;
}
#else
#include <fenv.h>
typedef fenv_t float_flags;

static inline void restore_flags(float_flags flags) { fesetenv(&flags); }

static inline float_flags standard_flags(void) {
    float_flags before;
    fegetenv(&before);
    fesetenv(FE_DFL_ENV);
    return before;
}
#endif
