/* The indexer of sparse attention: it scores all of a row's earlier tokens, and lists the best. */

/* Lanes past the last position get the lowest integer, which no threshold that is tried lets in. */
static void score_keys(const struct op *op, const struct step *step, int64_t row, struct attention_scratch *s,
                       ints *scores) {
    const int64_t size = op->head_size, depth = depth_in_cells(step->paired, size), end = step->rows[row].position + 1;
    const float *weights = row_of(&op->second, row);
    for (int64_t head = 0; head < op->query_heads; head++)
        stage_query(step->paired, (float *)row_of(&op->x, row) + head * size, size, 1, s->queries + head * size, 0);

    for (int64_t start = 0; start < end; start += KEY_BLOCK) {
        const char *keys[KEY_BLOCK];
        floats sums[KEY_BLOCK / LANES] = {0};
        locate_latents(op, step, row, NULL, start, end, keys);
        stage_keys(keys, keys, KEY_BLOCK, depth, s->keys);
        for (int64_t head = 0; head < op->query_heads; head += TILE_ROWS) {
            const int heads = smaller(op->query_heads - head, TILE_ROWS);
            for (int64_t key = 0; key < KEY_BLOCK; key += PANEL)
                multiply(step->paired, heads, &(struct tile){
                    .x = (char *)(s->queries + head * size), .x_row_bytes = size * sizeof(cell),
                    .panel = s->keys + key * divide_up(depth, LANES) * LANES, .depth = depth,
                    .out = (char *)&s->scores[0][key / LANES], .out_row_bytes = sizeof s->scores[0]});
            for (int h = 0; h < heads; h++)
                UNROLLED for (int v = 0; v < KEY_BLOCK / LANES; v++)
                    sums[v] = multiply_add(maximum(splat(0), s->scores[h][v]), splat(weights[head + h]), sums[v]);
        }
        UNROLLED for (int v = 0; v < KEY_BLOCK / LANES; v++) {
            const ints present = lane_numbers() + v * LANES < (int32_t)smaller(end - start, KEY_BLOCK);
            scores[start / LANES + v] = (present & in_order(sums[v])) | (~present & INT32_MIN);
        }
    }
}

static void choose_keys(const struct op *op, const struct step *step, int64_t row, struct attention_scratch *s,
                        ints *scores) {
    const int64_t count = step->rows[row].position + 1, wanted = op->out.width;
    int32_t *chosen = row_of(&op->out, row);
    if (count <= wanted) {
        for (int32_t position = 0; position < count; position++) chosen[position] = position;
        return;
    }
    score_keys(op, step, row, s, scores);

    /* Of the keys that tie at the threshold, the earliest fill what room is left. */
    const int32_t low = threshold_of_best(scores, count, wanted);
    int64_t room_for_ties = wanted - count_reaching(scores, count, low + 1);
    for (int32_t position = 0; position < count; position++) {
        const int32_t score = scores[position / LANES][position % LANES];
        if (score > low || (score == low && room_for_ties-- > 0)) *chosen++ = position;
    }
}
