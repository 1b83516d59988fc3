/* Finding the best few of many scores, without sorting them. */

/* Integers that are in the same order as the floats. Both zeros are alike, and NaN counts as infinity. */
INLINE ints in_order(floats x) {
    const ints bits = (ints)choose(x == x, x + 0, splat(INFINITY));
    return bits ^ (bits >> 31 & 0x7fffffff);
}

/* The scores fill whole vectors. */
INLINE int64_t count_reaching(const ints *scores, int64_t count, int32_t threshold) {
    ints reaching = {0};
    for (int64_t v = 0; v < divide_up(count, LANES); v++) reaching -= scores[v] >= threshold;
    int64_t total = 0;
    for (int lane = 0; lane < LANES; lane++) total += reaching[lane];
    return total;
}

/* A threshold that the best `wanted` reach, and no other score but those that tie with the last of them. */
INLINE int32_t threshold_of_best(const ints *scores, int64_t count, int64_t wanted) {
    int64_t low = INT32_MIN, high = INT32_MAX;
    while (low < high) {
        const int64_t middle = high - (high - low) / 2, reaching = count_reaching(scores, count, middle);
        if (reaching == wanted) return middle;
        if (reaching > wanted) low = middle;
        else high = middle - 1;
    }
    return low;
}
