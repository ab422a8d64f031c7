"""What FP4 and FP8 share: rows of small floats, whose sums may meet a scale for each output in fp32."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cute_lowbit.gemm.arguments import Matrix, Operands, Scales
from cute_lowbit.gemm.expand import transposed_product
from cute_lowbit.gemm.plan import product
from cute_lowbit.gemm.spec import UNIT_ROWS, Encoding
from cute_lowbit.layers import cpu
from cute_lowbit.layers.format import (
    Format,
    PackedWeights,
    Tensors,
    bands,
    feature_scales,
    kernel_vector,
    pick,
    stacked_vectors,
    stacked_weights,
)
from cute_lowbit.layers.linear import PackedLinear
from cute_lowbit.runtime import checks
from cute_lowbit.runtime.devices import check_target
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call, resized


@dataclass(frozen=True)
class SmallFloats(Format):
    """Its `weights` are uint8 [tiles, bytes], and its `output_scales` one value or one for each row."""

    HAS_C_DECODER = True

    @abstractmethod
    def decoded(self, weights: torch.Tensor) -> torch.Tensor:
        """fp32 [tiles * 16, K] for some tiles, without the output scales."""

    @abstractmethod
    def encoding(self, operand: torch.dtype, sm: int) -> Encoding:
        """How the kernels read the weights, on a target of that number."""

    @abstractmethod
    def cpu_decoder(self) -> cpu.Decoder:
        """How a CPU reads them."""

    @abstractmethod
    def random_units(self, n: int, k: int, generator: torch.Generator) -> tuple[torch.Tensor, None]:
        """For the first-use check."""

    def dequantize(self, tensors: Tensors) -> torch.Tensor:
        weights, scales = tensors["weights"], tensors["output_scales"]
        dense = weights.new_empty((len(weights) * UNIT_ROWS, self.k), dtype=torch.float32)
        for tiles, rows in bands(weights, self.k):
            dense[rows] = self.decoded(weights[tiles])
        return (dense if scales is None else dense.mul_(scales[:, None]))[: self.n]

    def plan(self, choice: Choice, x: Buffer, dtype: torch.dtype, tensors: Tensors) -> Plan:
        return self.product(choice, x, tensors)

    def matrix(self, choice: Choice, dtype: torch.dtype, tensors: Tensors, m: int = 1) -> Matrix | None:
        return (
            self._matrix(choice, dtype, tensors) if choice.for_kernels and dtype in self.ACTIVATIONS else None
        )

    def backward(self, choice: Choice, y: Buffer, tensors: Tensors) -> Plan:
        """Also where activations are rounded, and so the layer has no `matrix`."""
        return transposed_product(choice, self._matrix(choice, y.dtype, tensors), y, self.k)

    def _matrix(self, choice: Choice, dtype: torch.dtype, tensors: Tensors) -> Matrix:
        assert choice.device is not None
        check_target(choice.device)
        weights, scales = tensors["weights"], tensors.get("output_scales")
        rows, sm = len(weights) * UNIT_ROWS, int(choice.device.target.removeprefix("sm_").removesuffix("a"))
        by_output = None if scales is None else Scales(None, scales, rows // len(scales))
        described = (self.encoding(dtype, sm), rows, 8 * ceil_div(self.k, 8), weights, self.random_units)
        return Matrix(*described, tensors.get("bias"), scales=by_output)

    def product(self, choice: Choice, x: Buffer, tensors: Tensors, after_pre_pass: bool = False) -> Plan:
        weights, scales, bias = tensors["weights"], tensors.get("output_scales"), tensors.get("bias")
        out = x.new_empty((*x.shape[:-1], len(weights) * UNIT_ROWS))
        if choice.for_kernels is None:
            plan = call(self._without_kernels, (x, weights, scales, bias, choice.backend), out)
            return plan + resized(out, self.n)
        checks.half_operand(x)
        matrix = self._matrix(choice, x.dtype, tensors)
        plan = resized(x, matrix.k)
        operands = matrix.operands(plan.result, out, after_pre_pass=after_pre_pass)
        return plan + self.on_kernels(choice, matrix.encoding, operands, tensors) + resized(out, self.n)

    def on_kernels(self, choice: Choice, encoding: Encoding, operands: Operands, tensors: Tensors) -> Plan:
        return product(choice, encoding, operands, self.random_units)

    def _without_kernels(
        self, x: torch.Tensor, weights: torch.Tensor, scales: Any, bias: Any, backend: str
    ) -> torch.Tensor:
        """Weights are rounded to x's dtype, and all that follows is in fp32."""
        if (sums := cpu.product(self.cpu_decoder(), backend, x, weights)) is None:
            sums = self._reference_sums(x, weights)
        sums = sums if scales is None else sums.mul_(scales)
        return (sums if bias is None else sums.add_(bias)).to(x.dtype).view(*x.shape[:-1], -1)

    def _reference_sums(self, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        wide = x.reshape(-1, self.k).float()
        sums = wide.new_empty((len(wide), len(weights) * UNIT_ROWS))
        with torch.autocast(x.device.type, enabled=False):
            for tiles, rows in bands(weights, self.k):
                sums[:, rows] = wide @ self.decoded(weights[tiles]).to(x.dtype).float().T
        return sums

    def exported_scales(self, tensors: Tensors, shape: Sequence[int]) -> torch.Tensor:
        return tensors["output_scales"][: self.n].reshape(shape).clone()

    def exported_bias(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        return {} if tensors["bias"] is None else {"bias": tensors["bias"][: self.n].clone()}


class SmallFloatLinear(PackedLinear):
    """`pickle` can't load PyTorch's float8 tensors, so they travel as bytes."""

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        given = state["arguments"]
        names = [
            name for name, value in given.items() if getattr(value, "dtype", None) == torch.float8_e4m3fn
        ]
        given.update({name: given[name].view(torch.uint8) for name in names})
        return {**state, "float8_arguments": names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state, given = dict(state), state["arguments"]
        restored = {name: given[name].view(torch.float8_e4m3fn) for name in state.pop("float8_arguments")}
        super().__setstate__({**state, "arguments": given | restored})


def check_matrix(name: str, value: torch.Tensor, dtypes: Sequence[torch.dtype]) -> None:
    checks.tensor(name, value, dtypes, dims=2)
    if not value.numel():
        raise ValueError(f"{name} has shape {list(value.shape)}; wanted at least one row and column")
    if value.is_meta:
        raise ValueError(f"{name} is on the meta device; wanted real values, since they are checked")


def check_scales(name: str, values: torch.Tensor) -> None:
    checks.finite(name, values)
    if (negative := values.signbit()).any():
        place = negative.nonzero()[0].tolist()
        raise ValueError(f"{name} holds {values[tuple(place)].item()} at {place}; wanted no negative scale")


def kernel_scales(values: torch.Tensor, rows: int) -> torch.Tensor:
    """A private copy of one scale, or of one for each output."""
    return kernel_vector(values.flatten(), 1 if values.numel() == 1 else rows)


def cut_scales(values: torch.Tensor, runs: Sequence[range]) -> torch.Tensor:
    return values if values.numel() == 1 else pick(values, runs)


def joined_scales(scales: Sequence[torch.Tensor], widths: Sequence[int]) -> torch.Tensor:
    """[N, 1], or one value if that serves all. Nothing is requantised."""
    each = torch.cat([feature_scales(part, n) for part, n in zip(scales, widths, strict=True)])[:, None]
    return each[0] if (each == each[0]).all() else each


def stacked_operands(parts: Sequence[PackedWeights]) -> dict[str, Any]:
    rows = len(parts[0].tensors["weights"]) * UNIT_ROWS
    vectors = {
        name: stacked_vectors(parts, name, rows, absent)
        for name, absent in (("output_scales", 1), ("bias", 0))
    }
    return {"weights": stacked_weights(parts), **vectors}
