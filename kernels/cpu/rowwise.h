/* The small operations, each on one row. */

/* The table is packed like any matrix, so a model with tied embeddings keeps one copy. */
static void embed(const struct op *op, const struct step *step, int64_t row) {
    const int64_t token = step->rows[row].token, depth = depth_in_cells(step->paired, op->out.width);
    const cell *column = (const cell *)op->weight + token / PANEL * depth * PANEL + token % PANEL;
    cell *out = row_of(&op->out, row);
    for (int64_t k = 0; k < depth; k++) {
        cell value = column[k * PANEL];
        if (step->paired) out[2 * k] = value << 16, out[2 * k + 1] = value & 0xffff0000;
        else out[k] = value;
    }
    for (int64_t i = 0; i < op->out.width; i += LANES) store(out + i, load(out + i) * (float)op->scale);
}

/* In place. `weight` has a row of float32 for each position, and `bias` one for each of the two types. */
static void embed_places(const struct op *op, const struct step *step, int64_t row) {
    const struct row *own = &step->rows[row];
    int64_t place = own->position;
    if (op->padding != NO_TOKEN) {
        for (int64_t earlier = own->span->first; earlier < row; earlier++) place -= step->rows[earlier].token == op->padding;
        place = own->token == op->padding ? op->padding : op->padding + 1 + place;
    }
    const int64_t width = op->out.width, type = own->position >= own->span->second_text;
    float *x = row_of(&op->out, row);
    for (int64_t i = 0; op->bias && i < width; i++) x[i] += op->bias[type * width + i];
    for (int64_t i = 0; i < width; i++) x[i] += ((const float *)op->weight)[place * width + i];
}

/* The result is numbers `first` on of the row `out`. */
INLINE void normalise(const struct op *op, const float *x, const float *weight, int64_t width, bool paired, void *out,
                      int64_t first) {
    const float scale = 1 / sqrtf(sum_of(true, x, width) / width + (float)op->epsilon);
    for (int64_t i = 0; i < width; i += LANES)
        write_out(op, paired, out, first + i, load_some(x + i, width - i) * scale * load(weight + i), width - i);
}

/* Each `width` numbers by themselves. */
static void rms_norm(const struct op *op, bool paired, int64_t row) {
    const float *x = row_of(&op->x, row), *weight = op->weight;
    for (int64_t i = 0; i < op->x.width; i += op->width)
        normalise(op, x + i, weight + i, op->width, paired, row_of(&op->out, row), i);
}

/* In place, on each of the first heads. The weight is the queries', then the keys', then the values'. */
static void head_norm(const struct op *op, int64_t row) {
    const int64_t size = op->head_size;
    for (int64_t head = 0; head < op->normed_heads; head++) {
        float *x = (float *)row_of(&op->x, row) + head * size;
        const int kind = (head >= op->query_heads) + (head >= op->query_heads + op->kv_heads);
        normalise(op, x, (const float *)op->weight + kind * size, size, false, x, 0);
    }
}

/* In place, on the first `width` numbers. With a bias it is a LayerNorm, which first takes the mean away. */
static void normalise_part(const struct op *op, int64_t row) {
    float *x = row_of(&op->out, row);
    const float mean = op->bias ? sum_of(false, x, op->width) / op->width : 0;
    for (int64_t i = 0; op->bias && i < op->width; i++) x[i] -= mean;
    normalise(op, x, op->weight, op->width, false, x, 0);
    for (int64_t i = 0; op->bias && i < op->width; i++) x[i] += op->bias[i];
}

static void add_bias(const struct op *op, int64_t row) {
    float *x = row_of(&op->x, row);
    for (int64_t i = 0; i < op->x.width; i += LANES) store(x + i, load(x + i) + load(op->bias + i));
}

INLINE void store_numbers(bool paired, void *out, const float *numbers, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) store_some(paired, out, i, load_some(numbers + i, count - i), count - i);
}

/* Turns the first `turned` numbers of a head, and stores the rest as they are. */
INLINE void rotate(const float *head, const float *rotation, int64_t turned, int64_t size, bool paired, void *out) {
    const int64_t half = turned / 2;
    for (int64_t i = 0; i < half; i += LANES) {
        floats first = load_some(head + i, half - i), second = load_some(head + half + i, half - i);
        floats cos = load_some(rotation + i, half - i), sin = load_some(rotation + half + i, half - i);
        store_some(paired, out, i, first * cos - second * sin, half - i);
        store_some(paired, out, half + i, second * cos + first * sin, half - i);
    }
    store_numbers(paired, (char *)out + turned * number_bytes(paired), head + turned, size - turned);
}

static void store_kv(const struct op *op, const struct step *step, int64_t row) {
    const int64_t size = op->head_size, position = step->rows[row].position;
    char *page = op->kv_heads ? page_of(op, step, row, position / step->page_size) : NULL;
    const int64_t slot_offset = position % step->page_size * size * number_bytes(step->paired);
    const float *rotation = op->weight ? (const float *)op->weight + position * op->width : NULL;
    float *queries = row_of(&op->x, row);
    const float *keys = queries + op->query_heads * size, *values = keys + op->kv_heads * size;

    for (int64_t head = 0; head < op->query_heads; head++)
        rotate(queries + head * size, rotation, op->width, size, false, queries + head * size);
    for (int64_t i = 0; op->factors && i < op->query_heads * size; i++) queries[i] *= op->factors[position];
    for (int64_t head = 0; head < op->kv_heads; head++) {
        char *key = plane_of(op, step, page, KEYS, head) + slot_offset;
        rotate(keys + head * size, rotation, op->width, size, step->paired, key);
        store_numbers(step->paired, plane_of(op, step, page, VALUES, head) + slot_offset, values + head * size, size);
    }
}

/* In place, on `width` numbers of each head from `offset`. */
static void rotate_parts(const struct op *op, const struct step *step, int64_t row) {
    const float *cos = (const float *)op->weight + step->rows[row].position * op->width, *sin = cos + op->width / 2;
    for (int64_t head = 0; head < op->query_heads; head++) {
        float *x = (float *)row_of(&op->out, row) + head * op->head_size + op->offset;
        if (!op->interleaved) rotate(x, cos, op->width, op->width, false, x);
        for (int64_t i = 0; op->interleaved && i < op->width / 2; i++) {
            const float first = x[2 * i], second = x[2 * i + 1];
            x[2 * i] = first * cos[i] - second * sin[i];
            x[2 * i + 1] = second * cos[i] + first * sin[i];
        }
    }
}

static void store_row(const struct op *op, const struct step *step, int64_t row) {
    char *slot = latent_of(op, step, row, step->rows[row].position);
    store_numbers(step->paired, slot, row_of(&op->out, row), op->out.width);
}

/* Both buffers begin at the columns in question. */
static void copy_columns(const struct op *op, int64_t row) {
    memcpy(row_of(&op->out, row), row_of(&op->x, row), op->width * sizeof(float));
}

/* Puts a row in the order of a matrix's depth. Each expert has its own order, so then a row is made for each choice. */
static void reorder(const struct op *op, bool paired, int64_t row) {
    const struct routing *routing = &op->routing;
    const int64_t place = routing->chosen ? routing->place_of[row] : row, width = op->x.width;
    const int32_t *order = (const int32_t *)op->weight + (routing->chosen ? routing->expert_of[row] * width : 0);
    const void *from = row_of(&op->x, op->gathers ? row / routing->chosen : place);
    void *to = row_of(&op->out, place);
    if (paired && MULTIPLIES_PAIRS) for (int64_t k = 0; k < width; k++) ((uint16_t *)to)[k] = ((const uint16_t *)from)[order[k]];
    else for (int64_t k = 0; k < width; k++) ((cell *)to)[k] = ((const cell *)from)[order[k]];
}

static void pick(const struct op *op, const struct step *step, int64_t row) {
    const struct span_rows *span = step->rows[step->picks[row]].span;
    float *out = row_of(&op->out, row);
    memcpy(out, row_of(&op->x, op->take == OWN_ROW ? step->picks[row] : span->first), op->x.row_bytes);
    if (op->take != MEAN_OF_ROWS) return;
    for (int64_t later = 1; later < span->count; later++) {
        const float *x = row_of(&op->x, span->first + later);
        for (int64_t i = 0; i < op->x.width; i += LANES) store(out + i, load(out + i) + load(x + i));
    }
    for (int64_t i = 0; i < op->x.width; i += LANES) store(out + i, load(out + i) / (float)span->count);
}
