"""The instruction sets that the native kernels can use on this processor. Importing this does not import torch."""

from tenure.kernels.cpu.extension import IS_BUILT, native


def runnable() -> list[str]:
    """The fastest comes first. There are none if the native kernels were not built."""
    return native.instruction_sets() if IS_BUILT else []


def in_words() -> str:
    return f"This processor can run {', '.join(runnable()) or 'none, because the native kernels were not built'}"
