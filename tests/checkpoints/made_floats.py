"""Random FP4 and FP8 checkpoints in each container, with dense twins that are decoded without our code."""

import torch

from tests.checkpoints import made
from tests.support import gptq
from tests.support.small_floats import E4M3, fp4_values

ALGORITHMS = {
    "nvfp4": "NVFP4",
    "nvfp4a16": "W4A16_NVFP4",
    "mxfp4": "MXFP4",
    "mxfp4a16": "W4A16_MXFP4",
    "tensor": "FP8",
    "channel": "FP8_PER_CHANNEL_PER_TOKEN",
    "block": "FP8_PB_WO",
}


def _fp4(container, kind, n, k):
    is_modelopt, codes = container == "modelopt", torch.randint(256, (n, k // 2), dtype=torch.uint8)
    tensors = {"weight" if is_modelopt else "weight_packed": codes}
    if kind.startswith("mx"):
        scales = torch.randint(120, 123, (n, k // 32), dtype=torch.uint8)
        return tensors | {"weight_scale": scales}, fp4_values(codes, scales)
    scales, divisor = (40 + 200 * torch.rand(n, k // 16)).to(E4M3), 4000 + 4000 * torch.rand(1)
    if is_modelopt:
        others = {"weight_scale_2": 1 / divisor[0], "input_scale": torch.tensor(0.004)}
    else:
        others = {"weight_global_scale": divisor, "input_global_scale": torch.tensor([250.0])}
    others = dict(list(others.items())[: 1 if kind.endswith("a16") else 2])
    return tensors | {"weight_scale": scales, **others}, fp4_values(codes, scales) / divisor


def _fp8(container, kind, n, k):
    rows, columns = {"tensor": (n, k), "channel": (1, k), "block": (128, 128)}[kind]
    weight, scale = (
        (80 * torch.randn(n, k)).to(E4M3),
        (0.5 + torch.rand(-(-n // rows), -(-k // columns))) / 900,
    )
    dense = weight.float() * scale.repeat_interleave(rows, 0)[:n].repeat_interleave(columns, 1)[:, :k]
    if container == "modelopt":
        scale = scale[:, None, :, None] if kind == "block" else scale.squeeze()
    tensors = {"weight": weight, "weight_scale_inv" if container == "fp8" else "weight_scale": scale}
    if kind == "tensor":
        tensors["activation_scale" if container == "fp8" else "input_scale"] = torch.rand(())
    return tensors, dense


def _int4(container, kind, n, k):
    layer = gptq.checkpoint(n, k, 32, act_order=True)
    return made.compressed_tensors(layer), layer.weights(torch.float16).T


def _group(kind):
    """As compressed-tensors describes it."""
    if kind == "int4":
        return {"weights": {"num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "group"}}
    if "fp4" not in kind:
        weights = {"type": "float", "num_bits": 8, "strategy": kind}
        inputs = {"type": "float", "num_bits": 8, "dynamic": kind != "tensor"}
        blocks = {"block_structure": [128, 128]} if kind == "block" else {}
        return {"weights": weights | blocks, "input_activations": inputs}
    block, strategy, dynamic = (32, "group", True) if kind.startswith("mx") else (16, "tensor_group", "local")
    weights = {"type": "float", "num_bits": 4, "strategy": strategy, "group_size": block}
    return {
        "weights": weights,
        "input_activations": None if "a16" in kind else weights | {"dynamic": dynamic},
    }


def float_model(folder, container, kind, attention=None, model=None):
    """`kind` is a key of ALGORITHMS, or "int4". With another for `attention`, the checkpoint is mixed."""
    model = model or made.dense_model(num_hidden_layers=1, attention_bias=True)
    kinds = {name: attention if attention and "attn" in name else kind for name in made.projections(model)}
    tensors = {}
    for name, layer in made.projections(model).items():
        maker = _int4 if kinds[name] == "int4" else _fp4 if "fp4" in kinds[name] else _fp8
        parts, dense = maker(container, kinds[name], *layer.weight.shape)
        layer.weight.copy_(dense)
        tensors |= made.named(name, parts)
    if container == "fp8":
        settings = {"fmt": "e4m3", "weight_block_size": [128, 128] if kind == "block" else None}
        settings["activation_scheme"] = "dynamic" if kind == "block" else "static"
    elif container == "modelopt":
        layers = {name: {"quant_algo": ALGORITHMS[each]} for name, each in kinds.items()}
        settings = {"quant_algo": ALGORITHMS[kind], "ignore": ["lm_head"]}
        settings |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers} if attention else {}
    else:
        groups = {"group_0": _group(kind) | {"targets": ["Linear"]}}
        groups |= {"group_1": _group(attention) | {"targets": ["re:.*attn.*"]}} if attention else {}
        single = f"{kind[:5]}-pack-quantized" if "fp4" in kind else "float-quantized"
        settings = {"config_groups": groups, "format": "mixed-precision" if attention else single}
    return made.write(folder, model, tensors, quantization_config={"quant_method": container, **settings})


def edit_group(folder, key, **changes):
    """Changes the `weights` or `input_activations` of compressed-tensors' first group."""
    groups = made.settings_in(folder)["config_groups"]
    groups["group_0"][key] = (groups["group_0"].get(key) or {}) | changes
    made.edit_config(folder, config_groups=groups)
