"""Chooses the back end for this machine."""

import logging
from typing import Literal

import torch

from tenure.kernels.interface import Kernels
from tenure.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)

_REMEDY = "Install a C compiler and Python's headers, then install Tenure again."


class KernelsUnavailable(Exception):
    pass


def choose_kernels(wanted: Literal["auto", "native", "reference"], threads: int) -> Kernels:
    if wanted != "reference":
        try:
            from tenure.kernels.cpu.backend import CpuKernels, instruction_sets
        except ImportError as error:
            problem = f"The native kernels were not built ({error})."
            if wanted == "native":
                raise KernelsUnavailable(f"{problem} {_REMEDY}") from error
            log.warning("%s Serving on the reference kernels, which are much slower. %s", problem, _REMEDY)
        else:
            torch.set_num_threads(1)  # torch's idle threads spin, on the cores that the kernels need
            return CpuKernels(instruction_sets()[0], threads)
    torch.set_num_threads(threads)
    return ReferenceKernels()
