"""Every tile that real models' layers take, on a slice of each layer.

Small layers choose other tiles, and whole ones are too slow for racecheck. So a few features of a layer
run with the whole layer's tiles, on so few SMs that blocks still get several tiles each.
"""

import copy
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch

from cute_lowbit.formats import hadamard, qtip_units
from cute_lowbit.kernels.geometry import STREAMED_TOKENS
from cute_lowbit.measure.cases import LLAMA_SHAPES, MODEL_SHAPES
from cute_lowbit.runtime import devices, gemm, original, tiles
from tests.support import grouped, trellis
from tests.support.forced import forcing
from tests.support.machines import GPU, Machine, on
from tests.support.subjects import subject

FP16, BF16 = torch.float16, torch.bfloat16
N, SM_COUNT, MOST_TOKENS = 256, 3, 600
SHAPES = sorted({*original.SHAPES, *LLAMA_SHAPES, *MODEL_SHAPES, (2304, 4096)}, key=lambda shape: shape[::-1])


def bitnet(k):
    made = subject("bitnet", n=N, k=k)
    x = made.inputs(MOST_TOKENS)
    return made.layer, "forward", x, made.answer(x), 0


def gptq(k, dtype, sym):
    made, x = grouped.checkpoint(N, k, sym=sym, bias=True), torch.randn(MOST_TOKENS, k).to(dtype)
    return made.layer(), "forward", x, made.answer(x), torch.finfo(dtype).eps


def qtip(k, bits):
    made, x = trellis.problem(N, k, trellis.config(bits=bits)), torch.randn(MOST_TOKENS, k).half()
    return made.layer(), "_product", x, x.double() @ made.decoded().T, torch.finfo(FP16).eps


# From K to a layer, its method, inputs, their answers, and a bound on the error over the largest answer.
PRODUCTS = {
    "bitnet": bitnet,
    "gptq": partial(gptq, dtype=FP16, sym=True),
    "gptq_zeros": partial(gptq, dtype=FP16, sym=False),
    "gptq_bf16": partial(gptq, dtype=BF16, sym=True),
    "gptq_bf16_zeros": partial(gptq, dtype=BF16, sym=False),
    **{f"qtip{bits}": partial(qtip, bits=bits) for bits in (2, 3, 4)},
}


@contextmanager
def encoded_for(n):
    """QTIP's look-up table grows with the layer."""
    encoding = qtip_units.encoding
    with mock.patch.object(qtip_units, "encoding", lambda code, _, *rest: encoding(code, n, *rest)):
        yield


@contextmanager
def on_few_sms(machine):
    gpu = devices.gpu
    fewer = mock.patch.object(devices, "gpu", lambda ordinal: gpu(ordinal)._replace(sm_count=SM_COUNT))
    with fewer, machine.running(sm_count=SM_COUNT):
        yield


def menu(machine, call, n, k):
    """The tiles of a layer of `n` features that is otherwise like the one behind `call`, by recipe."""
    with mock.patch.object(gemm, "multiply") as multiply, machine.running():
        call()
    device, backend, encoding = multiply.call_args.args[:3]
    return {tiles.recipe(encoding, tile): tile for tile in tiles.menu(device, backend, encoding, n, k)}


def assert_every_tile_is_right(machine, name, shapes):
    tried = set()
    for n, k in shapes:
        layer, method, x, want, tolerance = PRODUCTS[name](k)
        layer, x = layer.to(machine.device), machine.put(x)

        def product(m, layer=layer, method=method, x=x):
            # A copy, since a layer would repeat its earlier launches.
            return getattr(copy.deepcopy(layer), method)(x[:m])

        with encoded_for(n):
            for recipe, tile in menu(machine, partial(product, 1), n, k).items():
                if recipe in tried:
                    continue
                tried.add(recipe)
                m = tile.tokens if tile.tokens <= STREAMED_TOKENS else 2 * tile.tokens + 5
                with forcing(lambda *_, tile=tile: tile), on_few_sms(machine):
                    error = (product(m).cpu().double() - want[:m]).abs().max()
                assert error <= tolerance * want[:m].abs().max(), f"{tile} of {n}x{k}"
    assert tried


@on(GPU[:1])
@pytest.mark.parametrize("name", PRODUCTS)
def test_every_tile_of_real_layers(machine, name):
    shapes = [shape for shape in SHAPES if "qtip" not in name or all(map(hadamard.exists, shape))]
    assert_every_tile_is_right(machine, name, shapes)


def test_every_tile_of_one_layer_in_the_simulator():
    assert_every_tile_is_right(Machine("sm_90a", "auto"), "bitnet", [(2560, 512)])
