/* Loads, stores, reductions and exp, built on an instruction set's primitives. */

INLINE floats splat(float x) { return x - (floats){0}; }
INLINE int64_t number_bytes(bool paired) { return paired ? 2 : 4; }
INLINE int64_t depth_in_cells(bool paired, int64_t width) { return paired ? divide_up(width, 2) : width; }

INLINE ints lane_numbers(void) {
    ints numbers = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

/* Copies `bytes` if that is less than `full`. The usual case is one instruction. */
INLINE void copy_up_to(void *to, const void *from, int64_t bytes, size_t full) {
    if (__builtin_expect(bytes >= (int64_t)full, 1)) memcpy(to, from, full);
    else if (bytes > 0) memcpy(to, from, bytes);
}

/* The `_some` forms touch only the first `count` numbers. Lanes that are not loaded are zero. */
INLINE floats load_some(const void *from, int64_t count) {
    floats x;
    if (__builtin_expect(count >= LANES, 1)) return memcpy(&x, from, sizeof x), x;
    floats part = {0};
    copy_up_to(&part, from, count * 4, sizeof part);
    return part;
}

INLINE halves load_some_halves(const void *from, int64_t count) {
    halves x;
    if (__builtin_expect(count >= LANES, 1)) return memcpy(&x, from, sizeof x), x;
    halves part = {0};
    copy_up_to(&part, from, count * 2, sizeof part);
    return part;
}

INLINE floats in_bf16_range(floats x) {
    return choose(magnitude(x) < TOO_LARGE_BF16, choose(magnitude(x) < LEAST_BF16, splat(0), x), splat(NAN));
}

/* Stores float32, or bfloat16 if `paired`, from number `index` of a row. The numbers are in that type's range. */
INLINE void store_in_range(bool paired, void *row, int64_t index, floats x, int64_t count) {
    if (paired) {
        halves rounded = narrow(x);
        copy_up_to((uint16_t *)row + index, &rounded, count * 2, sizeof rounded);
    } else {
        copy_up_to((float *)row + index, &x, count * 4, sizeof x);
    }
}

/* The same, into a row that a product will read. */
INLINE void store_operand_in_range(bool paired, void *row, int64_t index, floats x, int64_t count) {
    if (paired && !MULTIPLIES_PAIRS) { /* Veltkamp's split leaves the upper 8 bits, rounded to the nearest even */
        const floats scaled = x * 65537;
        x = scaled + (x - scaled);
    }
    store_in_range(paired && MULTIPLIES_PAIRS, row, index, x, count);
}

/* Those two, for any numbers. */
INLINE void store_some(bool paired, void *row, int64_t index, floats x, int64_t count) {
    store_in_range(paired, row, index, paired ? in_bf16_range(x) : x, count);
}

INLINE void store_operand(bool paired, void *row, int64_t index, floats x, int64_t count) {
    store_operand_in_range(paired, row, index, paired ? in_bf16_range(x) : x, count);
}

INLINE floats load(const void *from) { return load_some(from, LANES); }
INLINE void store(void *to, floats x) { memcpy(to, &x, sizeof x); }

/* Reductions leave the result in every lane. */
INLINE floats sum_lanes(floats x) {
    UNROLLED for (int width = LANES; width > 1; width /= 2)
        x = (floats)zip_low((cells)x, (cells)x) + (floats)zip_high((cells)x, (cells)x);
    return x;
}

INLINE floats max_lanes(floats x) {
    UNROLLED for (int width = LANES; width > 1; width /= 2)
        x = maximum((floats)zip_low((cells)x, (cells)x), (floats)zip_high((cells)x, (cells)x));
    return x;
}

/* Number i of a row goes to lane i % SUM_LANES, so that a sum has one order on every instruction set. */
enum { SUM_VECTORS = SUM_LANES / LANES };
struct running_sums {
    floats lanes[SUM_VECTORS];
};

INLINE float total_of(struct running_sums sums) {
    UNROLLED for (int half = SUM_VECTORS / 2; half > 0; half /= 2)
        UNROLLED for (int v = 0; v < half; v++) sums.lanes[v] += sums.lanes[v + half];
    return sum_lanes(sums.lanes[0])[0];
}

INLINE float sum_of(const bool squares, const float *x, int64_t count) {
    struct running_sums sums = {0};
    for (int64_t i = 0; i < count; i += SUM_LANES)
        UNROLLED for (int v = 0; v < SUM_VECTORS; v++) {
            const floats part = load_some(x + i + v * LANES, count - i - v * LANES);
            sums.lanes[v] = squares ? multiply_add(part, part, sums.lanes[v]) : sums.lanes[v] + part;
        }
    return total_of(sums);
}

/* Zipping the two halves of a square together, log2(LANES) times, transposes it. */
INLINE void transpose(cells square[LANES]) {
    UNROLLED for (int width = LANES; width > 1; width /= 2) {
        cells zipped[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = zip_low(square[i], square[i + LANES / 2]);
            zipped[2 * i + 1] = zip_high(square[i], square[i + LANES / 2]);
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = zipped[i];
    }
}

/* e^x for x <= 0, as 2^n * 2^f with |f| <= 1/2. It is exactly 1 at 0, and NaN at NaN. Below -38 it is 0, which keeps it
 * in bfloat16's range. The polynomial is the best of its degree, and is within 1.1e-7 of 2^f. Nothing here is fused,
 * because attention would then be twice as slow on a processor that cannot fuse. */
INLINE floats exp_negative(floats x) {
    const float rounder = 0x1.8p23f + 127; /* adding it leaves n's biased exponent in the low bits */
    const floats power = x * 0x1.715476p0f, biased = power + rounder, fraction = power - (biased - rounder);
    const float coefficients[] = {0x1.3cea88p-7f, 0x1.c6b752p-5f, 0x1.ebf9bcp-3f, 0x1.62e42ap-1f, 1};
    floats series = splat(0x1.5bba14p-10f);
    UNROLLED for (int i = 0; i < 5; i++) series = series * fraction + coefficients[i];
    return choose(x < -38, splat(0), series * (floats)((cells)biased << 23));
}

/* The logarithm of a number that is at least 1, as e * ln(2) + 2 * artanh(z). */
INLINE float logarithm(double y) {
    int exponent = 0;
    for (; y >= 1.5 && y < INFINITY; y /= 2) exponent++;
    const double z = (y - 1) / (y + 1);
    double series = 0;
    for (int k = 13; k > 0; k -= 2) series = 1. / k + z * z * series;
    return exponent * 0x1.62e42fefa39efp-1 + 2 * z * series;
}
