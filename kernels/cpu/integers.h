/* Products in whole numbers, as integers.py describes them.
 *
 * x86 multiplies unsigned bytes by signed ones. So unless there are SIGNED_WEIGHTS, a weight has an offset that makes it
 * positive, and each dot product starts from minus what that offset will add.
 *
 * A panel has its scales first, and then each group's numbers as [cells][PANEL]. A cell holds four numbers of int8, or
 * eight of int4 with the first four in the bytes' low bits.
 *
 * A checkpoint's own four-bit numbers may have a scale for each half or quarter of a group, or for several groups. In
 * their panel, a cell of scales comes before each `block_depth` numbers. It has a float32, or for MXFP4 two bfloat16. */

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
INLINE bool is_as_stored(int64_t encoding) { return encoding > INT4; }

/* A panel's depth in memory. */
INLINE int64_t integer_cells(const struct matrices *m) {
    const int64_t depth = divide_up(m->depth, GROUP) * GROUP;
    return depth / numbers_in_cell(m->encoding) + (is_as_stored(m->encoding) ? divide_up(depth, m->block_depth) : scale_cells(m));
}

/* How many numbers of a group share a scale. */
INLINE int part_length(const struct matrices *m) {
    return m->encoding == MXFP4 ? 32 : is_as_stored(m->encoding) ? smaller(m->block_depth, GROUP) : GROUP;
}

/* What a weight has had added to it. That of unsigned numbers is counted in zero points. */
INLINE int weight_offset(int64_t encoding) {
    if (is_as_stored(encoding)) return encoding == UINT4 ? 1 : E2M1_OFFSET;
    return SIGNED_WEIGHTS ? 0 : encoding == INT4 ? INT4_OFFSET : INT8_OFFSET;
}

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

INLINE void round_group(const floats x[GROUP / LANES], const struct matrices *m, struct rounded_group *out) {
    floats peak = splat(1e-30f), spoilt = {0}, totals[GROUP / 16] = {0};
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
        totals[v * LANES / 16] += biased - rounder;
        store(wide + v * LANES, biased);
    }
    for (int i = 0; i < GROUP; i++) ((uint8_t *)out->numbers)[i] = wide[i];
    out->scale = m->encoding >= MXFP4 ? scale[0] / 2 : scale[0];

    const int parts = GROUP / part_length(m);
    if (parts < 4) totals[0] += totals[1], totals[1] = totals[2] + totals[3];
    if (parts < 2) totals[0] += totals[1];
    UNROLLED for (int part = 0; part < GROUP / 16; part++)
        if (part < parts)
            out->starts[part] = -weight_offset(m->encoding) * (((cells)(sum_lanes(totals[part]) + rounder))[0] - 0x4b400000u);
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
        round_group(x, &op->matrices, out);
    }
}

/* The weights, with any offset, that the lower or upper four bits of each byte stand for. */
INLINE cells unpacked(const int encoding, cells packed, const bool upper) {
    if (encoding == INT4) return levels_of(packed, upper);
    const cells bits = (upper ? packed >> 4 : packed) & 0x0f0f0f0f;
    return encoding == UINT4 ? bits : look_up(E2M1_LEVELS, bits);
}

/* The dot products of one part of a group, for a few rows and `vectors` vectors of columns. They are added to `sums`,
 * scaled. */
INLINE void multiply_part(const int encoding, const int length, int part, const int rows, const int vectors,
                          const cell *numbers, const floats *scales, const struct rounded_group *const x[],
                          floats *sums, const char *upcoming) {
    const bool small = encoding != INT8, starts_at_zero = encoding == UINT4 || !weight_offset(encoding);
    const int read = (small ? 1 : 2) * vectors * sizeof(cells);
    ints dots[TILE_ROWS][PANEL / LANES];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) dots[r][v] = (starts_at_zero ? 0 : x[r]->starts[part]) + (ints){0};

    UNROLLED for (int k = 0; k < length / 4; k += 2, numbers += small ? PANEL : 2 * PANEL) {
        /* Each pass fetches as many bytes as it reads, a little at a time. */
        const int first_line = (k / 2 * read + CACHE_LINE - 1) / CACHE_LINE;
        UNROLLED for (int line = 0; line < 8; line++)
            if ((first_line + line) * CACHE_LINE < (k / 2 + 1) * read)
                __builtin_prefetch(upcoming + (first_line + line) * CACHE_LINE, 0, 2);
        octet own[TILE_ROWS];
        UNROLLED for (int r = 0; r < rows; r++) own[r] = octet_at(x[r]->numbers + part * (length / 4) + k);
        UNROLLED for (int v = 0; v < vectors; v++) {
            const cells packed = (cells)load(numbers + v * LANES);
            const cells first = small ? unpacked(encoding, packed, false) : packed;
            const cells second = small ? unpacked(encoding, packed, true) : (cells)load(numbers + PANEL + v * LANES);
            UNROLLED for (int r = 0; r < rows; r++) dots[r][v] = add_dots(small, first, second, own[r], dots[r][v]);
        }
    }

    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            floats *sum = sums + r * (PANEL / LANES) + v;
            floats dot = __builtin_convertvector(dots[r][v], floats), scale = scales[v];
            if (encoding == UINT4) {
                const floats start = __builtin_convertvector(x[r]->starts[part] + (ints){0}, floats);
                dot = multiply_add_exact(zero_point_in(scale), start, dot);
                scale = without_zero_point(scale);
            }
            *sum = multiply_add(dot * scale, splat(x[r]->scale), *sum);
        }
}

/* Scales and unpacked weights take registers too, so these are fewer than in a product of floats. */
INLINE int integer_vectors_at_once(const int rows) {
    if (rows == 1) return smaller(8, PANEL / LANES);
    if (ACCUMULATORS >= 24) return rows <= 3 ? 4 : 2;
    return rows <= 3 ? LANES / 4 : 1;
}

/* Finds the tile's rows, and clears their sums. */
INLINE floats *begin_tile(const int rows, const struct tile *tile, const struct rounded_group *x[]) {
    if (rows > TILE_ROWS) __builtin_unreachable();
    UNROLLED for (int r = 0; r < rows; r++)
        x[r] = (const void *)(tile->x + (tile->x_rows ? tile->x_rows[r] : r) * tile->x_row_bytes);
    floats *sums = (floats *)tile->out;
    _Pragma("GCC unroll 96") for (int i = 0; i < rows * PANEL / LANES; i++) sums[i] = splat(0);
    return sums;
}

/* The tile's depth is in groups, and its `upcoming_lines` are for each group. */
INLINE void multiply_groups(const bool small, const int rows, const struct matrices *m, const struct tile *tile) {
    const int vectors = integer_vectors_at_once(rows), passes = PANEL / LANES / vectors;
    const struct rounded_group *x[TILE_ROWS];
    floats *sums = begin_tile(rows, tile, x);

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
            multiply_part(small ? INT4 : INT8, GROUP, 0, rows, vectors, numbers + column, scales, x, sums + column / LANES, upcoming);
        }
        UNROLLED for (int r = 0; r < rows; r++) x[r]++;
    }
}

/* The same for a checkpoint's own four-bit numbers, of which each `length` share a scale. */
INLINE void multiply_stored(const int encoding, const int length, const int rows, const struct matrices *m,
                            const struct tile *tile) {
    const int vectors = integer_vectors_at_once(rows), passes = PANEL / LANES / vectors, parts = GROUP / length;
    const int pass_bytes = vectors * sizeof(cells);
    const struct rounded_group *x[TILE_ROWS];
    floats *sums = begin_tile(rows, tile, x);

    const cell *numbers = tile->panel, *scale_cells = NULL;
    const char *upcoming = tile->upcoming;
    const int64_t stride = tile->upcoming_lines * CACHE_LINE / passes / parts;
    for (int64_t group = 0, unscaled = 0; group < tile->depth; group++) {
        _Pragma("GCC unroll 1") for (int part = 0; part < parts; part++, unscaled -= length, numbers += length / 8 * PANEL) {
            if (!unscaled) scale_cells = numbers, numbers += PANEL, unscaled = m->block_depth;
            const uint32_t shift = encoding == MXFP4 && !part ? 16 : 0, mask = encoding == MXFP4 ? 0xffff0000 : 0xffffffff;
            _Pragma("GCC unroll 1") for (int pass = 0; pass < passes; pass++, upcoming += stride) {
                const int column = pass * vectors * LANES;
                floats scales[PANEL / LANES];
                UNROLLED for (int v = 0; v < vectors; v++)
                    scales[v] = (floats)((cells)load(scale_cells + column + v * LANES) << shift & mask);
                multiply_part(encoding, length, part, rows, vectors, numbers + column, scales, x, sums + column / LANES, upcoming);
                UNROLLED for (int byte = 0; byte < pass_bytes; byte += CACHE_LINE) /* as much again as the scales take */
                    __builtin_prefetch(upcoming + length / 8 * pass_bytes + byte, 0, 2);
            }
        }
        UNROLLED for (int r = 0; r < rows; r++) x[r]++;
    }
}

/* Each encoding and number of rows is compiled with those as constants, in a function of its own: the compilers take far
 * longer over one large function. */
#define SHAPE(name, n, template, ...) \
    static __attribute__((noinline)) void name##n(const struct matrices *m, const struct tile *tile) { \
        template(__VA_ARGS__, n, m, tile); \
    }
#define SHAPES(name, ...) \
    SHAPE(name, 1, __VA_ARGS__) SHAPE(name, 2, __VA_ARGS__) SHAPE(name, 3, __VA_ARGS__) \
    SHAPE(name, 4, __VA_ARGS__) SHAPE(name, 5, __VA_ARGS__) SHAPE(name, 6, __VA_ARGS__) \
    static void (*const name[])(const struct matrices *, const struct tile *) = {name##1, name##2, name##3, name##4, name##5, name##6};
SHAPES(int8_tiles, multiply_groups, false)
SHAPES(int4_tiles, multiply_groups, true)
SHAPES(uint4_tiles, multiply_stored, UINT4, GROUP)
SHAPES(short_uint4_tiles, multiply_stored, UINT4, 32)
SHAPES(mxfp4_tiles, multiply_stored, MXFP4, 32)
SHAPES(nvfp4_tiles, multiply_stored, NVFP4, 16)
#undef SHAPES
#undef SHAPE

/* Up to TILE_ROWS rows. */
INLINE void multiply_integers(const struct matrices *m, int rows, const struct tile *tile) {
    switch (m->encoding) {
    case INT8: int8_tiles[rows - 1](m, tile); break;
    case INT4: int4_tiles[rows - 1](m, tile); break;
    case UINT4: (m->block_depth == 32 ? short_uint4_tiles : uint4_tiles)[rows - 1](m, tile); break;
    case MXFP4: mxfp4_tiles[rows - 1](m, tile); break;
    case NVFP4: nvfp4_tiles[rows - 1](m, tile); break;
    }
}
