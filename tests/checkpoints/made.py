"""Small checkpoints in each published layout, each with a model that gives its answers without our code."""

import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations import bitnet

from tests.support import gptq, qtip

DATA = Path(__file__).parents[1] / "data" / "checkpoints"
IDS = torch.tensor([[3, 14, 15, 92, 65, 35, 89, 79], [2, 71, 82, 81, 82, 84, 59, 4]])
Q_PROJ = "model.layers.0.self_attn.q_proj"
_AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]


def dense_model(model_type="llama", **overrides):
    sizes = {
        "vocab_size": 128,
        "hidden_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    if model_type not in ("gpt2", "falcon", "bloom", "gpt_neox", "mamba"):
        sizes |= {"intermediate_size": 192, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, **{**sizes, **overrides})
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        spread = 0.2 if parameter.dim() == 1 else 0.1
        is_gain = parameter.dim() == 1 and name.endswith("weight")
        parameter.copy_((spread * torch.randn_like(parameter) + is_gain).half())
    return model


def projections(model):
    kinds = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    return {name: m for name, m in model.named_modules() if isinstance(m, kinds) and name != "lm_head"}


def write(folder, model, tensors, **config):
    """The model's own tensors go in beside these, bar the weights that these replace."""
    folder.mkdir(parents=True, exist_ok=True)
    replaced = {name.rpartition(".")[0] + ".weight" for name in tensors}
    own = {name: p.half() for name, p in model.named_parameters() if name not in replaced}
    save_file({k: v.contiguous().clone() for k, v in (own | tensors).items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(model.config.to_diff_dict() | config))
    return model


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def edit_config(folder, **changes):
    """Changes the quantization_config. None removes a key."""
    settings = {key: value for key, value in (settings_in(folder) | changes).items() if value is not None}
    edit_model_config(folder, quantization_config=settings)


def edit_model_config(folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


def rename_tensors(folder, pattern, replacement):
    renamed = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors_in(folder).items()}
    assert renamed.keys() != tensors_in(folder).keys()
    save_file(renamed, folder / "model.safetensors")


def tensors_in(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def edit_tensors(folder, changes):
    """None removes a tensor."""
    tensors = tensors_in(folder) | changes
    save_file({k: v.contiguous() for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


def named(layer, parts):
    """Copies, since a file can't hold one tensor under two names."""
    return {f"{layer}.{part}": tensor.clone() for part, tensor in parts.items()}


def gptq_tensors(made):
    return dict(zip(("qweight", "qzeros", "scales", "g_idx"), made.tensors(), strict=True))


def _awq_tensors(made):
    def words(fields):
        shuffled = fields.reshape(len(fields), -1, 8)[..., _AWQ_COLUMNS].reshape(fields.shape)
        return gptq.packed(shuffled.T, 4).T

    return {"qweight": words(made.codes), "qzeros": words(made.zeros), "scales": made.scales}


def compressed_tensors(made):
    tensors = {
        "weight_packed": gptq.packed(made.codes, made.config["bits"]).T,
        "weight_scale": made.scales.T,
        "weight_shape": torch.tensor(made.codes.T.shape),
    }
    if not made.config["sym"]:
        tensors["weight_zero_point"] = gptq.packed(made.zeros.T, made.config["bits"])
    return tensors | ({"weight_g_idx": made.g_idx} if made.config["desc_act"] else {})


def grouped_model(folder, method="gptq", model=None, special=None, share_order=True, **options):
    """`special` maps a layer's name to its own options, or to None if it stays dense."""
    model, options, special = model or dense_model(), {"group_size": 32, **options}, special or {}
    layout = {"gptq": gptq_tensors, "awq": _awq_tensors, "compressed-tensors": compressed_tensors}[method]
    tensors, orders = {}, {}
    for name, layer in (projections(model) | {name: model.get_submodule(name) for name in special}).items():
        if special.get(name, {}) is None:
            continue
        weight = layer.weight if hasattr(layer, "in_features") or method != "gptq" else layer.weight.T
        made = gptq.checkpoint(*weight.shape, **options | special.get(name, {}))
        made = made._replace(scales=made.scales * (weight.shape[1] / 128) ** -0.5)
        if share_order:
            made = made._replace(g_idx=orders.setdefault((weight.shape[1], len(made.scales)), made.g_idx))
        weight.copy_(made.weights(torch.float16).T)
        tensors |= named(name, layout(made))
    settings = gptq.checkpoint(32, 32, **options).config
    if method == "awq":
        settings = {"bits": 4, "group_size": options["group_size"], "version": "GEMM", "zero_point": True}
    elif method == "compressed-tensors":
        strategy = "channel" if options["group_size"] == -1 else "group"
        weights = {
            "num_bits": settings["bits"],
            "group_size": options["group_size"],
            "symmetric": settings["sym"],
        }
        group = {"weights": {**weights, "strategy": strategy}, "input_activations": None}
        settings = {"format": "pack-quantized", "config_groups": {"group_0": group}}
    return write(folder, model, tensors, quantization_config={"quant_method": method, **settings})


def bitnet_model(folder, model=None, dtype=torch.float32, **settings):
    """Converted, packed and saved by transformers."""
    model = (model or dense_model("bitnet")).to(dtype)
    config = transformers.BitNetQuantConfig(**settings)
    dense = projections(model)
    bitnet.replace_with_bitnet_linear(model, ["lm_head"], quantization_config=config)
    for name, old in dense.items():
        layer = model.get_submodule(name).to_empty(device="cpu").to(dtype).requires_grad_(False)
        scale = old.weight.abs().mean().view(1)
        w = (old.weight / scale).round().clamp(-1, 1)
        if config.linear_class == "bitlinear":
            layer.weight, layer.weight_scale, layer.dtype = bitnet.pack_weights(w), 1 / scale, dtype
        elif config.quantization_mode == "offline":
            layer.weight.copy_(w)
            layer.weight_scale = scale
        else:
            layer.weight.copy_(old.weight)
        if old.bias is not None:
            layer.bias.copy_(old.bias)
        if config.use_rms_norm:
            layer.rms_norm.weight.uniform_(0.5, 1.5)
    model.config.quantization_config = config
    model.save_pretrained(folder)
    if config.linear_class == "autobitlinear" and config.quantization_mode == "offline":
        packed = {f"{n}.weight": bitnet.pack_weights(model.get_submodule(n).weight.clone()) for n in dense}
        edit_tensors(folder, packed)
    return model


def qtip_model(folder, bits=2, split_for_tp=False):
    """The model that it returns is in float64. One projection stays dense."""
    model = dense_model(intermediate_size=256, num_key_value_heads=4).double()
    tensors, params = {}, qtip.config(bits=bits)
    for name, layer in projections(model).items():
        if name != "model.layers.1.self_attn.v_proj":
            rcp = (1 if name.endswith(("o_proj", "down_proj")) else 2) * split_for_tp
            made = qtip.problem(*layer.weight.shape, params, rcp=rcp, tp_rank=4)
            layer.weight.copy_(made.dense())
            for part in ("trellis", "tlut", "SU", "SV", "rcp", "tp_rank"):
                tensors[f"{name}.{part}"] = torch.as_tensor(getattr(made, part))
    return write(folder, model, tensors, quip_params=params | {"skip_list": ["1_v"]})


def logits(model, ids=IDS):
    """transformers wraps its BitNet layers in `torch.compile`, which is slow and drops roundings."""
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return model(ids.to(model.device)).logits.cpu()


def error(got, want):
    return ((got.double() - want.double()).abs().max() / want.abs().max()).item()


def add_tokenizer(folder):
    """A token for each ASCII character."""
    import tokenizers

    core = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    tokenizer.chat_template = "<{{ messages[0]['content'] }}>"
    tokenizer.save_pretrained(folder)
