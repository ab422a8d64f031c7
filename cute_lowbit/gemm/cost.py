"""The model that ranks tiles: how many clocks the busiest SM takes."""

from typing import Any, NamedTuple

from cute_lowbit.gemm.common.smem import STEP_BYTES, unit_x_bytes
from cute_lowbit.gemm.schedule import Cut, Grid
from cute_lowbit.gemm.spec import UNIT_K, UNIT_ROWS, GemmSpec
from cute_lowbit.runtime.hardware import ceil_div

# No cut has been timed, so K is cut only where the model promises this much.
_CLEAR_GAIN = 1.1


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
    divided_sum: float = 0
    """What an integer sum takes beyond `stored_sum`."""
    stage: float = 0
    """Its barriers."""
    fetch: float = 0
    """The latency that a ring has to cover, beyond a stage's own transfer."""
    further_block: float = 0
    """Each one after an SM's first."""
    crowding: float = 0
    """The share by which an SM slows down when all are busy."""


def overlapped(*limits: float) -> float:
    """Limits that are close to each other overlap only in part."""
    return sum(limit**3 for limit in limits) ** (1 / 3)


def cheapest(rates: Rates, tile: Any, grid: Grid, spec: GemmSpec, m: int, sms: int) -> tuple[float, Cut]:
    cuts = grid.cuts(_handover(rates, tile) / _stage(rates, tile, spec, 1))
    margins = {cut: 1 if cut == grid.uncut else _CLEAR_GAIN for cut in cuts}
    return min(
        (margin * clocks(rates, tile, grid, cut, spec, m, sms), cut) for cut, margin in margins.items()
    )


def clocks(rates: Rates, tile: Any, grid: Grid, cut: Cut, spec: GemmSpec, m: int, sms: int) -> float:
    blocks, encoding = grid.workers(cut) * tile.split_k, spec.encoding
    together, handover = ceil_div(blocks, sms), _handover(rates, tile)
    stage = _stage(rates, tile, spec, together) * (1 + rates.crowding * blocks / (together * sms))

    tail = ceil_div(cut.part_stages, tile.split_k) * stage + (cut.parts > 1) * handover
    if rest := grid.rest(cut):
        tail = max(tail, grid.turns(cut.parts) * (rest * stage + handover))
    weight_bytes = spec.n / UNIT_ROWS * spec.k / UNIT_K * encoding.unit_bytes
    products = overlapped(
        grid.whole_waves * grid.k_stages * stage + tail, weight_bytes / sms * rates.dram_byte
    )

    per_sum = rates.stored_sum + encoding.is_integer * rates.divided_sum + (tile.split_k - 1) * rates.sent_sum
    epilogue = rates.tile + together * tile.tokens * tile.features / tile.split_k * per_sum
    ends = (grid.whole_waves + 1) * epilogue + (grid.pieces(cut) - 1) * handover
    return rates.start + (together - 1) * rates.further_block + products + ends


def _handover(rates: Rates, tile: Any) -> float:
    return rates.meeting + tile.tokens * tile.features * rates.moved_sum


def _stage(rates: Rates, tile: Any, spec: GemmSpec, together: int) -> float:
    """With so many blocks on the SM."""
    encoding, x_bytes = spec.encoding, unit_x_bytes(spec.encoding)
    steps, size = (
        x_bytes // STEP_BYTES,
        tile.tokens * x_bytes + tile.features // UNIT_ROWS * encoding.unit_bytes,
    )
    issue = overlapped(tile.tokens * rates.token, encoding.decode_cost * rates.decode) * tile.features / 64
    latency = encoding.decode_cost * rates.decode_latency + tile.tokens * rates.token_latency
    transfer = tile.depth * together * size * rates.l2_byte
    return rates.stage + overlapped(
        tile.depth * steps * max(together * issue, getattr(tile, "row_tiles", 1) * latency),
        transfer,
        (rates.fetch + transfer) / (tile.stages - 1),
    )
