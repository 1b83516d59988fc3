"""These tests run on the GPU if there is one, and otherwise in Triton's interpreter."""

import pytest

from tests.support.devices import triton_kernels


@pytest.fixture(scope="session")
def kernels():
    return triton_kernels()
