"""Functions of a model's settings that give the same bits everywhere, which the system's maths library does not."""

from ctypes import c_float
from decimal import Context, Decimal

_DIGITS = Context(prec=50, traps=[])


def ln(x: float) -> float:
    return float(_DIGITS.ln(Decimal(x)))


def sqrt(x: float) -> float:
    return float(_DIGITS.sqrt(Decimal(x)))


def power(base: float, exponent: float) -> float:
    return float(_DIGITS.power(Decimal(base), Decimal(exponent)))


def exp(x: float) -> float:
    return float(_DIGITS.exp(Decimal(x)))


def float32(x: float) -> float:
    return c_float(x).value
