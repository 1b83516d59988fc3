/* The operations that keep a state: a short convolution, and the scan of the gated delta rule and of Mamba-2.
 *
 * Both go through a span one token at a time, in prefill as in decode, so no cut into spans can change a bit (G8).
 *
 * A span's tentative tokens leave the state alone. Their inputs are set aside, and if some of them stand, the same
 * operation runs on those again, with no output. */

INLINE float *state_of(const struct op *op, const struct step *step, const struct span_rows *span) {
    return (float *)page_of(op, step, span->first, 0) + op->offset;
}

/* How many of a span's tokens the operation goes through. */
INLINE int64_t tokens_to_run(const struct op *op, const struct span_rows *span) {
    return op->out.data ? span->count : span->settled;
}

static void set_aside(const struct op *op, const struct span_rows *span) {
    for (int64_t token = span->settled; token < span->count; token++)
        memcpy(row_of(&op->out, span->aside + token - span->settled), row_of(&op->x, span->first + token), op->x.row_bytes);
}

/* The convolution. Its state, the tail, has the inputs of the last few tokens, oldest first. */

/* A token before the span's first has a negative number. */
INLINE const float *input_of(const struct op *op, const struct span_rows *span, const float *tail, int64_t token) {
    return token < 0 ? tail + (token + op->taps - 1) * op->x.width : row_of(&op->x, span->first + token);
}

static void convolve(const struct op *op, const struct step *step, int64_t item) {
    const int64_t width = op->x.width, blocks = divide_up(width, CHANNEL_BLOCK), before = op->taps - 1;
    const int64_t first = item % blocks * CHANNEL_BLOCK, end = smaller(first + CHANNEL_BLOCK, width);
    const struct span_rows *span = &step->spans[item / blocks];
    float *tail = state_of(op, step, span);

    for (int64_t token = 0; op->out.data && token < span->count; token++) {
        const float *inputs[MAX_TAPS];
        for (int64_t tap = 0; tap < op->taps; tap++) inputs[tap] = input_of(op, span, tail, token - before + tap);
        for (int64_t i = first; i < end; i += LANES) {
            floats sum = op->bias ? load(op->bias + i) : splat(0);
            for (int64_t tap = 0; tap < op->taps; tap++)
                sum += load((const float *)op->weight + tap * width + i) * load_some(inputs[tap] + i, end - i);
            store_some(false, row_of(&op->out, span->first + token), i, activated(&op->activation, sum), end - i);
        }
    }
    for (int64_t place = 0; span->settled && place < before; place++)
        memcpy(tail + place * width + first, input_of(op, span, tail, span->settled - before + place) + first,
               (end - first) * sizeof(float));
}

/* The scan. A head's state is [blocks of STATE_COLUMNS values][key][STATE_COLUMNS], and a block stays in the first
 * cache while a chunk of tokens passes through it. */

enum { SCAN_CHUNK = 32, SCAN_VECTORS = STATE_COLUMNS / LANES < 4 ? STATE_COLUMNS / LANES : 4 };

struct scan_token {
    float query[MAX_STATE_SIDE], key[MAX_STATE_SIDE], decay, gain;
    const float *value;
};

struct scan_scratch {
    struct scan_token tokens[SCAN_CHUNK];
    float state[MAX_STATE_SIDE * MAX_STATE_SIDE]; /* for tentative tokens */
};

INLINE void copy_head(const struct op *op, const float *from, float scale, float *to) {
    const int64_t size = op->head_size;
    const float inverse = op->delta_rule ? 1 / sqrtf(sum_of(true, from, size) + 1e-6f) : 1;
    for (int64_t i = 0; i < size; i += LANES) store(to + i, load_some(from + i, size - i) * inverse * scale);
}

/* The weight has each head's rate, then each one's bias, then each one's skip. */
INLINE void prepare_token(const struct op *op, int64_t row, int64_t head, struct scan_token *token) {
    const int64_t heads = op->query_heads, size = op->head_size, key_head = head / (heads / op->kv_heads);
    const float *x = row_of(&op->x, row), *gates = row_of(&op->second, row), *own = (const float *)op->weight + head;
    copy_head(op, x + key_head * size, op->scale, token->query);
    copy_head(op, x + (op->kv_heads + key_head) * size, 1, token->key);
    token->value = x + 2 * op->kv_heads * size + head * op->value_size;

    const float step = softplus(gates[head] + own[heads]), least = op->least_step, most = op->most_step;
    const float kept = step < least ? least : step > most ? most : step;
    token->decay = exp_negative(splat(-own[0] * kept))[0];
    token->gain = op->delta_rule ? sigmoid_times(splat(gates[heads + head]), splat(1))[0] : kept;
}

/* One pass over some columns of a state. It also finds what the next token's key recalls of the new state. If it
 * `fetches`, the next block comes from memory meanwhile. */
INLINE void advance(const bool delta_rule, bool fetches, const struct scan_token *token, const float *next_key,
                    int64_t keys, const floats *change, const float *from, float *to, floats *results, floats *recalled) {
    const floats decay = splat(token->decay);
    UNROLLED for (int v = 0; v < SCAN_VECTORS; v++) results[v] = recalled[v] = splat(0);
    for (int64_t k = 0; k < keys; k++, from += STATE_COLUMNS, to += STATE_COLUMNS) {
        const floats key = splat(token->key[k]), query = splat(token->query[k]), next = splat(next_key[k]);
        for (int line = 0; fetches && line < STATE_COLUMNS; line += CACHE_LINE / sizeof(float))
            __builtin_prefetch(from + keys * STATE_COLUMNS + line, 1);
        UNROLLED for (int v = 0; v < SCAN_VECTORS; v++) {
            const floats number = multiply_add(key, change[v], load(from + v * LANES) * decay);
            store(to + v * LANES, number);
            results[v] = multiply_add(query, number, results[v]);
            if (delta_rule) recalled[v] = multiply_add(next, number, recalled[v]);
        }
    }
}

INLINE void scan_head(const bool delta_rule, const struct op *op, const struct step *step, int64_t item,
                      struct scan_scratch *s) {
    const int64_t head = item % op->query_heads, keys = op->head_size, values = op->value_size;
    const struct span_rows *span = &step->spans[item / op->query_heads];
    float *state = state_of(op, step, span) + head * keys * divide_up(values, STATE_COLUMNS) * STATE_COLUMNS;
    const float skip = ((const float *)op->weight)[2 * op->query_heads + head];

    for (int64_t done = 0; done < tokens_to_run(op, span); done += SCAN_CHUNK) {
        const int64_t count = smaller(tokens_to_run(op, span) - done, SCAN_CHUNK);
        for (int64_t t = 0; t < count; t++) prepare_token(op, span->first + done + t, head, &s->tokens[t]);

        for (int64_t column = 0; column < values; column += SCAN_VECTORS * LANES) {
            const int64_t place = column / STATE_COLUMNS * keys * STATE_COLUMNS + column % STATE_COLUMNS;
            const float *from = (done <= span->settled ? state : s->state) + place;
            floats recalled[SCAN_VECTORS] = {0}, value[SCAN_VECTORS], change[SCAN_VECTORS], results[SCAN_VECTORS];
            for (int64_t k = 0; delta_rule && k < keys; k++)
                UNROLLED for (int v = 0; v < SCAN_VECTORS; v++)
                    recalled[v] = multiply_add(splat(s->tokens[0].key[k]), load(from + k * STATE_COLUMNS + v * LANES), recalled[v]);

            for (int64_t t = 0; t < count; t++) {
                const struct scan_token *token = &s->tokens[t];
                UNROLLED for (int v = 0; v < SCAN_VECTORS; v++) {
                    value[v] = load_some(token->value + column + v * LANES, values - column - v * LANES);
                    change[v] = (delta_rule ? value[v] - recalled[v] * token->decay : value[v]) * token->gain;
                }
                float *to = (done + t < span->settled ? state : s->state) + place;
                const float *next_key = s->tokens[smaller(t + 1, count - 1)].key;
                advance(delta_rule, done + t == 0, token, next_key, keys, change, from, to, results, recalled);
                from = to;
                if (!op->out.data) continue;
                UNROLLED for (int v = 0; v < SCAN_VECTORS; v++)
                    store_some(false, row_of(&op->out, span->first + done + t), head * values + column + v * LANES,
                               results[v] + value[v] * skip, values - column - v * LANES);
            }
        }
    }
}

static void scan(const struct op *op, const struct step *step, int64_t item, struct scan_scratch *s) {
    op->delta_rule ? scan_head(true, op, step, item, s) : scan_head(false, op, step, item, s);
}
