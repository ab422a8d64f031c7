"""When activations meet the FP4 tensor cores, and what is checked first."""

import pytest
import torch
from safetensors.torch import load_file

from cute_lowbit import from_pretrained, simulate
from cute_lowbit.gemm import first_use
from cute_lowbit.runtime import settings
from cute_lowbit.runtime.devices import Device, Unavailable
from cute_lowbit.runtime.plan import Choice
from cute_lowbit.sim.instructions import mma
from tests.checkpoints.made import DATA, error, logits
from tests.gemm.blockscaled.cases import Product
from tests.support.small_floats import BLOCK, fp4
from tests.support.tiles import products


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setattr(first_use, "verdicts", {})


def is_native(layer, target, m, backend="auto"):
    plan = layer._packed.plan(Choice(Device(target, 148), backend), m, torch.bfloat16)
    [recipe] = products([plan])
    native = recipe.arguments[0].block_scale is not None
    assert not native or (plan.proviso is not None) == (backend == "auto")
    return native


def multiplied_natively(run):
    return any("block_scale" in opcode for opcode in run.instructions)


@pytest.mark.parametrize("name", BLOCK)
@pytest.mark.parametrize("target", ["sm_90a", "sm_100a", "sm_103a", "sm_110a", "sm_120a", "sm_121a"])
def test_each_mode_takes_them_from_its_own_token_count(name, target):
    product, counts = Product(name, 1, 512, 512), (16, 17, 128, 129, 4096)
    for mode, native in (("exact", ()), ("fp4", counts[1:]), ("auto", counts[3:])):
        layer = product.layer(activations=mode)
        assert [m for m in counts if is_native(layer, target, m)] == list(native) * (target != "sm_90a")
        assert not is_native(layer, target, 4096, "mma")


def test_auto_stays_exact_without_an_input_scale_or_with_tcgen05_turned_off():
    assert not is_native(fp4("nvfp4", 64, 64).layer(activations="auto"), "sm_100a", 4096)
    with settings.override(tcgen05=False):
        assert not is_native(Product("nvfp4", 1, 64, 64).layer(activations="auto"), "sm_100a", 4096)


@pytest.mark.parametrize(
    ("target", "mode", "message"),
    [
        ("sm_120a", "exact", "activations='fp4' or 'auto'"),
        ("sm_90a", "fp4", "FP4 tensor cores, and this is sm_90a"),
    ],
)
def test_the_backend_says_why_it_cannot_run(target, mode, message):
    product = Product("mxfp4", 1, 16, 32)
    with simulate(target), pytest.raises(Unavailable, match=message):
        product.layer("blockscaled", mode)(product.x)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", BLOCK)
@pytest.mark.parametrize("target", ["sm_100a", "sm_120a"])
def test_auto_checks_its_kernels_and_has_built_them_all(name, target, monkeypatch):
    product = Product(name, 130, 272, 256)
    layer = product.layer(activations="auto")
    with simulate(target) as run:
        product.check(layer(product.x))
    [(device, _)], [kinds] = zip(*first_use.verdicts.items(), strict=True)
    assert multiplied_natively(run) and len(kinds) >= 2 and all(kinds.values())
    built = {
        recipe for plan in layer._packed.plans(Choice(device), torch.bfloat16) for recipe in plan.recipes
    }
    for m in range(1, 3000, 37):
        assert built >= set(layer._packed.plan(Choice(device), m, torch.bfloat16).recipes)


@pytest.mark.parametrize("mode", ["fp4", pytest.param("auto", marks=pytest.mark.exhaustive)])
def test_a_gpu_that_reads_scales_otherwise_gets_the_decoding_kernel(mode, monkeypatch):
    lanes, product = mma.scale_lanes, Product("nvfp4", 17 if mode == "fp4" else 129, 16, 32)
    monkeypatch.setattr(mma, "scale_lanes", lambda rows: lanes(rows)[::-1])
    with simulate("sm_120a") as run, pytest.warns(RuntimeWarning, match="'blockscaled' .* outputs differ"):
        got = product.layer(activations=mode)(product.x)
    assert not multiplied_natively(run)
    product.check(got) if mode == "fp4" else product.made.check(got, product.x)


@pytest.mark.exhaustive
@pytest.mark.parametrize("folder", ["ct-mxfp4", "ct-nvfp4"])
@pytest.mark.parametrize("target", ["sm_100a", "sm_120a"])
def test_a_checkpoint_gives_its_makers_w4a4_logits(folder, target):
    expected = load_file(DATA / folder / "expected" / "expected.safetensors")

    def result(backend):
        model = from_pretrained(DATA / folder, dtype="float16", activations="fp4", backend=backend)
        return logits(model, expected["input_ids"]).float()

    with simulate(target) as run:
        got = result("blockscaled")
    assert multiplied_natively(run) and error(got, result("torch")) < 1e-2
    # The maker computes in fp32. Here, fp16 moves values across ties, which 4 bits then magnify.
    assert error(got, expected["logits_w4a4"]) < error(expected["logits"], expected["logits_w4a4"])
