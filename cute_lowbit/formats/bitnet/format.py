"""BitNet's weights as a `Format`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch.nn.functional import pad

from cute_lowbit.formats.bitnet import layout, wmma
from cute_lowbit.gemm.arguments import MAX_SCALE_EDGES, Matrix, Operands, Scales
from cute_lowbit.gemm.plan import product
from cute_lowbit.gemm.spec import UNIT_K, UNIT_ROWS
from cute_lowbit.layers.format import (
    Format,
    PackedWeights,
    Stacked,
    Tensors,
    feature_scales,
    joined_biases,
    kernel_vector,
    pick,
    stacked_vectors,
    stacked_weights,
)
from cute_lowbit.ops.quantize import quantize, work_dtype
from cute_lowbit.runtime import checks
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, buffer, call, every_plan, resized


@dataclass(frozen=True)
class BitNet(Format):
    """N and K may fall short of the packed weights': the rest is padding."""

    scale_width: int
    scale_edges: tuple[int, ...]
    """With `scale_width`, as `feature_scales` takes them."""
    segments: tuple[int, ...] | None = None
    fragment_layout: bool = False
    quantises_in_fp32: bool = False
    """Even bf16 input, as some checkpoints were trained to."""

    OPERANDS = ("weights", "scales", "bias")
    HAS_C_DECODER = True
    SAMPLES = ("bitnet",)
    ACTIVATIONS = checks.FLOATS

    @classmethod
    def pack(
        cls,
        packed: torch.Tensor,
        ws: torch.Tensor,
        bias: torch.Tensor | None = None,
        segments: Sequence[int] | None = None,
        shape: tuple[int, int] | None = None,
        reorders: bool = True,
        quantises_in_fp32: bool = False,
    ) -> PackedWeights:
        n, k = layout.check_packed(packed)
        checks.tensor("ws", ws, checks.FLOATS)
        if bias is not None:
            checks.float_vector("bias", bias, n)
        checks.same_device("packed", packed, ws=ws, bias=bias)
        checks.finite("ws", ws)
        # Any other K would need padding, and the original layout is nearly as fast.
        fragment_layout, scales = reorders and k % UNIT_K == 0, scale_map(ws, n, segments)
        tensors = {
            "weights": layout.pack(layout.unpack(packed), fragment_layout),
            "scales": ws.clone(memory_format=torch.contiguous_format),
            "bias": kernel_vector(bias, n),
        }
        held = None if segments is None else tuple(segments)
        return PackedWeights(
            cls(*shape or (n, k), *scales, held, fragment_layout, quantises_in_fp32), tensors
        )

    @classmethod
    def from_ternary(
        cls, w: torch.Tensor, ws: torch.Tensor, bias: Any = None, segments: Any = None, **keywords: Any
    ) -> PackedWeights:
        """From int8 [N, K] weights of any shape, which it pads."""
        n, k = w.shape
        more_rows, more_columns = -n % UNIT_ROWS, -k % layout.K_MULTIPLE
        if segments:
            segments = [*segments[:-1], segments[-1] + more_rows]
        elif ws.numel() > 1:
            ws = pad(ws, (0, more_rows))
        if more_rows or more_columns:
            w = pad(w, (0, more_columns, 0, more_rows))
        return cls.pack(layout.pack(w), ws, kernel_vector(bias, len(w)), segments, (n, k), **keywords)

    @classmethod
    def sample(cls, name: str, n: int, k: int, device: Any) -> PackedWeights:
        w = torch.randint(-1, 2, (n, k), dtype=torch.int8, device=device)
        return cls.from_ternary(w, torch.full((1,), (1.5 / k) ** 0.5, device=device))

    def export(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        packed = layout.pack(layout.unpack(tensors["weights"], self.fragment_layout))
        held = {"ws": tensors["scales"], "bias": tensors["bias"]}
        return {"packed": packed, **{name: t.clone() for name, t in held.items() if t is not None}}

    def keywords(self) -> dict[str, Any]:
        kept = {"segments": self.segments, "shape": (self.n, self.k), "reorders": self.fragment_layout}
        return {**kept, "quantises_in_fp32": self.quantises_in_fp32}

    def ternary(self, tensors: Tensors) -> torch.Tensor:
        return layout.unpack(tensors["weights"], self.fragment_layout)[: self.n, : self.k]

    def output_scales(self, ws: torch.Tensor, n: int | None = None) -> torch.Tensor:
        """fp32, for each output, or for `n` rows that take in the padding."""
        return feature_scales(ws, n or self.n, self.scale_width, self.scale_edges)

    def dequantize(self, tensors: Tensors) -> torch.Tensor:
        return self.ternary(tensors) * self.output_scales(tensors["scales"])[:, None]

    def matrix(self, choice: Choice, dtype: torch.dtype, tensors: Tensors, m: int = 1) -> Matrix | None:
        if choice.for_kernels is None or wmma.is_chosen(choice) or len(self.scale_edges) > MAX_SCALE_EDGES:
            return None
        packed, k = tensors["weights"], 4 * tensors["weights"].shape[1]
        return Matrix(
            *(layout.encoding(k, self.fragment_layout), len(packed), k, packed, _random_units),
            bias=tensors.get("bias"),
            scales=Scales(None, tensors["scales"], self.scale_width, self.scale_edges),
            quantiser=work_dtype(dtype, self.quantises_in_fp32),
        )

    def plan(self, choice: Choice, x: Buffer, dtype: torch.dtype, tensors: Tensors) -> Plan:
        plan = quantize.plan(choice, x, self.quantises_in_fp32)
        a, s = plan.results
        return plan + self.product(choice, a, s, dtype, tensors, after_pre_pass=True)

    def product(
        self, choice: Choice, a: Buffer, s: Buffer, dtype: torch.dtype, tensors: Tensors, **timing: Any
    ) -> Plan:
        """Of activations that are already quantised. `timing` is as for `Operands`."""
        packed, bias, (rows, quarter_k) = tensors["weights"], tensors.get("bias"), tensors["weights"].shape
        out, plan = a.new_empty((*a.shape[:-1], rows), dtype=dtype), resized(a, 4 * quarter_k)
        a, scales = plan.result, Scales(s, tensors["scales"], self.scale_width, self.scale_edges)
        by_wmma = wmma.is_chosen(choice)
        if not a.numel():
            plan = Plan()
        elif by_wmma:
            given = (a, packed, self.fragment_layout, *scales, bias, dtype, choice.backend == "wmma")
            plan += call(wmma.product, given, out, backend="wmma")
        elif choice.for_kernels is None:
            plan += call(self._reference, (a, s, dtype, packed, scales.features, bias, choice.backend), out)
        else:
            if len(scales.edges) > MAX_SCALE_EDGES:
                each = buffer(rows, dtype=torch.float32)
                plan += call(feature_scales, (scales.features, rows, scales.width, scales.edges), each)
                scales, timing["weights_static"] = Scales(s, each, 1), False
            operands = Operands(a, packed, out, bias, None, scales, **timing)
            plan += product(
                choice, layout.encoding(4 * quarter_k, self.fragment_layout), operands, _random_units
            )
        return plan + resized(out, self.n)

    def _reference(self, a: torch.Tensor, s: torch.Tensor, dtype: torch.dtype, *weights: Any) -> torch.Tensor:
        packed, ws, bias, backend = weights
        sums = layout.integer_product(a.view(-1, a.shape[-1]), packed, self.fragment_layout, backend)
        each = self.output_scales(ws, len(packed))
        return layout.rescale(sums, s, each, bias).to(dtype).view(*a.shape[:-1], -1)

    def function_plans(self, choice: Choice, tensors: Tensors) -> Iterator[Plan]:
        def plan(choice: Choice, m: int) -> Plan:
            a, s = buffer(m, self.k, dtype=torch.int8), buffer(m, dtype=torch.float32)
            return BitNet(self.n, self.k, self.n, ()).product(choice, a, s, torch.bfloat16, tensors)

        yield from every_plan(plan, choice)

    def output_runs(self) -> list[int]:
        leading = list(self.segments or ())[:-1]
        return [*leading, self.n - sum(leading)]

    def _like(self, w: torch.Tensor, scales: torch.Tensor, bias: Any, segments: list[int]) -> PackedWeights:
        """`scales` are per feature. They are kept so only where they vary within a segment."""
        parts, keywords = scales.split(segments), {"quantises_in_fp32": self.quantises_in_fp32}
        keywords["reorders"] = self.fragment_layout or self.k % UNIT_K != 0
        if all((part == part[0]).all() for part in parts):
            return self.from_ternary(w, torch.stack([part[0] for part in parts]), bias, segments, **keywords)
        return self.from_ternary(w, scales, bias, **keywords)

    def columns(self, tensors: Tensors, runs: Sequence[range]) -> PackedWeights:
        whole = (self.ternary(tensors), self.output_scales(tensors["scales"]), tensors["bias"])
        w, scales, bias = (pick(each, runs) for each in whole)
        return self._like(w, scales, bias, [len(run) for run in runs])

    def rows(self, tensors: Tensors, inputs: range, with_bias: bool) -> PackedWeights:
        w, bias = pick(self.ternary(tensors), [inputs], 1), tensors["bias"] if with_bias else None
        return self._like(w, self.output_scales(tensors["scales"]), bias, self.output_runs())

    @classmethod
    def join(cls, parts: Sequence[PackedWeights]) -> PackedWeights | None:
        if len({each.quantises_in_fp32 for each, _ in parts}) > 1:
            return None
        return parts[0].format._like(
            torch.cat([each.ternary(tensors) for each, tensors in parts]),
            torch.cat([each.output_scales(tensors["scales"]) for each, tensors in parts]),
            joined_biases([tensors["bias"] for _, tensors in parts], [each.n for each, _ in parts]),
            [width for each, _ in parts for width in each.output_runs()],
        )

    @classmethod
    def stack(cls, parts: Sequence[PackedWeights]) -> Stacked | None:
        if len({(each.fragment_layout, each.quantises_in_fp32) for each, _ in parts}) > 1:
            return None
        weights = stacked_weights(parts)
        rows = len(weights) // len(parts)
        scales = [each.output_scales(held["scales"], rows) for each, held in parts]
        tensors = {
            "weights": weights,
            "scales": torch.cat(scales),
            "bias": stacked_vectors(parts, "bias", rows, 0),
        }
        whole = replace(parts[0].format, n=len(weights), scale_width=1, scale_edges=(), segments=None)
        return Stacked(PackedWeights(whole, tensors), parts)


def _random_units(n: int, k: int, generator: torch.Generator) -> tuple[torch.Tensor, None]:
    return torch.randint(-128, 128, (n, k // 4), generator=generator, dtype=torch.int8), None


def scale_map(ws: torch.Tensor, n: int, segments: Sequence[int] | None) -> tuple[int, tuple[int, ...]]:
    """The width and edges that `feature_scales` takes."""
    count = ws.numel()
    if segments is None:
        if count != 1 and count != n:
            raise ValueError(
                f"ws holds {count} scales; wanted 1 or N = {n}, or else `segments` with the width of each one"
            )
        return n // count, ()
    if not isinstance(segments, Sequence) or not all(isinstance(w, int) and w > 0 for w in segments):
        raise ValueError(f"segments is {segments!r}; wanted a sequence of positive widths")
    if sum(segments) != n or len(segments) != count:
        raise ValueError(
            f"segments {list(segments)} has {len(segments)} widths that add up to {sum(segments)}; "
            f"wanted one for each of the {count} scales in ws, adding up to N = {n}"
        )
    if all(width == segments[0] for width in segments):
        return segments[0], ()
    return n, tuple(accumulate(segments[:-1]))
