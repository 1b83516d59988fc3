/* Adapters' updates to a product. A row reads only its own adapter's pages, and no sum spans rows (G8).
 *
 * LORA comes before the product, and multiplies each row by A. When every row has an adapter of its own, memory sets the
 * pace, so LORA reads straight on through B, and the product only adds the results. The rows of a long span share their
 * B, and all their results would not stay in the cache, so there the product multiplies by B itself. The bits are the same.
 *
 * In a page, A is [cells of depth][LORA_RANK], and B is [blocks of outputs][cells of rank][LORA_RANK outputs]. */

enum {
    LORA_SUMS = 4, /* running sums along A's depth, so that a lone row keeps the multipliers busy */
    LORA_ROWS = 8, /* of one span, that LORA takes together */
    LONG_SPAN = 16,
    LORA_FETCH_AHEAD = 2048, /* bytes. A lone row's A and B are too short for the processor's own fetching to get going. */
    SHRUNK_AT_ONCE = ACCUMULATORS < 4 * LORA_SUMS ? 2 : 4,
};

INLINE const struct span_rows *span_of(const struct op *op, const struct step *step, int64_t row) {
    return step->rows[op->lora->picked ? step->picks[row] : row].span;
}

INLINE bool is_long(const struct op *op, const struct span_rows *span) { return !op->lora->picked && span->count >= LONG_SPAN; }

/* Where the rows of one span end, or else `end`. */
INLINE int64_t end_of_span(const struct op *op, const struct step *step, int64_t row, int64_t end) {
    const struct span_rows *span = span_of(op, step, row);
    if (!op->lora->picked) return smaller(span->first + span->count, end);
    while (row < end && span_of(op, step, row) == span) row++;
    return row;
}

INLINE bool has_flag(bool paired, const char *page, int64_t flag) {
    return paired ? ((const uint16_t *)page)[flag] : ((const cell *)page)[flag];
}

/* NULL unless it changes the product. Nothing of `results` is then written or read for the span. */
INLINE const struct adapter *adapter_of(const struct op *op, const struct step *step, const struct span_rows *span) {
    const struct adapter *adapter = &step->adapters[span - step->spans];
    for (int64_t page = 0; page < adapter->count; page++)
        for (int64_t i = 0; i < op->lora->flag_count; i++)
            if (has_flag(step->paired, adapter->pages[page], op->lora->flags[i])) return adapter;
    return NULL;
}

/* A row of `results` has the update to each column, and then the products with A for each page and update. */
INLINE char *shrunk_of(const struct adaptation *lora, int64_t row, int64_t page, int64_t update) {
    return (char *)((cell *)row_of(&lora->results, row) + lora->results.width + (page * lora->update_count + update) * LORA_RANK);
}

INLINE const cell *vector_at(bool paired, const char *page, int64_t vector) {
    return (const cell *)(page + vector * LORA_RANK * number_bytes(paired));
}

/* Adds the products of some weights and cell `k` of a row, as tile.h does. */
INLINE floats add_cell(const bool paired, cells weights, const cell *x, int64_t k, floats sum) {
    if (!paired || MULTIPLIES_PAIRS) return add_products(paired, weights, x[k] + (cells){0}, sum);
    sum = add_products(paired, weights & 0xffff0000, x[2 * k + 1] + (cells){0}, sum);
    return add_products(paired, weights << 16, x[2 * k] + (cells){0}, sum);
}

/* Cell `k` of some rows times its line of A. */
INLINE void shrink_cell(const bool paired, const int rows, const cell *a, const char *x, int64_t row_bytes, int64_t k,
                        floats sums[SHRUNK_AT_ONCE]) {
    const cells weights = (cells)load(a + k * LORA_RANK);
    if (rows == 1) __builtin_prefetch((const char *)(a + k * LORA_RANK) + LORA_FETCH_AHEAD);
    UNROLLED for (int r = 0; r < rows; r++) sums[r] = add_cell(paired, weights, (const cell *)(x + r * row_bytes), k, sums[r]);
}

/* Some rows times A. */
INLINE void shrink(const bool paired, const int rows, const cell *a, const char *x, int64_t row_bytes, int64_t depth,
                   char *out, int64_t out_bytes) {
    for (int rank = 0; rank < LORA_RANK; rank += LANES) {
        floats sums[LORA_SUMS][SHRUNK_AT_ONCE] = {0};
        int64_t k = 0;
        for (; k + LORA_SUMS <= depth; k += LORA_SUMS)
            UNROLLED for (int s = 0; s < LORA_SUMS; s++) shrink_cell(paired, rows, a + rank, x, row_bytes, k + s, sums[s]);
        UNROLLED for (int s = 0; s < LORA_SUMS; s++)
            if (k + s < depth) shrink_cell(paired, rows, a + rank, x, row_bytes, k + s, sums[s]);
        UNROLLED for (int r = 0; r < rows; r++)
            store_operand(paired, out + r * out_bytes, rank, (sums[0][r] + sums[2][r]) + (sums[1][r] + sums[3][r]), LANES);
    }
}

/* Some rows times a run of B's vectors. A run may begin or end inside a block. */
INLINE void expand(const bool paired, const char *page, struct lora_run run, int64_t rows, const char *shrunk,
                   int64_t shrunk_bytes, char *out, int64_t out_bytes, bool add) {
    const int depth = depth_in_cells(paired, LORA_RANK);
    const int64_t end = run.vector + run.count;
    for (int64_t first = run.vector / LANES * LANES; first < end; first += LANES) {
        const cell *b = vector_at(paired, page, first / LORA_RANK * LORA_RANK) + first % LORA_RANK;
        const bool is_whole = first >= run.vector && first + LANES <= end;
        cells weights[LORA_RANK];
        UNROLLED for (int k = 0; k < depth; k++) weights[k] = (cells)load(b + k * LORA_RANK);
        if (rows == 1)
            UNROLLED for (int k = 0; k < depth; k++) __builtin_prefetch((const char *)(b + k * LORA_RANK) + LORA_FETCH_AHEAD);
        for (int64_t row = 0; row < rows; row++) {
            const cell *x = (const cell *)(shrunk + row * shrunk_bytes);
            floats sum = splat(0);
            UNROLLED for (int k = 0; k < depth; k++) sum = add_cell(paired, weights[k], x, k, sum);
            float *own = (float *)(out + row * out_bytes) + (run.column + first - run.vector);
            if (__builtin_expect(is_whole, 1)) store(own, add ? load(own) + sum : sum);
            else for (int64_t i = larger(run.vector - first, 0); i < smaller(end - first, LANES); i++) own[i] = add ? own[i] + sum[i] : sum[i];
        }
    }
}

/* There is an item for each update and row, and the first of some rows that are taken together does their work. */
INLINE void make_update(const bool paired, const struct op *op, const struct step *step, int64_t rows, int64_t item) {
    const struct adaptation *lora = op->lora;
    const int64_t number = item / rows, first = item % rows, x_bytes = op->x.row_bytes, bytes = lora->results.row_bytes;
    const struct span_rows *span = span_of(op, step, first);
    const struct adapter *adapter = first % LORA_ROWS && span_of(op, step, first - 1) == span ? NULL : adapter_of(op, step, span);
    if (!adapter) return;

    const struct lora_update *update = &lora->updates[number];
    const struct lora_run *runs = lora->runs + update->first_run;
    const int64_t count = end_of_span(op, step, first, smaller(first - first % LORA_ROWS + LORA_ROWS, rows)) - first;
    const int64_t depth = depth_in_cells(paired, update->inputs), run_count = is_long(op, span) ? 0 : update->run_count;
    const char *x = (char *)row_of(&op->x, first) + update->first_input * number_bytes(paired && MULTIPLIES_PAIRS);
    bool written = false;
    for (int64_t page = 0; page < adapter->count; page++) {
        if (!has_flag(paired, adapter->pages[page], update->flag)) continue;
        const cell *a = vector_at(paired, adapter->pages[page], update->a);
        char *shrunk = shrunk_of(lora, first, page, number);
        int64_t done = 0;
        for (; done + SHRUNK_AT_ONCE <= count; done += SHRUNK_AT_ONCE)
            shrink(paired, SHRUNK_AT_ONCE, a, x + done * x_bytes, x_bytes, depth, shrunk + done * bytes, bytes);
        for (; done < count; done++) shrink(paired, 1, a, x + done * x_bytes, x_bytes, depth, shrunk + done * bytes, bytes);
        for (int64_t i = 0; i < run_count; i++)
            expand(paired, adapter->pages[page], runs[i], count, shrunk, bytes, row_of(&lora->results, first), bytes, written);
        written = true;
    }
    for (int64_t row = first; !written && row < first + count; row++)
        for (int64_t i = 0; i < run_count; i++)
            memset((float *)row_of(&lora->results, row) + runs[i].column, 0, runs[i].count * sizeof(float));
}

/* What the product does. It takes each half of a panel by itself, since a gated panel's halves lie far apart. */

enum { HALF_PANEL = PANEL / 2 };

struct panel_updates {
    const struct step *step;
    int64_t columns[2], counts[2]; /* of each half, among all the columns of the updates */
    const struct lora_run *runs[2]; /* the first that each half needs */
};

static struct panel_updates updates_for(const struct op *op, const struct step *step, int64_t head, int64_t column) {
    const struct matrices *m = &op->matrices;
    struct panel_updates updates = {step};
    for (int half = 0; half < 2; half++) {
        const int64_t own = column + (m->gated ? 0 : half * HALF_PANEL);
        updates.columns[half] = (m->gated ? half : head) * m->columns + own;
        updates.counts[half] = smaller(m->columns - own, HALF_PANEL);
        const struct lora_run *run = op->lora->runs;
        for (int64_t left = op->lora->run_count; left > 1; left -= left / 2)
            if (run[left / 2].column <= updates.columns[half]) run += left / 2;
        updates.runs[half] = run;
    }
    return updates;
}

/* Adds to `out`, which has a panel for each of some rows of a long span. */
INLINE void expand_panel(const bool paired, const struct adaptation *lora, const struct panel_updates *updates,
                         const struct adapter *adapter, int64_t first, int64_t count, void *out) {
    for (int half = 0; half < 2; half++) {
        const int64_t start = updates->columns[half], end = start + updates->counts[half];
        const struct lora_run *run = updates->runs[half];
        for (int64_t column = start; column < end; column = run->column + run->count, run++) {
            const int64_t width = smaller(run->column + run->count, end) - column;
            const struct lora_run part = {run->vector + column - run->column, half * HALF_PANEL + column - start, width};
            for (int64_t page = 0; page < adapter->count; page++)
                if (has_flag(paired, adapter->pages[page], lora->updates[run->update].flag))
                    expand(paired, adapter->pages[page], part, count, shrunk_of(lora, first, page, run->update),
                           lora->results.row_bytes, out, PANEL * sizeof(float), true);
        }
    }
}

/* To the sums of up to TILE_ROWS rows. */
static __attribute__((noinline)) void add_updates(const struct op *op, const struct panel_updates *updates, int64_t first,
                                                  int64_t count, floats sums[][PANEL / LANES]) {
    enum { HALF = HALF_PANEL / LANES };
    const struct step *step = updates->step;
    for (int64_t row = first, rows; row < first + count; row += rows, sums += rows) {
        const struct span_rows *span = span_of(op, step, row);
        const struct adapter *adapter = adapter_of(op, step, span);
        rows = end_of_span(op, step, row, first + count) - row;
        if (adapter && is_long(op, span)) {
            floats all_pages[TILE_ROWS][PANEL / LANES];
            void *out = adapter->count > 1 ? memset(all_pages, 0, sizeof all_pages) : sums;
            step->paired ? expand_panel(true, op->lora, updates, adapter, row, rows, out)
                         : expand_panel(false, op->lora, updates, adapter, row, rows, out);
            for (int64_t r = 0; out != sums && r < rows; r++)
                UNROLLED for (int v = 0; v < 2 * HALF; v++) sums[r][v] += all_pages[r][v];
        } else if (adapter) {
            for (int64_t r = 0; r < rows; r++) {
                const float *results = row_of(&op->lora->results, row + r);
                UNROLLED for (int v = 0; v < 2 * HALF; v++) sums[r][v] += load(results + updates->columns[v / HALF] + v % HALF * LANES);
            }
        }
    }
}

/* What `add_updates` will read for those rows. It arrives while their tile is multiplied. */
static void fetch_updates(const struct op *op, const struct panel_updates *updates, int64_t first, int64_t end) {
    for (int64_t row = first; row < end; row++)
        for (int half = 0; half < 2 && !is_long(op, span_of(op, updates->step, row)); half++)
            UNROLLED for (int i = 0; i < HALF_PANEL; i += CACHE_LINE / sizeof(float))
                __builtin_prefetch((const float *)row_of(&op->lora->results, row) + updates->columns[half] + i);
}
