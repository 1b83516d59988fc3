/* Matrix products over packed weights. */

struct product_scratch {
    floats sums[BLOCK_ROWS][PANEL / LANES];
    cell widened[SLICE * PANEL];
};

/* Writes one row's sums for a panel to the `count` numbers from `index`, or to as many as the panel has. */
INLINE void write_sums(const struct op *op, bool paired, floats *sums, char *out, int64_t index, int64_t count) {
    enum { HALF = PANEL / 2 / LANES };
    const struct activation *f = &op->activation;
    if (op->matrices.gated && f->function == SILU) /* with a constant count, so that the exponentials overlap */
        UNROLLED for (int v = 0; v < HALF; v++) sums[v] = sigmoid_times(sums[v], sums[v]) * sums[HALF + v];
    else if (op->matrices.gated)
        UNROLLED for (int v = 0; v < HALF; v++) sums[v] = gated(f, sums[v], sums[HALF + v]);
    else if (f->function != IDENTITY)
        for (int v = 0; v < 2 * HALF; v++) sums[v] = activated(f, sums[v]);
    count = smaller(count, op->matrices.gated ? PANEL / 2 : PANEL);
    for (; count > 0; sums++, index += LANES, count -= LANES) write_out(op, paired, out, index, *sums, count);
}

/* One work item: one panel of one matrix, for one block of rows. */
struct panel_job {
    const struct op *op;
    bool paired;
    struct row_block block;
    int64_t panel, head, cells; /* `cells` is the panel's depth in memory */
    const cell *weights;
    const struct panel_updates *updates; /* if adapters may add to the sums */
};

/* Points the tile at the block's rows from number `done` on. An expert's block is of places, which its first product
 * finds the rows of. */
INLINE void aim(const struct panel_job *job, int64_t done, int64_t skipped_bytes, struct tile *tile) {
    const struct op *op = job->op;
    const bool gathers = op->kind == EXPERT_PRODUCT && op->gathers;
    tile->x = op->x.data + skipped_bytes + (gathers ? 0 : (job->block.first + done) * op->x.row_bytes);
    tile->x_rows = gathers ? op->routing.row_at + job->block.first + done : NULL;
    if (job->updates)
        fetch_updates(op, job->updates, job->block.first + done, job->block.first + smaller(done + TILE_ROWS, job->block.count));
}

INLINE void write_rows(const struct panel_job *job, int64_t done, int64_t count, floats sums[][PANEL / LANES]) {
    const struct matrices *m = &job->op->matrices;
    const int64_t column = job->panel * (m->gated ? PANEL / 2 : PANEL);
    const float *bias = job->op->bias; /* an expert's, laid out as its panels are */
    if (job->updates) add_updates(job->op, job->updates, job->block.first + done, count, sums);
    for (int r = 0; bias && r < count; r++)
        for (int v = 0; v < PANEL / LANES; v++)
            sums[r][v] += load(bias + (job->block.matrix * panel_count(m) + job->panel) * PANEL + v * LANES);
    for (int r = 0; r < count; r++)
        write_sums(job->op, job->paired, sums[r], row_of(&job->op->out, job->block.first + done + r),
                   job->head * m->columns + column, m->columns - column);
}

static void product_of_floats(const struct panel_job *job, struct product_scratch *scratch) {
    const struct op *op = job->op;
    const struct matrices *m = &op->matrices;
    const bool paired = job->paired;
    /* A tile stores a whole panel of float32. Any other result goes through the scratch. */
    const bool changes = m->gated || op->bias || op->activation.function != IDENTITY || (paired && op->narrow);
    const bool direct = !(changes || job->updates || m->scales || (m->count > 1 && op->kind == PRODUCT));
    const float *scales[PANEL];
    if (m->scales) locate_scales(m, job->block.matrix, job->panel, scales);

    for (int64_t start = 0, end; start < m->depth; start = end) {
        end = m->scales ? smaller(start + SLICE, m->depth) : m->depth;
        if (m->scales) widen_slice(m, paired, job->weights, scales, start, end, scratch->widened);
        struct tile tile = {
            .x_row_bytes = op->x.row_bytes,
            .panel = m->scales ? scratch->widened : job->weights,
            .depth = depth_in_cells(paired, end - start),
            .out_row_bytes = direct ? op->out.row_bytes : (int64_t)sizeof scratch->sums[0],
            .resume = start > 0,
            .add = direct && op->add,
            .upcoming = (const char *)(job->weights + job->cells * PANEL),
        };

        /* A thread's next panel follows this one in memory. The tiles share the job of fetching it, so
         * that memory is busy for as long as the arithmetic is. A single pass reads memory straight
         * through, and there the processor's own fetching is faster when left alone. */
        int64_t tiles = divide_up(job->block.count, TILE_ROWS);
        const bool single_pass = tiles == 1 && vectors_at_once(job->block.count) * LANES == PANEL;
        int64_t unfetched = single_pass || m->scales ? 0 : LINES_PER_DEPTH;

        for (int64_t done = 0, count; done < job->block.count; done += count, tiles--) {
            count = divide_up(job->block.count - done, tiles);
            floats(*sums)[PANEL / LANES] = scratch->sums + (m->scales ? done : 0);
            aim(job, done, (job->head * m->depth + start) * number_bytes(paired && MULTIPLIES_PAIRS), &tile);
            tile.out = direct ? (char *)((float *)row_of(&op->out, job->block.first + done) + job->panel * PANEL)
                              : (char *)sums;
            tile.upcoming_lines = divide_up(unfetched, tiles);
            multiply(paired, count, &tile);
            tile.upcoming += tile.upcoming_lines * job->cells * CACHE_LINE;
            unfetched -= tile.upcoming_lines;
            if (!direct && end == m->depth) write_rows(job, done, count, sums);
        }
    }
}

static void product_of_integers(const struct panel_job *job, struct product_scratch *scratch) {
    const struct matrices *m = &job->op->matrices;
    int64_t tiles = divide_up(job->block.count, TILE_ROWS);
    struct tile tile = {
        .x_row_bytes = job->op->x.row_bytes,
        .panel = job->weights,
        .depth = divide_up(m->depth, GROUP),
        .out = (char *)scratch->sums,
        .upcoming = tiles > 1 ? (const char *)(job->weights + job->cells * PANEL) : (const char *)job->weights + FETCH_AHEAD,
    };
    tile.upcoming_lines = divide_up(job->cells * LINES_PER_DEPTH, tile.depth * tiles);
    for (int64_t done = 0, count; done < job->block.count; done += count, tiles--) {
        count = divide_up(job->block.count - done, tiles);
        aim(job, done, 0, &tile);
        multiply_integers(m, count, &tile);
        tile.upcoming += tile.upcoming_lines * tile.depth * CACHE_LINE;
        write_rows(job, done, count, scratch->sums);
    }
}

/* The rows that chose an expert are multiplied together, and an expert that none chose is never read. */
static void product(const struct op *op, const struct step *step, int64_t rows, int64_t item, struct product_scratch *scratch) {
    const bool paired = step->paired;
    const struct matrices *m = &op->matrices;
    const int64_t panels = panel_count(m), panel = item % panels, number = item / panels;
    const int64_t row_blocks = divide_up(rows, BLOCK_ROWS), first_row = number % row_blocks * BLOCK_ROWS;
    const bool by_expert = op->kind == EXPERT_PRODUCT;
    const struct row_block block = by_expert ? op->routing.blocks[number]
        : (struct row_block){number / row_blocks, first_row, smaller(BLOCK_ROWS, rows - first_row)};
    if (!block.count) return;

    const int64_t cells = m->integers ? integer_cells(m)
                        : m->scales   ? divide_up(m->depth, numbers_in_cell(m->encoding))
                                      : depth_in_cells(paired, m->depth);
    const cell *weights = (const cell *)op->weight + (block.matrix * panels + panel) * cells * PANEL;
    struct panel_job job = {op, paired, block, panel, by_expert ? 0 : block.matrix, cells, weights};
    struct panel_updates updates;
    if (step->adapters && op->lora) {
        updates = updates_for(op, step, job.head, panel * (m->gated ? PANEL / 2 : PANEL));
        job.updates = &updates;
    }
    m->integers ? product_of_integers(&job, scratch) : product_of_floats(&job, scratch);
}
