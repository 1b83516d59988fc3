/* Choosing a token without sorting the vocabulary.
 *
 * Every filter keeps the weights at or above some threshold. Weights lie in [0, 1], where floats
 * are ordered like their bits, so thirty halvings of that range find a threshold exactly. */

/* How many weights reach the threshold, or with `by_mass` what they add up to. */
INLINE float measure(const bool by_mass, const float *weights, int64_t count, float threshold) {
    floats sums[PANEL / LANES] = {0};
    for (int64_t i = 0; i < count; i += PANEL)
        UNROLLED for (int v = 0; v < PANEL / LANES; v++) {
            floats weight = load(weights + i + v * LANES);
            sums[v] += choose(weight >= threshold, by_mass ? weight : splat(1), splat(0));
        }
    UNROLLED for (int v = 1; v < PANEL / LANES; v++) sums[0] += sums[v];
    return sum_lanes(sums[0])[0];
}

/* The highest threshold, from `floor` up, that keeps at least `wanted`. */
INLINE float find_threshold(const bool by_mass, const float *weights, int64_t count, float floor, float wanted) {
    union { float value; uint32_t bits; } low = {floor}, high = {1}, middle;
    while (low.bits < high.bits) {
        middle.bits = high.bits - (high.bits - low.bits) / 2;
        float kept = measure(by_mass, weights, count, middle.value);
        if (kept == wanted && !by_mass) return middle.value;
        if (kept >= wanted) low = middle;
        else high.bits = middle.bits - 1;
    }
    return low.value;
}

/* Walks the kept weights in vocabulary order, by blocks and then singly, until `uniform` of their
 * mass is behind. If rounding carries the walk past the end, it stops at the last kept token. */
INLINE int64_t find_token(const float *weights, int64_t count, float threshold, double uniform) {
    double ahead = uniform * measure(true, weights, count, threshold), ahead_in_block = 0;
    int64_t block = 0, token = 0;
    for (int64_t i = 0; i < count && ahead >= 0; i += PANEL) {
        float mass = measure(true, weights + i, PANEL, threshold);
        if (mass > 0) block = i, ahead_in_block = ahead, ahead -= mass;
    }
    for (int64_t i = block; i < block + PANEL && ahead_in_block >= 0; i++)
        if (weights[i] >= threshold) token = i, ahead_in_block -= weights[i];
    return token;
}

static bool sample(const float *logits, int64_t count, const struct draw *draw, float *weights, int64_t *token) {
    const int64_t padded = divide_up(count, PANEL) * PANEL;
    memcpy(weights, logits, count * sizeof(float));
    for (int64_t i = count; i < padded; i++) weights[i] = -INFINITY;

    floats highest = splat(-INFINITY), invalid = splat(0);
    for (int64_t i = 0; i < padded; i += LANES) {
        floats logit = load(weights + i);
        highest = maximum(highest, logit);
        invalid = choose(logit != logit, splat(1), invalid);
    }
    highest = max_lanes(highest);
    if (sum_lanes(invalid)[0] > 0 || isinf(highest[0])) return false;

    if (draw->temperature == 0) {
        for (*token = 0; logits[*token] != highest[0];) ++*token;
        return true;
    }

    const float sharpness = fmin(1 / draw->temperature, 1e30);
    for (int64_t i = 0; i < padded; i += LANES)
        store(weights + i, exp_negative((load(weights + i) - highest) * sharpness));

    float threshold = 0x1p-126f; /* a token of no weight is never chosen */
    if (0 < draw->top_k && draw->top_k < count)
        threshold = find_threshold(false, weights, padded, threshold, draw->top_k);
    if (draw->top_p < 1) {
        float wanted = draw->top_p * measure(true, weights, padded, threshold);
        threshold = find_threshold(true, weights, padded, threshold, wanted);
    }
    threshold = fmax(threshold, draw->min_p);

    *token = find_token(weights, padded, threshold, draw->uniform);
    return true;
}
