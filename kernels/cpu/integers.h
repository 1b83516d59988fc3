/* Products in whole numbers, as integers.py describes them.
 *
 * x86 multiplies unsigned bytes by signed ones. So unless there are SIGNED_WEIGHTS, a weight has an offset that makes it
 * positive, and each dot product starts from minus what that offset will add.
 *
 * A panel has its scales first, and then each group's numbers as [cells][PANEL]. A cell holds four numbers of int8, or
 * eight of int4 with the first four in the bytes' low bits. */

enum { FETCH_AHEAD = 6144 }; /* bytes, where a panel is read only once */

#if !defined(BY_LANE)
enum { SIGNED_WEIGHTS = false };

/* The weights that the lower or upper four bits of each byte stand for. */
INLINE cells levels_of(cells packed, const bool upper) {
    return look_up(OFFSET_LEVELS, (upper ? packed >> 4 : packed) & 0x0f0f0f0f);
}

/* Eight activations, in the form that `add_dots` takes them. */
typedef const cell *octet;
INLINE octet octet_at(const cell *x) { return x; }

/* Adds to each lane the products of its eight weights and the activations. */
INLINE ints add_dots(const bool small, cells a, cells b, octet x, ints sum) {
    return dot_bytes(small, a, x[0] + (cells){0}, b, x[1] + (cells){0}, sum);
}
#endif

INLINE int64_t scale_cells(const struct matrices *m) { return m->rotated ? divide_up(m->depth, 2 * GROUP) : 1; }
INLINE int64_t group_cells(const struct matrices *m) { return GROUP / (m->encoding == INT4 ? 8 : 4); }

/* Adding and subtracting the two halves, and zipping the results, six times, multiplies by the Hadamard matrix. */
INLINE void rotate_group(floats x[GROUP / LANES]) {
    const int half = GROUP / LANES / 2;
    UNROLLED for (int width = GROUP; width > 1; width /= 2) {
        floats zipped[GROUP / LANES];
        UNROLLED for (int v = 0; v < half; v++) {
            const cells sum = (cells)(x[v] + x[half + v]), difference = (cells)(x[v] - x[half + v]);
            zipped[2 * v] = (floats)zip_low(sum, difference);
            zipped[2 * v + 1] = (floats)zip_high(sum, difference);
        }
        UNROLLED for (int v = 0; v < 2 * half; v++) x[v] = zipped[v];
    }
}

INLINE void round_group(const floats x[GROUP / LANES], int offset, struct rounded_group *out) {
    floats peak = splat(1e-30f), spoilt = {0}, total = {0};
    UNROLLED for (int v = 0; v < GROUP / LANES; v++) {
        const floats neighbour = (floats)((cell_pairs)x[v] >> 32);
        peak = maximum(peak, maximum(magnitude(x[v]), magnitude(x[v] + neighbour)));
        spoilt += x[v] * 0; /* an integer cannot be NaN, so the scale must be */
    }
    const floats scale = max_lanes(peak + spoilt) / 127 + sum_lanes(spoilt), inverse = 1 / scale;
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    int32_t wide[GROUP];
    UNROLLED for (int v = 0; v < GROUP / LANES; v++) {
        const floats biased = x[v] * inverse + rounder;
        total += biased - rounder;
        store(wide + v * LANES, biased);
    }
    for (int i = 0; i < GROUP; i++) ((uint8_t *)out->numbers)[i] = wide[i];
    out->scale = scale[0];
    out->start = -offset * (int32_t)(uint32_t)(((ints)(sum_lanes(total) + rounder))[0] - 0x4b400000u);
}

static void round_row(const struct op *op, bool paired, int64_t row) {
    const char *from = row_of(&op->x, row);
    struct rounded_group *out = row_of(&op->out, row);
    for (int64_t first = 0, width = op->x.width; first < width; first += GROUP, out++) {
        floats x[GROUP / LANES];
        UNROLLED for (int v = 0; v < GROUP / LANES; v++) {
            const int64_t i = first + v * LANES;
            x[v] = paired && MULTIPLIES_PAIRS ? (floats)(widen(load_some_halves(from + 2 * i, width - i)) << 16)
                                              : load_some(from + 4 * i, width - i);
            if (op->weight) x[v] *= load((const float *)op->weight + i);
        }
        if (op->weight) rotate_group(x);
        round_group(x, SIGNED_WEIGHTS ? 0 : op->matrices.encoding == INT4 ? INT4_OFFSET : INT8_OFFSET, out);
    }
}

/* One group's dot products for a few rows and `vectors` vectors of columns. They are added to `sums`, scaled. */
INLINE void multiply_group(const bool small, const int rows, const int vectors, const cell *numbers,
                           const floats *scales, const struct rounded_group *const x[], floats *sums,
                           const char *upcoming) {
    const int read = (small ? 1 : 2) * vectors * sizeof(cells);
    ints dots[TILE_ROWS][PANEL / LANES];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) dots[r][v] = (SIGNED_WEIGHTS ? 0 : x[r]->start) + (ints){0};

    UNROLLED for (int k = 0; k < GROUP / 4; k += 2, numbers += small ? PANEL : 2 * PANEL) {
        /* Each pass fetches as many bytes as it reads, a little at a time. */
        const int first_line = (k / 2 * read + CACHE_LINE - 1) / CACHE_LINE;
        UNROLLED for (int line = 0; line < 8; line++)
            if ((first_line + line) * CACHE_LINE < (k / 2 + 1) * read)
                __builtin_prefetch(upcoming + (first_line + line) * CACHE_LINE, 0, 2);
        octet own[TILE_ROWS];
        UNROLLED for (int r = 0; r < rows; r++) own[r] = octet_at(x[r]->numbers + k);
        UNROLLED for (int v = 0; v < vectors; v++) {
            const cells packed = (cells)load(numbers + v * LANES);
            const cells first = small ? levels_of(packed, false) : packed;
            const cells second = small ? levels_of(packed, true) : (cells)load(numbers + PANEL + v * LANES);
            UNROLLED for (int r = 0; r < rows; r++) dots[r][v] = add_dots(small, first, second, own[r], dots[r][v]);
        }
    }

    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            floats *sum = sums + r * (PANEL / LANES) + v;
            *sum = multiply_add(__builtin_convertvector(dots[r][v], floats) * scales[v], splat(x[r]->scale), *sum);
        }
}

/* Scales and unpacked weights take registers too, so these are fewer than in a product of floats. */
INLINE int integer_vectors_at_once(const int rows) {
    if (rows == 1) return smaller(8, PANEL / LANES);
    if (ACCUMULATORS >= 24) return rows <= 3 ? 4 : 2;
    return rows <= 3 ? LANES / 4 : 1;
}

/* The tile's depth is in groups, and its `upcoming_lines` are for each group. */
INLINE void multiply_groups(const bool small, const int rows, const struct matrices *m, const struct tile *tile) {
    if (rows > TILE_ROWS) __builtin_unreachable();
    const int vectors = integer_vectors_at_once(rows), passes = PANEL / LANES / vectors;
    const struct rounded_group *x[TILE_ROWS];
    UNROLLED for (int r = 0; r < rows; r++)
        x[r] = (const void *)(tile->x + (tile->x_rows ? tile->x_rows[r] : r) * tile->x_row_bytes);
    floats *sums = (floats *)tile->out;
    _Pragma("GCC unroll 96") for (int i = 0; i < rows * PANEL / LANES; i++) sums[i] = splat(0);

    const cell *numbers = tile->panel + scale_cells(m) * PANEL;
    const char *upcoming = tile->upcoming;
    const int64_t stride = tile->upcoming_lines * CACHE_LINE / passes;
    for (int64_t group = 0; group < tile->depth; group++, numbers += GROUP / (small ? 8 : 4) * PANEL) {
        /* A cell has two groups' scales in bfloat16, or else the whole column's in float32. */
        const cell *scale_cells = tile->panel + (m->rotated ? group / 2 * PANEL : 0);
        const uint32_t shift = m->rotated && group % 2 == 0 ? 16 : 0, mask = m->rotated ? 0xffff0000 : 0xffffffff;
        for (int pass = 0; pass < passes; pass++, upcoming += stride) {
            const int column = pass * vectors * LANES;
            floats scales[PANEL / LANES];
            UNROLLED for (int v = 0; v < vectors; v++)
                scales[v] = (floats)((cells)load(scale_cells + column + v * LANES) << shift & mask);
            multiply_group(small, rows, vectors, numbers + column, scales, x, sums + column / LANES, upcoming);
        }
        UNROLLED for (int r = 0; r < rows; r++) x[r]++;
    }
}

/* Up to TILE_ROWS rows. Each case is compiled with its shape as constants. */
static __attribute__((noinline)) void multiply_integers(const struct matrices *m, int rows, const struct tile *tile) {
#define SHAPE(n) case n: m->encoding == INT4 ? multiply_groups(true, n, m, tile) : multiply_groups(false, n, m, tile); break
    switch (rows) { SHAPE(1); SHAPE(2); SHAPE(3); SHAPE(4); SHAPE(5); SHAPE(6); }
#undef SHAPE
}
