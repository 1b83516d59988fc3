"""The Triton back end. Triton decides whether to interpret when it is first imported, so import this before it."""

import dataclasses
import functools
import os

import pytest
import torch

from tenure.kernels.choice import choose_kernels

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def triton_kernels():
    if not os.environ.get("CI"):
        pytest.importorskip("triton")
    if not torch.cuda.is_available():
        spare_the_interpreter_idle_work()
    return choose_kernels("auto", "triton", 1)


@functools.cache
def spare_the_interpreter_idle_work():
    """Neither change alters a result, and together they save a third of the interpreter's time."""
    from triton import language
    from triton.runtime import interpreter

    # It repeats each integer operation in 64 bits, for an assertion that it makes only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It swaps its own functions into `language` at each launch, and searches for more at each call within the launch.
    swap, modules = interpreter._patch_lang, set()

    def swap_once_for_each_module(function):
        if language.core.is_builtin(language.load):
            modules.clear()
        if function.__module__ in modules:
            return None
        modules.add(function.__module__)
        return swap(function)

    interpreter._patch_lang = swap_once_for_each_module
