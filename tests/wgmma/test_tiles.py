"""Tiles at the shapes that strain them. Each format's own tests add the rest."""

import numpy as np
import pytest
import torch

from cute_lowbit.runtime import wgmma_tiles
from tests.support import grouped
from tests.support.compare import assert_same_bits
from tests.support.forced import forcing
from tests.support.machines import WGMMA, on
from tests.support.subjects import subject

K = 1536


def forcing_shape(tokens, warpgroups, split):
    return forcing(
        lambda device, encoding: wgmma_tiles.fitted(device, encoding, tokens, 1, warpgroups, split)
    )


@on(WGMMA)
@pytest.mark.parametrize("kind", ["bitnet", "gptq", "qtip"])
@pytest.mark.parametrize(
    "shape",
    [(64, 2, 1), (96, 1, 2), (64, 1, 3), (96, 2, 3)],
    ids=["persistent", "even-shares", "an-empty-share", "three-shares"],
)
def test_fewer_tokens_than_a_tile_and_a_few_more(machine, kind, shape):
    made = subject(kind, machine.device, machine.backend, n=192, k=K)
    for m in (5, shape[0] - 23, shape[0] + 5):
        x = made.inputs(m)
        with forcing_shape(*shape), machine.running(sm_count=1):
            made.check(made.layer(x), x)


@on(WGMMA)
def test_parts_of_k_are_added_in_one_order_for_every_token(machine):
    """The first and last parts cancel, so any other order would keep more of the middle one."""
    third = grouped.checkpoint(64, K // 3)
    whole = third._replace(
        codes=np.tile(third.codes, (3, 1)),
        zeros=np.tile(third.zeros, (3, 1)),
        scales=third.scales.repeat(3, 1),
        g_idx=torch.arange(K).int() // 128,
    )
    large, small = 1000 * torch.randn(K // 3), torch.randn(K // 3) / 100
    x = machine.put(torch.cat([large, small, -large]).half().repeat(101, 1))
    with forcing_shape(96, 1, 3), machine.running():
        y = whole.layer(machine.backend).to(machine.device)(x)
    assert y.any()
    assert_same_bits(y, y[:1].expand_as(y))
