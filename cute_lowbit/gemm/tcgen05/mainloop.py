"""Tiles of the `tcgen05` mainloop, ranked by a model of a B200. None of its numbers is a timing."""

from cute_lowbit.gemm.arguments import Operands
from cute_lowbit.gemm.cost import Rates
from cute_lowbit.gemm.mainloop import Mainloop
from cute_lowbit.gemm.schedule import Cut, Grid
from cute_lowbit.gemm.spec import UNIT_K, Encoding, GemmSpec, Schedule
from cute_lowbit.gemm.tcgen05.config import COSTLY_DECODE, LANES, ROUND_TOKENS, Tcgen05Tile
from cute_lowbit.runtime import settings
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.runtime.targets import TARGETS
from descriptors import targets_for

# Two accumulators of 192 columns leave 128 for decoded weights.
_TOKENS = (32, 64, 128, 192)
_SPLITS = (2, 3, 4, 6, 8)
_LEAST_UNITS_PER_PART = 4
_LEAST_STAGES, _MOST_STAGES = 3, 8
# An SM's bandwidth times its latency is about 28 KiB.
_ENOUGH_WEIGHT_BYTES = 40 * 1024


class Tcgen05(Mainloop[Tcgen05Tile]):
    name, tile_type, kernel = "tcgen05", Tcgen05Tile, f"{__package__}.kernel.Tcgen05Gemm"
    # From an SM's share of DRAM and of L2, and its four schedulers. The epilogue runs beside the MMAs.
    rates = Rates(2000, 0.25, 1, 0, 0, 1 / 64, 1 / 26, 500, 0.03, 0.2, 1500, 0.06)
    is_proven = False

    def why_not(self, device: Device, encoding: Encoding) -> str | None:
        targets = [each for each in targets_for("i8" if encoding.is_integer else "f16") if each in TARGETS]
        if not settings.switches.tcgen05:
            return "is turned off by CUTE_LOWBIT_TCGEN05"
        if device.target not in targets:
            return f"multiplies {encoding.operand} only on {', '.join(targets)}, and this is {device.target}"
        return None

    def candidates(self, device: Device, spec: GemmSpec) -> list[Tcgen05Tile]:
        most = min(device.sm_count // ceil_div(spec.n, LANES), spec.k // (_LEAST_UNITS_PER_PART * UNIT_K))
        splits = [1, *(split_k for split_k in _SPLITS if split_k <= most)]
        return [fitted(device, spec.encoding, tokens, split_k) for tokens in _TOKENS for split_k in splits]

    def grid(self, tile: Tcgen05Tile, device: Device, spec: GemmSpec, m: int) -> Grid:
        """Where an SM has room for a second block, that is for the next kernel."""
        grid = super().grid(tile, device, spec, m)
        return grid if tile.split_k > 1 else grid._replace(resident=device.sm_count)

    def schedule(self, tile: Tcgen05Tile, grid: Grid, cut: Cut, m: int) -> Schedule:
        """A ragged last tile stays where it is, and its MMAs are narrower."""
        return grid.schedule(tile, cut, last_start=m)

    def keeps_blocks_apart(self, operands: Operands) -> bool:
        return False


def fitted(device: Device, encoding: Encoding, tokens: int, split_k: int) -> Tcgen05Tile:
    """The widest tile up to `tokens` that has room for enough stages."""
    decoders, depths = _decoding(encoding, tokens)
    counts = range(_MOST_STAGES, 0, -1)
    tiles = [Tcgen05Tile(tokens, decoders, depth, stages, split_k) for depth in depths for stages in counts]
    for tile in tiles:
        fills_the_pipe = tile.stages * tile.weight_bytes(encoding) >= _ENOUGH_WEIGHT_BYTES
        if fills_the_pipe and tile.blocks_per_sm(encoding) == 2:
            return tile
    tile = next(tile for tile in tiles if tile.shared_bytes(encoding) <= device.shared_bytes)
    if tile.stages < _LEAST_STAGES and tokens > ROUND_TOKENS:
        return fitted(device, encoding, tokens - ROUND_TOKENS, split_k)
    return tile


def _decoding(encoding: Encoding, tokens: int) -> tuple[int, tuple[int, ...]]:
    """Warpgroups that decode, and the depths to try."""
    if encoding.decode_cost < COSTLY_DECODE:
        # A unit that is decoded and multiplied quickly is not worth barriers of its own.
        return 2, (2, 1) if tokens * encoding.operand.itemsize <= 128 else (1,)
    # More warps hide a table's latency, but the costliest decoders would spill with fewer registers.
    return (4, (2,)) if tokens <= 64 and encoding.decode_cost < 2 * COSTLY_DECODE else (2, (1,))
