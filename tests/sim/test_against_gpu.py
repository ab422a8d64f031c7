"""The simulator and the GPU that is present give the same bits.

Without the DSL, the cache must hold each kernel's .o and .ptx beside its library.
"""

from functools import partial

import pytest
import torch

from cute_lowbit import BitLinear, simulate
from tests.sim import programs, tensor_cores
from tests.support.compare import assert_same_bits
from tests.support.subjects import FORMATS_AND_DTYPES, layer_and_input

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0),
        reason="there is no Hopper GPU, whose sums the simulator models",
    ),
]
# Few tokens with K split, and several ragged tiles.
SHAPES = [(3, 64, 2048), (70, 192, 512)]


def simulated(layer, x):
    with simulate("sm_90a") as run:
        run.sm_count = torch.cuda.get_device_properties(0).multi_processor_count  # so that the tiles agree
        result = layer.cpu()(x)
    assert any("mma" in opcode for opcode in run.instructions)
    return result


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("backend", ["mma", "wgmma"])
@pytest.mark.parametrize("name", FORMATS_AND_DTYPES, ids=str)
def test_our_kernels(name, backend, shape):
    layer, x = layer_and_input(name, backend, *shape)
    assert_same_bits(simulated(layer, x), layer.cuda()(x.cuda()))


def test_a_real_a_simulated_and_a_real_launch():
    layer, x = layer_and_input(("bitnet", None), "wgmma", *SHAPES[1])
    expected = BitLinear(**layer.state_dict(), backend="torch")(x)
    assert_same_bits(layer.cuda()(x.cuda()), expected)
    assert_same_bits(simulated(layer, x), expected)
    assert_same_bits(layer.cuda()(x.cuda()), expected)


@pytest.mark.parametrize("kind", tensor_cores.TYPES)
@pytest.mark.parametrize("instruction", tensor_cores.INSTRUCTIONS)
def test_float_sums(instruction, kind):
    inputs = tensor_cores.records(kind)
    assert_same_bits(
        tensor_cores.multiply(partial(programs.run, target="sm_90a"), instruction, kind, inputs),
        tensor_cores.multiply(programs.run_on_gpu, instruction, kind, inputs),
    )
