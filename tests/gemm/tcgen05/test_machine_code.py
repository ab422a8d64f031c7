"""Speed can't be timed without the GPU, but what would rule it out can be counted."""

import pytest

from cute_lowbit.gemm import select
from cute_lowbit.gemm.tcgen05.mainloop import l2_demand
from tests.gemm.tcgen05.cases import BITNET, FORMATS, GPTQ, WIDE_BITNET
from tests.gemm.tcgen05.machine_code import figures
from tests.support import sass

# docs/blackwell-counts.md derives these budgets.
BYTES_IN_FLIGHT = 26 * 1100
[NVFP4] = [form for form in FORMATS if form.name == "nvfp4"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_no_tile_spills(form):
    tiles = [
        *form.tiles(),
        *(form.tile(tokens, abreast=blocks) for tokens in (128, 192) for blocks in (2, 4)),
    ]
    if form is WIDE_BITNET:
        tiles += [form.tile(192, abreast=blocks, k=2**16) for blocks in (1, 2)]
    assert [
        tile
        for tile in tiles
        if sass.registers_and_spills(select.recipe(form.encoding, tile), form.target)[1]
    ] == []


def test_int8_also_compiles_for_sm_110a():
    assert figures(BITNET.encoding, BITNET.tiles()[0], "sm_110a").spilled_bytes == 0


@pytest.mark.parametrize(("form", "budget"), [(BITNET, 1.25), (GPTQ, 2.6), (NVFP4, 2.6)], ids=str)
def test_decoding_keeps_up_with_memory(form, budget):
    found = figures(form.encoding, form.tiles()[0], form.target)
    assert 0 < found.bit_operations <= budget / 2
    assert found.decode < found.whole <= budget


@pytest.mark.parametrize("form", [BITNET, GPTQ], ids=str)
def test_tiles_for_few_tokens_keep_memory_busy(form):
    for tile in form.tiles()[:2]:
        assert (tile.stages - 1) * tile.weight_bytes(form.encoding) >= BYTES_IN_FLIGHT


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", [BITNET, GPTQ], ids=str)
@pytest.mark.parametrize(("tokens", "abreast"), [(192, 2), (128, 4)])
def test_pairs_fetch_what_the_model_says_and_no_more_than_nvidia(form, tokens, abreast):
    from tests.gemm.tcgen05.beside_nvidia import ours, theirs

    fetched, tile = ours(form, tokens, abreast).l2_bytes, form.tile(tokens, abreast=abreast)
    assert fetched / (tokens / 2) == pytest.approx(l2_demand(tile, form.encoding))
    # Their int4 has no zero points.
    assert fetched <= min(45 * tokens / 2, 1.01 * theirs(form, tokens, abreast).l2_bytes)
