"""Tiles at the shapes that strain them. Each format's own tests add the rest."""

import itertools

import numpy as np
import pytest
import torch

from cute_lowbit.gemm.spec import GemmSpec
from cute_lowbit.gemm.wgmma.mainloop import Wgmma, fitted
from cute_lowbit.runtime.devices import Device, device_for
from tests.support import gptq
from tests.support.compare import assert_same_bits
from tests.support.machines import WGMMA, on, sampled
from tests.support.subjects import FORMATS, subject
from tests.support.tiles import encoding_of, on_tile

K = 1536


def on_shape(layer, x, tokens, warpgroups, split_k):
    device = device_for(x, "auto")
    tile = fitted(device, encoding_of(layer._packed, device, x.dtype), tokens, 1, warpgroups, split_k)
    return on_tile(layer._packed, x, tile)


SHAPES = {
    "persistent": (64, 2, 1),
    "even-shares": (96, 1, 2),
    "an-empty-share": (64, 1, 3),
    "three-shares": (96, 2, 3),
}
_SAMPLE = {"persistent": "nvfp4", "even-shares": "gptq", "an-empty-share": "bitnet", "three-shares": "gptq"}


@on(WGMMA)
@pytest.mark.parametrize(
    ("kind", "name"), sampled(itertools.product(FORMATS, SHAPES), lambda kind, name: kind == _SAMPLE[name])
)
def test_fewer_tokens_than_a_tile_and_a_few_more(machine, kind, name):
    shape = SHAPES[name]
    made = subject(kind, machine.device, machine.backend, n=192, k=K)
    for m in (5, shape[0] - 23, shape[0] + 5):
        x = made.inputs(m)
        with machine.running(sm_count=1):
            made.check(on_shape(made.layer, x, *shape), x)


@on(WGMMA)
def test_parts_of_k_are_added_in_one_order_for_every_token(machine):
    """The first and last parts cancel, so any other order would keep more of the middle one."""
    third = gptq.checkpoint(64, K // 3)
    whole = third._replace(
        codes=np.tile(third.codes, (3, 1)),
        zeros=np.tile(third.zeros, (3, 1)),
        scales=third.scales.repeat(3, 1),
        g_idx=torch.arange(K).int() // 128,
    )
    large, small = 1000 * torch.randn(K // 3), torch.randn(K // 3) / 100
    x = machine.put(torch.cat([large, small, -large]).half().repeat(101, 1))
    with machine.running():
        y = on_shape(whole.layer(machine.backend).to(machine.device), x, 96, 1, 3)
    assert y.any()
    assert_same_bits(y, y[:1].expand_as(y))


@pytest.mark.parametrize(("kind", "row_tiles"), [("qtip", {1}), ("nvfp4", {1, 2})])
def test_a_decoder_with_a_table_gets_one_row_tile(kind, row_tiles):
    made, h100 = subject(kind), Device("sm_90a", 132)
    spec = GemmSpec(encoding_of(made.layer._packed, h100, made.dtype), 4096, 4096)
    assert {tile.row_tiles for tile in Wgmma().candidates(h100, spec)} == row_tiles
