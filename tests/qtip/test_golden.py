"""We, and the NumPy answers that the other tests rely on, agree with QTIP's own programs."""

import hashlib

import numpy as np
import pytest
import torch

from cute_lowbit import decode_compressed
from cute_lowbit.formats.qtip import trellis
from cute_lowbit.formats.qtip.trellis import parse_config
from tests.support import golden, qtip
from tests.support.compare import assert_same_bits
from tests.support.machines import ONE_OF_EACH, on


def problem_of(case):
    tensors = (case["trellis"], case.get("tlut"), case["SU"], case["SV"])
    return qtip.Problem(*tensors, case["cfg"], case.get("bias"), int(case["rcp"]), int(case["tp_rank"]))


def relative_error(got, want):
    return (got.cpu().double() - want.double()).abs().max() / want.abs().max()


@pytest.mark.parametrize("case", golden.cases("qtip", "codebook"))
def test_codebooks(case):
    params, tlut = qtip.config() | case["cfg"], case.get("tlut")
    lut = trellis.look_up(torch.arange(2**16), parse_config(params), tlut)
    assert_same_bits(lut[case["states"]], case["values"])
    assert hashlib.sha256(lut.numpy().tobytes()).hexdigest() == params["sha256"]
    assert np.array_equal(qtip.codebook(params, tlut), lut.numpy())


@on(ONE_OF_EACH)
@pytest.mark.parametrize("case", golden.cases("qtip", "decode"))
def test_decode_compressed(machine, case):
    sizes = [case["cfg"][key] for key in ("L", "S", "R", "V", "m", "k")]
    length, _, bits, log_count, m, k = sizes
    indices = torch.arange(2 ** (length + log_count), dtype=torch.int32).view(2**length, -1)
    tables = {"index": indices}
    if "out" in case:
        tables["out"] = torch.from_numpy(qtip.codebook(qtip.config(), case["tlut"])).half()
    for field, lut in tables.items():
        with machine.running():
            got = decode_compressed(*sizes, *machine.put(case["compressed"], lut))
        encoded = torch.from_numpy(qtip.decode(case["compressed"], lut.numpy(), bits, m, k))
        assert_same_bits(got, case[field] if length == 16 else encoded)
    # The original starts a state of fewer than 16 bits too late.
    by_numpy = qtip.decode(case["compressed"], indices.numpy(), bits, m, k, late=2 * (16 - length))
    assert np.array_equal(by_numpy, case["index"])


@on(ONE_OF_EACH)
@pytest.mark.parametrize("case", golden.cases("qtip", "linear"))
def test_layers(machine, case):
    layer = problem_of(case)._replace(rcp=case["rcp"], tp_rank=case["tp_rank"]).layer().to(machine.device)
    with machine.running():
        assert relative_error(layer(machine.put(case["x"])), case["y"]) < 2e-3


@pytest.mark.parametrize("case", golden.cases("qtip", "linear"))
def test_weights_come_back_as_they_were_given(case):
    problem = problem_of(case)
    layer = problem.layer()
    assert relative_error(problem.expected(case["x"]), case["y"]) < 2e-3
    assert relative_error(layer.dequantize(), problem.dense()) < 1e-6
    if "w_hat" in case:
        assert_same_bits(problem.decoded(), case["w_hat"].double())
    saved = layer.state_dict()
    assert saved.keys() == case.keys() & {"trellis", "tlut", "SU", "SV", "bias"}
    for name, tensor in saved.items():
        assert_same_bits(tensor, case[name])


@pytest.mark.parametrize("case", golden.cases("qtip", "linear_real"))
def test_a_quantised_layer_is_near_the_weights_that_it_came_from(case):
    """No 2-bit code keeps Gaussian weights closer than a quarter of their size; a wrong one is 1.4 away."""
    original = case["w_original"].float()
    assert (problem_of(case).layer().dequantize() - original).norm() < 0.35 * original.norm()
