/* The primitives that both kinds of AVX-512 share. With VNNI, one instruction multiplies and adds 64 bytes. */

enum { LANES = 16, TILE_ROWS = 6, ACCUMULATORS = 24 };
#include "types.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats multiply_add_exact(floats a, floats b, floats c) { return multiply_add(a, b, c); }
INLINE floats maximum(floats a, floats b) { return _mm512_max_ps(a, b); }

INLINE cells zip_low(cells a, cells b) {
    const cells order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    return (cells)_mm512_permutex2var_epi32((__m512i)a, (__m512i)order, (__m512i)b);
}

INLINE cells zip_high(cells a, cells b) {
    const cells order = {8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (cells)_mm512_permutex2var_epi32((__m512i)a, (__m512i)order, (__m512i)b);
}

INLINE cells widen(halves x) { return (cells)_mm512_cvtepu16_epi32((__m256i)x); }

INLINE cells look_up(const uint8_t table[16], cells places) {
    return (cells)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)places);
}

/* As volatile assembly it stays where it is written, between the prefetches, and its sum stays in one register. */
INLINE ints dot_bytes(const bool small, cells a, cells x, cells b, cells y, ints sum) {
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(x));
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(b), "v"(y));
    return sum;
}
