/* Log-probabilities. */

/* Lists the best logits' tokens, best first. */
INLINE void list_best(const float *logits, int64_t count, int64_t wanted, struct logprob *best) {
    for (int64_t token = 0; wanted && token < count; token++) {
        if (token >= wanted && !(logits[token] > best[wanted - 1].value)) continue;
        int64_t place = smaller(token, wanted - 1);
        for (; place > 0 && logits[token] > best[place - 1].value; place--) best[place] = best[place - 1];
        best[place] = (struct logprob){token, logits[token]};
    }
}

static void logprobs(const float *logits, int64_t count, int64_t token, int64_t wanted, struct logprob *out) {
    float peaks[PARTS];
    const float highest = find_peaks(logits, count, peaks);
    struct running_sums sums = {0};
    for (int64_t i = 0; i < count; i += SUM_LANES)
        UNROLLED for (int v = 0; v < SUM_VECTORS; v++)
            sums.lanes[v] += exp_negative(load_logits(logits + i + v * LANES, count - i - v * LANES) - highest);
    const float log_total = logarithm(total_of(sums));

    out[0] = (struct logprob){token, logits[token]};
    list_best(logits, count, wanted, out + 1);
    for (int64_t i = 0; i <= wanted; i++) {
        const float value = out[i].value - highest - log_total;
        out[i].value = value < LOWEST_LOGPROB ? LOWEST_LOGPROB : value;
    }
}
