"""The parts of a benchmark: an operation has a problem per shape, and contenders that solve it."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cute_lowbit.gemm import select
from cute_lowbit.gemm.spec import BLOCK_SCALED
from cute_lowbit.layers.linear import PackedLinear
from cute_lowbit.measure.timing import Call, copies_needed
from cute_lowbit.runtime import settings

OURS = "cute_lowbit"
PLAIN = f"{OURS}:plain"
"""The operation that another varies, timed in the same cell and so at the same clocks."""
FLOOR = "floor"
# No timed operation has FP4 activations.
DSL_BACKENDS = tuple(each for each in select.BACKENDS if each != BLOCK_SCALED)
BACKENDS = ("wmma", *DSL_BACKENDS)

MS = (1, 16, 64, 256, 1024, 4096)
LLAMA_SHAPES = ((4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192))

# Shapes and token counts that nothing was tuned on: the layers of Qwen2.5-7B, then of Llama-2-13B.
MODEL_SHAPES = (
    *((3584, 3584), (512, 3584), (18944, 3584), (3584, 18944)),
    *((5120, 5120), (13824, 5120), (5120, 13824)),
)
MODEL_MS = (3, 24, 48, 100, 500, 8192)


class Cell(NamedTuple):
    """One row of a table. A size that the operation lacks is 0."""

    op: str
    n: int
    k: int
    m: int


@dataclass(frozen=True)
class Contender:
    """One implementation, holding its copies of the weights.

    `calls` turns the inputs into one call per copy, or into none to sit this cell out. Its output, passed
    through `finish(output, inputs)`, must be within `tolerance` of the reference, relative to its norm.
    """

    calls: Callable[[Any], Sequence[Call]]
    tolerance: float = 0.0
    finish: Callable[[Any, Any], torch.Tensor] = lambda output, _: output


Builder = Callable[[], Contender]


class Problem(ABC):
    """Random weights of one shape."""

    # What no implementation can avoid, and so what sets the floor.
    read_bytes = 0
    write_bytes = 0
    operand_dtype: torch.dtype | None = None

    def __init__(self, n: int, k: int, device: str) -> None:
        self.n, self.k, self.device = n, k, device
        self.is_timed = device != "cpu"  # There it is only tested.
        self.packed_weights: list[tuple[Any, str]] = []
        """What our contenders have been built on so far, each with its backend. It has a `plan`."""

    def inputs(self, m: int) -> Any:
        """Random inputs for `m` tokens."""
        return None

    def multiplications(self, m: int) -> int:
        return m * self.n * self.k

    @abstractmethod
    def reference(self, inputs: Any) -> torch.Tensor:
        """The right answer, worked out by none of the contenders."""

    @abstractmethod
    def builders(self) -> dict[str, Builder]:
        """Our contenders, by name."""

    def originals(self, bitgemm: Path | None) -> dict[str, Builder]:
        """The kernels of the format's authors, built from the user's copy of their source."""
        return {}

    def cold_copies(self, weights: Any, weight_bytes: int | None = None) -> list[Any]:
        """Enough copies of a layer or of tensors that none is still cached when its turn comes again."""
        if isinstance(weights, PackedLinear):
            self.packed_weights.append((weights._packed, weights.backend))
        count = copies_needed(weight_bytes or self.read_bytes) if self.is_timed else 1
        return [copy.deepcopy(weights) for _ in range(count)]

    def random_integers(self, low: int, high: int, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.randint(low, high, shape, dtype=dtype, device=self.device)


@dataclass(frozen=True)
class Op:
    """An operation and its standard cells."""

    name: str
    title: str
    problem: Callable[[int, int, str], Problem]
    shapes: tuple[tuple[int, int], ...]
    ms: tuple[int, ...] = (0,)
    on_models: bool = False  # Whether it is also timed at MODEL_SHAPES.
    variant_of: str | None = None  # The simpler operation that its cost is quoted against.
    steps: int = 1  # Its times are per step of a call.
    host_time: bool = False
    sample: str | None = None  # The registered sample whose product it is.
    simulated: bool = False  # Whether `check` runs it in the simulator, though it has no sample.

    def cells(self) -> list[Cell]:
        return [Cell(self.name, n, k, m) for n, k in self.shapes for m in self.ms]

    def model_cells(self) -> list[Cell]:
        return [Cell(self.name, n, k, m) for n, k in MODEL_SHAPES for m in MODEL_MS if self.on_models]


def each_backend(build: Callable[[str], Contender], backends: Sequence[str]) -> dict[str, Builder]:
    """A builder for `auto`, and one for each backend by name."""
    named = {f"{OURS}:{backend}": functools.partial(build, backend) for backend in backends}
    return {OURS: functools.partial(build, "auto"), **named}


def without_dependent_launch(call: Call) -> Call:
    def plain_call() -> object:
        with settings.override(pdl=False):
            return call()

    return plain_call


def on_each_copy(function: Callable[[Any], object], copies: Sequence[Any]) -> Contender:
    """Each call holds on to its output, so that the next gets other memory, which is not in the cache."""

    def keeping_output(weights: Any) -> Call:
        kept: list[object] = []

        def holding_call() -> object:
            kept[:] = [function(weights)]
            return kept[0]

        return holding_call

    return Contender(lambda _: [*map(keeping_output, copies)])


class HalfProduct(Problem):
    """A product of fp16 tokens with weights that decode to fp16."""

    operand_dtype = torch.float16
    tolerance = 1e-3  # Rounding the output to fp16 alone errs by 2e-4.

    @property
    @abstractmethod
    def dense(self) -> torch.Tensor:
        """The decoded weights, [N, K]."""

    def inputs(self, m: int) -> torch.Tensor:
        return torch.randn(m, self.k, dtype=torch.float16, device=self.device)

    def reference(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs.float() @ self.dense.float().T

    def forward_of(self, layer: torch.nn.Module) -> Contender:
        layers = self.cold_copies(layer)
        return Contender(lambda x: [functools.partial(each, x) for each in layers], self.tolerance)
