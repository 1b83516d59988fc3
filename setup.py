"""Builds the native CPU kernels. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("src/tenure/kernels/cpu")

setup(
    ext_modules=[
        Extension(
            "tenure.kernels.cpu._native",
            sources=sorted(map(str, SOURCES.glob("*.c"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            # A compiler left free to fuse or reorder arithmetic would do it differently in each
            # tile shape, and a row's result would depend on the size of its batch.
            extra_compile_args=["-std=gnu11", "-O3", "-fno-fast-math", "-ffp-contract=off", "-pthread"],
            extra_link_args=["-pthread"],
            libraries=["m"],
            py_limited_api=True,
            optional=True,  # without a compiler, the reference kernels serve
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
