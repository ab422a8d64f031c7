"""Layers give what AutoGPTQ and GPTQModel computed."""

import pytest

from cute_lowbit import GPTQLinear
from tests.support import golden
from tests.support.compare import assert_same_bits
from tests.support.gptq import assert_as_accurate_as_torch
from tests.support.machines import EVERYWHERE, in_turn

TENSORS = ("qweight", "qzeros", "scales", "g_idx", "bias")
CASES = {each.id: each.values[0] for each in golden.cases("gptq")}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
pytestmark = pytest.mark.filterwarnings("ignore:qzeros has a field of all ones")


def layer_of(case, backend="auto"):
    tensors = {name: case[name] for name in TENSORS if name in case}
    return GPTQLinear(**tensors, config=case["cfg"], backend=backend)


@every_case
def test_weights(case):
    assert_same_bits(layer_of(case).dequantize(), case["w"].T)


@every_case
def test_the_reference_in_fp32(case):
    """fp32 tokens meet weights that were not rounded to fp16."""
    got = layer_of(case)(case["x"].float())
    assert (got - case["y"]).abs().max() <= 1e-3 * case["y"].abs().max()


@every_case
def test_state_dict_is_the_checkpoint(case):
    state = layer_of(case).state_dict()
    assert list(state) == [name for name in TENSORS if name in case]
    for name, tensor in state.items():
        assert_same_bits(tensor, case[name])


@in_turn(EVERYWHERE, "name", CASES)
def test_product(machine, name):
    case = CASES[name]
    if case["cfg"]["bits"] == 8 and machine.backend in ("wgmma", "tcgen05"):
        machine = machine._replace(backend="auto")
    with machine.running():
        got = layer_of(case, machine.backend).to(machine.device)(machine.put(case["x"]))
    assert_as_accurate_as_torch(got, case["x"], case["w"], case.get("bias"))
    assert (got.cpu() - case["y"]).abs().max() <= 2**-11 * case["y"].abs().max()
