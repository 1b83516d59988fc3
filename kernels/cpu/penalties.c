/* Penalties and biases, on the logits of the few tokens that have any. */
#include "scalar.h"

bool penalise(const struct penalties *penalties, float *logits, int64_t count) {
    for (int64_t i = 0; i < penalties->seen_count; i++) {
        const int64_t token = penalties->seen[i], times = penalties->counts[i];
        if (token < 0 || token >= count) return false;
        const double logit = logits[token];
        const double scaled = logit > 0 ? logit / penalties->repetition : logit * penalties->repetition;
        logits[token] = times ? scaled - (penalties->frequency * times + penalties->presence) : scaled;
    }
    for (int64_t i = 0; i < penalties->biased_count; i++) {
        const int64_t token = penalties->biased[i];
        if (token < 0 || token >= count) return false;
        logits[token] += penalties->biases[i];
    }
    return true;
}
