"""Vision-language models: packed language layers, dense towers, and images."""

import copy
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

from cute_lowbit import from_pretrained
from cute_lowbit.layers.linear import PackedLinear
from tests.checkpoints import made
from tests.checkpoints.made import DATA, error
from tests.support import gptq

IMAGE = 100
TEXT = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
TEXT |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 128}
OTHER_TOWER = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
QWEN = {
    "image_token_id": IMAGE,
    "video_token_id": 101,
    "vision_start_token_id": 102,
    "vision_end_token_id": 103,
}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6], "partial_rotary_factor": 1.0}
LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
LINEAR_ATTENTION |= {"linear_num_value_heads": 8, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
CONFIGS = {
    "qwen2_5_vl": QWEN | {"text_config": TEXT | {"rope_parameters": ROPE}, "vision_config": QWEN_TOWER},
    "qwen3_5": QWEN
    | {"text_config": TEXT | LINEAR_ATTENTION | {"rope_parameters": ROPE}, "vision_config": QWEN_TOWER},
    "gemma3": {
        "text_config": TEXT,
        "vision_config": OTHER_TOWER,
        "image_token_index": IMAGE,
        "mm_tokens_per_image": 4,
    },
    "mistral3": {
        "text_config": TEXT,
        "vision_config": OTHER_TOWER | {"head_dim": 16},
        "image_token_index": IMAGE,
    },
}
Auto = transformers.AutoModelForImageTextToText


def call_with_an_image(model_type):
    """One of 16 x 16 pixels, which takes four tokens."""
    ids = torch.tensor([[5, 102, *[IMAGE] * 4, 103, 7, 8]])
    if model_type.startswith("qwen"):
        own = {"pixel_values": torch.randn(16, 96), "image_grid_thw": torch.tensor([[1, 4, 4]])}
        return {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).int(), **own}
    own = (
        {"token_type_ids": (ids == IMAGE).int()}
        if model_type == "gemma3"
        else {"image_sizes": torch.tensor([[16, 16]])}
    )
    return {"input_ids": ids, "pixel_values": torch.randn(1, 3, 16, 16), **own}


def saved_dense(folder, model_type):
    """transformers saves it under the names that the published checkpoints have."""
    model = Auto.from_config(
        transformers.AutoConfig.for_model(model_type, **copy.deepcopy(CONFIGS[model_type]))
    )
    for parameter in model.requires_grad_(False).parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=0.1)
    model.save_pretrained(folder)


def vision_model(folder, model_type):
    """Gives the dense twin."""
    saved_dense(folder, model_type)
    twin, packed = {}, {}
    for name, weight in made.tensors_in(folder).items():
        if re.search(r"layers.*proj\w*\.weight", name) and not re.search("visual|vision", name):
            layer = gptq.checkpoint(*weight.shape, 32)
            twin[name], packed[name] = layer.weights(torch.float16).T.float(), None
            packed |= {name.replace("weight", part): t for part, t in made.compressed_tensors(layer).items()}
    made.edit_tensors(folder, twin)
    dense = Auto.from_pretrained(folder, disable_mmap=True)
    made.edit_tensors(folder, packed)
    group = {"weights": {"num_bits": 4, "group_size": 32, "symmetric": False}, "targets": ["Linear"]}
    made.edit_model_config(folder, quantization_config={"config_groups": {"group_0": group}})
    return dense


def packed_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, PackedLinear)]


@torch.no_grad()
@pytest.mark.parametrize("model_type", CONFIGS)
def test_loading_seeing_and_saving(tmp_path, model_type):
    dense, call = vision_model(tmp_path, model_type), call_with_an_image(model_type)
    model = from_pretrained(tmp_path, dtype="float32")
    assert type(model) is type(dense) and len(packed_names(model)) >= 14
    got, want = model(**call).logits, dense(**call).logits
    assert error(got, want) < 5e-3
    assert error(model(**call | {"pixel_values": -call["pixel_values"]}).logits, want) > 5e-2
    assert model.generate(**call, max_new_tokens=2, min_new_tokens=2).shape == (1, 11)
    model.save_pretrained(tmp_path / "saved")
    assert from_pretrained(tmp_path / "saved", dtype="float32")(**call).logits.equal(got)


@torch.no_grad()
@pytest.mark.parametrize("model_type", CONFIGS)
def test_quantize_leaves_the_tower_dense(tmp_path, model_type):
    saved_dense(tmp_path, model_type)
    model, call = from_pretrained(tmp_path, quantize="nvfp4"), call_with_an_image(model_type)
    assert len(packed_names(model)) >= 14 and all(".language_model." in name for name in packed_names(model))
    model.save_pretrained(tmp_path / "saved")
    assert from_pretrained(tmp_path / "saved")(**call).logits.equal(model(**call).logits)


@torch.no_grad()
def test_llmcompressors_folder_takes_an_image():
    expected = load_file(DATA / "vl-w4a16" / "expected" / "expected.safetensors")
    call = {key.removeprefix("image."): value for key, value in expected.items() if key.startswith("image.")}
    want = call.pop("logits")
    assert error(from_pretrained(DATA / "vl-w4a16", dtype="float16")(**call).logits, want) < 1e-2
