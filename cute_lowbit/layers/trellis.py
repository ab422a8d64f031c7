"""QTIP's linear layer."""

from collections.abc import Mapping
from typing import Any

import torch

from cute_lowbit.formats import hadamard, qtip, qtip_units
from cute_lowbit.layers.base import PackedLinear, kernel_vector
from cute_lowbit.layers.replay import replayed
from cute_lowbit.ops import checks
from cute_lowbit.ops import qtip as ops
from cute_lowbit.ops.qtip_transforms import scaled_hadamard, transform_width

# Inputs enter the product about 2**5 times smaller than they came, which leaves fp16 room for the sums.
_HEADROOM_BITS = 5
_MAX_GAIN_BITS = 64


class TrellisLinear(PackedLinear):
    """`SV * U(W @ U.T(SU * x)) + bias`, where W is trellis-coded and decoded inside the product.

    The tensors are a QTIP checkpoint's, and `config` is its `quip_params`; `tlut` is None for a computed
    codebook. With `rcp` 1 the input's transform, and with 2 the output's, is `tp_rank` smaller ones.
    """

    _tlut: torch.Tensor | None
    _su: torch.Tensor
    _sv: torch.Tensor
    _in_signs: torch.Tensor
    _out_signs: torch.Tensor
    _gain: torch.Tensor

    def __init__(
        self,
        trellis: torch.Tensor,
        tlut: torch.Tensor | None,
        SU: torch.Tensor,
        SV: torch.Tensor,
        *,
        config: Mapping[str, Any],
        bias: torch.Tensor | None = None,
        rcp: int = 0,
        tp_rank: int = 8,
        backend: str = "auto",
    ) -> None:
        code = ops.parse_config(config)
        n, k = ops.check_tensors(trellis, tlut, SU, SV, code)
        if bias is not None:
            checks.float_vector("bias", bias, n)
        checks.same_device("trellis", trellis, bias=bias)
        super().__init__(k, n, backend, torch.float32)
        self._quip_params, self._code = dict(config), code
        self.rcp = ops.integer("rcp", rcp, 0, 2)
        self.tp_rank = ops.integer("tp_rank", tp_rank, min(self.rcp, 1))
        self._in_width = transform_width("SU", k, self.tp_rank if self.rcp == 1 else 1)
        self._out_width = transform_width("SV", n, self.tp_rank if self.rcp == 2 else 1)
        self._hold(trellis=trellis, tlut=tlut, SU=SU, SV=SV, bias=bias)

    @replayed
    def _forward(self, x: torch.Tensor) -> torch.Tensor:
        """fp16 or bf16 [..., K] -> [..., N] of the same dtype. Only the reference takes fp32."""
        self._check_input(x, checks.FLOATS, self._weights)
        gain, backend = self._gain, self.backend
        x = scaled_hadamard(x, self._in_signs, self._su, None, gain, self._in_width, True, backend)
        x = self._product(x, just_transformed=True)
        return scaled_hadamard(
            x, self._out_signs, self._sv, self._bias, gain, self._out_width, False, backend
        )

    def _product(self, x: torch.Tensor, just_transformed: bool = False) -> torch.Tensor:
        """`x @ W.T`, without the transforms."""
        return ops.trellis_matmul(x, self._weights, self._tlut, *self._code, just_transformed, self.backend)

    def dequantize(self) -> torch.Tensor:
        """The dense fp32 [N, K] weights, with both transforms, `SU` and `SV` folded in."""
        k = self.in_features
        # A row of W meets U.T(x), so it is U(row) that meets x.
        row_signs = _signs(self._in_width, False, self._su.device)
        bands = qtip_units.decode(self._weights, self._code, self._tlut, k)
        dense = torch.cat([hadamard.transform(band.float(), row_signs, self._in_width) for band in bands])
        for columns in qtip.bands(dense.T, self.out_features):
            columns.copy_(hadamard.transform(columns, self._out_signs, self._out_width))
        return dense.mul_(self._su).mul_(self._sv[:, None])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self._code.bits}, decode_mode={self._code.mode!r}"

    def _repack(self, **tensors: Any) -> dict[str, torch.Tensor | None]:
        n, k, code = self.out_features, self.in_features, self._code
        trellis, tlut = tensors["trellis"], tensors.get("tlut")
        ops.check_table(tlut, code)
        for name in ("tlut", "SU", "SV"):
            checks.finite(name, tensors.get(name))
        return {
            "_weights": qtip_units.pack(qtip.to_strings(trellis, code, n, k), code),
            "_tlut": None if tlut is None else tlut.clone(memory_format=torch.contiguous_format),
            "_su": kernel_vector(tensors["SU"], k),
            "_sv": kernel_vector(tensors["SV"], n),
            "_bias": kernel_vector(tensors.get("bias"), n),
            "_in_signs": _signs(self._in_width, True, trellis.device),
            "_out_signs": _signs(self._out_width, False, trellis.device),
            "_gain": _gain(tensors["SU"]),
        }

    def _export(self) -> dict[str, torch.Tensor]:
        trellis = qtip.to_trellis(qtip_units.unpack(self._weights, self._code, self.in_features), self._code)
        held = {"tlut": self._tlut, "SU": self._su, "SV": self._sv, "bias": self._bias}
        return {"trellis": trellis, **{name: t.clone() for name, t in held.items() if t is not None}}


def _signs(width: int, transposed: bool, device: torch.device) -> torch.Tensor:
    return hadamard.packed_signs(hadamard.dense_order(width), transposed).to(device)


def _gain(su: torch.Tensor) -> torch.Tensor:
    """The power of two that the input's transform multiplies by, and the output's divides by.

    It also cancels the size of `SU`, so that it does not matter which of `SU` and `SV` carries the scale.
    """
    size = su.double().square().mean().sqrt().log2().round().nan_to_num(0, 0, 0)
    return torch.exp2(-size.clamp(-_MAX_GAIN_BITS, _MAX_GAIN_BITS) - _HEADROOM_BITS).float().view(1)
