/* An adapter's update to a product, in two halves. SHRINK multiplies a row by A, and the product's own work items then
 * multiply that by B. A row reads only its own adapter's pages, and nothing is shared between rows (G8).
 *
 * In a page, A is [cells of depth][LORA_RANK], and B is [blocks of outputs][cells of rank][LORA_RANK outputs]. */

enum { LORA_SUMS = 8 }; /* running sums along A's depth, so that a lone row keeps the multipliers busy */

INLINE const struct adapter *adapter_of(const struct op *op, const struct step *step, int64_t row) {
    return &step->adapters[step->rows[op->lora->picked ? step->picks[row] : row].span - step->spans];
}

INLINE bool changes_layer(bool paired, const char *page, int64_t flag) {
    return paired ? ((const uint16_t *)page)[flag] : ((const cell *)page)[flag];
}

INLINE const cell *vector_at(bool paired, const char *page, int64_t vector) {
    return (const cell *)(page + vector * LORA_RANK * number_bytes(paired));
}

/* Where SHRINK leaves a row's LORA_RANK numbers for one page and one update. */
INLINE cell *shrunk_of(const struct adaptation *lora, int64_t row, int64_t page, int64_t update) {
    return (cell *)row_of(&lora->shrunk, row) + (page * lora->update_count + update) * LORA_RANK;
}

/* Adds the products of some weights and cell `k` of a row, as tile.h does. */
INLINE floats add_cell(const bool paired, const cell *weights, const cell *x, int64_t k, floats sum) {
    const cells both = (cells)load(weights);
    if (!paired || MULTIPLIES_PAIRS) return add_products(paired, both, x[k] + (cells){0}, sum);
    sum = add_products(paired, both & 0xffff0000, x[2 * k + 1] + (cells){0}, sum);
    return add_products(paired, both << 16, x[2 * k] + (cells){0}, sum);
}

INLINE void shrink(const bool paired, const struct op *op, const struct step *step, int64_t rows, int64_t item) {
    const int64_t number = item / rows, row = item % rows;
    const struct lora_update *update = &op->lora->updates[number];
    const struct adapter *adapter = adapter_of(op, step, row);
    const cell *x = (const cell *)((char *)row_of(&op->x, row) + update->first_input * number_bytes(paired && MULTIPLIES_PAIRS));
    const int64_t depth = depth_in_cells(paired, update->inputs);

    for (int64_t page = 0; page < adapter->count; page++) {
        if (!changes_layer(paired, adapter->pages[page], update->flag)) continue;
        for (int rank = 0; rank < LORA_RANK; rank += LANES) {
            const cell *a = vector_at(paired, adapter->pages[page], update->a) + rank;
            floats sums[LORA_SUMS] = {0};
            int64_t k = 0;
            for (; k + LORA_SUMS <= depth; k += LORA_SUMS)
                UNROLLED for (int s = 0; s < LORA_SUMS; s++) sums[s] = add_cell(paired, a + (k + s) * LORA_RANK, x, k + s, sums[s]);
            UNROLLED for (int s = 0; s < LORA_SUMS; s++)
                if (k + s < depth) sums[s] = add_cell(paired, a + (k + s) * LORA_RANK, x, k + s, sums[s]);
            UNROLLED for (int half = LORA_SUMS / 2; half > 0; half /= 2)
                UNROLLED for (int s = 0; s < half; s++) sums[s] += sums[s + half];
            store_operand(paired, shrunk_of(op->lora, row, page, number), rank, sums[0], LANES);
        }
    }
}

/* Adds to one row's sums for a panel. */
INLINE void expand(const bool paired, const struct adaptation *lora, const struct adapter *adapter, int64_t row,
                   int64_t panel, float *sums) {
    const struct lora_piece *end = lora->pieces + lora->first_pieces[panel + 1];
    for (int64_t page = 0; page < adapter->count; page++)
        for (const struct lora_piece *piece = lora->pieces + lora->first_pieces[panel]; piece < end; piece++) {
            if (!changes_layer(paired, adapter->pages[page], lora->updates[piece->update].flag)) continue;
            const cell *b = vector_at(paired, adapter->pages[page], piece->block * LORA_RANK);
            const cell *shrunk = shrunk_of(lora, row, page, piece->update);
            float *own = sums + piece->column, block[LORA_RANK];
            UNROLLED for (int lane = 0; lane < LORA_RANK; lane += LANES) {
                floats sum = splat(0);
                UNROLLED for (int k = 0; k < depth_in_cells(paired, LORA_RANK); k++)
                    sum = add_cell(paired, b + k * LORA_RANK + lane, shrunk, k, sum);
                if (piece->count == LORA_RANK) store(own + lane, load(own + lane) + sum);
                else store(block + lane, sum);
            }
            for (int i = 0; piece->count < LORA_RANK && i < piece->count; i++) own[i] += block[piece->lane + i];
        }
}

static __attribute__((noinline)) void add_updates(const struct op *op, const struct step *step, int64_t panel,
                                                  int64_t first, int64_t count, floats sums[][PANEL / LANES]) {
    for (int64_t row = first; row < first + count; row++) {
        const struct adapter *adapter = adapter_of(op, step, row);
        float *own = (float *)sums[row - first];
        step->paired ? expand(true, op->lora, adapter, row, panel, own) : expand(false, op->lora, adapter, row, panel, own);
    }
}
