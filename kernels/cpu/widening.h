/* A checkpoint's quantised weights stay as small as they are stored. A product turns a slice of a panel at a time into
 * the program's dtype, in the cache, and then multiplies as it does any other. */

enum { SLICE = 64 }; /* numbers of depth */

/* The low byte of each lane, as e4m3. No step makes a subnormal float, which some processors are slow at. */
INLINE floats from_e4m3(cells bytes) {
    const cells magnitude = bytes & 0x7f;
    const floats normal = (floats)((magnitude << 20) + (120 << 23));
    const floats value = choose((ints)magnitude < 8, normal + normal - 0x1p-6f, normal);
    return (floats)((cells)value | (bytes & 0x80) << 24);
}

/* The low four bits of each lane, as e2m1. */
INLINE floats from_e2m1(cells codes) {
    const cells magnitude = codes & 7;
    const floats normal = (floats)((magnitude << 22) + (126 << 23));
    const floats value = choose((ints)magnitude < 2, normal + normal - 1, normal);
    return (floats)((cells)value | (codes & 8) << 28);
}

INLINE int numbers_in_cell(int64_t encoding) { return encoding >= INT4 ? 8 : 4; }
INLINE floats zero_point_in(floats scales) { return __builtin_convertvector((ints)scales & 255, floats); }
INLINE floats without_zero_point(floats scales) { return (floats)((cells)scales & 0xffffff00); }

/* Number `k` of the depth, from the cell that holds it, times its scale. */
INLINE floats decoded(const int encoding, cells packed, int64_t k, floats scales) {
    const int bits = 32 / numbers_in_cell(encoding), lowest = k % 4 * 8 + (bits == 4 ? k & 4 : 0);
    if (encoding == E4M3) return from_e4m3(packed >> lowest) * scales;
    if (encoding == MXFP4) return from_e2m1(packed >> lowest) * scales;
    if (encoding == INT4 || encoding == INT8)
        return __builtin_convertvector((ints)(packed << (32 - bits - lowest)) >> (32 - bits), floats) * scales;
    const floats number = __builtin_convertvector((ints)(packed >> lowest & ((1u << bits) - 1)), floats);
    return (number - zero_point_in(scales)) * without_zero_point(scales);
}

/* Where each column of a panel has its scales. */
INLINE void locate_scales(const struct matrices *m, int64_t matrix, int64_t panel, const float *scales[PANEL]) {
    const int64_t outputs = m->gated ? PANEL / 2 : PANEL, blocks = divide_up(m->columns, m->block_columns);
    for (int64_t c = 0; c < PANEL; c++) {
        const int64_t block = smaller(panel * outputs + c % outputs, m->columns - 1) / m->block_columns;
        const int64_t row = (c / outputs * m->count + matrix) * blocks + block;
        scales[c] = m->scales + row * divide_up(m->depth, m->block_depth);
    }
}

/* Depths `start` to `end` of a panel. */
INLINE void widen_as(const int encoding, const bool paired, const cell *panel, const float *const scales[PANEL],
                     int64_t block_depth, int64_t start, int64_t end, cell *out) {
    const int in_cell = numbers_in_cell(encoding);
    float scale[PANEL];
    for (int64_t k = start, next_block = start; k < end; k += in_cell, out += in_cell / (paired ? 2 : 1) * PANEL) {
        if (k == next_block) {
            const int64_t block = k / block_depth;
            for (int c = 0; c < PANEL; c++) scale[c] = scales[c][block];
            next_block = (block + 1) * block_depth;
        }
        for (int c = 0; c < PANEL; c += LANES) {
            const cell *from = panel + k / in_cell * PANEL + c;
            __builtin_prefetch(from + SLICE / in_cell * PANEL);
            floats numbers[8];
            UNROLLED for (int i = 0; i < in_cell; i++) numbers[i] = decoded(encoding, (cells)load(from), i, load(scale + c));
            if (paired)
                UNROLLED for (int i = 0; i < in_cell / 2; i++)
                    store(out + i * PANEL + c, (floats)narrow_pairs(numbers[2 * i], numbers[2 * i + 1]));
            else
                UNROLLED for (int i = 0; i < in_cell; i++) store(out + i * PANEL + c, numbers[i]);
        }
    }
}

static __attribute__((noinline)) void widen_slice(const struct matrices *m, bool paired, const cell *panel,
                                                  const float *const scales[PANEL], int64_t start, int64_t end, cell *out) {
#define AS(encoding) case encoding: paired ? widen_as(encoding, true, panel, scales, m->block_depth, start, end, out) \
                                           : widen_as(encoding, false, panel, scales, m->block_depth, start, end, out); break
    switch (m->encoding) { AS(E4M3); AS(INT8); AS(UINT8); AS(INT4); AS(UINT4); case NVFP4: AS(MXFP4); }
#undef AS
}
