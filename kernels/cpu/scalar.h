/* The parts of docs/arithmetic.md that run at load, or on a few numbers. One plain version serves every processor. */
#pragma once

#include "program.h"

/* Weights (rounding.c). Where there is `paired`, it says that they are bfloat16 and not float32. */

/* `out = values * factors`, or the values alone if there are no factors. */
void round_weights(const float *values, const float *factors, int64_t count, bool paired, void *out);
/* In place, gives numbers that are stored as bfloat16 the range that the arithmetic allows. */
void limit_weights(uint16_t *weights, int64_t count);

struct weight_rows {
    const void *weights;
    int64_t count, depth;
    bool paired;
};

/* Adds each weight's square, in fixed point, to the sum for its depth. */
void add_squares(const struct weight_rows *rows, int64_t *squares);
/* `spread` may be NULL. */
void find_balance(const int64_t *squares, const float *spread, int64_t depth, float *balance);
/* Gives each row its numbers and scales, in whole groups, and multiplies its entry of `spread` by its own spread. */
void quantise(const struct weight_rows *rows, const float *balance, int encoding, int8_t *numbers, uint16_t *scales,
              float *spread);

/* Rope (rotations.c). `out` is [positions][cos, sin][pairs]. */
void fill_rotations(const float *frequencies, int64_t pairs, int64_t positions, double magnitude, float *out);

/* Logits processors (penalties.c) */

struct penalties {
    double repetition, frequency, presence;
    const int64_t *seen, *counts; /* tokens, and how often the output has each */
    int64_t seen_count;
    const int64_t *biased;
    const double *biases;
    int64_t biased_count;
};

/* Returns false if a token is not among the logits. */
bool penalise(const struct penalties *penalties, float *logits, int64_t count);
