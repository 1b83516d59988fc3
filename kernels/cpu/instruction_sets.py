"""The instruction sets that the native kernels can use on this processor. Importing this does not import torch."""


def runnable() -> list[str]:
    """The fastest comes first. There are none if the native kernels were not built."""
    try:
        from tenure.kernels.cpu._native import instruction_sets
    except ImportError:
        return []
    return instruction_sets()


def in_words() -> str:
    return f"This processor can run {', '.join(runnable()) or 'none, because the native kernels were not built'}"
