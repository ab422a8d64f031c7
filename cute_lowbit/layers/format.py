"""What a format of weights has to do, and weights in one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch.nn.functional import pad

from cute_lowbit.gemm.arguments import Matrix
from cute_lowbit.gemm.expand import transposed_product
from cute_lowbit.gemm.spec import UNIT_ROWS
from cute_lowbit.ops.steps import Gate, Norm
from cute_lowbit.runtime import checks
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, buffer, every_plan

Tensors = Mapping[str, Any]
"""A format's own tensors by name, or buffers that stand for them. All have `weights` and `bias`."""

# Weights that are expanded at once: what a CPU's cache holds, or what keeps a GPU busy.
_CPU_BAND, _GPU_BAND = 2**19, 2**23


@dataclass(frozen=True)
class Format(ABC):
    """An instance says all of a layer but its tensors: K inputs, N outputs, and how the weights lie."""

    n: int
    k: int

    OPERANDS: ClassVar[tuple[str, ...]]
    """The tensors that a product reads, where a layer has them."""
    SAMPLES: ClassVar[tuple[str, ...]]
    """Kinds of random layer. `build`, `check` and `bench` know those without a colon by name."""
    ACTIVATIONS: ClassVar[tuple[torch.dtype, ...]] = (torch.float16, torch.bfloat16)
    """The dtypes that its kernels take, the usual one first."""
    HAS_C_DECODER: ClassVar[bool] = False
    """Whether a CPU multiplies by it through `cpu.c`, and so needs no dense copy to be fast."""

    @classmethod
    @abstractmethod
    def pack(cls, *arguments: Any, **keywords: Any) -> "PackedWeights":
        """Check and repack what `export` and `keywords` give. Nothing may share memory with them."""

    @classmethod
    @abstractmethod
    def sample(cls, name: str, n: int, k: int, device: Any) -> "PackedWeights":
        """Random weights of ordinary size."""

    @abstractmethod
    def export(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        """New tensors, as the public constructor takes them. It has to work on the meta device."""

    @abstractmethod
    def keywords(self) -> dict[str, Any]:
        """The other arguments of `pack`, as plain values."""

    @abstractmethod
    def dequantize(self, tensors: Tensors) -> torch.Tensor:
        """The dense [N, K] weights."""

    @abstractmethod
    def plan(self, choice: Choice, x: Buffer, dtype: torch.dtype, tensors: Tensors) -> Plan:
        """The whole layer, for at least one token. Where `choice` has no kernels, its reference."""

    @abstractmethod
    def columns(self, tensors: Tensors, runs: Sequence[range]) -> "PackedWeights":
        """The weights that give those outputs, one run after another."""

    @abstractmethod
    def rows(self, tensors: Tensors, inputs: range, with_bias: bool) -> "PackedWeights":
        """The weights that take only those inputs."""

    def matrix(self, choice: Choice, dtype: torch.dtype, tensors: Tensors, m: int = 1) -> Matrix | None:
        """The layer as one product of kernels, if that is all it is for m tokens of that dtype.

        Fused steps and experts build on it. Where there is none, they call `plan`.
        """
        return None

    def backward(self, choice: Choice, y: Buffer, tensors: Tensors) -> Plan | None:
        """`y @ dequantize()` for 16-bit y, where `choice` has kernels. With None, PyTorch works that out."""
        matrix = self.matrix(choice, y.dtype, tensors)
        return transposed_product(choice, matrix, y, self.k) if matrix else None

    @classmethod
    def projection(
        cls,
        choice: Choice,
        x: Buffer,
        parts: Sequence["PackedWeights"],
        norm: Norm | None,
        gate: Gate | None,
        residual: Buffer | None,
    ) -> Plan | None:
        """`residual + gate(cat(part(norm(x))))`, if a format with no `matrix` can share launches for that."""
        return None

    @classmethod
    def join(cls, parts: Sequence["PackedWeights"]) -> "PackedWeights | None":
        """Weights that give all their outputs side by side, where the format allows it."""
        return None

    @classmethod
    def stack(cls, parts: Sequence["PackedWeights"]) -> "Stacked | None":
        """Weights of one shape as one tall matrix for grouped products, if one kernel can read them all."""
        return None

    def reordered(self, weights: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
        """`weights` whose output i is their output `order[i]`. Only a format with an `x_map` is asked."""
        raise NotImplementedError

    def output_runs(self) -> list[int]:
        """The widths along N that a column shard splits one by one."""
        return [self.n]

    def function_plans(self, choice: Choice, tensors: Tensors) -> Iterable[Plan]:
        """Those of the format's plain functions, on weights like these."""
        return ()


_BY_KEY: dict[str, tuple[Any, tuple[str, ...]]] = {}


class PackedWeights(NamedTuple):
    format: Any
    tensors: Tensors

    @property
    def operands(self) -> dict[str, torch.Tensor]:
        return {name: held for name in self.format.OPERANDS if (held := self.tensors.get(name)) is not None}

    @property
    def kind(self) -> tuple:
        """Weights of one kind have the same plans."""
        return (self.format, *((name, each.shape, each.dtype) for name, each in self.operands.items()))

    def key(self) -> str:
        """Stands for the format and the names of the operands, since an operator takes no objects."""
        described = (self.format, tuple(self.operands))
        _BY_KEY[repr(described)] = described
        return repr(described)

    def buffers(self) -> dict[str, Buffer]:
        return {name: tensor.to("meta") for name, tensor in self.operands.items()}

    def plan(self, choice: Choice, m: int, dtype: torch.dtype) -> Plan:
        return self.format.plan(choice, buffer(m, self.format.k, dtype=dtype), dtype, self.buffers())

    def plans(self, choice: Choice, dtype: torch.dtype) -> list[Plan]:
        """For any M."""
        return every_plan(lambda choice, m: self.plan(choice, m, dtype), choice)

    def multiply(self, choice: Choice, x: torch.Tensor) -> torch.Tensor:
        """On that very choice, which may name a tile."""
        return linear.run_as(choice, x, self.key(), None, *self.operands.values())


class Stacked(NamedTuple):
    whole: PackedWeights
    """Only operands: each part's outputs in turn, padded to 16. An `x_map` has a row for each part."""
    parts: Sequence[PackedWeights]
    """The same numbers as were given, laid out anew where that was needed."""


def format_of(key: str) -> Any:
    return _BY_KEY[key][0]


def from_key(key: str, operands: Sequence[torch.Tensor]) -> PackedWeights:
    described, names = _BY_KEY[key]
    return PackedWeights(described, dict(zip(names, operands, strict=True)))


def check_input(x: torch.Tensor, key: str, dtype: Any, *operands: torch.Tensor) -> None:
    checks.tensor("x", x, checks.FLOATS)
    checks.width("x", x, format_of(key).k)
    for operand in operands:
        checks.same_device("the layer", operand, x=x)


@operation(check=check_input, hint=lambda x, key, *_: (key, x.numel()), returns=1)
def linear(choice: Choice, x: Buffer, key: str, dtype: torch.dtype | None, *operands: Buffer) -> Plan:
    """The one operator of every format. `dtype` is the output's, if it is not that of x."""
    weights, dtype = from_key(key, operands), dtype or x.dtype
    if not x.numel():
        return Plan(results=(x.new_empty((*x.shape[:-1], weights.format.n), dtype=dtype),))
    return weights.format.plan(choice, x, dtype, weights.tensors)


def kernel_vector(values: torch.Tensor | None, length: int) -> Any:
    """A private copy of per-feature floats, padded with zeros, in a dtype that kernels read."""
    if values is None:
        return None
    dtype = values.dtype if values.dtype in checks.FLOATS else torch.float32
    return pad(values.detach().to(dtype), (0, length - len(values)))


def feature_scales(scales: torch.Tensor, n: int, width: int = 1, edges: Sequence[int] = ()) -> torch.Tensor:
    """fp32 [n]: feature i takes scale `i // width`, and one further for each edge that it has reached.

    A lone scale serves all.
    """
    if scales.numel() == 1:
        return scales.reshape(1).float().expand(n).clone()
    features = torch.arange(n, device=scales.device)
    return scales.reshape(-1).float()[sum((features >= edge for edge in edges), features // width)]


def bands(weights: torch.Tensor, k: int) -> Iterator[tuple[slice, slice]]:
    """A few of the tiles of [tiles, bytes] at a time, and their rows."""
    step = max(1, (_CPU_BAND if weights.is_cpu else _GPU_BAND) // (UNIT_ROWS * k))
    for first in range(0, len(weights), step):
        yield slice(first, first + step), slice(first * UNIT_ROWS, (first + step) * UNIT_ROWS)


def stacked_weights(parts: Sequence[PackedWeights]) -> torch.Tensor:
    """Shorter rows are padded with zero bytes."""
    each = [held["weights"] for _, held in parts]
    width = max(weights.shape[1] for weights in each)
    return torch.cat([w if w.shape[1] == width else pad(w, (0, width - w.shape[1])) for w in each])


def stacked_vectors(parts: Sequence[PackedWeights], name: str, rows: int, absent: float) -> Any:
    """fp32, with a value for each of every part's `rows`, where a part may have one for all, or none."""
    each = [held[name] for _, held in parts]
    some = next((values for values in each if values is not None), None)
    if some is None:
        return None
    filler = some.new_full((1,), absent)
    return torch.cat([(filler if values is None else values).float().expand(rows) for values in each])


def pick(values: torch.Tensor | None, runs: Sequence[range], dim: int = 0) -> Any:
    return None if values is None else torch.cat([values.narrow(dim, r.start, len(r)) for r in runs], dim)


def joined_biases(biases: Sequence[torch.Tensor | None], widths: Sequence[int]) -> torch.Tensor | None:
    some = next((bias for bias in biases if bias is not None), None)
    if some is None:
        return None
    return torch.cat([some.new_zeros(n) if b is None else b[:n] for b, n in zip(biases, widths, strict=True)])
