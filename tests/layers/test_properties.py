"""Cutting, joining and storing change no weight, for any registered format and any shape that it takes."""

import io
import random

import pytest
import torch

from cute_lowbit.formats import registry
from cute_lowbit.layers.sharding import join
from tests.checkpoints.made import error
from tests.support.compare import assert_same_bits

every_sample = pytest.mark.parametrize("sample", registry.samples())


def random_layers(sample, count):
    """Each with a bias. Sizes come in coarser steps where the format refuses finer ones."""
    choose = random.Random(sample)
    while count:
        steps = (choose.choice((least, 32, 64, 128)) for least in (16, 8)) if count % 4 else (256, 256)
        n, k = (step * choose.randint(1, 3) for step in steps)
        try:
            plain = registry.random_layer(sample, n, k)
        except ValueError:
            continue
        arguments = plain.state_dict() | plain._format.keywords() | {"bias": torch.randn(n)}
        yield plain._holding(plain._FORMAT.pack(**arguments)), choose
        count -= 1


def assert_same_weights(got, want):
    """Trellis layers' dense weights are themselves products, whose sums have no fixed order."""
    torch.testing.assert_close(got, want, rtol=0, atol=1e-6 * want.abs().max().item())


@every_sample
def test_shards_add_up_or_are_refused(sample):
    served = set()
    for layer, choose in random_layers(sample, 8):
        for kind, dim in (("column", 0), ("row", 1)):
            size = choose.choice((1, 2, 3, 4)) if layer.in_features % 256 else 2
            try:
                parts = [layer.shard(kind, rank, size) for rank in range(size)]
            except ValueError:
                continue
            assert_same_weights(torch.cat([part.dequantize() for part in parts], dim), layer.dequantize())
            biases = [part(torch.zeros(1, part.in_features)) for part in parts]
            assert_same_weights(sum(biases) if dim else torch.cat(biases, 1), layer.bias[None] + 0)
            if kind == "column":
                x = torch.randn(2, layer.in_features)
                for got in (torch.cat([part(x) for part in parts], 1), (join(parts) or layer)(x)):
                    assert error(got, layer(x)) < 1e-5
            served |= {kind} if size > 1 else set()
    assert served == (set() if sample.startswith("qtip") else {"column", "row"})


@every_sample
def test_a_layer_and_its_shards_survive_saving(sample):
    for whole, _ in random_layers(sample, 4):
        halves = []
        for kind in ("column", "row"):
            try:
                halves.append(whole.shard(kind, 1, 2))
            except ValueError:
                continue
        for layer in (whole, *halves):
            torch.save((layer, layer.state_dict()), file := io.BytesIO())
            twin, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
            x = torch.randn(2, layer.in_features)
            assert_same_bits(twin(x), layer(x))
            for buffer in twin.buffers():
                buffer.zero_()
            twin.load_state_dict(state)
            assert_same_bits(twin(x), layer(x))
            assert twin.state_dict().keys() == state.keys()
            for name, tensor in twin.state_dict().items():
                assert_same_bits(tensor, state[name])
