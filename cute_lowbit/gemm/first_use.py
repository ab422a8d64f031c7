"""Whether `auto` may use a mainloop that has run only in the simulator.

Each kind of kernel is trusted on a device once a small product there has agreed with the baseline's.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from cute_lowbit import sim
from cute_lowbit.gemm import select
from cute_lowbit.gemm.arguments import Operands, Sample, Scales, Sorted
from cute_lowbit.gemm.schedule import Cut
from cute_lowbit.gemm.spec import STREAMED_TOKENS, UNIT_K, UNIT_ROWS, Encoding, GemmSpec
from cute_lowbit.ops.hadamard_blocks import BLOCK, Side, hadamard, padded
from cute_lowbit.ops.steps import Gate
from cute_lowbit.runtime.devices import SIMULATED, Device
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call

# Sums in another order may round to the next 16-bit float. A wrong layout is off by the whole value.
_FLOAT_TOLERANCE = 2**-6
_FEW_TOKENS = STREAMED_TOKENS + 1
_EXPERTS = 2
_CLUSTERS = {1: "persistent", 2: "pair", 4: "two pairs"}

verdicts: dict[tuple[Device, Encoding], dict[str, bool]] = {}
"""Whether each kind that has been tried passed."""


class Trial(NamedTuple):
    """A product that takes a tile down one of its paths, on a GPU with so few SMs."""

    kind: str
    tile: Any
    shape: tuple[int, int, int]
    """M, N and K."""
    sm_count: int
    cut: Cut
    transforms: bool = False


@dataclass(frozen=True)
class Check:
    """Of the unproven `tiles` that a layer can come to."""

    device: Device
    layer: GemmSpec
    tiles: Sequence[Any]
    sample: Sample

    def __call__(self) -> bool | None:
        """None during a capture, which forbids the wait for the GPU."""
        known = verdicts.setdefault((self.device, self.layer.encoding), {})
        for trial in self.trials():
            if trial.kind in known or not all(known.values()):
                continue
            if _is_capturing(self.device):
                return None
            fault = self.fault(trial)
            known[trial.kind] = not fault
            if fault:
                warnings.warn(
                    f"cute_lowbit is staying on its {select.BASELINE!r} backend, because "
                    f"{select.mainloop_of(trial.tile).name!r} ({trial.kind}) failed its first-use check on "
                    f"{self.device.target}: {fault}. "
                    "Please report this, with the output of `cute-lowbit check`",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return all(known.values())

    def trials(self) -> list[Trial]:
        """One of each kind, on the first tile that has it."""
        firsts: dict[str, Trial] = {}
        for trial in (trial for tile in self.tiles for trial in _trials(tile)):
            firsts.setdefault(trial.kind, trial)
        return list(firsts.values())

    def fault(self, trial: Trial) -> str:
        """Empty if all is well."""
        want = self.product(trial, Choice(self.device, tile=self.proven()))
        if not (want.isfinite().all() and want.any(dim=0).all()):
            return "its sample gives outputs that are zero or not finite, which would prove nothing"
        try:
            few_sms = self.device._replace(sm_count=trial.sm_count)
            got = self.product(trial, Choice(few_sms, tile=trial.tile, cut=trial.cut))
        except RuntimeError as error:
            return f"its kernel failed: {error}"
        tolerance = 0 if self.layer.encoding.is_integer else _FLOAT_TOLERANCE
        close = (got - want).abs() <= tolerance * want.abs().amax(dim=0)
        return "" if close.all() else f"{int((~close).sum())} of {close.numel()} outputs differ"

    def proven(self) -> Any:
        """From the layer's menu, so that a build of that layer has it."""
        menu = select.menu(
            self.device, select.BASELINE, self.layer._replace(encoding=self.layer.encoding.plain)
        )
        return next(tile for tile in menu if tile.tokens > STREAMED_TOKENS)

    def grouping(self, m: int, tile: Any) -> tuple[torch.Tensor | None, Gate | None]:
        """The table of `Sorted` groups, and their gate."""
        return None, None

    def product(self, trial: Trial, choice: Choice) -> torch.Tensor:
        """The operands are the same whichever tile multiplies them."""
        (m, n, k), encoding, generator = trial.shape, self.layer.encoding, torch.Generator().manual_seed(0)
        with torch.device("cpu"):
            x = select.mainloop_of(trial.tile).sample_x(encoding, m, k, generator)
            scales = [torch.randint(1, 8, (size,), generator=generator).float() for size in (m, n)]
            tiles, gate = self.grouping(m, choice.tile)
            tensors = [x, *self.sample(n, k, generator), *scales, tiles]
        is_simulated = self.device.ordinal == SIMULATED
        place = "cpu" if is_simulated else f"cuda:{self.device.ordinal}"
        given = [None if tensor is None else tensor.to(place) for tensor in tensors]
        # The caller's simulation should count only the caller's product.
        with sim.simulate(self.device.target) if is_simulated else nullcontext():
            is_tried = choice.tile == trial.tile
            described = (encoding if is_tried else encoding.plain, gate, trial.transforms and is_tried)
            out = _product.run_as(choice, *described, *given).cpu()
        return (hadamard(out) * BLOCK**0.5 * scales[1] if trial.transforms and not is_tried else out).double()


class TransformCheck(Check):
    """Of a layer whose sums go through `Fusion.transforms`, in the tiles that take it."""

    def trials(self) -> list[Trial]:
        encoding = self.layer.encoding
        takers = [tile for tile in self.tiles if select.mainloop_of(tile).takes_transform(tile, encoding)]
        others = [tile for tile in self.tiles if tile not in takers]
        transformed = (
            trial._replace(kind=f"transformed {trial.kind}", shape=(m, padded(n), k), transforms=True)
            for trial in Check.trials(replace(self, tiles=takers))
            for m, n, k in [trial.shape]
        )
        return [*transformed, *Check.trials(replace(self, tiles=others))]


@dataclass(frozen=True)
class GroupedCheck(Check):
    """Of the tiles that experts can come to."""

    gate: Gate | None

    def trials(self) -> list[Trial]:
        """One worker takes whole and ragged tiles of two experts, along both tokens and features."""
        tile, kind = self.tiles[0], f"experts, {self.gate.activation}" if self.gate else "experts"
        n, stages = _EXPERTS * (tile.features + 2 * UNIT_ROWS), tile.stages // 4 + 1
        shape = (tile.tokens + _FEW_TOKENS, n, stages * tile.depth * UNIT_K)
        return [Trial(kind, tile, shape, 1, Cut(1, stages))]

    def proven(self) -> Any:
        return select.for_groups(self.device, select.BASELINE, self.layer, 2 * STREAMED_TOKENS)

    def grouping(self, m: int, tile: Any) -> tuple[torch.Tensor | None, Gate | None]:
        later = [[1, first, min(first + tile.tokens, m), 0] for first in range(_FEW_TOKENS, m, tile.tokens)]
        rows = [[1 + len(later), 0, 0, 0], [0, 0, _FEW_TOKENS, 0], *later]
        return torch.tensor(rows, dtype=torch.int32), self.gate


def _trials(tile: Any) -> Iterator[Trial]:
    abreast, lap = getattr(tile, "abreast", 1), getattr(tile, "lap", 0)
    cluster, ragged = _CLUSTERS[abreast], tile.tokens - STREAMED_TOKENS + 1

    def trial(kind: str, m: int, n: int, stages: int, sm_count: int, cut: Cut | None = None) -> Trial:
        return Trial(kind, tile, (m, n, stages * tile.depth * UNIT_K), sm_count, cut or Cut(1, stages))

    if tile.split_k > 1:
        yield trial("cluster split", ragged, tile.features, max(tile.stages, tile.split_k) + 1, tile.split_k)
        return
    # One worker takes four tiles, whole and ragged, and so comes back to every stage and accumulator.
    yield trial(cluster, tile.tokens + _FEW_TOKENS, tile.features + UNIT_ROWS, tile.stages // 4 + 1, abreast)
    yield trial(f"{cluster}, K cut", ragged, tile.features, 3, 4 * abreast, Cut(2, 1))
    if lap:
        yield trial(f"{cluster}, K in laps", _FEW_TOKENS, UNIT_ROWS, lap + 1, abreast)


def _is_capturing(device: Device) -> bool:
    if device.ordinal == SIMULATED:
        return False
    with torch.cuda.device(device.ordinal):
        return torch.cuda.is_current_stream_capturing()


@operation()
def _product(
    choice: Choice,
    encoding: Encoding,
    gate: Gate | None,
    transforms: bool,
    x: Buffer,
    weights: Buffer,
    table: Any,
    tokens: Buffer,
    features: Buffer,
    tiles: Buffer | None,
) -> Plan:
    assert choice.device is not None
    groups = None if tiles is None else Sorted(_EXPERTS, choice.tile.tokens, tiles)
    n = len(features) // (_EXPERTS if groups else 1)
    out = x.new_empty(
        (len(x), n // (2 if gate else 1)), dtype=torch.bfloat16 if encoding.is_integer else x.dtype
    )
    scales = Scales(tokens, features, 1)
    operands = Operands(x, weights, out, None, table, scales, weights_static=False)
    transform = Side(features, None, tokens, n) if transforms else None  # The kernel reads none of it.
    operands = operands._replace(gate=gate, groups=groups, transform=transform)
    poison = call(torch.Tensor.fill_, (out, torch.nan))
    spec, tile = GemmSpec(encoding, n, x.shape[-1]), choice.tile
    return poison + select.mainloop_of(tile).plan(tile, choice.device, spec, operands, choice.cut)
