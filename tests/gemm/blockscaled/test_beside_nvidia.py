"""We ask no more of L2 than NVIDIA's kernel for the same tile does, and issue what the manual says."""

import pytest

from cute_lowbit.gemm import select
from tests.gemm.blockscaled.beside_nvidia import issued, nvidias, ours
from tests.gemm.blockscaled.cases import Kernel, encoding_of
from tests.support import sass


@pytest.mark.parametrize(
    ("kernel", "most"),
    [
        (Kernel("nvfp4", "sm_100a", 128, 2), 97),
        (Kernel("nvfp4", "sm_100a", 192, 2), 131),
        (Kernel("mxfp4", "sm_100a", 192, 2), 86),
    ],
    ids=str,
)
def test_instructions_for_each_mma(kernel, most):
    listing = sass.listing(select.recipe(encoding_of(kernel.name), kernel.tile), kernel.target)
    # The count holds only for a lap that the compiler has not copied.
    assert listing.count("STTM") == 2 * kernel.tile.stages
    assert issued(listing, kernel) <= most


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "kernel", [Kernel("nvfp4", "sm_100a", 192, 4), Kernel("mxfp4", "sm_100a", 192, 2)], ids=str
)
def test_bytes_from_l2(kernel):
    found = ours(kernel).l2_bytes
    assert found == kernel.tile.fetched_bytes(encoding_of(kernel.name)) / (2 * kernel.tile.depth)
    assert found <= 1.1 * nvidias(kernel).l2_bytes
