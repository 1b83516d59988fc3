"""The Triton back end. Triton decides whether to interpret when it is first imported, so import this before it."""

import os

import pytest
import torch

from tenure.kernels.choice import choose_kernels

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def triton_kernels():
    if not os.environ.get("CI"):
        pytest.importorskip("triton")
    return choose_kernels("auto", "triton", 1)
