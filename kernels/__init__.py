"""Numerical kernels: one small interface, and the back ends behind it."""
