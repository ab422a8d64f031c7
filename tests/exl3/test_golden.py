"""Against values from exllamav3's own kernels."""

import hashlib

import pytest
import torch

from cute_lowbit import EXL3Linear
from cute_lowbit.formats.exl3 import layout, trellis
from tests.support import exl3, golden
from tests.support.compare import assert_same_bits
from tests.support.machines import ONE_OF_EACH, crossed

LAYERS = {case.id: case.values[0] for case in golden.cases("exl3", "layer_")}


@pytest.mark.parametrize("case", golden.cases("exl3", "codebook_"))
def test_every_state_has_its_value(case):
    name = case["cfg"]["codebook"]
    ours = trellis.values(name, torch.float16, torch.device("cpu"))
    assert hashlib.sha256(ours.numpy().tobytes()).hexdigest() == case["cfg"]["sha256"]
    assert_same_bits(ours[case["states"]], case["values"])
    assert_same_bits(torch.from_numpy(exl3.codebook(name)).half(), ours)


@pytest.mark.parametrize("case", golden.cases("exl3", "decode_"))
def test_every_codebook_and_rate_decodes_bit_for_bit(case):
    name, bits, units = case["cfg"]["codebook"], case["cfg"]["bits"], layout.pack(case["trellis"])
    assert units.nbytes == case["trellis"].nbytes
    assert_same_bits(layout.unpack(units, bits), case["trellis"])
    assert_same_bits(torch.cat([*layout.decode(units, name, bits, torch.float16)]).T, case["W"])
    assert_same_bits(exl3.decode(case["trellis"], exl3.codebook(name)).half(), case["W"])


def layer_of(case):
    def scales(name):
        if f"{name}h" in case:
            return case[f"{name}h"]
        return (1 - 2 * (case[name][:, None] >> torch.arange(16) & 1)).flatten().half()

    codebook, bias = case["cfg"]["codebook"], case.get("bias")
    return EXL3Linear(case["trellis"], scales("su"), scales("sv"), codebook=codebook, bias=bias)


@pytest.mark.parametrize(
    ("machine", "name"), crossed(ONE_OF_EACH, zip(LAYERS), keep=[("sm_90a", "layer_mul1_b4")])
)
def test_layers_give_the_outputs_of_exllamav3(machine, name):
    case = LAYERS[name]
    layer = layer_of(case).to(machine.device)
    x = torch.nn.functional.pad(case["x"], (0, layer.in_features - case["x"].shape[1]))
    with machine.running():
        got = layer(machine.put(x))
    for output in case.keys() & {"y", "y_gemm"}:
        exl3.assert_close(got, case[output], roundings=10)
    if "weight" in case:
        exl3.assert_close(case["weight"].flatten(), layer.dequantize().T.flatten().cpu(), roundings=6)
