/* Vectors of LANES numbers, in the notation that GCC and Clang share. */

#define INLINE static inline __attribute__((always_inline))
#if defined(__clang__) /* Given a count, it unrolls before inlining has told it the bounds, and leaves a loop. */
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

typedef float floats __attribute__((vector_size(LANES * 4)));
typedef int32_t ints __attribute__((vector_size(LANES * 4), may_alias));
typedef uint32_t cells __attribute__((vector_size(LANES * 4)));
typedef uint64_t cell_pairs __attribute__((vector_size(LANES * 4)));
typedef uint16_t halves __attribute__((vector_size(LANES * 2))); /* bfloat16 */

INLINE floats choose(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }
INLINE floats magnitude(floats x) { return (floats)((cells)x & 0x7fffffff); }
