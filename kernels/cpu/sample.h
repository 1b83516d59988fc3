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

enum { PARTS = 4 * PANEL }; /* token i is in part i % PARTS */

/* Each part's highest logit. Returns false if a logit is NaN. */
INLINE bool find_peaks(const float *logits, int64_t count, float peaks[PARTS]) {
    floats invalid = splat(0);
    for (int i = 0; i < PARTS; i++) peaks[i] = -INFINITY;
    for (int64_t i = 0; i < count; i += LANES) {
        floats logit = load_some(logits + i, count - i);
        if (count - i < LANES) logit = choose(lane_numbers() < (int32_t)(count - i), logit, splat(-INFINITY));
        store(peaks + i % PARTS, maximum(load(peaks + i % PARTS), logit));
        invalid = (floats)((ints)invalid | (logit != logit));
    }
    return sum_lanes(invalid)[0] == 0;
}

/* At least `wanted` logits reach the result, since that many parts' peaks do. */
INLINE float floor_of_best(const float peaks[PARTS], int64_t wanted) {
    float floor = -INFINITY;
    for (int i = 0; i < PARTS; i++)
        if (peaks[i] > floor && measure(false, peaks, PARTS, peaks[i]) >= wanted) floor = peaks[i];
    return floor;
}

/* Copies the logits that reach `floor`, in their order, and notes their tokens. Only parts that have any are read. */
INLINE int64_t gather(const float *logits, int64_t count, const float peaks[PARTS], float floor, float *kept,
                      int32_t *tokens) {
    int parts[PARTS], part_count = 0;
    for (int i = 0; i < PARTS; i++)
        if (peaks[i] >= floor) parts[part_count++] = i;
    int64_t found = 0;
    for (int64_t first = 0; first < count; first += PARTS)
        for (int i = 0; i < part_count && first + parts[i] < count; i++)
            if (logits[first + parts[i]] >= floor) {
                kept[found] = logits[first + parts[i]];
                tokens[found++] = first + parts[i];
            }
    return found;
}

static int64_t sample(const float *logits, int64_t count, const struct draw *draw, float *weights) {
    float peaks[PARTS];
    floats highest = splat(-INFINITY);
    if (!find_peaks(logits, count, peaks)) return NO_TOKEN;
    for (int i = 0; i < PARTS; i += LANES) highest = maximum(highest, load(peaks + i));
    highest = max_lanes(highest);
    if (isinf(highest[0])) return NO_TOKEN;

    /* With a small top-k, all further work is on the few tokens that could be among them. */
    int32_t *tokens = (int32_t *)weights + count + PANEL;
    const int64_t top_k = draw->temperature == 0 ? 1 : draw->top_k;
    const bool few = 0 < top_k && top_k <= PARTS / 2;
    if (few) count = gather(logits, count, peaks, floor_of_best(peaks, top_k), weights, tokens);
    else memcpy(weights, logits, count * sizeof(float));
    if (draw->temperature == 0) return tokens[0];

    const int64_t padded = divide_up(count, PANEL) * PANEL;
    const float sharpness = fmin(1 / draw->temperature, 1e30);
    for (int64_t i = count; i < padded; i++) weights[i] = -INFINITY;
    for (int64_t i = 0; i < padded; i += LANES)
        store(weights + i, exp_negative((load(weights + i) - highest) * sharpness));

    float threshold = 0x1p-126f; /* a token of no weight is never chosen */
    if (0 < top_k && top_k < count) threshold = find_threshold(false, weights, padded, threshold, top_k);
    if (draw->top_p < 1) {
        float wanted = draw->top_p * measure(true, weights, padded, threshold);
        threshold = find_threshold(true, weights, padded, threshold, wanted);
    }
    threshold = fmax(threshold, draw->min_p);

    const int64_t found = find_token(weights, padded, threshold, draw->uniform);
    return few ? tokens[found] : found;
}
