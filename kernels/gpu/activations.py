"""The activation functions of `Activation`. A NaN stays a NaN in each."""

import triton
import triton.language as tl


@triton.jit
def clamped(x, least, most):
    return tl.where(x < least, least, tl.where(x > most, most, x))


@triton.jit
def activated(x, FUNCTION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr):
    if FUNCTION == "silu":
        x = x * tl.sigmoid(x)
    elif FUNCTION == "sigmoid":
        x = tl.sigmoid(x)
    elif FUNCTION == "gelu":
        x = x * tl.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))  # (1 + tanh(y)) / 2 is sigmoid(2y)
    elif FUNCTION == "erf_gelu":
        x = x * (0.5 + 0.5 * tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "relu_squared":
        x = tl.where(x < 0, 0.0, x * x)
    elif FUNCTION == "clamped_silu":
        x = tl.where(x > LIMIT, LIMIT, x)
        x = x * tl.sigmoid(x * SLOPE)
    elif FUNCTION == "soft_cap":
        small = tl.exp(tl.abs(x) / LIMIT * -2)
        size = (1 - small) / (1 + small) * LIMIT
        x = tl.where(x < 0, -size, size)
    else:
        tl.static_assert(FUNCTION == "identity", "The Triton kernels do not have this activation.")
    return x


@triton.jit
def gated(gate, up, FUNCTION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr):
    if FUNCTION == "clamped_silu":
        up = clamped(up, -LIMIT, LIMIT) + 1
    return activated(gate, FUNCTION, LIMIT, SLOPE) * up
