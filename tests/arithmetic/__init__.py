"""Holds the kernels to docs/arithmetic.md, by golden vectors and by a plain implementation of that page."""
