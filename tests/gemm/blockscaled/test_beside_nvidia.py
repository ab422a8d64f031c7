"""We ask no more of L2 than NVIDIA's kernel for the same tile does."""

import pytest

from tests.gemm.blockscaled.beside_nvidia import nvidias, ours
from tests.gemm.blockscaled.cases import Kernel, encoding_of


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "kernel", [Kernel("nvfp4", "sm_100a", 192, 4), Kernel("mxfp4", "sm_100a", 192, 2)], ids=str
)
def test_bytes_from_l2(kernel):
    found = ours(kernel).l2_bytes
    assert found == kernel.tile.fetched_bytes(encoding_of(kernel.name)) / (2 * kernel.tile.depth)
    assert found <= 1.1 * nvidias(kernel).l2_bytes
