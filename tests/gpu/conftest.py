"""These tests run on the GPU if there is one, and otherwise in Triton's interpreter."""

import dataclasses

import pytest
import torch

from tests.support.devices import triton_kernels


@pytest.fixture(scope="session")
def kernels():
    chosen = triton_kernels()
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            spare_the_interpreter_idle_work(patch)
        yield chosen


def spare_the_interpreter_idle_work(patch):
    """Neither change alters a result, and together they save a third of the interpreter's time."""
    from triton import language
    from triton.runtime import interpreter

    # It repeats each integer operation in 64 bits, for an assertion that it makes only when debugging.
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))

    # It swaps its own functions into `language` at each launch, and searches for more at each call within the launch.
    swap, modules = interpreter._patch_lang, set()

    def swap_once_for_each_module(function):
        if language.core.is_builtin(language.load):
            modules.clear()
        if function.__module__ in modules:
            return None
        modules.add(function.__module__)
        return swap(function)

    patch.setattr(interpreter, "_patch_lang", swap_once_for_each_module)
