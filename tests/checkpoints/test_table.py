"""The manual's table of what loads and what is refused is true."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from cute_lowbit import Experts, from_pretrained
from cute_lowbit.layers.linear import PackedLinear
from tests.checkpoints import made
from tests.checkpoints.made_floats import edit_group, float_model

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
LINES = PAGE.partition("<!-- loads:begin -->")[2].partition("<!-- loads:end -->")[0].strip().splitlines()[2:]
CELLS = [[cell.strip().replace("`", "") for cell in line.split("|")[1:-1]] for line in LINES]
ROWS = {(maker.partition(" (")[0], scheme): (layers, saved) for maker, scheme, layers, saved, _ in CELLS}
CT = "compressed-tensors"


def real(name):
    return lambda folder: shutil.copytree(made.DATA / name, folder)


def floats(container, kind, attention=None):
    return partial(float_model, container=container, kind=kind, attention=attention)


def changed(make, **changes):
    """A maker of a folder, and the word that its refusal has to hold."""
    return lambda folder: (make(folder), made.edit_config(folder, **changes)), next(iter(changes))


def regrouped(make, key, word, **changes):
    return lambda folder: (make(folder), edit_group(folder, key, **changes)), word


def with_adapter(folder):
    shutil.copytree(real("gptq-lora")(folder) / "adapter", folder, dirs_exist_ok=True)


def with_dense_expert(folder):
    name = "model.layers.0.block_sparse_moe.experts.1.up_proj"
    parts = dict.fromkeys(f"{name}.{part}" for part in ("qweight", "qzeros", "scales", "g_idx"))
    made.edit_tensors(real("mixtral-gptq")(folder), parts | {f"{name}.weight": torch.ones(128, 128)})


def with_joined_experts(folder):
    made.rename_tensors(real("mixtral-gptq")(folder), r"(experts\.\d)\.(gate|up)_proj", r"\1.gate_up_proj")


GPTQ, W3, NVFP4, FP8 = real("gptq-rotation"), real("ct-w3a16"), real("ct-nvfp4"), real("fp8-block")
LOADS = {
    ("BitNet", "Ternary"): [made.bitnet_model],
    ("GPTQ", "Integers"): [GPTQ],
    ("AWQ", "gemm"): [real("awq-symmetric")],
    ("auto-round", "Integers"): [real("autoround-w4")],
    (CT, "Integers"): [W3],
    (CT, "NVFP4, MXFP4"): [NVFP4, real("ct-mxfp4")],
    (CT, "FP8"): [FP8],
    (CT, "Mixed"): [floats(CT, "nvfp4", "int4")],
    ("ModelOpt", "NVFP4, MXFP4"): [floats("modelopt", "nvfp4"), floats("modelopt", "mxfp4")],
    ("ModelOpt", "FP8"): [floats("modelopt", "tensor")],
    ("ModelOpt", "Mixed"): [real("modelopt-mixed")],
    ("fp8", "FP8"): [floats("fp8", "block")],
    ("mxfp4", "gpt-oss"): [real("gptoss-mxfp4")],
    ("Any", "Mixtures of experts"): [real("mixtral-gptq"), real("deepseek-w4a16")],
    ("QTIP", "Trellis codes"): [made.qtip_model],
    ("EXL3", "Trellis codes"): [real("exl3")],
    ("Any", "Vision-language models"): [real("vl-w4a16")],
    ("Any", "With a PEFT adapter"): [with_adapter],
}
REFUSED = {
    ("GPTQ", "Marlin's or BitBLAS's layout"): [changed(GPTQ, format=name) for name in ("marlin", "bitblas")],
    ("AWQ", "gemv"): [changed(real("awq-symmetric"), version="gemv")],
    ("auto-round", "Rotation"): [changed(real("autoround-w4"), rotation_config={"size": 32})],
    (CT, "W8A8, W4A8, MXFP6, MXFP8, sparsity, transforms"): [
        regrouped(W3, "input_activations", "input_activations", num_bits=8),
        regrouped(NVFP4, "input_activations", "num_bits of input_activations", num_bits=8),
        regrouped(NVFP4, "weights", "num_bits of weights", num_bits=6),
        regrouped(FP8, "weights", "strategy of weights", strategy="group", group_size=32),
        changed(FP8, format="mxfp8-quantized"),
        changed(FP8, sparsity_config={"format": "sparse-24-bitmask"}),
        changed(NVFP4, transform_config={"config_groups": {"u": {"type": "hadamard"}}}),
    ],
    ("ModelOpt", "AWQ, SVDQuant, W4A8, MXFP8, a 4-bit cache"): [
        *(
            changed(floats("modelopt", "nvfp4"), quant_algo=name)
            for name in ("NVFP4_AWQ", "NVFP4_SVD", "W4A8_NVFP4_FP8", "MXFP8")
        ),
        changed(real("modelopt-mixed"), kv_cache_scheme="NVFP4"),
    ],
    ("fp8", "Other blocks, E5M2"): [
        changed(floats("fp8", "block"), weight_block_size=[64, 64]),
        changed(floats("fp8", "block"), fmt="e5m2"),
    ],
    ("Any", "Experts that are partly dense, or have gate and up in one matrix"): [
        (with_dense_expert, "all quantised or all dense"),
        (with_joined_experts, "mixture of experts"),
    ],
    ("Others", "bitsandbytes, fbgemm_fp8"): [
        changed(W3, quant_method=name) for name in ("bitsandbytes", "fbgemm_fp8")
    ],
}


def test_every_row_is_tried():
    assert {row for row, (layers, _) in ROWS.items() if layers == "Refused"} == REFUSED.keys()
    assert ROWS.keys() - REFUSED.keys() == LOADS.keys()


@pytest.mark.parametrize("row", LOADS, ids=" ".join)
def test_what_loads(tmp_path, row):
    for index, make in enumerate(LOADS[row]):
        make(folder := tmp_path / str(index))
        model = from_pretrained(folder)
        classes = {
            type(each).__name__ for each in model.modules() if isinstance(each, PackedLinear | Experts)
        }
        model.save_pretrained(saved := folder / "saved")
        if (saved / "adapter_config.json").exists():
            form = "The adapter"
        else:
            config = json.loads((saved / "config.json").read_text())
            form = "quip_params" if "quip_params" in config else config["quantization_config"]["quant_method"]
        assert (", ".join(sorted(classes)), form) == ROWS[row]


@pytest.mark.parametrize("row", REFUSED, ids=" ".join)
def test_what_is_refused(tmp_path, row):
    for index, (make, word) in enumerate(REFUSED[row]):
        make(folder := tmp_path / str(index))
        with pytest.raises(ValueError, match=rf"{re.escape(str(folder))}/[\w.]+: .*{word}"):
            from_pretrained(folder)
