/* Activation functions, all made from the one exponential. */

INLINE floats sigmoid_times(floats x, floats factor) {
    floats small = exp_negative(-magnitude(x));
    return factor * choose(x > 0, splat(1), small) / (1 + small);
}

INLINE floats at_most(floats x, float limit) { return choose(x > limit, splat(limit), x); }

/* x times the normal distribution's function, by formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8. */
INLINE floats erf_gelu(floats x) {
    const float coefficients[] = {-0x1.7401c6p-1f, 0x1.6be1c6p-1f, -0x1.23531cp-3f, 0x1.04f20cp-3f};
    const floats t = 1 / (1 + magnitude(x) * 0x1.da6712p-3f);
    floats series = splat(0x1.0fb844p-1f);
    UNROLLED for (int i = 0; i < 4; i++) series = series * t + coefficients[i];
    const floats tail = series * t * exp_negative(x * x * -0.5f);
    return x * choose(x > 0, 1 - tail, tail);
}

INLINE floats activated(const struct activation *f, floats x) {
    switch (f->function) {
    case SILU: return sigmoid_times(x, x);
    case SIGMOID: return sigmoid_times(x, splat(1));
    case GELU: return sigmoid_times(x * (0x1.988454p0f + 0x1.2444f2p-4f * x * x), x);
    case ERF_GELU: return erf_gelu(x);
    case RELU_SQUARED: return choose(x < 0, splat(0), x * x);
    case CLAMPED_SILU: return x = at_most(x, f->limit), sigmoid_times(x * (float)f->slope, x);
    case SOFT_CAP: {
        const floats small = exp_negative(magnitude(x) / (float)f->limit * -2);
        const floats size = (1 - small) / (1 + small) * (float)f->limit;
        return choose(x < 0, -size, size);
    }
    default: return x;
    }
}

/* Of a gate's sums and an up matrix's. */
INLINE floats gated(const struct activation *f, floats gate, floats up) {
    if (f->function == CLAMPED_SILU) up = 1 - at_most(-at_most(up, f->limit), f->limit);
    return activated(f, gate) * up;
}

/* ln(1 + e^x). */
INLINE float softplus(float x) { return (x > 0 ? x : 0) + logarithm(1. + exp_negative(splat(-fabsf(x)))[0]); }

/* Writes the `count` numbers from `index` of an operation's output, or as many as a vector has. */
INLINE void write_out(const struct op *op, bool paired, void *out, int64_t index, floats x, int64_t count) {
    store_operand(paired && op->narrow, out, index, op->add ? x + load_some((float *)out + index, count) : x, count);
}

static void activate(const struct op *op, bool paired, int64_t row) {
    const float *x = row_of(&op->x, row), *times = op->second.data ? row_of(&op->second, row) : NULL;
    for (int64_t i = 0; i < op->out.width; i += LANES) {
        floats value = activated(&op->activation, op->x.width == 1 ? splat(x[0]) : load(x + i));
        if (times) value *= load(times + i);
        write_out(op, paired, row_of(&op->out, row), i, value * (float)op->scale, op->out.width - i);
    }
}
