/* Paged attention, the same for prefill and decode.
 *
 * Keys are read from their pages a block at a time and turned into panels that stay in the first
 * cache, so both products run on the common tile. Blocks begin at multiples of KEY_BLOCK, counted
 * from position 0, and each query folds them into its softmax in order. A query therefore does the
 * same arithmetic alone, in any chunk of a prompt, and at any page size (G8).
 *
 * Latent attention is the same, with one vector as the key and the value of every head. Where an indexer has chosen
 * the keys, each row is alone in its group, and its blocks are of its own list.
 *
 * In bidirectional attention, every query sees as far as the last of its span.
 *
 * Slots past the last query, or behind the first one's window, are never loaded: they could hold anything, and
 * 0 * NaN is NaN. */

struct attention_scratch {
    floats peak[QUERY_ROWS];               /* each query's highest score so far, in every lane */
    struct running_sums total[QUERY_ROWS]; /* of its exp(score - peak) */
    floats scores[TILE_ROWS][KEY_BLOCK / LANES];
    cell weights[TILE_ROWS][KEY_BLOCK];
    cell keys[KEY_BLOCK * MAX_HEAD_SIZE];   /* [key / PANEL][cells of head size][PANEL] */
    cell values[MAX_HEAD_SIZE * KEY_BLOCK]; /* [head size / PANEL][cells of KEY_BLOCK][PANEL] */
    cell queries[QUERY_ROWS * MAX_HEAD_SIZE];
    float sums[QUERY_ROWS * MAX_HEAD_SIZE];
};

static const float NO_KEY[MAX_HEAD_SIZE];

/* The address of each key in the block at `start`. Positions before `earliest` or from `end` on get a row of zeros. */
INLINE void locate_block(const struct op *op, const struct step *step, int64_t row, enum half_of_kv half, int64_t head,
                         int64_t start, int64_t earliest, int64_t end, const char *slots[KEY_BLOCK]) {
    const int64_t slot_bytes = op->head_size * number_bytes(step->paired), count = smaller(end - start, KEY_BLOCK);
    int64_t i = 0;
    while (start + i < earliest) slots[i++] = (const char *)NO_KEY;
    const int64_t first = start + i;
    for (int64_t index = first / step->page_size, slot = first % step->page_size; i < count; index++, slot = 0) {
        const char *plane = plane_of(op, step, page_of(op, step, row, index), half, head);
        for (; slot < step->page_size && i < count; slot++) slots[i++] = plane + slot * slot_bytes;
    }
    while (i < KEY_BLOCK) slots[i++] = (const char *)NO_KEY;
}

/* The same for latent vectors. With `chosen`, `start` and `end` count in that list of positions. */
INLINE void locate_latents(const struct op *op, const struct step *step, int64_t row, const int32_t *chosen,
                           int64_t start, int64_t end, const char *slots[KEY_BLOCK]) {
    for (int64_t i = start; i < start + KEY_BLOCK; i++)
        slots[i - start] = i < end ? latent_of(op, step, row, chosen ? chosen[i] : i) : (const char *)NO_KEY;
}

/* Fetches the values meanwhile, which come from memory as often as the keys do. The rest of the last panel keeps what
 * it had. Each key has a lane to itself, and `fold_scores` replaces the scores of those lanes. */
INLINE void stage_keys(const char *keys[], const char *values[], int64_t count, int64_t depth, cell *panels) {
    const int64_t panel_cells = divide_up(depth, LANES) * LANES * PANEL;
    for (int64_t key = 0; key < count; key += LANES)
        for (int64_t k = 0; k < depth; k += LANES) {
            cells square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) {
                square[i] = (cells)load_some((const cell *)keys[key + i] + k, depth - k);
                __builtin_prefetch((const cell *)values[key + i] + k);
            }
            transpose(square);
            cell *out = panels + key / PANEL * panel_cells + k * PANEL + key % PANEL;
            UNROLLED for (int i = 0; i < LANES; i++) store(out + i * PANEL, (floats)square[i]);
        }
}

INLINE void stage_values(const bool paired, const char *values[], int64_t depth, int64_t size, cell *panels) {
    for (int64_t k = 0; k < depth; k++)
        for (int64_t i = 0; i < divide_up(size, PANEL) * PANEL; i += LANES) {
            cells column = paired ? widen(load_some_halves(values[2 * k] + 2 * i, size - i)) |
                                        widen(load_some_halves(values[2 * k + 1] + 2 * i, size - i)) << 16
                                  : (cells)load_some(values[k] + 4 * i, size - i);
            store(panels + (i / PANEL * KEY_BLOCK + k) * PANEL + i % PANEL, (floats)column);
        }
}

/* Turns one query's scores for a block into weights, and rescales what it has summed so far. The query sees the
 * block's keys from `hidden` up to `visible`, and only the first `keys` get a weight. */
INLINE void fold_scores(const bool paired, const int keys, floats *scores, int64_t hidden, int64_t visible, floats *peak,
                        struct running_sums *total, float *sums, int64_t width, cell *weights) {
    if (hidden >= keys) { /* its sliding window has passed the block, which another query of the group needs */
        memset(weights, 0, KEY_BLOCK * sizeof(cell));
        return;
    }
    if (hidden > 0 || visible < keys)
        UNROLLED for (int v = 0; v < keys / LANES; v++) {
            const ints key = lane_numbers() + v * LANES;
            scores[v] = choose((key >= (int32_t)hidden) & (key < (int32_t)visible), scores[v], splat(-INFINITY));
        }

    floats highest = *peak;
    UNROLLED for (int v = 0; v < keys / LANES; v++) highest = maximum(highest, scores[v]);
    highest = max_lanes(highest);

    struct running_sums sum = *total;
    if (highest[0] > (*peak)[0]) {
        floats shrink = exp_negative(*peak - highest);
        for (int64_t i = 0; i < width; i += LANES) store(sums + i, load(sums + i) * shrink);
        UNROLLED for (int v = 0; v < SUM_VECTORS; v++) sum.lanes[v] *= shrink;
        *peak = highest;
    }
    UNROLLED for (int first = 0; first < keys / LANES; first += SUM_VECTORS)
        UNROLLED for (int v = 0; v < SUM_VECTORS; v++) {
            floats weight = exp_negative(scores[first + v] - highest);
            sum.lanes[v] += weight;
            store_operand_in_range(paired, weights, (first + v) * LANES, weight, LANES);
        }
    *total = sum;
}

INLINE void stage_query(bool paired, const float *query, int64_t size, float scale, cell *out, int64_t index) {
    for (int64_t i = 0; i < size; i += LANES)
        store_operand(paired, out, index + i, load_some(query + i, size - i) * scale, size - i);
}

/* One group of tokens, for the query heads that share one KV head. */
INLINE void attend(const bool paired, const struct op *op, const struct step *step, int64_t row_count, int64_t item,
                   struct attention_scratch *s) {
    const int64_t group_count = op->chosen.data ? row_count : step->group_count, head = item / group_count;
    const int64_t alone[] = {item % group_count, item % group_count + 1};
    const int64_t *group = op->chosen.data ? alone : step->groups + item % group_count;
    const int32_t *chosen = op->chosen.data ? row_of(&op->chosen, group[0]) : NULL;
    const int64_t sharing = op->query_heads / op->kv_heads, queries = (group[1] - group[0]) * sharing;
    const int64_t position = step->rows[group[0]].position;
    const int64_t first = chosen ? smaller(position, op->chosen.width - 1) : position;
    const struct span_rows *span = step->rows[group[0]].span;
    const int64_t end = first + (op->bidirectional ? span->first + span->count : group[1]) - group[0];
    const int64_t size = op->head_size, depth = depth_in_cells(paired, size), sliding = op->sliding_window;
    const int64_t value_size = op->value_size, width = divide_up(value_size, PANEL) * PANEL, rest = size - value_size;

    for (int64_t q = 0; q < queries; q++) {
        const int64_t row = group[0] + q / sharing, query_head = head * sharing + q % sharing;
        cell *query = s->queries + q * size;
        stage_query(paired, (float *)row_of(&op->x, row) + query_head * value_size, value_size, op->scale, query, 0);
        if (rest)
            stage_query(paired, (float *)row_of(&op->second, row) + query_head * rest, rest, op->scale, query, value_size);
        s->peak[q] = splat(op->bias ? op->bias[query_head] : -INFINITY); /* a sink is the first key, if there is one */
        s->total[q] = (struct running_sums){{{op->bias ? 1 : 0}}};
    }
    memset(s->sums, 0, queries * width * sizeof(float));

    const int64_t earliest = sliding ? larger(first + 1 - sliding, 0) : 0;
    for (int64_t start = earliest / KEY_BLOCK * KEY_BLOCK; start < end; start += KEY_BLOCK) {
        const char *keys[KEY_BLOCK], *own_values[KEY_BLOCK], **values = op->kind == ATTEND ? own_values : keys;
        const int64_t count = smaller(end - start, KEY_BLOCK);
        if (op->kind == ATTEND) {
            locate_block(op, step, group[0], KEYS, head, start, earliest, end, keys);
            locate_block(op, step, group[0], VALUES, head, start, earliest, end, values);
        } else {
            locate_latents(op, step, group[0], chosen, start, end, keys);
        }
        stage_keys(keys, values, count, depth, s->keys);
        stage_values(paired, values, depth_in_cells(paired, count), value_size, s->values);

        for (int64_t q = op->bidirectional ? 0 : larger(start - first, 0) * sharing; q < queries; q += TILE_ROWS) {
            const int rows = smaller(queries - q, TILE_ROWS);
            const int64_t reach = op->bidirectional ? count : smaller(first + (q + rows - 1) / sharing + 1 - start, KEY_BLOCK);

            for (int64_t key = 0; key < reach; key += PANEL)
                multiply_first(paired, rows, reach - key, &(struct tile){
                    .x = (char *)(s->queries + q * size), .x_row_bytes = size * sizeof(cell),
                    .panel = s->keys + key * divide_up(depth, LANES) * LANES, .depth = depth,
                    .out = (char *)&s->scores[0][key / LANES], .out_row_bytes = sizeof s->scores[0]});

            for (int r = 0; r < rows; r++) {
                const bool sees_all = op->bidirectional || (!sliding && start + KEY_BLOCK <= first);
                const int64_t visible = sees_all ? count : first + (q + r) / sharing + 1 - start;
#define FOLD(keys) fold_scores(paired, keys, s->scores[r], sliding ? visible - sliding : 0, visible, &s->peak[q + r], \
                               &s->total[q + r], s->sums + (q + r) * width, width, s->weights[r])
                reach <= KEY_BLOCK / 2 ? FOLD(KEY_BLOCK / 2) : FOLD(KEY_BLOCK);
#undef FOLD
            }

            for (int64_t i = 0; i < width; i += PANEL)
                multiply_first(paired, rows, value_size - i, &(struct tile){
                    .x = (char *)s->weights, .x_row_bytes = sizeof s->weights[0],
                    .panel = s->values + i * KEY_BLOCK, .depth = depth_in_cells(paired, reach),
                    .out = (char *)(s->sums + q * width + i), .out_row_bytes = width * sizeof(float), .add = true});
        }
    }

    for (int64_t q = 0; q < queries; q++) {
        const float total = total_of(s->total[q]);
        void *out = row_of(&op->out, group[0] + q / sharing);
        const int64_t offset = (head * sharing + q % sharing) * value_size;
        for (int64_t i = 0; i < value_size; i += LANES)
            write_out(op, paired, out, offset + i, load(s->sums + q * width + i) / total, value_size - i);
    }
}
