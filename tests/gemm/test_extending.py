"""What a new format or decoder can count on."""

import re
from unittest import mock

import pytest
import torch

from cute_lowbit import GPTQLinear, cli, simulate
from cute_lowbit.cli import prebuild
from cute_lowbit.formats import registry
from cute_lowbit.formats.gptq import layout
from cute_lowbit.formats.gptq.format import Gptq
from cute_lowbit.gemm import first_use, select
from cute_lowbit.gemm.arguments import Operands
from cute_lowbit.gemm.plan import product
from cute_lowbit.gemm.spec import GemmSpec
from cute_lowbit.measure import catalogue, kinds
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Plan, call
from tests.support import gptq
from tests.support.compare import assert_same_bits
from tests.support.machines import GPU, SIMULATED, on


class Toy(Gptq):
    SAMPLES = ("toy",)


class ToyLinear(GPTQLinear):
    _FORMAT = Toy


def test_a_registered_format_is_built_checked_and_timed(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(registry, "LAYERS", [*registry.LAYERS, ToyLinear])
    monkeypatch.setattr(catalogue, "OPS", catalogue.every_op())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(prebuild, "build_libraries", lambda recipes, *_: print(recipes))
    monkeypatch.setattr(kinds, "faults", lambda jobs, limit_s: ((job, "") for job in jobs))
    monkeypatch.setattr(kinds, "workshop", mock.Mock())
    assert len(catalogue.select(["toy"])) == len(catalogue.select(["w4a16"]))
    assert cli.main(["check", "--ops", "toy"]) == 0
    assert (
        cli.main(["build", "--target=sm_90a", "--shapes=1024x512", "--formats=toy", f"--out={tmp_path}"]) == 0
    )
    assert re.search(r"(?s)toy .* tcgen05 +right.*toy .* pair.*WgmmaGemm", capsys.readouterr().out)


@on(SIMULATED + GPU)
def test_a_decoders_gain_is_divided_out_of_float_sums(machine):
    @operation()
    def with_gain(choice, x, weights, bias, dtype):
        encoding = layout.encoding(layer._format.layout, x.dtype)
        encoding = encoding._replace(decoder="tests.support.loud_decoder.LoudDecoder")
        return product(choice, encoding, Operands(x, weights, x.new_empty((len(x), 16), dtype=dtype), bias))

    made = gptq.checkpoint(16, 128, bias=True)
    layer, x = made.layer().to(machine.device), machine.put(torch.eye(128).half()[:40])
    want = made.weights(x.dtype)[:40].float() / 4 + made.bias.float()
    with machine.running():
        for dtype in (torch.float16, torch.float32):
            assert_same_bits(
                with_gain(machine.backend, x, layer._weights, layer._bias, dtype), want.to(dtype)
            )


def test_a_sample_that_gives_zeros_passes_no_check(monkeypatch):
    monkeypatch.setattr(first_use, "verdicts", {})
    device, spec = Device("sm_100a", 148), GemmSpec(layout.encoding(layout.Layout(), torch.float16), 96, 384)
    tile = select.menu(device, "tcgen05", spec)[0]

    def zeros(n, k, generator):
        return layout.random_units(layout.Layout(), n, k, generator)[0].zero_(), None

    with simulate("sm_100a"), pytest.warns(RuntimeWarning, match="would prove nothing"):
        assert first_use.Check(device, spec, [tile], zeros)() is False


def test_a_plan_keeps_its_work_in_place_and_can_read_no_value():
    doubled = operation(writes=["x"])(lambda choice, x: call(torch.Tensor.mul_, (x, 2)))
    x = torch.ones(3, 4)
    for _ in range(4):
        doubled("auto", x)
        doubled("auto", x.T)
    assert x.eq(256).all()
    with pytest.raises(RuntimeError, match="meta"):
        operation()(lambda choice, flag: Plan(results=(flag,) * int(flag.item())))("auto", torch.ones(1))
