/* The steps around the experts' two products: choosing them, sorting the choices, and adding up the results.
 *
 * Only the sorting looks at more than one row, and it decides only where a result lies in the meantime (G8). */

INLINE float rank_of(float score) { return isnan(score) ? INFINITY : score; }

/* The index of the highest that is not yet taken, or the lowest such index if several tie. */
INLINE int64_t take_best(const float *ranks, bool *taken, int64_t count) {
    int64_t best = -1;
    for (int64_t i = 0; i < count; i++)
        if (!taken[i] && (best < 0 || rank_of(ranks[i]) > rank_of(ranks[best]))) best = i;
    taken[best] = true;
    return best;
}

/* Marks the experts of every group but the best few as taken. */
INLINE void rule_out_groups(const struct routing *routing, const float *ranks, bool *taken) {
    const int64_t size = routing->experts / routing->groups;
    float totals[MAX_EXPERTS];
    bool kept[MAX_EXPERTS] = {0};
    for (int64_t group = 0; group < routing->groups; group++) {
        const float *own = ranks + group * size, best = own[take_best(own, taken + group * size, size)];
        totals[group] = best + own[take_best(own, taken + group * size, size)];
    }
    for (int64_t i = 0; i < routing->chosen_groups; i++) take_best(totals, kept, routing->groups);
    for (int64_t expert = 0; expert < routing->experts; expert++) taken[expert] = !kept[expert / size];
}

static void route(const struct op *op, int64_t row) {
    const struct routing *routing = &op->routing;
    const float *logits = row_of(&op->x, row);
    float scores[MAX_EXPERTS], ranks[MAX_EXPERTS], peak = -INFINITY, chosen_total = 0;
    for (int64_t i = 0; i < routing->experts; i++) peak = logits[i] > peak ? logits[i] : peak;
    for (int64_t i = 0; i < routing->experts; i += LANES) {
        const floats x = load(logits + i), score = routing->sigmoid ? sigmoid_times(x, splat(1)) : exp_negative(x - peak);
        store(scores + i, score);
        store(ranks + i, (routing->sigmoid ? score : x) + (op->bias ? load(op->bias + i) : splat(0)));
    }
    const float total = sum_of(false, scores, routing->experts);

    bool taken[MAX_EXPERTS] = {0};
    if (routing->chosen_groups < routing->groups) rule_out_groups(routing, ranks, taken);
    int64_t *experts = routing->expert_of + row * routing->chosen;
    for (int64_t i = 0; i < routing->chosen; i++) {
        experts[i] = take_best(ranks, taken, routing->experts);
        chosen_total += scores[experts[i]];
    }
    const float divisor = routing->normalise ? chosen_total + (float)op->epsilon : routing->sigmoid ? 1 : total;
    for (int64_t i = 0; i < routing->chosen; i++) {
        const float own = op->factors ? op->factors[experts[i]] : 1;
        routing->weight_of[row * routing->chosen + i] = scores[experts[i]] / divisor * (float)op->scale * own;
    }
}

/* A counting sort of all the choices by expert. */
static void group_by_expert(const struct routing *routing, int64_t rows) {
    int64_t next_place[MAX_EXPERTS] = {0}, blocks = 0;
    for (int64_t choice = 0; choice < rows * routing->chosen; choice++) next_place[routing->expert_of[choice]]++;
    for (int64_t expert = 0, place = 0; expert < routing->experts; expert++) {
        const int64_t count = next_place[expert];
        next_place[expert] = place;
        for (int64_t done = 0; done < count; done += BLOCK_ROWS)
            routing->blocks[blocks++] = (struct row_block){expert, place + done, smaller(BLOCK_ROWS, count - done)};
        place += count;
    }
    while (blocks < expert_block_count(routing, rows)) routing->blocks[blocks++] = (struct row_block){0};
    for (int64_t choice = 0; choice < rows * routing->chosen; choice++) {
        routing->place_of[choice] = next_place[routing->expert_of[choice]]++;
        routing->row_at[routing->place_of[choice]] = choice / routing->chosen;
    }
}

static void add_experts(const struct op *op, int64_t row) {
    const struct routing *routing = &op->routing;
    float *out = row_of(&op->out, row);
    for (int64_t i = 0; i < op->out.width; i += LANES) {
        floats sum = {0};
        for (int64_t choice = row * routing->chosen; choice < (row + 1) * routing->chosen; choice++) {
            const floats result = load((float *)row_of(&op->x, routing->place_of[choice]) + i);
            sum = multiply_add(result, splat(routing->weight_of[choice]), sum);
        }
        write_out(op, false, out, i, sum, op->out.width - i);
    }
}
