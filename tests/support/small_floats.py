"""Random FP4 and FP8 layers, with their weights in float64 from the formats' definitions."""

from typing import NamedTuple

import torch

from cute_lowbit import FP4Linear, FP8Linear
from tests.support.compare import assert_same_bits

E4M3 = torch.float8_e4m3fn
HALVES = (torch.bfloat16, torch.float16)
SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
BLOCK = {"nvfp4": 16, "mxfp4": 32}


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def fp4_values(codes, scales):
    """Without the global scale."""
    values = torch.cat([SIZES, -SIZES])[torch.stack([codes % 16, codes // 16], -1).flatten(1).long()]
    factors = scales.double() if scales.dtype == E4M3 else 2 ** (scales.double() - 127)
    return values * factors.repeat_interleave(values.shape[1] // scales.shape[1], 1)


class Made(NamedTuple):
    kind: type
    arguments: dict
    dense: torch.Tensor

    def layer(self, backend="auto", **keywords):
        return self.kind(**self.arguments | keywords, backend=backend)

    def check(self, got, x):
        """Within twice the error of PyTorch's product with the rounded weights."""
        bias = self.arguments["bias"]
        exact = x.double() @ self.dense.T + bias
        theirs = torch.nn.functional.linear(x, self.dense.to(x.dtype), bias.to(x.dtype))
        assert (got.dtype, got.shape) == (theirs.dtype, theirs.shape)
        assert (got.cpu() - exact).abs().max() <= 2 * (theirs - exact).abs().max()


def fp4(name, n, k, scale_shape=None):
    """NVFP4 has some scales that are 0 or subnormal, and by default a global scale for each row."""
    codes = random_bytes(0, 256, n, k // 2)
    scales = (
        random_bytes(0, 127, n, k // 16).view(E4M3) if name == "nvfp4" else random_bytes(115, 124, n, k // 32)
    )
    arguments, dense = {"codes": codes, "scales": scales, "bias": torch.randn(n)}, fp4_values(codes, scales)
    if name == "nvfp4" or scale_shape is not None:
        arguments["global_scale"] = (1 + torch.rand((n,) if scale_shape is None else scale_shape)) / 999
        dense *= arguments["global_scale"].reshape(-1, 1)
    return Made(FP4Linear, arguments, dense)


def fp8(by, n, k):
    weight = (torch.randn(n, k) * 60).to(E4M3)
    scale = each = (
        1 + torch.rand({"tensor": (), "row": (n, 1), "block": (-(-n // 128), -(-k // 128))}[by])
    ) / 999
    if by == "block":
        each = torch.kron(scale, torch.ones(128, 128))[:n, :k]
    return Made(FP8Linear, {"weight": weight, "scale": scale, "bias": torch.randn(n)}, weight.double() * each)


def made(kind, n, k):
    return fp4(kind, n, k) if kind in BLOCK else fp8(kind, n, k)


KINDS = (*BLOCK, "tensor", "row", "block")


def assert_decodes_to(machine, layer, want):
    """One-hot tokens give the weights back. A sum has no -0, so zeros lose their sign."""
    with machine.running():
        got = layer.to(machine.device)(machine.put(torch.eye(want.shape[1], dtype=want.dtype)))
    assert_same_bits(got.T + 0, want + 0)
