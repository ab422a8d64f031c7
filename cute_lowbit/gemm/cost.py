"""The model that ranks tiles: how many clocks the busiest SM takes."""

from typing import Any, NamedTuple

from cute_lowbit.gemm.common.smem import STEP_BYTES, unit_x_bytes
from cute_lowbit.gemm.schedule import Cut, Grid
from cute_lowbit.gemm.spec import UNIT_ROWS, GemmSpec
from cute_lowbit.runtime.hardware import ceil_div


class Rates(NamedTuple):
    """Of one mainloop, in clocks. A *step* is one MMA's worth of K, for 64 features."""

    start: float
    """A launch, up to its first MMA."""
    token: float
    """Of tensor cores, in a step."""
    decode: float
    """For each issue slot of the decoder's, in a step."""
    decode_latency: float
    """Likewise, for a warp that has the SM to itself."""
    token_latency: float
    l2_byte: float
    dram_byte: float
    """With every SM reading one."""
    tile: float
    """An epilogue, whatever its size."""
    stored_sum: float
    sent_sum: float
    """To another block of the cluster."""
    meeting: float
    """The round trips to L2 that a piece of a cut tile makes."""
    moved_sum: float
    """To scratch, or back."""


def overlapped(*limits: float) -> float:
    """Limits that are close to each other overlap only in part."""
    return sum(limit**3 for limit in limits) ** (1 / 3)


def cheapest(rates: Rates, tile: Any, grid: Grid, spec: GemmSpec, m: int, sms: int) -> tuple[float, Cut]:
    handover = _handover(rates, tile) / _stage(rates, tile, spec, 1)
    return min((clocks(rates, tile, grid, cut, spec, m, sms), cut) for cut in grid.cuts(handover))


def clocks(rates: Rates, tile: Any, grid: Grid, cut: Cut, spec: GemmSpec, m: int, sms: int) -> float:
    together = ceil_div(grid.workers(cut) * tile.split_k, sms)
    stage, pieces = _stage(rates, tile, spec, together), grid.pieces(cut)
    sums = tile.tokens * tile.features / tile.split_k
    end = rates.tile + together * sums * (rates.stored_sum + (tile.split_k - 1) * rates.sent_sum)
    tail = ceil_div(cut.part_stages, tile.split_k) * stage + (cut.parts > 1) * _handover(rates, tile)
    if rest := grid.rest(cut):
        tail = max(tail, grid.turns(cut.parts) * (rest * stage + _handover(rates, tile)))
    weight_bytes = spec.n // UNIT_ROWS * grid.k_stages * tile.depth * spec.encoding.unit_bytes
    multiplying = overlapped(
        grid.whole_waves * grid.k_stages * stage + tail, weight_bytes / sms * rates.dram_byte
    )
    return rates.start + multiplying + (pieces - 1) * _handover(rates, tile) + (grid.whole_waves + 1) * end


def _handover(rates: Rates, tile: Any) -> float:
    return rates.meeting + tile.tokens * tile.features * rates.moved_sum


def _stage(rates: Rates, tile: Any, spec: GemmSpec, together: int) -> float:
    encoding = spec.encoding
    steps = tile.depth * unit_x_bytes(encoding) // STEP_BYTES
    issue = overlapped(tile.tokens * rates.token, encoding.decode_cost * rates.decode) * tile.features / 64
    latency = encoding.decode_cost * rates.decode_latency + tile.tokens * rates.token_latency
    size = tile.depth * (
        tile.tokens * unit_x_bytes(encoding) + tile.features // UNIT_ROWS * encoding.unit_bytes
    )
    return overlapped(
        steps * max(together * issue, getattr(tile, "row_tiles", 1) * latency),
        together * size * rates.l2_byte,
    )
