"""FP4 and FP8 checkpoints, in compressed-tensors, ModelOpt and transformers' `fp8`."""

import json

import pytest
import torch
from safetensors.torch import load_file

from cute_lowbit import from_pretrained
from tests.checkpoints import made
from tests.checkpoints.made import DATA, Q_PROJ, error, logits, settings_in
from tests.checkpoints.made_floats import ALGORITHMS, edit_group, float_model

CT = "compressed-tensors"
UP_PROJ = "model.layers.0.mlp.up_proj"


def assert_right_and_saved_as_it_came(folder, dense):
    model = from_pretrained(folder, dtype="float32")
    assert error(logits(model), logits(dense)) < 1e-4
    model.to(torch.float16).save_pretrained(folder / "saved")
    before, after = made.tensors_in(folder), made.tensors_in(folder / "saved")
    assert before.keys() == after.keys()
    for name, tensor in before.items():
        assert (after[name].dtype, after[name].shape) == (tensor.dtype, tensor.shape), name
        assert after[name].double().equal(tensor.double()), name
    assert error(logits(from_pretrained(folder / "saved", dtype="float32")), logits(dense)) < 1e-4
    return model


@pytest.mark.parametrize(
    ("container", "kind", "attention"),
    [
        *((container, kind, None) for container in (CT, "modelopt") for kind in ALGORITHMS),
        *(("fp8", kind, None) for kind in ("tensor", "block")),
        (CT, "nvfp4", "channel"),
        (CT, "nvfp4", "nvfp4a16"),
        (CT, "block", "mxfp4"),
        ("modelopt", "nvfp4", "tensor"),
    ],
)
def test_every_scheme(tmp_path, container, kind, attention):
    model = assert_right_and_saved_as_it_came(tmp_path, float_model(tmp_path, container, kind, attention))
    for name, each in ((UP_PROJ, kind), (Q_PROJ, attention or kind)):
        if "fp4" in each:
            assert f"activations='{'exact' if 'a16' in each else 'auto'}'" in repr(model.get_submodule(name))


def test_integers_beside_floats_stay_in_their_container(tmp_path):
    dense = float_model(tmp_path, CT, "channel", "int4")
    model = from_pretrained(tmp_path, dtype="float16")
    assert error(logits(model), logits(dense)) < 1e-2
    model.save_pretrained(tmp_path / "saved")
    before, after = made.tensors_in(tmp_path), made.tensors_in(tmp_path / "saved")
    assert before.keys() == after.keys() and settings_in(tmp_path / "saved") == settings_in(tmp_path)
    assert all(after[name].double().equal(tensor.double()) for name, tensor in before.items())


@pytest.mark.parametrize("container", [CT, "modelopt"])
def test_the_input_scale_means_the_same_in_both_containers(tmp_path, container):
    """It is 1 / 250 in both, so activations clip at 6 * 448 / 250."""
    dense = float_model(tmp_path, container, "nvfp4").get_submodule(UP_PROJ)
    layer = from_pretrained(tmp_path, dtype="float32", activations="fp4").get_submodule(UP_PROJ)
    signs = torch.randn(3, 128).sign()
    assert error(layer(100 * signs), dense(6 * 448 / 250 * signs)) < 1e-4


def test_mxfp4_activations_give_the_makers_logits():
    """NVFP4's can't be compared so: the maker rounds its weights to bf16, which 4 bits then magnify."""
    expected = load_file(DATA / "ct-mxfp4" / "expected" / "expected.safetensors")
    model = from_pretrained(DATA / "ct-mxfp4", dtype="float32", activations="fp4")
    assert error(logits(model, expected["input_ids"]), expected["logits_w4a4"]) < 1e-2


def test_the_choice_of_activations_has_to_suit_the_checkpoint(tmp_path):
    float_model(tmp_path / "fp8", "fp8", "block")
    float_model(tmp_path / "a16", CT, "nvfp4a16")
    for folder, choice, words in [
        ("fp8", "fp4", "no FP4 layer"),
        ("fp8", "int8", "activations is 'int8'"),
        ("a16", "fp4", "q_proj.*calibration"),
    ]:
        with pytest.raises(ValueError, match=words):
            from_pretrained(tmp_path / folder, activations=choice)
    dense = float_model(tmp_path, "modelopt", "nvfp4")
    made.edit_tensors(tmp_path, {f"{Q_PROJ}.input_scale": None})
    with pytest.raises(ValueError, match=r"input_scale is missing.*activations='exact'"):
        from_pretrained(tmp_path)
    assert (
        error(logits(from_pretrained(tmp_path, activations="exact", dtype="float32")), logits(dense)) < 1e-4
    )


@pytest.mark.parametrize(
    ("container", "settings", "owner"),
    [
        ("modelopt", {"kv_cache_quant_algo": "FP8"}, "k_proj."),
        (CT, {"kv_cache_scheme": {"type": "float", "num_bits": 8}}, ""),
    ],
)
def test_the_scales_of_an_fp8_cache_are_kept_for_other_engines(tmp_path, container, settings, owner):
    dense = float_model(tmp_path, container, "nvfp4")
    made.edit_config(tmp_path, **settings)
    made.edit_tensors(tmp_path, {f"model.layers.0.self_attn.{owner}k_scale": torch.tensor(0.3)})
    assert_right_and_saved_as_it_came(tmp_path, dense)
    assert settings_in(tmp_path / "saved").items() >= settings.items()


def test_modelopts_settings_in_either_file(tmp_path):
    dense = float_model(tmp_path, "modelopt", "nvfp4")
    made.edit_config(tmp_path, quant_method=None, quant_library="modelopt", config_groups={"group_0": {}})
    assert_right_and_saved_as_it_came(tmp_path, dense)
    side = {"quant_algo": "NVFP4", "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    assert json.loads((tmp_path / "saved" / "hf_quant_config.json").read_text())["quantization"] == side
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": side | {"quant_algo": "FP8"}}))
    with pytest.raises(ValueError, match=r"quant_algo.*disagree"):
        from_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": side}))
    made.edit_model_config(tmp_path, quantization_config=None)
    assert_right_and_saved_as_it_came(tmp_path, dense)


def test_saving_over_another_method_leaves_none_of_its_settings(tmp_path):
    float_model(tmp_path / "modelopt", "modelopt", "tensor")
    float_model(tmp_path / "ct", CT, "nvfp4")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "quantize_config.json").write_text('{"bits": 4}')
    for name in ("modelopt", "ct"):
        model = from_pretrained(tmp_path / name)
        model.save_pretrained(tmp_path / "out")
        assert logits(from_pretrained(tmp_path / "out")).equal(logits(model))
        assert (tmp_path / "out" / "hf_quant_config.json").exists() == (name == "modelopt")


def test_fp8_scales_that_are_powers_of_two_and_autofp8s_names(tmp_path):
    dense = float_model(tmp_path, "fp8", "block")
    scale = torch.tensor([[2.0**-10], [2.0**-9]])
    weight = made.tensors_in(tmp_path)[f"{UP_PROJ}.weight"].float()
    dense.get_submodule(UP_PROJ).weight.copy_(weight * scale.repeat_interleave(128, 0)[:192])
    made.edit_tensors(tmp_path, {f"{UP_PROJ}.weight_scale_inv": scale.to(torch.float8_e8m0fnu)})
    made.edit_config(tmp_path, scale_fmt="ue8m0", weight_block_size=None)
    assert_right_and_saved_as_it_came(tmp_path, dense)

    dense = float_model(tmp_path, "fp8", "tensor")
    made.rename_tensors(tmp_path, "_inv$", "")
    made.rename_tensors(tmp_path, "activation_scale", "input_scale")
    assert_right_and_saved_as_it_came(tmp_path, dense)


@pytest.mark.parametrize(
    ("container", "part", "value", "words"),
    [
        (CT, "weight_global_scale", torch.zeros(1), "weight_global_scale is 0.0"),
        (CT, "weight_global_scale", None, "weight_global_scale is missing"),
        (CT, "weight_scale", torch.ones(128, 8), "weight_scale has dtype torch.float32"),
        (CT, "weight_zero_point", torch.zeros(128, 8), "weight_zero_point is no part"),
        ("modelopt", "weight_scale_2", torch.tensor(torch.nan), "weight_scale_2 is nan"),
        ("modelopt", "weight_scale", torch.full((128, 8), -1.0).to(torch.float8_e4m3fn), "q_proj, scales"),
        ("modelopt", "pre_quant_scale", torch.ones(128), "pre_quant_scale is no part"),
        ("fp8", "weight", torch.ones(128, 128).to(torch.float8_e5m2), "float8_e5m2"),
        ("fp8", "weight_scale_inv", torch.ones(2, 2), r"has shape \[2, 2\]"),
        ("fp8", "weight_scale_inv", None, "weight has dtype torch.float8_e4m3fn"),
    ],
)
def test_bad_tensors_are_named(tmp_path, container, part, value, words):
    float_model(tmp_path, container, "block" if container == "fp8" else "nvfp4")
    made.edit_tensors(tmp_path, {f"{Q_PROJ}.{part}": value})
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{words}"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("kind", "key", "changes"),
    [
        ("nvfp4", "weights", {"symmetric": False}),
        ("nvfp4", "weights", {"group_size": 64}),
        ("nvfp4", "weights", {"strategy": "group"}),
        ("nvfp4", "weights", {"actorder": "group"}),
        ("nvfp4", "weights", {"dynamic": True}),
        ("nvfp4", "input_activations", {"dynamic": True}),
        ("nvfp4", "input_activations", {"group_size": 32}),
        ("block", "weights", {"block_structure": [64, 64]}),
        ("block", "input_activations", {"type": "int"}),
    ],
    ids=str,
)
def test_other_numbers_in_compressed_tensors_are_refused(tmp_path, kind, key, changes):
    float_model(tmp_path, CT, kind)
    edit_group(tmp_path, key, **changes)
    with pytest.raises(ValueError, match=rf"config\.json: {next(iter(changes))} of {key} of group_0"):
        from_pretrained(tmp_path)
