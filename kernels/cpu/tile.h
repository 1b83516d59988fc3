/* The one inner loop: a few rows times a panel of PANEL columns.
 *
 * Each output is one lane's running sum over the depth, from first cell to last. No sum is split
 * across lanes, tiles or threads, so its bits cannot depend on the shape of the batch (G8).
 * Of a pair of bfloat16 the second comes first, since that is what AVX-512's instruction for pairs does. */

enum { CACHE_LINE = 64, LINES_PER_DEPTH = PANEL * sizeof(cell) / CACHE_LINE };

struct tile {
    const char *x;
    int64_t x_row_bytes;
    const int64_t *x_rows; /* which rows of `x` to take, if not the first few */
    const cell *panel; /* [depth][PANEL] */
    int64_t depth;
    char *out; /* float32 */
    int64_t out_row_bytes;
    bool resume, add; /* the sums begin from what `out` has, or are added to it at the end */
    const char *upcoming; /* memory to fetch meanwhile, `upcoming_lines` for each cell of depth */
    int upcoming_lines;
};

INLINE floats add_products(const bool paired, cells weights, cells x, floats sum) {
#if defined(BY_LANE)
    return multiply_add_lane((floats)weights, ((floats)x)[0], sum);
#endif
    if (!paired) return multiply_add((floats)weights, (floats)x, sum);
    return MULTIPLIES_PAIRS ? dot_pairs(weights, x, sum) : multiply_add_exact((floats)weights, (floats)x, sum);
}

INLINE void multiply_columns(const bool paired, const int rows, const int vectors, const struct tile *tile,
                             int column, const char *upcoming, const int lines) {
    floats sums[TILE_ROWS][PANEL / LANES];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
    if (__builtin_expect(tile->resume, 0))
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[r][v] = load((float *)(tile->out + r * tile->out_row_bytes) + column + v * LANES);

    const int parts = paired && !MULTIPLIES_PAIRS ? 2 : 1; /* of each cell of the panel */
    const cell *panel = tile->panel + column, *operands[TILE_ROWS];
    UNROLLED for (int r = 0; r < rows; r++)
        operands[r] = (const cell *)(tile->x + (tile->x_rows ? tile->x_rows[r] : r) * tile->x_row_bytes);

    for (int64_t k = 0, depth = tile->depth; k < depth; k++) {
        for (int line = 0; line < lines; line++, upcoming += CACHE_LINE) __builtin_prefetch(upcoming, 0, 2);

        UNROLLED for (int part = parts - 1; part >= 0; part--) {
            if (part < parts - 1) __asm__("" ::: "memory"); /* load the pairs again, as there are no registers to keep them in */
            cells weights[PANEL / LANES];
            UNROLLED for (int r = 0; r < rows; r++) {
                cells x = operands[r][k * parts + part] + (cells){0};
                UNROLLED for (int v = 0; v < vectors; v++) {
                    if (r == 0) { /* no sooner, since a lone row has no registers for them all */
                        weights[v] = (cells)load(panel + k * PANEL + v * LANES);
                        if (parts == 2) weights[v] = part ? weights[v] & 0xffff0000 : weights[v] << 16;
                    }
                    sums[r][v] = add_products(paired, weights[v], x, sums[r][v]);
                }
            }
        }
    }

    const bool add = tile->add;
    UNROLLED for (int r = 0; r < rows; r++) {
        float *out = (float *)(tile->out + r * tile->out_row_bytes) + column;
        UNROLLED for (int v = 0; v < vectors; v++)
            store(out + v * LANES, add ? load(out + v * LANES) + sums[r][v] : sums[r][v]);
    }
}

/* Fewer rows leave registers for more columns at a time. */
INLINE int vectors_at_once(const int rows) {
    const int room = ACCUMULATORS / rows;
    return smaller(room >= 16 ? 16 : room >= 8 && rows < 3 ? 8 : room >= 4 ? 4 : 2, PANEL / LANES);
}

INLINE void multiply_rows(const bool paired, const int rows, const int columns, const struct tile *tile) {
    if (rows > TILE_ROWS) __builtin_unreachable();
    const int vectors = smaller(vectors_at_once(rows), columns / LANES), passes = columns / LANES / vectors;
    for (int pass = 0, fetched = 0; pass < passes; pass++) {
        const int lines = (pass + 1) * tile->upcoming_lines / passes - fetched;
        const char *upcoming = tile->upcoming + fetched * tile->depth * CACHE_LINE;
        multiply_columns(paired, rows, vectors, tile, pass * vectors * LANES, upcoming, lines);
        fetched += lines;
    }
}

/* Up to TILE_ROWS rows. Each case is compiled with its shape as constants. */
static __attribute__((noinline)) void multiply(bool paired, int rows, const struct tile *tile) {
#define SHAPE(n) case n: paired ? multiply_rows(true, n, PANEL, tile) : multiply_rows(false, n, PANEL, tile); break
    switch (rows) { SHAPE(1); SHAPE(2); SHAPE(3); SHAPE(4); SHAPE(5); SHAPE(6); }
#undef SHAPE
}

/* The same where only the first `columns` are wanted. A full tile then leaves out a half that has none of them. */
INLINE void multiply_first(bool paired, int rows, int64_t columns, const struct tile *tile) {
    if (rows < TILE_ROWS || columns > PANEL / 2) multiply(paired, rows, tile);
    else multiply_rows(paired, TILE_ROWS, PANEL / 2, tile);
}
