"""Builds the native CPU kernels. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("src/tenure/kernels/cpu")
# A compiler left free to fuse or reorder arithmetic would not give the bits of docs/arithmetic.md. The last flag makes
# a square root one instruction, so that nothing is asked of the system's maths library.
EXACT = ["-fno-fast-math", "-ffp-contract=off", "-fno-math-errno"]

setup(
    ext_modules=[
        Extension(
            "tenure.kernels.cpu._native",
            sources=sorted(map(str, SOURCES.glob("*.c"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=["-std=gnu11", "-O3", *EXACT, "-pthread"],
            extra_link_args=["-pthread"],
            libraries=["m"],
            py_limited_api=True,
            optional=True,  # without a compiler, the reference kernels serve
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
