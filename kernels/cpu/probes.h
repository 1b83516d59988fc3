/* Loops that do nothing but read, or multiply. The benchmarks take their rates as the hardware's limits. */

#if defined(__x86_64__)
#define VECTOR_REGISTER "+x"
#elif defined(__aarch64__)
#define VECTOR_REGISTER "+w"
#else
#define VECTOR_REGISTER "+m"
#endif

static void read_through(const char *memory, int64_t bytes) {
    cells seen = {0};
    for (int64_t i = 0; i < bytes; i += sizeof seen) seen ^= (cells)load(memory + i);
    __asm__ volatile("" : VECTOR_REGISTER(seen));
}

INLINE void multiply_in_registers(const int encoding, const bool paired) {
    enum { SUMS = LANES == 4 && ACCUMULATORS > 16 ? 20 : 10 }; /* NEON has up to sixteen products under way */
    floats sums[SUMS];
    UNROLLED for (int i = 0; i < SUMS; i++) sums[i] = splat(i);
    const int64_t each = encoding != FLOATS ? 8 : paired && MULTIPLIES_PAIRS ? 2 : 1;
    cells a = {0}, b = {0};
    cell unknown[2] = {0};
    __asm__("" : "+r"(unknown[0]), "+r"(unknown[1]));
    const octet x = octet_at(unknown);
    for (int64_t done = 0; done < PROBE_PRODUCTS; done += SUMS * LANES * each)
        UNROLLED for (int i = 0; i < SUMS; i++) {
            __asm__ volatile("" : VECTOR_REGISTER(a), VECTOR_REGISTER(b)); /* so that no product is reused */
            sums[i] = encoding != FLOATS ? (floats)add_dots(encoding == INT4, a, b, x, (ints)sums[i])
                                         : add_products(paired, a, b, sums[i]);
        }
    UNROLLED for (int i = 0; i < SUMS; i++) __asm__ volatile("" : VECTOR_REGISTER(sums[i]));
}

static void probe(const char *memory, int64_t bytes, int encoding, bool paired) {
    if (bytes) read_through(memory, bytes);
    else if (encoding == INT4) multiply_in_registers(INT4, false);
    else if (encoding == INT8) multiply_in_registers(INT8, false);
    else paired ? multiply_in_registers(FLOATS, true) : multiply_in_registers(FLOATS, false);
}
