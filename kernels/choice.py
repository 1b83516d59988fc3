"""Chooses the back end for this machine."""

import logging
from typing import Literal

import torch

from tenure.kernels.bounds import Unsupported
from tenure.kernels.cpu.extension import IS_BUILT, PROBLEM, REMEDY
from tenure.kernels.cpu.instruction_sets import in_words, runnable
from tenure.kernels.interface import Kernels
from tenure.kernels.known_answer import require_known_answer
from tenure.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)


def choose_kernels(
    device: Literal["auto", "cpu", "cuda"],
    wanted: Literal["auto", "native", "reference", "triton"],
    threads: int,
    instruction_set: str | None = None,
) -> Kernels:
    """Naming an instruction set chooses the native kernels."""
    if instruction_set:
        if device == "cuda" or wanted in ("reference", "triton"):
            other = "--device cuda" if device == "cuda" else f"--kernels {wanted}"
            raise Unsupported(
                f"--instruction-set is only for the native kernels on the CPU, so it cannot go with {other}. "
                f"Leave one of them out. {in_words()}."
            )
        wanted = "native"
    if wanted in ("native", "reference") and device == "cuda":
        raise Unsupported(f"--device is cuda, but --kernels {wanted} run only on the CPU. Leave one of them out.")
    if wanted == "triton" or device == "cuda":
        return _triton(device)
    if (device, wanted) == ("auto", "auto") and torch.cuda.is_available():
        try:
            return _triton(device)
        except Unsupported as error:
            log.warning("Serving on the CPU. %s", error)
    if wanted != "reference" and IS_BUILT:
        from tenure.kernels.cpu.backend import CpuKernels

        torch.set_num_threads(1)  # torch's idle threads spin, on the cores that the kernels need
        kernels = CpuKernels(instruction_set or runnable()[0], threads)
        require_known_answer(kernels)
        return kernels
    if wanted == "native":
        raise Unsupported(f"{PROBLEM} {REMEDY}")
    if wanted == "auto":
        log.warning("%s Serving on the reference kernels, which are much slower. %s", PROBLEM, REMEDY)
    torch.set_num_threads(threads)
    return ReferenceKernels()


def _triton(device: str) -> Kernels:
    if device == "cuda" and not torch.cuda.is_available():
        cause = (
            "sees no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "has no CUDA in it"
        )
        raise Unsupported(f"--device is cuda, but torch {torch.__version__} {cause}. --device cpu needs no GPU.")
    try:
        import triton

        from tenure.kernels.gpu.arithmetic import INTERPRETED
        from tenure.kernels.gpu.backend import GpuKernels
    except ImportError as error:
        raise Unsupported(f"Triton cannot be imported ({error}). It comes with torch's CUDA builds.") from error
    if not IS_BUILT:
        raise Unsupported(f"A GPU's weights are prepared by the native kernels, which were not built. {REMEDY}")
    if INTERPRETED:
        return GpuKernels(torch.device("cpu"))
    if device == "cpu" or not torch.cuda.is_available():
        raise Unsupported("--kernels is triton, which needs a GPU, or TRITON_INTERPRET=1 to run very slowly without.")
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        raise Unsupported(f"The GPU is a {torch.cuda.get_device_name()}. The kernels need NVIDIA's Ampere or later.")
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # it builds a small C module, which can fail in many ways
        raise Unsupported(f"Triton cannot start ({error}). It needs a C compiler and Python's headers.") from error
    return GpuKernels(torch.device("cuda"))
