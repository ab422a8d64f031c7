"""EXL3's weights as a `Format`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from cute_lowbit.formats.exl3 import layout, products
from cute_lowbit.formats.exl3.trellis import GENERATORS, HALF_RATES, WHOLE_RATES
from cute_lowbit.formats.trellises import TILE, bands
from cute_lowbit.gemm.arguments import Matrix, Routed, Sorted
from cute_lowbit.layers.format import (
    Format,
    PackedWeights,
    Stacked,
    Tensors,
    kernel_vector,
    pick,
    stacked_vectors,
)
from cute_lowbit.ops.hadamard import gain_for
from cute_lowbit.ops.hadamard_blocks import BLOCK, hadamard, padded
from cute_lowbit.ops.steps import Gate, Norm
from cute_lowbit.runtime import checks
from cute_lowbit.runtime.plan import Buffer, Choice, Plan


@dataclass(frozen=True)
class Exl3(Format):
    """Where N or K is no multiple of 128, all of its tensors but the bias come `padded`."""

    codebook: str
    bits: float
    transforms: bool = True
    """Without them it is the bare product of interleaved inputs, which is timed and tested alone."""

    OPERANDS = ("weights", "suh", "svh", "bias", "gain", "sum_scales")
    SAMPLES = ("exl3_3", "exl3_4", "exl3_4:mcg", "exl3_2.5:mul1")

    @classmethod
    def pack(
        cls,
        trellis: torch.Tensor,
        suh: torch.Tensor,
        svh: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        codebook: str,
        n: int | None = None,
        k: int | None = None,
    ) -> PackedWeights:
        """`n` and `k` are the sizes without padding, which only a model's config knows."""
        bits = _check_trellis(trellis, codebook)
        columns, rows = (TILE * tiles for tiles in trellis.shape[:2])
        n = rows if n is None else checks.integer("n", n, rows - BLOCK + 1, rows)
        k = columns if k is None else checks.integer("k", k, columns - BLOCK + 1, columns)
        for name, scales, length in (("suh", suh, columns), ("svh", svh, rows)):
            checks.float_vector(name, scales, length)
            checks.finite(name, scales)
        if bias is not None:
            checks.float_vector("bias", bias, n)
        checks.same_device("trellis", trellis, suh=suh, svh=svh, bias=bias)
        gain = gain_for(suh[:k])
        tensors = {
            "weights": layout.pack(trellis),
            "suh": kernel_vector(suh, columns),
            "svh": kernel_vector(svh, rows),
            "bias": kernel_vector(bias, rows),
            "gain": gain,
            "sum_scales": svh.float() * (BLOCK**-0.5 / gain),
            **products.backward_gains(svh[:n]),
        }
        return PackedWeights(cls(n, k, codebook, bits), tensors)

    @classmethod
    def sample(cls, name: str, n: int, k: int, device: Any) -> PackedWeights:
        rate, _, codebook = name.removeprefix("exl3_").partition(":")
        shape = (padded(k) // TILE, padded(n) // TILE, int(TILE * float(rate)))
        trellis = torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, device=device)
        suh, svh = (torch.randn(padded(length), device=device).sign().half() for length in (k, n))
        return cls.pack(trellis, suh / k**0.5, svh, codebook=codebook or "mul1", n=n, k=k)

    def export(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        held = {name: tensors[name].clone() for name in ("suh", "svh")}
        held |= {} if tensors["bias"] is None else {"bias": tensors["bias"][: self.n].clone()}
        return {"trellis": layout.unpack(tensors["weights"], self.bits), **held}

    def keywords(self) -> dict[str, Any]:
        return {"codebook": self.codebook, "n": self.n, "k": self.k}

    def dequantize(self, tensors: Tensors) -> torch.Tensor:
        """In fp32, with both transforms, `suh` and `svh` folded in."""
        decoded = layout.decode(tensors["weights"], self.codebook, self.bits, torch.float16)
        dense = torch.cat([hadamard(band) for band in decoded])
        for columns in bands(dense.T, len(dense)):
            columns.copy_(hadamard(columns))
        return dense.mul_(tensors["suh"]).mul_(tensors["svh"][:, None])[: self.n, : self.k].contiguous()

    def plan(self, choice: Choice, x: Buffer, dtype: torch.dtype, tensors: Tensors) -> Plan:
        whole = PackedWeights(self, tensors)
        return products.layers(choice, x, [whole]) if self.transforms else products.bare(choice, x, whole)

    @classmethod
    def projection(
        cls,
        choice: Choice,
        x: Buffer,
        parts: Sequence[PackedWeights],
        norm: Norm | None,
        gate: Gate | None,
        residual: Buffer | None,
    ) -> Plan | None:
        fits = choice.for_kernels and products.fit_together(parts, gate)
        return products.layers(choice, x, parts, norm, gate, residual) if fits else None

    def backward(self, choice: Choice, y: Buffer, tensors: Tensors) -> Plan:
        return products.backward(choice, y, PackedWeights(self, tensors))

    @classmethod
    def stack(cls, parts: Sequence[PackedWeights]) -> Stacked | None:
        """The whole keeps the sizes of one expert."""
        if len({described for described, _ in parts}) > 1:
            return None
        first, names = parts[0].format, ("weights", "suh", "svh", "gain")
        tensors = {name: torch.cat([held[name] for _, held in parts]) for name in names}
        bias = stacked_vectors(parts, "bias", padded(first.n), 0.0)
        return Stacked(PackedWeights(first, {**tensors, "bias": bias}), parts)

    def product_matrix(self, choice: Choice, dtype: torch.dtype, tensors: Tensors) -> Matrix:
        return products.matrix(choice, dtype, PackedWeights(self, tensors))

    def grouped_plan(
        self,
        choice: Choice,
        x: Buffer,
        stacks: Sequence[PackedWeights],
        groups: Sorted | Routed,
        experts: Buffer,
        gate: Gate | None,
    ) -> Plan:
        return products.experts(choice, x, stacks, groups, experts, gate)

    def bare(self, tensors: Tensors) -> PackedWeights:
        return PackedWeights(replace(self, n=padded(self.n), k=padded(self.k), transforms=False), tensors)

    def columns(self, tensors: Tensors, runs: Sequence[range]) -> PackedWeights:
        whole, blocks = self.export(tensors), _whole_blocks(runs, self.n, "outputs")
        return self.pack(
            pick(whole["trellis"], _tiles(blocks), 1),
            whole["suh"],
            pick(whole["svh"], blocks),
            pick(whole.get("bias"), runs),
            codebook=self.codebook,
            n=sum(map(len, runs)),
            k=self.k,
        )

    def rows(self, tensors: Tensors, inputs: range, with_bias: bool) -> PackedWeights:
        whole, blocks = self.export(tensors), _whole_blocks([inputs], self.k, "inputs")
        return self.pack(
            pick(whole["trellis"], _tiles(blocks)),
            pick(whole["suh"], blocks),
            whole["svh"],
            whole.get("bias") if with_bias else None,
            codebook=self.codebook,
            n=self.n,
            k=len(inputs),
        )


def _whole_blocks(runs: Sequence[range], size: int, what: str) -> list[range]:
    """The runs, with the padding if the last one ends where the layer does."""
    for run in runs:
        if run.start % BLOCK or (run.stop % BLOCK and (run.stop != size or run is not runs[-1])):
            raise ValueError(
                f"{what} {run.start} to {run.stop} of {size} cut a block of {BLOCK}, which this EXL3 layer's "
                "Hadamard transform mixes, in two; use fewer shards"
            )
    return [range(run.start, padded(run.stop)) for run in runs]


def _tiles(runs: Sequence[range]) -> list[range]:
    return [range(run.start // TILE, run.stop // TILE) for run in runs]


def _check_trellis(trellis: torch.Tensor, codebook: str) -> float:
    """Its bits per weight."""
    if not isinstance(codebook, str) or codebook not in GENERATORS:
        raise ValueError(f"codebook is {codebook!r}; wanted one of {', '.join(map(repr, GENERATORS))}")
    checks.tensor("trellis", trellis, (torch.int16,), dims=3)
    *tiles, length = shape = list(trellis.shape)
    if any(not count or TILE * count % BLOCK for count in tiles):
        raise ValueError(
            f"trellis has shape {shape}; wanted [K / 16, N / 16, 16 * bits], "
            f"with K and N positive multiples of {BLOCK}"
        )
    rates = WHOLE_RATES + HALF_RATES * (codebook == "mul1")
    if length / TILE not in rates:
        raise ValueError(
            f"trellis has shape {shape}, which is {length / TILE:g} bits per weight; wanted 1 to 8, or with "
            f"the codebook 'mul1' also {', '.join(map(str, HALF_RATES))}, and codebook is {codebook!r}"
        )
    return rates[rates.index(length / TILE)]
