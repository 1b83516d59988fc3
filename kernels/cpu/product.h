/* Matrix products over packed weights. */

INLINE int64_t depth_in_cells(bool paired, int64_t width) { return paired ? divide_up(width, 2) : width; }

INLINE floats silu(floats x) {
    floats small = exp_negative(-maximum(-x, x));
    return x * choose(x > 0, splat(1), small) / (1 + small);
}

/* One panel, for one block of rows. */
static void product(const struct op *op, bool paired, int64_t rows, int64_t item) {
    const int64_t panels = panel_count(op), panel = item % panels;
    const int64_t first = item / panels * BLOCK_ROWS, end = smaller(first + BLOCK_ROWS, rows);
    const int64_t depth = depth_in_cells(paired, op->x.width);
    const bool gated = op->kind == GATED_PRODUCT;
    floats gate_and_up[TILE_ROWS][2][PANEL / 2 / LANES];

    struct tile tile = {
        .x_row_bytes = op->x.row_bytes,
        .panel = (const cell *)op->weight + panel * depth * PANEL,
        .depth = depth,
        .out_row_bytes = gated ? (int64_t)sizeof gate_and_up[0] : op->out.row_bytes,
        .add = op->kind == ADD_PRODUCT,
    };

    /* A thread's next panel follows this one in memory. The tiles share the job of fetching it, so
     * that memory is busy for as long as the arithmetic is. A single pass reads memory straight
     * through, and there the processor's own fetching is faster when left alone. */
    int64_t tiles = divide_up(end - first, TILE_ROWS);
    const bool single_pass = tiles == 1 && vectors_at_once(end - first) * LANES == PANEL;
    int64_t unfetched = single_pass ? 0 : LINES_PER_DEPTH;
    tile.upcoming = (const char *)(tile.panel + depth * PANEL);

    for (int64_t row = first, count; row < end; row += count, tiles--) {
        count = divide_up(end - row, tiles);
        tile.x = op->x.data + row * op->x.row_bytes;
        char *out = op->out.data + row * op->out.row_bytes;
        tile.out = gated ? (char *)gate_and_up : out + panel * PANEL * sizeof(float);
        tile.upcoming_lines = divide_up(unfetched, tiles);
        multiply(paired, count, &tile);
        tile.upcoming += tile.upcoming_lines * depth * CACHE_LINE;
        unfetched -= tile.upcoming_lines;

        for (int r = 0; gated && r < count; r++, out += op->out.row_bytes)
            for (int v = 0; v < PANEL / 2 / LANES; v++) {
                floats activation = silu(gate_and_up[r][0][v]) * gate_and_up[r][1][v];
                store_operand(paired, out, panel * PANEL / 2 + v * LANES, activation, LANES);
            }
    }
}
