"""The model that ranks tiles: how many clocks the busiest SM takes."""

from typing import Any, NamedTuple

from cute_lowbit.gemm.common.smem import STEP_BYTES, unit_x_bytes
from cute_lowbit.gemm.schedule import Cut, Grid
from cute_lowbit.gemm.spec import UNIT_K, UNIT_ROWS, GemmSpec
from cute_lowbit.runtime.hardware import ceil_div


class Rates(NamedTuple):
    """Of one mainloop, in clocks. A *step* is one MMA's worth of K, for 64 features."""

    start: float
    """A launch, up to its first MMA."""
    token: float
    """Of tensor cores, in a step."""
    decode: float
    """For each issue slot of the decoder's, in a step."""
    l2_byte: float
    dram_byte: float
    """With every SM reading one."""
    stored_sum: float
    tile: float = 0
    """An epilogue, whatever its size."""
    divided_sum: float = 0
    """What an integer sum takes beyond `stored_sum`."""
    sent_sum: float = 0
    """To another block of the cluster."""
    meeting: float = 0
    """The round trips to L2 that a piece of a cut tile makes."""
    moved_sum: float = 0
    """To scratch, and back."""
    step: float = 0
    """What a step takes to issue, beyond its decoder."""
    token_latency: float = 0
    """As `token`, for a warp that has the SM to itself. The next two likewise."""
    decode_latency: float = 0
    step_latency: float = 0
    fetch: float = 0
    """The latency that a ring has to cover, beyond a stage's own transfer."""
    crowding: float = 0
    """The share by which an SM slows down when all are busy."""
    clear_gain: float = 1.1
    """K is cut only where the model promises this much. Rates that are fitted need less of a margin."""


def overlapped(*limits: float) -> float:
    """Limits that are close to each other overlap only in part."""
    return sum(limit**3 for limit in limits) ** (1 / 3)


def cheapest(rates: Rates, tile: Any, grid: Grid, spec: GemmSpec, m: int, sms: int) -> tuple[float, Cut]:
    cuts = grid.cuts(_handover(rates, tile) / _stage(rates, tile, spec))
    margins = {cut: 1 if cut == grid.uncut else rates.clear_gain for cut in cuts}
    return min(
        (margin * clocks(rates, tile, grid, cut, spec, m, sms), cut) for cut, margin in margins.items()
    )


def clocks(rates: Rates, tile: Any, grid: Grid, cut: Cut, spec: GemmSpec, m: int, sms: int) -> float:
    encoding, handover = spec.encoding, _handover(rates, tile)
    blocks = ceil_div(grid.workers(cut) * tile.split_k, sms)
    rounds = ceil_div(blocks, tile.blocks_per_sm(encoding)) if blocks > 1 else 1
    per_sum = rates.stored_sum + encoding.is_integer * rates.divided_sum + (tile.split_k - 1) * rates.sent_sum
    epilogue = rates.tile + blocks * tile.tokens * tile.features / tile.split_k * per_sum

    stage = _stage(rates, tile, spec, blocks, rounds)
    busy = min(grid.tail * grid.pieces(cut) * tile.split_k / (blocks * sms), 1)
    full_stage, last_stage = (stage * (1 + rates.crowding * share) for share in (1, busy))
    tail = ceil_div(cut.part_stages, tile.split_k) * last_stage + (cut.parts > 1) * handover
    if rest := grid.rest(cut):
        # A spare worker finishes about half of the tiles that it helps with.
        tail = max(tail, grid.turns(cut.parts) * (rest * last_stage + handover + epilogue / 2))
    weight_bytes = spec.n / UNIT_ROWS * spec.k / UNIT_K * encoding.unit_bytes
    products = overlapped(
        grid.whole_waves * grid.k_stages * full_stage + tail, weight_bytes / sms * rates.dram_byte
    )
    # Reading a piece back is half of handing it over.
    ends = (grid.whole_waves + 1) * epilogue + (grid.pieces(cut) - 1) * handover / 2
    return rounds * rates.start + products + ends


def _handover(rates: Rates, tile: Any) -> float:
    return rates.meeting + tile.tokens * tile.features * rates.moved_sum


def _stage(rates: Rates, tile: Any, spec: GemmSpec, blocks: int = 1, rounds: int = 1) -> float:
    """Of all the SM's blocks, which take so many rounds since it can't hold them at once."""
    encoding, x_bytes = spec.encoding, unit_x_bytes(spec.encoding)
    steps = tile.depth * x_bytes // STEP_BYTES
    size = tile.depth * (tile.tokens * x_bytes + tile.features // UNIT_ROWS * encoding.unit_bytes)
    issue = overlapped(tile.tokens * rates.token, encoding.decode_cost * rates.decode + rates.step)
    latency = (
        tile.tokens * rates.token_latency + encoding.decode_cost * rates.decode_latency + rates.step_latency
    )
    step = max(blocks * issue * tile.features / 64, rounds * getattr(tile, "row_tiles", 1) * latency)
    transfer = blocks * size * rates.l2_byte
    return overlapped(steps * step, transfer, (rounds * rates.fetch + transfer) / (tile.stages - 1))
