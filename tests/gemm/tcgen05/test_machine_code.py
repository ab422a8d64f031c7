"""Speed can't be timed without the GPU, but what would rule it out can be counted."""

import pytest

from tests.gemm.tcgen05.cases import BITNET, FORMATS, GPTQ
from tests.gemm.tcgen05.machine_code import figures

# docs/blackwell.md derives these budgets.
BYTES_IN_FLIGHT = 26 * 1100


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_no_tile_spills(form):
    assert [figures(form.encoding, tile, form.target).spilled_bytes for tile in form.tiles()] == [0] * 4


def test_int8_also_compiles_for_sm_110a():
    assert figures(BITNET.encoding, BITNET.tiles()[0], "sm_110a").spilled_bytes == 0


@pytest.mark.parametrize(("form", "budget"), [(BITNET, 1.25), (GPTQ, 2.6)], ids=str)
def test_decoding_keeps_up_with_memory(form, budget):
    found = figures(form.encoding, form.tiles()[0], form.target)
    assert 0 < found.bit_operations <= budget / 2
    assert found.decode < found.whole <= budget


@pytest.mark.parametrize("form", [BITNET, GPTQ], ids=str)
def test_tiles_for_few_tokens_keep_memory_busy(form):
    for tile in form.tiles()[:2]:
        assert (tile.stages - 1) * tile.weight_bytes(form.encoding) >= BYTES_IN_FLIGHT
