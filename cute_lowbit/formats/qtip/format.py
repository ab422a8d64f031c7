"""QTIP's weights as a `Format`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

from cute_lowbit.formats.qtip import backward, decode, layout
from cute_lowbit.formats.qtip.trellis import (
    COMPUTED_MODES,
    HASH_BITS,
    PUBLISHED_TABLE_BITS,
    TILE,
    Code,
    parse_config,
    to_strings,
    to_trellis,
)
from cute_lowbit.formats.trellises import bands
from cute_lowbit.gemm.arguments import Matrix, Operands
from cute_lowbit.gemm.plan import product
from cute_lowbit.layers.format import Format, PackedWeights, Tensors, kernel_vector, pick
from cute_lowbit.ops import hadamard_matrices, rowwise
from cute_lowbit.ops.hadamard import Part, gain_for, scaled_hadamard, together
from cute_lowbit.ops.steps import Gate, Norm, Source
from cute_lowbit.runtime import checks
from cute_lowbit.runtime.devices import Unavailable, check_target
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, buffer, call

PUBLISHED = {"decode_mode": "quantlut_sym", "L": HASH_BITS, "V": 2, "tlut_bits": PUBLISHED_TABLE_BITS}
PUBLISHED |= {"td_x": TILE, "td_y": TILE}
_CONFIG_KEYS = ("decode_mode", "L", "K", "V", "tlut_bits", "td_x", "td_y")


@dataclass(frozen=True)
class Qtip(Format):
    code: Code
    rcp: int
    tp_rank: int
    in_width: int
    out_width: int
    """Of each Hadamard transform."""
    transforms: bool = True
    """Without them it is the bare product, which is timed and tested alone."""

    OPERANDS = ("weights", "tlut", "su", "sv", "bias", "in_signs", "out_signs", "gain")
    SAMPLES = ("qtip2", "qtip3", "qtip4")

    @classmethod
    def pack(
        cls,
        trellis: torch.Tensor,
        SU: torch.Tensor,
        SV: torch.Tensor,
        tlut: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        *,
        config: Mapping[str, Any],
        rcp: int = 0,
        tp_rank: int = 8,
    ) -> PackedWeights:
        code = parse_config(config)
        n, k = _check_tensors(trellis, tlut, SU, SV, code)
        if bias is not None:
            checks.float_vector("bias", bias, n)
        checks.same_device("trellis", trellis, bias=bias)
        rcp = checks.integer("rcp", rcp, 0, 2)
        tp_rank = checks.integer("tp_rank", tp_rank, min(rcp, 1))
        in_width = _transform_width("SU", k, tp_rank if rcp == 1 else 1)
        out_width = _transform_width("SV", n, tp_rank if rcp == 2 else 1)
        for name, values in {"tlut": tlut, "SU": SU, "SV": SV}.items():
            checks.finite(name, values)
        tensors = {
            "weights": layout.pack(to_strings(trellis, code, n, k), code),
            "tlut": None if tlut is None else tlut.clone(memory_format=torch.contiguous_format),
            "su": kernel_vector(SU, k),
            "sv": kernel_vector(SV, n),
            "bias": kernel_vector(bias, n),
            "in_signs": _signs(in_width, True, trellis.device),
            "out_signs": _signs(out_width, False, trellis.device),
            "gain": gain_for(SU),
        }
        return PackedWeights(cls(n, k, code, rcp, tp_rank, in_width, out_width), tensors)

    @classmethod
    def sample(cls, name: str, n: int, k: int, device: Any) -> PackedWeights:
        bits = int(name[-1])
        trellis = torch.randint(-(2**15), 2**15, (n * k // 256, 16 * bits), dtype=torch.int16, device=device)
        su, sv = (torch.randn(length, device=device).sign() for length in (k, n))
        tlut = torch.randn(2**PUBLISHED_TABLE_BITS, 2, device=device).half()
        return cls.pack(trellis, su, sv / k**0.5, tlut, config={**PUBLISHED, "K": bits})

    def export(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        trellis = to_trellis(layout.unpack(tensors["weights"], self.code, self.k), self.code)
        held = {name: tensors[name.lower()] for name in ("tlut", "SU", "SV", "bias")}
        return {"trellis": trellis, **{name: t.clone() for name, t in held.items() if t is not None}}

    def keywords(self) -> dict[str, Any]:
        return {
            "config": dict(zip(_CONFIG_KEYS, self.code, strict=True)),
            "rcp": self.rcp,
            "tp_rank": self.tp_rank,
        }

    def dequantize(self, tensors: Tensors) -> torch.Tensor:
        """In fp32, with both transforms, `SU` and `SV` folded in."""
        # A row of W meets U.T(x), so it is U(row) that meets x.
        row_signs, transform = _signs(self.in_width, False, tensors["su"].device), hadamard_matrices.transform
        decoded = layout.decode(tensors["weights"], self.code, tensors["tlut"], self.k)
        dense = torch.cat([transform(band.float(), row_signs, self.in_width) for band in decoded])
        for columns in bands(dense.T, self.n):
            columns.copy_(transform(columns, tensors["out_signs"], self.out_width))
        return dense.mul_(tensors["su"]).mul_(tensors["sv"][:, None])

    def plan(self, choice: Choice, x: Buffer, dtype: torch.dtype, tensors: Tensors) -> Plan:
        if not self.transforms:
            return self._product(choice, x, tensors)
        plan = scaled_hadamard.plan(choice, x, *_way_in(tensors), self.in_width, True)
        plan += self._product(choice, plan.result, tensors)
        return plan + scaled_hadamard.plan(choice, plan.result, *_way_out(tensors), self.out_width, False)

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
        """A transform mixes a whole token, so no product can take it in. Like ones share a launch."""
        if choice.for_kernels is None:
            return None
        plan, starts = rowwise.plan(choice, x, Source(norm)), [0, *accumulate(each.n for each, _ in parts)]
        out, ways_in, ways_out, products = x.new_empty((*x.shape[:-1], starts[-1])), [], [], Plan()
        for (each, held), start in zip(parts, starts, strict=False):
            mixed = torch.empty_like(x)
            products += each._product(choice, mixed, held)
            ways_in.append((Part(plan.result, *_way_in(held), mixed), each.in_width))
            ways_out.append((Part(products.result, *_way_out(held), out, start), each.out_width))
        plan += together(choice, ways_in, True) + products + together(choice, ways_out, False)
        return plan + rowwise.plan(choice, out, Source(), gate, residual)

    def backward(self, choice: Choice, y: Buffer, tensors: Tensors) -> Plan:
        matrix = self._matrix(choice, y.dtype, tensors)
        return backward.plan(choice, y, matrix, PackedWeights(self, tensors))

    def _product(self, choice: Choice, x: Buffer, tensors: Tensors) -> Plan:
        weights, tlut, device = tensors["weights"], tensors.get("tlut"), choice.for_kernels
        out = x.new_empty((*x.shape[:-1], weights.shape[0] * self.code.tile_rows))
        if device is None:
            return call(layout.product, (x, weights, self.code, tlut), out)
        checks.half_operand(x)
        matrix = self._matrix(choice, x.dtype, tensors)
        operands = Operands(x, weights, out, table=tlut, after_pre_pass=self.transforms)
        return product(choice, matrix.encoding, operands, matrix.sample)

    def _matrix(self, choice: Choice, dtype: torch.dtype, tensors: Tensors) -> Matrix:
        """What lies between the transforms."""
        tlut, device = tensors.get("tlut"), choice.for_kernels
        assert device is not None
        check_target(device)
        if obstacle := layout.obstacle(self.code):
            raise Unavailable(f"no kernel multiplies this QTIP layer, since {obstacle}")
        stored = None if tlut is None else tlut.dtype
        encoding = layout.encoding(self.code, self.n, self.k, dtype, stored, device.shared_bytes)

        def sample(n: int, k: int, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor | None]:
            units = torch.randint(
                256, (n // TILE, 2 * k * self.code.bits), generator=generator, dtype=torch.uint8
            )
            return units, None if tlut is None else torch.randn(tlut.shape, generator=generator).to(stored)

        return Matrix(encoding, self.n, self.k, tensors["weights"], sample, table=tlut)

    def bare(self, tensors: Tensors) -> PackedWeights:
        return PackedWeights(replace(self, transforms=False), tensors)

    def function_plans(self, choice: Choice, tensors: Tensors) -> Iterator[Plan]:
        lut = buffer(2**self.code.state_bits, self.code.per_state, dtype=torch.float16)
        yield decode.qtip_decode.plan(choice, tensors["weights"], lut, self.code.bits, self.n, self.k)

    def columns(self, tensors: Tensors, runs: Sequence[range]) -> PackedWeights:
        (run,) = runs
        return self._part(tensors, 0, run, True)

    def rows(self, tensors: Tensors, inputs: range, with_bias: bool) -> PackedWeights:
        return self._part(tensors, 1, inputs, with_bias)

    def _part(self, tensors: Tensors, axis: int, run: range, with_bias: bool) -> PackedWeights:
        """Axis 0 is the outputs. `rcp` tells which side's transform is made of blocks."""
        side, rcp, scale = (("outputs", 2, "SV"), ("inputs", 1, "SU"))[axis]
        code, shape = self.code, (self.n, self.k)
        given: dict[str, Any] = self.export(tensors) | self.keywords()
        if len(run) != shape[axis]:
            if self.rcp != rcp:
                raise ValueError(
                    f"one Hadamard transform mixes all {shape[axis]} {side} of this QTIP layer; "
                    f"only a layer that was quantised with rcp = {rcp} can be split along them"
                )
            block, tile = shape[axis] // self.tp_rank, (code.tile_rows, code.tile_columns)[axis]
            stored = 2 * tile if code.kernel_layout else tile
            if any(edge % block or edge % stored for edge in (run.start, run.stop)):
                raise ValueError(
                    f"this QTIP layer's Hadamard transform mixes its {side} in blocks of {block}, stored in "
                    f"runs of {stored}; {side} {run.start} to {run.stop} would cut one in two"
                )
            strings = to_strings(given["trellis"], code, *shape)
            given["trellis"] = to_trellis(strings.narrow(axis, run.start // tile, len(run) // tile), code)
            given[scale], given["tp_rank"] = pick(given[scale], [run]), len(run) // block
        given["bias"] = pick(given.get("bias"), [range(self.n) if axis else run]) if with_bias else None
        return self.pack(**given)


def _way_in(tensors: Tensors) -> tuple[Buffer, Buffer, None, Buffer]:
    return tensors["in_signs"], tensors["su"], None, tensors["gain"]


def _way_out(tensors: Tensors) -> tuple[Buffer, Buffer, Buffer | None, Buffer]:
    return tensors["out_signs"], tensors["sv"], tensors.get("bias"), tensors["gain"]


def _check_tensors(
    trellis: torch.Tensor, tlut: torch.Tensor | None, su: torch.Tensor, sv: torch.Tensor, code: Code
) -> tuple[int, int]:
    """N and K of a checkpoint's layer."""
    checks.tensor("trellis", trellis, (torch.int16,), dims=2)
    tile = (2 * TILE, 2 * TILE) if code.kernel_layout else (code.tile_rows, code.tile_columns)
    for name, vector, multiple in zip(("SV", "SU"), (sv, su), tile, strict=True):
        checks.tensor(name, vector, (*checks.FLOATS, torch.float64), dims=1)
        if not len(vector) or len(vector) % multiple:
            raise ValueError(
                f"{name} has shape {list(vector.shape)}; wanted a positive multiple of {multiple} values"
            )
    n, k = len(sv), len(su)
    wanted = [n * k // code.tile_size, code.tile_size * code.bits // 16]
    if list(trellis.shape) != wanted:
        raise ValueError(
            f"trellis has shape {list(trellis.shape)}; wanted {wanted} for {k} values in SU, {n} in SV "
            f"and config['K'] = {code.bits}"
        )
    _check_table(tlut, code)
    checks.same_device("trellis", trellis, tlut=tlut, SU=su, SV=sv)
    return n, k


def _check_table(tlut: Any, code: Code) -> None:
    if code.mode in COMPUTED_MODES:
        if tlut is not None:
            raise ValueError(f"tlut was given; wanted None, since {code.mode!r} computes its codebook")
        return
    checks.tensor("tlut", tlut, checks.FLOATS)
    wanted = [2**code.table_bits, code.per_state]
    if list(tlut.shape) != wanted:
        raise ValueError(f"tlut has shape {list(tlut.shape)}; wanted {wanted}, which is [2**tlut_bits, V]")


def _transform_width(name: str, length: int, blocks: int) -> int:
    """The width of each transform, when `blocks` of them cover the vector of that name."""
    if length % blocks:
        raise ValueError(f"{name} has {length} values; wanted a multiple of tp_rank = {blocks}, given rcp")
    width = length // blocks
    if not hadamard_matrices.exists(width):
        split = f" in tp_rank = {blocks} blocks" if blocks > 1 else ""
        raise ValueError(
            f"{name} has {length} values{split}, and QTIP has no Hadamard transform of width {width}; "
            f"wanted a power of two times 1 or one of {', '.join(map(str, hadamard_matrices.FACTORS))}"
        )
    return width


def _signs(width: int, transposed: bool, device: torch.device) -> torch.Tensor:
    return hadamard_matrices.packed_signs(hadamard_matrices.dense_order(width), transposed).to(device)
