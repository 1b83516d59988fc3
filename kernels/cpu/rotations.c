/* The table of rope's cosines and sines. The system's `cos` and `sin` differ in their last bit from one to the next. */
#include "scalar.h"

/* Taylor's series, from its last term back: of cos r if `last` is odd, and of sin r / r if it is even. */
static double series(double r, int last) {
    double sum = 1;
    for (int k = last; k > 0; k -= 2) sum = 1 - r * r / (k * (k + 1)) * sum;
    return sum;
}

void fill_rotations(const float *frequencies, int64_t pairs, int64_t positions, double magnitude, float *out) {
    const double rounder = 0x1.8p52; /* adding it and taking it away leaves the nearest integer */
    for (int64_t position = 0; position < positions; position++, out += 2 * pairs)
        for (int64_t i = 0; i < pairs; i++) {
            const double angle = (float)((double)position * frequencies[i]); /* float32, as it was in training */
            const double quarters = angle * 0x1.45f306dc9c883p-1 + rounder - rounder;
            /* A quarter turn is taken away in two parts. The first is short, so that its product is exact. */
            const double rest = angle - quarters * 0x1.921fb6p0 + quarters * 0x1.777a5cf72cecep-25;
            const double cos = series(rest, 11), sin = rest * series(rest, 12);
            const double turned[] = {cos, -sin, -cos, sin};
            out[i] = turned[(int64_t)quarters & 3] * magnitude;
            out[pairs + i] = turned[((int64_t)quarters + 3) & 3] * magnitude;
        }
}
