"""Every tile that real models' layers take, on a slice of each layer.

Small layers choose other tiles, and whole ones are too slow for racecheck. So a few features of a layer
run with the whole layer's tiles, on so few SMs that blocks still get several tiles each.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch

from cute_lowbit.formats.bitnet import bitgemm
from cute_lowbit.gemm.spec import STREAMED_TOKENS
from cute_lowbit.layers.format import PackedWeights
from cute_lowbit.measure.cases import LLAMA_SHAPES, MODEL_SHAPES
from cute_lowbit.ops import hadamard_matrices
from cute_lowbit.runtime.devices import device_for
from cute_lowbit.runtime.plan import Choice
from tests.support import gptq, qtip
from tests.support.machines import GPU, Machine, on, sampled
from tests.support.subjects import OTHERS, subject
from tests.support.tiles import bare, on_tile, products

FP16, BF16 = torch.float16, torch.bfloat16
N, SM_COUNT, MOST_TOKENS = 256, 3, 600
SHAPES = sorted({*bitgemm.SHAPES, *LLAMA_SHAPES, *MODEL_SHAPES, (2304, 4096)}, key=lambda shape: shape[::-1])


def of_subject(k, kind):
    made = subject(kind, n=N, k=k)
    x = made.inputs(MOST_TOKENS)
    return made.layer, x, made.answer(x), made.tolerance


def of_gptq(k, dtype, sym):
    made, x = gptq.checkpoint(N, k, sym=sym, bias=True), torch.randn(MOST_TOKENS, k).to(dtype)
    return made.layer(), x, made.answer(x), torch.finfo(dtype).eps


def of_qtip(k, bits):
    made, x = qtip.problem(N, k, qtip.config(bits=bits)), torch.randn(MOST_TOKENS, k).half()
    return bare(made.layer()), x, x.double() @ made.decoded().T, torch.finfo(FP16).eps


# From K to a layer, inputs, their answers, and a bound on the error over the largest answer.
PRODUCTS = {
    **{kind: partial(of_subject, kind=kind) for kind in ("bitnet", *OTHERS)},
    "gptq": partial(of_gptq, dtype=FP16, sym=True),
    "gptq_zeros": partial(of_gptq, dtype=FP16, sym=False),
    "gptq_bf16": partial(of_gptq, dtype=BF16, sym=True),
    "gptq_bf16_zeros": partial(of_gptq, dtype=BF16, sym=False),
    **{f"qtip{bits}": partial(of_qtip, bits=bits) for bits in (2, 3, 4)},
}


def assert_every_tile_is_right(machine, name, shapes, stride=1):
    tried = set()
    for n, k in shapes:
        layer, x, want, tolerance = PRODUCTS[name](k)
        weights, x = layer.to(machine.device)._packed, machine.put(x)
        with machine.running(sm_count=None):
            choice = Choice(device_for(x, "auto"))
        # QTIP's look-up table grows with N, so its slice keeps the whole layer's.
        whole = {
            key: each.new_empty(len(each) * n // N, *each.shape[1:]) if key == "weights" else each
            for key, each in weights.buffers().items()
        }
        widened = replace(weights.format, n=n)
        weights = weights._replace(format=widened) if "qtip" in name else weights
        untried = set(products(PackedWeights(widened, whole).plans(choice, x.dtype))) - tried
        for recipe in sorted(untried, key=repr)[::stride]:
            tried.add(recipe)
            tile = recipe.arguments[1]
            m = tile.tokens if tile.tokens <= STREAMED_TOKENS else 2 * tile.tokens + 5
            with machine.running(sm_count=SM_COUNT):
                error = (on_tile(weights, x[:m], tile, SM_COUNT).cpu().double() - want[:m]).abs().max()
            assert error <= tolerance * want[:m].abs().max(), f"{tile} of {n}x{k}"
    assert tried


@on(GPU[:1])
@pytest.mark.parametrize("name", PRODUCTS)
def test_every_tile_of_real_layers(machine, name):
    shapes = [shape for shape in SHAPES if "qtip" not in name or all(map(hadamard_matrices.exists, shape))]
    assert_every_tile_is_right(machine, name, shapes)


@pytest.mark.parametrize(("n", "stride"), sampled([(N, 4), (N, 1), (2560, 1)], lambda _, stride: stride > 1))
def test_the_tiles_of_one_layer_in_the_simulator(n, stride):
    assert_every_tile_is_right(Machine("sm_90a", "auto"), "bitnet", [(n, 512)], stride)
