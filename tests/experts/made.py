"""Random experts, and their answers in float64."""

import itertools
from typing import NamedTuple

import torch
from torch.nn import functional

from cute_lowbit import BitLinear, Experts, FP4Linear, FP8Linear
from cute_lowbit.formats import registry
from tests.support import bitnet, gptq

ACTIVATIONS = {
    "silu": lambda g, u: g * g.sigmoid() * u,
    "relu2": lambda g, u: g.relu() ** 2 * u,
    "gelu_tanh": lambda g, u: functional.gelu(g, approximate="tanh") * u,
    "swiglu_oai": lambda g, u: (u.clamp(-7, 7) + 1) * g.clamp(max=7) * (1.702 * g.clamp(max=7)).sigmoid(),
}


def _gptq(n, k, g_idx=None, **options):
    made = gptq.checkpoint(n, k, **{"group_size": 32, **options})
    made = made._replace(scales=made.scales * (k / 128) ** -0.5)
    return (made if g_idx is None else made._replace(g_idx=g_idx)).layer("auto")


def _shared_order(n, k, expert, role):
    """As quantisers give it: gate and up have one order."""
    order = torch.randperm(k, generator=torch.Generator().manual_seed(2 * expert + (role == 2)))
    return _gptq(n, k, (order // 32).int(), act_order=True, bias=True)


def _unlike(n, k, expert, role):
    """No two layouts agree, and some experts lack a bias or an order."""
    options = [{"sym": True, "group_size": 128}, {"group_size": 64, "bias": True}, {"act_order": True}]
    return _gptq(n, k, **options[(expert + role) % 3])


def _ragged(n, k, expert, role):
    """Groups of uneven sizes, as in a row shard, so that each expert's columns are padded differently."""
    groups = torch.randint(
        -(-k // 32), (k,), generator=torch.Generator().manual_seed(2 * expert + (role == 2))
    )
    return _gptq(n, k, groups.int(), act_order=True)


def _fp4(kind, activations="exact"):
    def make(n, k, expert, role):
        bias = torch.randn(n).bfloat16() if kind == "mxfp4" else None
        tensors = FP4Linear.from_float(torch.randn(n, k) / k**0.5, bias, format=kind).state_dict()
        scale = torch.tensor([0.002 * (1 + expert + role)]) if kind == "nvfp4" else None
        return FP4Linear(**tensors, input_scale=scale, activations=activations)

    return make


def _fp8(n, k, expert, role):
    scale = (0.5 + torch.rand((n, 1) if expert % 2 else ())) / (32 * k**0.5)
    return FP8Linear((32 * torch.randn(n, k)).to(torch.float8_e4m3fn), scale)


def _registered(name):
    return lambda n, k, expert, role: registry.random_layer(name, n, k)


MAKERS = {
    "gptq": lambda n, k, expert, role: _gptq(n, k),
    "act_order": _shared_order,
    "unlike_layouts": _unlike,
    "ragged_groups": _ragged,
    "unlike_bits": lambda n, k, expert, role: _gptq(n, k, bits=(3, 8)[expert % 2]),
    "nvfp4": _fp4("nvfp4"),
    "mxfp4": _fp4("mxfp4"),
    "w4a4": _fp4("nvfp4", "fp4"),
    "fp8": _fp8,
    "fp8_block": _registered("fp8:block"),
    "bitnet": lambda n, k, expert, role: BitLinear.from_float(torch.randn(n, k) / k**0.5, torch.randn(n)),
    "exl3": _registered("exl3_3"),
    "qtip": _registered("qtip2"),
}


class Made(NamedTuple):
    layer: Experts
    parts: list
    """Every expert's gate, up and down, as they were given."""
    activation: str

    @property
    def dtype(self):
        return self.parts[0][0]._FORMAT.ACTIVATIONS[0]

    def inputs(self, m, k=2):
        """Ids are repeated at times, and some name no expert."""
        x = torch.randn(m, self.layer.hidden_size) * (4 if self.activation == "swiglu_oai" else 1)
        ids = torch.randint(-1, self.layer.num_experts + 1, (m, k))
        ids[:1, :1] = 1
        return x.to(self.dtype), ids, torch.rand(m, k)

    def answer(self, x, ids, weights):
        """It can be differentiated, with quantisers of activations passed straight through."""
        rows = torch.zeros(*ids.shape, x.shape[-1], dtype=torch.float64)
        for expert, (gate, up, down) in enumerate(zip(*self.parts, strict=True)):
            tokens, slots = (ids == expert).nonzero(as_tuple=True)
            if len(tokens):
                inputs = x.double()[tokens]
                gated = ACTIVATIONS[self.activation](*(self._product(each, inputs) for each in (gate, up)))
                rows[tokens, slots] = self._product(down, gated) * weights.double()[tokens, slots, None]
        return rows.sum(1)

    def _product(self, layer, x):
        """Each format's own tests hold `dequantize` to independent answers."""
        bias = layer.state_dict().get("bias", torch.zeros(layer.out_features))[: layer.out_features]
        exact, rounded = x @ layer.dequantize().double().T + bias, x.detach().to(self.dtype)
        if isinstance(layer, BitLinear):
            codes, scales = bitnet.quantised(rounded)
            return exact + ((codes / scales.double() - x) @ layer.dequantize().double().T).detach()
        if getattr(layer._format, "activations", None) == "fp4":
            return exact + (layer(rounded).double() - exact).detach()
        return exact

    def check(self, got, *inputs):
        want = self.answer(*(each.detach().cpu() for each in inputs))
        # Down's quantiser magnifies the rounding of its input.
        is_w4a4 = getattr(self.parts[0][0]._format, "activations", None) == "fp4"
        roundings = 16 if is_w4a4 else 3
        assert (got.shape, got.dtype) == (want.shape, inputs[0].dtype)
        error = (got.detach().cpu() - want).abs().max()
        assert (
            error
            <= roundings * max(torch.finfo(each).eps for each in (self.dtype, got.dtype)) * want.abs().max()
        )


def made(kind, experts=3, hidden=128, width=None, activation="silu", backend="auto", device="cpu"):
    width = width or (
        128 if kind in ("act_order", "unlike_layouts") else 64
    )  # Less is padded, and not folded.
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    parts = [[], [], []]
    for role, expert in itertools.product(range(3), range(experts)):
        parts[role].append(MAKERS[kind](*shapes[role], expert, role))
    return Made(Experts(*parts, activation=activation, backend=backend).to(device), parts, activation)
