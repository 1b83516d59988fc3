/* Rounds weights at load: to bfloat16, or to the integers that integers.h multiplies. */
#include "scalar.h"

union number {
    float value;
    uint32_t bits;
};

static inline float widened(uint16_t x) { return (union number){.bits = (uint32_t)x << 16}.value; }

enum { NOT_A_NUMBER = 0x7fc0 };

/* A number that is already bfloat16, in the range that the arithmetic allows. */
static inline uint16_t limited(uint16_t x) {
    const uint16_t least = (union number){LEAST_BF16}.bits >> 16, largest = (union number){TOO_LARGE_BF16}.bits >> 16;
    const uint16_t magnitude = x & 0x7fff;
    return magnitude < least ? 0 : magnitude <= largest ? x : NOT_A_NUMBER;
}

static inline uint16_t narrowed(float x) {
    const int32_t least = (union number){LEAST_BF16}.bits, too_large = (union number){TOO_LARGE_BF16}.bits;
    const uint32_t bits = (union number){x}.bits;
    const int32_t magnitude = bits & 0x7fffffff;
    return magnitude < least ? 0 : magnitude < too_large ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : NOT_A_NUMBER;
}

void round_weights(const float *values, const float *factors, int64_t count, bool paired, void *out) {
    for (int64_t i = 0; i < count; i++) {
        const float value = factors ? values[i] * factors[i] : values[i];
        if (paired) ((uint16_t *)out)[i] = narrowed(value);
        else ((float *)out)[i] = value;
    }
}

void limit_weights(uint16_t *weights, int64_t count) {
    for (int64_t i = 0; i < count; i++) weights[i] = limited(weights[i]);
}

/* Quantising */

static inline float weight_at(const struct weight_rows *rows, int64_t row, int64_t k) {
    if (!rows->paired) return ((const float *)rows->weights)[row * rows->depth + k];
    return widened(limited(((const uint16_t *)rows->weights)[row * rows->depth + k]));
}

static inline float at_least(float x, float least) { return x < least ? least : x; }

static float fold(float sums[SUM_LANES]) {
    for (int half = SUM_LANES / 2; half > 0; half /= 2)
        for (int i = 0; i < half; i++) sums[i] += sums[i + half];
    return sums[0];
}

static float total(const float *x, int64_t count) {
    float sums[SUM_LANES] = {0};
    for (int64_t i = 0; i < count; i++) sums[i % SUM_LANES] += x[i];
    return fold(sums);
}

/* The fixed point tells apart weights from 0.00001 to 4, and has room for eight million rows. */
void add_squares(const struct weight_rows *rows, int64_t *squares) {
    for (int64_t row = 0; row < rows->count; row++)
        for (int64_t k = 0; k < rows->depth; k++) {
            const float weight = weight_at(rows, row, k), square = weight * weight * 0x1p36f;
            squares[k] += (int64_t)(square < 0x1p40f ? square : 0x1p40f);
        }
}

/* No size is taken to be tiny beside the mean, since an estimate of zero could be wrong. */
static float relative(float size, float mean) { return at_least(size / at_least(mean, 1e-30f), 1 / 16.f); }

/* The weights and the activations then each have half of the unevenness. */
void find_balance(const int64_t *squares, const float *spread, int64_t depth, float *balance) {
    float spreads[SUM_LANES] = {0};
    for (int64_t k = 0; k < depth; k++) {
        balance[k] = sqrtf((float)squares[k]);
        if (spread) spreads[k % SUM_LANES] += fabsf(spread[k]);
    }
    const float mean_size = total(balance, depth) / depth, mean_spread = fold(spreads) / depth;
    for (int64_t k = 0; k < depth; k++)
        balance[k] = sqrtf(relative(balance[k], mean_size) / (spread ? relative(fabsf(spread[k]), mean_spread) : 1));
}

/* Multiplies by the inverse of the Hadamard matrix, which the activations are multiplied by. */
static void rotate_group(float x[GROUP]) {
    _Pragma("GCC unroll 6") for (int half = GROUP / 2; half > 0; half /= 2)
        for (int first = 0; first < GROUP; first += 2 * half)
            for (int i = first; i < first + half; i++) {
                const float sum = x[i] + x[i + half], difference = x[i] - x[i + half];
                x[i] = sum;
                x[i + half] = difference;
            }
    for (int i = 0; i < GROUP; i++) x[i] /= GROUP;
}

/* The number that is furthest from zero, or NaN if any is not finite. */
static float peak_of(const float x[GROUP]) {
    float highest = x[0], lowest = x[0], spoilt = 0;
    for (int i = 0; i < GROUP; i++) {
        highest = x[i] > highest ? x[i] : highest;
        lowest = x[i] < lowest ? x[i] : lowest;
        spoilt += x[i] * 0;
    }
    const float peak = highest > -lowest ? highest : lowest;
    return (fabsf(peak) < 0x1p-40f ? -0x1p-40f : peak) + spoilt;
}

static uint16_t to_int8(const float x[GROUP], float peak, int8_t *numbers) {
    const uint16_t scale = narrowed(fabsf(peak) / 126.5f); /* the half leaves room for the scale's own rounding */
    const float rounder = 0x1.8p23f;                       /* adding it leaves the nearest integer in the low bits */
    for (int i = 0; i < GROUP; i++) numbers[i] = (union number){x[i] / widened(scale) + rounder}.bits;
    return scale;
}

/* The peak takes the lowest level. The scale is then fitted to the chosen levels by least squares. */
static uint16_t to_int4(const float x[GROUP], float peak, int8_t *places) {
    const float stretch = -INT4_OFFSET / peak;
    float products[GROUP], squares[GROUP];
    int32_t reached[GROUP] = {0};
    for (int place = 1; place < 16; place++) {
        const float midway = (OFFSET_LEVELS[place - 1] + OFFSET_LEVELS[place]) / 2.f - INT4_OFFSET;
        for (int i = 0; i < GROUP; i++) reached[i] += x[i] * stretch >= midway;
    }
    for (int i = 0; i < GROUP; i++) {
        const float level = OFFSET_LEVELS[reached[i]] - INT4_OFFSET;
        places[i] = reached[i];
        products[i] = x[i] * level;
        squares[i] = level * level;
    }
    return narrowed(total(products, GROUP) / total(squares, GROUP));
}

void quantise(const struct weight_rows *rows, const float *balance, int encoding, int8_t *numbers, uint16_t *scales,
              float *spread) {
    for (int64_t row = 0; row < rows->count; row++) {
        float squares[SUM_LANES] = {0};
        for (int64_t first = 0; first < rows->depth; first += GROUP, numbers += GROUP, scales++) {
            float x[GROUP] = {0};
            for (int64_t k = first; k < smaller(first + GROUP, rows->depth); k++)
                x[k - first] = weight_at(rows, row, k) / balance[k];
            rotate_group(x);
            *scales = (encoding == INT4 ? to_int4 : to_int8)(x, peak_of(x), numbers);
            squares[first / GROUP % SUM_LANES] += widened(*scales) * widened(*scales);
        }
        spread[row] *= sqrtf(fold(squares));
    }
}
