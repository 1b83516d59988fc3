/* Choosing a token without sorting the vocabulary.
 *
 * Each token gets a whole number as its weight, so that sums of weights are exact in any order. Every filter keeps the
 * weights at or above some threshold. */

enum { TOP_WEIGHT = 1 << 30 };
enum { PARTS = 1024 }; /* token i is in part i % PARTS */

/* Lanes past the end get no weight. */
INLINE floats load_logits(const float *logits, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return load(logits);
    return choose(lane_numbers() < (int32_t)count, load_some(logits, count), splat(-INFINITY));
}

/* What the weights that reach the threshold add up to. They fill whole vectors. */
INLINE int64_t mass_of(const int32_t *weights, int64_t count, int32_t threshold) {
    cell_pairs sums = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        const ints weight = (ints)load(weights + i);
        const cell_pairs kept = (cell_pairs)(weight & (weight >= threshold));
        sums += (kept & 0xffffffff) + (kept >> 32);
    }
    int64_t mass = 0;
    for (int pair = 0; pair < LANES / 2; pair++) mass += sums[pair];
    return mass;
}

/* The highest threshold that keeps `top_p` of the mass. Most weights are so light that even all of them together would
 * not be missed, so the search looks only at a list of the others. */
INLINE int32_t threshold_of_mass(const int32_t *weights, int64_t count, double top_p, int32_t *heavy) {
    const int64_t mass = mass_of(weights, count, 0);
    const double wanted = top_p * mass;
    int32_t low = larger((mass - (int64_t)wanted - 1) / count, 1), high = TOP_WEIGHT;
    int64_t found = 0;
    for (int64_t i = 0; i < count; i++) {
        heavy[found] = weights[i];
        found += weights[i] >= low;
    }
    store(heavy + found, splat(0));
    while (low < high) {
        const int32_t middle = high - (high - low) / 2;
        if (mass_of(heavy, found, middle) >= wanted) low = middle;
        else high = middle - 1;
    }
    return low;
}

/* Walks the kept weights in order, by blocks and then singly, until `uniform` of their mass is behind. */
INLINE int64_t find_token(const int32_t *weights, int64_t count, int32_t threshold, double uniform) {
    const int64_t mass = mass_of(weights, count, threshold), block = 512;
    int64_t ahead = smaller(uniform * mass, mass - 1), token = 0;
    for (int64_t own; (own = mass_of(weights + token, smaller(block, count - token), threshold)) <= ahead; token += block)
        ahead -= own;
    while (weights[token] < threshold || (ahead -= weights[token]) >= 0) token++;
    return token;
}

/* Finds each part's highest logit, and returns the highest of all, or NaN if a logit is NaN. */
INLINE float find_peaks(const float *logits, int64_t count, float peaks[PARTS]) {
    floats invalid = splat(0), highest = splat(-INFINITY);
    for (int i = 0; i < PARTS; i++) peaks[i] = -INFINITY;
    for (int64_t i = 0; i < count; i += LANES) {
        const floats logit = load_logits(logits + i, count - i);
        store(peaks + i % PARTS, maximum(load(peaks + i % PARTS), logit));
        invalid = (floats)((ints)invalid | (logit != logit));
    }
    for (int i = 0; i < PARTS; i += LANES) highest = maximum(highest, load(peaks + i));
    return max_lanes(highest)[0] + sum_lanes(invalid)[0];
}

/* Copies the logits that could be among the best `wanted`, in their order, and notes their tokens. At least that many
 * reach a threshold that so many parts' peaks do, and no other part need be read. */
INLINE int64_t gather(const float *logits, int64_t count, const float peaks[PARTS], int64_t wanted, float *kept,
                      int32_t *tokens) {
    ints ranks[PARTS / LANES];
    for (int v = 0; v < PARTS / LANES; v++) ranks[v] = in_order(load(peaks + v * LANES));
    const int32_t threshold = threshold_of_best(ranks, PARTS, wanted);
    int parts[PARTS], part_count = 0;
    float floor = INFINITY;
    for (int i = 0; i < PARTS; i++)
        if (ranks[i / LANES][i % LANES] >= threshold) {
            parts[part_count++] = i;
            floor = peaks[i] < floor ? peaks[i] : floor;
        }

    int64_t found = 0;
    for (int64_t first = 0; first < count; first += PARTS)
        for (int i = 0; i < part_count && first + parts[i] < count; i++)
            if (logits[first + parts[i]] >= floor) {
                kept[found] = logits[first + parts[i]];
                tokens[found++] = first + parts[i];
            }
    return found;
}

INLINE void weigh(const float *logits, int64_t count, float highest, const struct draw *draw, int32_t *weights) {
    const double inverse = 1 / draw->temperature;
    const float sharpness = inverse < 1e-30 ? 1e-30 : inverse > 1e30 ? 1e30 : inverse;
    const bool cuts = 0 < draw->top_k && draw->top_k < count;
    for (int64_t i = 0; cuts && i < count; i += LANES) store(weights + i, (floats)in_order(load_logits(logits + i, count - i)));
    const int32_t threshold = cuts ? threshold_of_best((const ints *)weights, count, draw->top_k) : 0;
    for (int64_t i = 0; i < count; i += LANES) {
        const floats relative = exp_negative((load_logits(logits + i, count - i) - highest) * sharpness);
        ints weight = __builtin_convertvector(relative * (float)TOP_WEIGHT + 0.5f, ints);
        if (cuts) weight &= (ints)load(weights + i) >= threshold;
        store(weights + i, (floats)weight);
    }
}

static int64_t sample(const float *logits, int64_t count, const struct draw *draw, void *scratch) {
    float peaks[PARTS];
    const float highest = find_peaks(logits, count, peaks);
    if (!isfinite(highest)) return NO_TOKEN;

    /* With a small top-k, all further work is on the few tokens that could be among them. */
    const int64_t room = sampling_room(count), top_k = draw->temperature == 0 ? 1 : draw->top_k;
    int32_t *weights = scratch, *tokens = weights + room, *heavy = tokens + room;
    float *gathered = (float *)(heavy + room);
    const bool few = 0 < top_k && top_k <= PARTS / 2;
    if (few) count = gather(logits, count, peaks, top_k, gathered, tokens);
    if (draw->temperature == 0) return tokens[0];

    weigh(few ? gathered : logits, count, highest, draw, weights);
    int32_t threshold = draw->min_p < 1 ? draw->min_p * TOP_WEIGHT : TOP_WEIGHT;
    threshold += threshold < TOP_WEIGHT && threshold < draw->min_p * TOP_WEIGHT;
    if (draw->top_p < 1) threshold = larger(threshold, threshold_of_mass(weights, count, draw->top_p, heavy));
    const int64_t found = find_token(weights, count, threshold, draw->uniform);
    return few ? tokens[found] : found;
}
