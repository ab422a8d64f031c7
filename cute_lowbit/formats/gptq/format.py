"""GPTQ's weights as a `Format`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from cute_lowbit.formats.gptq import fields, layout, q4_matrix
from cute_lowbit.formats.gptq.config import Config, Zeros, decode_zeros, encode_zeros, read_zeros
from cute_lowbit.formats.gptq.layout import Columns, Layout
from cute_lowbit.gemm.arguments import Matrix
from cute_lowbit.gemm.plan import product
from cute_lowbit.gemm.spec import UNIT_ROWS
from cute_lowbit.layers.format import (
    Format,
    PackedWeights,
    Stacked,
    Tensors,
    joined_biases,
    kernel_vector,
    pick,
    stacked_vectors,
    stacked_weights,
)
from cute_lowbit.ops.gather import gather
from cute_lowbit.runtime import checks
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call, resized

_WHOLE_WORDS = 32  # So many zero points fill words, at any bits.
_SAMPLE_GROUP_SIZE = 128
_SAMPLE_BITS = {"gptq": 4, "gptq2": 2, "gptq3": 3, "gptq8": 8}


@dataclass(frozen=True)
class Gptq(Format):
    """Only `export` needs the `idle` tensors. They are of groups with no input, as in a row shard."""

    layout: Layout
    config: Config
    zero_storage: Zeros
    groups: int
    g_idx_dtype: torch.dtype | None
    g_idx_is_blank: bool

    OPERANDS = ("weights", "x_map", "bias")
    HAS_C_DECODER = True
    SAMPLES = tuple(
        name + variant
        for name in _SAMPLE_BITS
        for variant in ("", ":zeros", ":act_order", ":zeros,act_order")
    )

    @classmethod
    def pack(
        cls,
        qweight: torch.Tensor,
        qzeros: torch.Tensor,
        scales: torch.Tensor,
        g_idx: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        *,
        config: Mapping[str, Any],
    ) -> PackedWeights:
        parsed = Config.parse(config)
        n, k = fields.check_tensors(qweight, qzeros, scales, g_idx, parsed.bits)
        if bias is not None:
            checks.float_vector("bias", bias, n)
        checks.same_device("qweight", qweight, bias=bias)
        checks.finite("scales", scales := scales.detach())
        groups = fields.input_groups(g_idx, k, parsed.group_size, scales)
        is_blank = g_idx is not None and not g_idx.any()
        if parsed.needs_g_idx and groups.any() and (g_idx is None or is_blank):
            raise ValueError(
                "g_idx is missing or all zeros, and the config sets desc_act, so the order of the inputs is "
                "lost; if they are in order, set desc_act to false"
            )
        zeros, storage = read_zeros(qzeros, parsed, n)
        chosen, columns = layout.choose(parsed.bits, groups, scales, zeros)
        weights = layout.pack(qweight, scales, zeros, chosen, columns)
        idle = (groups.bincount(minlength=len(scales)) == 0).nonzero()[:, 0]
        tensors = {
            "weights": weights,
            **columns._asdict(),
            "bias": kernel_vector(bias, len(weights) * UNIT_ROWS),
        }
        tensors |= {"idle_groups": idle, "idle_scales": scales[idle], "idle_zeros": zeros[idle]}
        dtype = None if g_idx is None else g_idx.dtype
        return PackedWeights(cls(n, k, chosen, parsed, storage, len(scales), dtype, is_blank), tensors)

    @classmethod
    def pack_together(cls, matrices: Sequence[Mapping[str, Any]]) -> list[PackedWeights] | None:
        """From `pack`'s arguments for matrices of one shape, if they have the same groups.

        They are packed as one, since the time to pack a small matrix is nearly all overhead.
        """
        first, count = matrices[0], len(matrices)
        kinds = [{name: getattr(value, "dtype", value) for name, value in each.items()} for each in matrices]
        if (n := first["qweight"].shape[1]) % _WHOLE_WORDS or kinds.count(kinds[0]) < count:
            return None
        g_idx = first.get("g_idx")
        if g_idx is not None and (torch.stack([each["g_idx"] for each in matrices]) != g_idx).any():
            return None
        names = [name for name in ("qweight", "qzeros", "scales", "bias") if first.get(name) is not None]
        joined = {name: torch.cat([each[name] for each in matrices], -1) for name in names}
        whole, held = cls.pack(**{**first, **joined})
        axes = {"weights": 0, "bias": 0, "idle_scales": 1, "idle_zeros": 1}
        cut = {name: held[name].chunk(count, axis) for name, axis in axes.items() if held[name] is not None}
        parts = ({**held, **{name: pieces[index] for name, pieces in cut.items()}} for index in range(count))
        return [PackedWeights(replace(whole, n=n), tensors) for tensors in parts]

    @classmethod
    def sample(cls, name: str, n: int, k: int, device: Any) -> PackedWeights:
        """Groups of 128, with fp16 scales."""
        bits, size, sym = _SAMPLE_BITS.get(name.partition(":")[0], 4), _SAMPLE_GROUP_SIZE, "zeros" not in name
        shape, middle = (ceil_div(k, size), n), 2 ** (bits - 1)
        qweight = torch.randint(-(2**31), 2**31, (k * bits // 32, n), dtype=torch.int32, device=device)
        low, high = (middle, middle + 1) if sym else (0, 2 * middle)
        zeros = torch.randint(low, high, shape, dtype=torch.uint8, device=device)
        scales = ((0.5 + torch.rand(shape, device=device)) / (0.625 * middle * k**0.5)).half()
        g_idx = (torch.randperm if "act_order" in name else torch.arange)(k, device=device) // size
        config = {"bits": bits, "group_size": size, "sym": sym, "checkpoint_format": "gptq_v2"}
        return cls.pack(qweight, encode_zeros(zeros, Zeros.AS_THEY_ARE, bits), scales, g_idx, config=config)

    def export(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        weights, bits, idle = tensors["weights"], self.config.bits, tensors["idle_groups"]
        qweight = weights.new_empty((self.k * bits // 32, self.n), dtype=torch.int32)
        scales, zeros = (
            tensors[name].new_empty((self.groups, self.n)) for name in ("idle_scales", "idle_zeros")
        )
        scales[idle], zeros[idle] = tensors["idle_scales"], tensors["idle_zeros"]
        layout.unpack(weights, qweight, scales, zeros, self.layout, _columns(tensors))
        given = {"qweight": qweight, "qzeros": encode_zeros(zeros, self.zero_storage, bits), "scales": scales}
        if self.g_idx_dtype is not None:
            given["g_idx"] = self.input_groups(tensors).to(self.g_idx_dtype) * (not self.g_idx_is_blank)
        if tensors["bias"] is not None:
            given["bias"] = tensors["bias"][: self.n].clone()
        return given

    def keywords(self) -> dict[str, Any]:
        return {"config": self.config.as_dict()}

    def input_groups(self, tensors: Tensors) -> torch.Tensor:
        """The int32 `g_idx` that holds for these weights, whether or not they came with one."""
        return layout.input_groups(_columns(tensors), self.k, self.layout).int()

    def dequantize(self, tensors: Tensors) -> torch.Tensor:
        dtype = tensors["idle_scales"].dtype
        return layout.dequantize(tensors["weights"], self.k, self.layout, _columns(tensors), dtype)[: self.n]

    def matrix(self, choice: Choice, dtype: torch.dtype, tensors: Tensors, m: int = 1) -> Matrix | None:
        if choice.for_kernels is None or dtype not in self.ACTIVATIONS:
            return None
        weights, encoding = tensors["weights"], layout.encoding(self.layout, dtype)
        sizes, sample = (
            (len(weights) * UNIT_ROWS, 8 * ceil_div(self.k, 8)),
            partial(layout.random_units, self.layout),
        )
        return Matrix(encoding, *sizes, weights, sample, tensors.get("bias"), x_map=tensors.get("x_map"))

    def plan(self, choice: Choice, x: Buffer, dtype: torch.dtype, tensors: Tensors) -> Plan:
        weights, x_map, bias = (tensors.get(name) for name in self.OPERANDS)
        out = x.new_empty((*x.shape[:-1], tensors["weights"].shape[0] * UNIT_ROWS))
        if choice.for_kernels:
            checks.half_operand(x)
        if matrix := self.matrix(choice, x.dtype, tensors):
            plan = resized(x, matrix.k)
            plan += product(choice, matrix.encoding, matrix.operands(plan.result, out), matrix.sample)
        else:
            plan = Plan(results=(x,)) if x_map is None else gather.plan(choice, x, x_map)
            plan += call(layout.product, (plan.result, weights, self.layout, bias, choice.backend), out)
        return plan + resized(out, self.n)

    def function_plans(self, choice: Choice, tensors: Tensors) -> Iterator[Plan]:
        yield from q4_matrix.plans(choice, self.n, self.k)

    def _part(self, tensors: dict[str, Any]) -> PackedWeights:
        return self.pack(**tensors, config=self.config.of_a_part())

    def _words_of(self, run: range, what: str) -> range:
        bits = self.config.bits
        if run.start * bits % 32 or run.stop * bits % 32:
            raise ValueError(
                f"{what} {run.start} to {run.stop} cut a 32-bit word of {bits}-bit fields in two"
            )
        return range(run.start * bits // 32, run.stop * bits // 32)

    def columns(self, tensors: Tensors, runs: Sequence[range]) -> PackedWeights:
        whole, words = self.export(tensors), [self._words_of(run, "outputs") for run in runs]
        cut = {
            name: pick(whole[name], words if name == "qzeros" else runs, -1)
            for name in whole.keys() - {"g_idx"}
        }
        return self._part(whole | cut)

    def rows(self, tensors: Tensors, inputs: range, with_bias: bool) -> PackedWeights:
        """Keeps the groups that those inputs belong to, which under activation order is nearly all."""
        whole = self.export(tensors)
        groups, g_idx = pick(self.input_groups(tensors), [inputs]).unique(return_inverse=True)
        kept = {name: whole[name][groups] for name in ("qzeros", "scales")}
        qweight, bias = pick(whole["qweight"], [self._words_of(inputs, "inputs")]), whole.get("bias")
        return self._part(
            {**kept, "qweight": qweight, "g_idx": g_idx.int(), "bias": bias if with_bias else None}
        )

    @classmethod
    def join(cls, parts: Sequence[PackedWeights]) -> PackedWeights | None:
        kinds = {
            (each.config, each.zero_storage, each.groups, held["idle_scales"].dtype) for each, held in parts
        }
        if len(kinds) > 1 or any(each.n * each.config.bits % 32 for each, _ in parts):
            return None
        g_idx, *others = (each.input_groups(held) for each, held in parts)
        if not all(other.equal(g_idx) for other in others):
            return None
        states = [each.export(held) for each, held in parts]
        tensors = {name: torch.cat([s[name] for s in states], 1) for name in ("qweight", "qzeros", "scales")}
        bias = joined_biases([state.get("bias") for state in states], [each.n for each, _ in parts])
        return parts[0].format._part({**tensors, "g_idx": g_idx, "bias": bias})

    @classmethod
    def stack(cls, parts: Sequence[PackedWeights]) -> Stacked | None:
        if len({each.layout.bits for each, _ in parts}) > 1:
            return None
        common = layout.common([each.layout for each, _ in parts])
        parts = [each._laid_out(held, common) for each, held in parts]
        first, weights = parts[0].format, stacked_weights(parts)
        rows = len(weights) * UNIT_ROWS
        tensors = {"weights": weights, "bias": stacked_vectors(parts, "bias", rows // len(parts), 0)}
        maps = [held["x_map"] for _, held in parts]
        if any(x_map is not None for x_map in maps):
            in_order = torch.arange(first.k, dtype=torch.int32, device=weights.device)
            tensors["x_map"] = pad_sequence([in_order if m is None else m for m in maps], True, -1)
        return Stacked(PackedWeights(replace(first, n=rows, layout=common), tensors), parts)

    def _laid_out(self, tensors: Tensors, wanted: Layout) -> PackedWeights:
        if self.layout._replace(scales_fit_both=wanted.scales_fit_both) == wanted:
            return PackedWeights(self, tensors)
        given, groups = self.export(tensors), self.input_groups(tensors).long()
        scales, zeros = given["scales"], decode_zeros(given["qzeros"], self.zero_storage, wanted.bits, self.n)
        _, columns = layout.choose(wanted.bits, groups, scales, zeros, wanted)
        weights = layout.pack(given["qweight"], scales, zeros, wanted, columns)
        return PackedWeights(
            replace(self, layout=wanted), {**tensors, "weights": weights, **columns._asdict()}
        )

    def reordered(self, weights: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
        return layout.reordered(weights, self.layout, order)


def _columns(tensors: Tensors) -> Columns:
    return Columns(tensors["x_map"], tensors["set_groups"])
