"""Tiles of the `tcgen05` mainloop, ranked by a model of a B200. None of its numbers is a timing."""

from cute_lowbit.gemm import cost
from cute_lowbit.gemm.arguments import Operands
from cute_lowbit.gemm.mainloop import Mainloop
from cute_lowbit.gemm.schedule import Cut, Grid
from cute_lowbit.gemm.spec import UNIT_K, Encoding, GemmSpec, Schedule
from cute_lowbit.gemm.tcgen05 import b200, widen
from cute_lowbit.gemm.tcgen05.config import COSTLY_DECODE, LANES, ROUND_TOKENS, Tcgen05Tile
from cute_lowbit.runtime import settings
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.runtime.plan import Plan
from cute_lowbit.runtime.targets import TARGETS
from descriptors import targets_for

# Two accumulators of 192 columns leave 128 for decoded weights.
_TOKENS = (32, 64, 128, 192)
# With fewer, the weights and their decoding set the pace, and a pair shares neither.
_LEAST_PAIRED_TOKENS = 128
_SPLITS = (2, 3, 4, 6, 8)
_LEAST_UNITS_PER_PART = 4
_LEAST_STAGES, _MOST_STAGES = 3, 8
# An SM's bandwidth times its latency is about 28 KiB.
_ENOUGH_WEIGHT_BYTES = 40 * 1024


class Tcgen05(Mainloop[Tcgen05Tile]):
    name, tile_type, kernel = "tcgen05", Tcgen05Tile, f"{__package__}.kernel.Tcgen05Gemm"
    rates = b200.RATES
    is_proven = False

    def why_not(self, device: Device, encoding: Encoding) -> str | None:
        targets = [each for each in targets_for("f16") if each in TARGETS]
        if not settings.switches.tcgen05:
            return "is turned off by CUTE_LOWBIT_TCGEN05"
        if device.target not in targets:
            return f"runs only on {', '.join(targets)}, and this is {device.target}"
        return None

    def candidates(self, device: Device, spec: GemmSpec) -> list[Tcgen05Tile]:
        most = min(device.sm_count // ceil_div(spec.n, LANES), spec.k // (_LEAST_UNITS_PER_PART * UNIT_K))
        # A split tile has no second accumulator for the next lap.
        splits = [1, *(split_k for split_k in _SPLITS if split_k <= most and not _laps(device, spec))]
        tiles = [fitted(device, spec, tokens, split_k) for tokens in _TOKENS for split_k in splits]
        for tokens in (tokens for tokens in _TOKENS if tokens >= _LEAST_PAIRED_TOKENS):
            # Clusters of four leave SMs over, so they are only for tiles that L2 could not feed otherwise.
            clusters = (fitted(device, spec, tokens, abreast=abreast) for abreast in (2, 4))
            tiles += [tile for tile in clusters if l2_demand(tile, spec.encoding) <= b200.L2_BYTES][:1]
        # Every block of a cluster should have an SM, and the last one features.
        return [tile for tile in tiles if tile.features - LANES < spec.n and _workers(tile, device)]

    def takes_transform(self, tile: Tcgen05Tile, encoding: Encoding) -> bool:
        """It saves a launch. With more tokens its shuffles would take the decoders' issue slots."""
        return tile.tokens < _LEAST_PAIRED_TOKENS and not encoding.is_integer

    def for_groups(self, tile: Tcgen05Tile, device: Device, encoding: Encoding) -> Tcgen05Tile | None:
        """They run for long, so a longer ring is worth more than room for the next kernel."""
        if tile.split_k * tile.abreast > 1:
            return None
        rings = (tile._replace(stages=stages) for stages in range(tile.stages, _MOST_STAGES + 1))
        return next((each for each in rings if each.blocks_per_sm(encoding) == 1), tile)

    def cheapest(self, tile: Tcgen05Tile, device: Device, spec: GemmSpec, m: int) -> tuple[float, Cut]:
        grid, rates = self.grid(tile, device, spec, m), b200.rates_of(tile.abreast)
        spec = spec._replace(encoding=tile.multiplied(spec.encoding))
        return cost.cheapest(rates, tile, grid, spec, m, _workers(tile, device))

    def grid(self, tile: Tcgen05Tile, device: Device, spec: GemmSpec, m: int) -> Grid:
        """Where an SM has room for a second block, that is for the next kernel."""
        grid = super().grid(tile, device, spec, m)
        return grid if tile.split_k > 1 else grid._replace(resident=_workers(tile, device))

    def schedule(self, tile: Tcgen05Tile, grid: Grid, cut: Cut, m: int) -> Schedule:
        """A ragged last tile stays where it is, and its MMAs are narrower."""
        return grid.schedule(tile, cut, last_start=m)

    def keeps_blocks_apart(self, operands: Operands) -> bool:
        return False

    def plan(
        self, tile: Tcgen05Tile, device: Device, spec: GemmSpec, operands: Operands, cut: Cut | None = None
    ) -> Plan:
        before = widen.widened(operands.x) if tile.widens else Plan(results=(operands.x,))
        return before + super().plan(tile, device, spec, operands._replace(x=before.result), cut)


def l2_demand(tile: Tcgen05Tile, encoding: Encoding) -> float:
    """The bytes that an SM asks for in a clock, with its tensor cores at their peak."""
    return tile.fetched_bytes(encoding) / (tile.steps(encoding) * tile.tokens * b200.TOKEN_CLOCKS)


def _workers(tile: Tcgen05Tile, device: Device) -> int:
    """SMs, or groups of them that stand abreast. A cluster lies within a GPC, which leaves some over."""
    fits_anywhere = tile.split_k * tile.abreast <= 2
    return (device.sm_count if fits_anywhere else ceil_div(8 * device.sm_count, 9)) // tile.abreast


def _widens(device: Device, encoding: Encoding) -> bool:
    return encoding.is_integer and device.target not in targets_for("i8")


def _laps(device: Device, spec: GemmSpec) -> bool:
    return _widens(device, spec.encoding) and spec.k > widen.EXACT_K


def fitted(device: Device, spec: GemmSpec, tokens: int, split_k: int = 1, abreast: int = 1) -> Tcgen05Tile:
    """The widest tile up to `tokens` that has room for enough stages."""
    encoding, widens = spec.encoding, _widens(device, spec.encoding)
    decoders, depths = _decoding(encoding, tokens * (2 if widens else encoding.operand.itemsize), split_k)
    lap_units = widen.EXACT_K // UNIT_K if _laps(device, spec) else 0
    tiles = [
        Tcgen05Tile(tokens, decoders, depth, stages, split_k, abreast, widens, lap_units // depth)
        for depth in depths
        for stages in range(_MOST_STAGES, 0, -1)
    ]
    # On Thor, a schedule does not fit in the registers of half an SM.
    for tile in tiles if split_k > 1 or device.target != "sm_110a" else ():
        fills_the_pipe = tile.stages * tile.weight_bytes(encoding) >= _ENOUGH_WEIGHT_BYTES
        if fills_the_pipe and tile.blocks_per_sm(encoding) == 2:
            return tile
    tile = next(tile for tile in tiles if tile.shared_bytes(encoding) <= device.shared_bytes)
    if tile.stages < _LEAST_STAGES and tokens > ROUND_TOKENS:
        return fitted(device, spec, tokens - ROUND_TOKENS, split_k, abreast)
    return tile


def _decoding(encoding: Encoding, column_bytes: int, split_k: int) -> tuple[int, tuple[int, ...]]:
    """Warpgroups that decode, and the depths to try, for tokens that take so many bytes for each input."""
    if encoding.decode_cost < COSTLY_DECODE:
        # A unit that is decoded and multiplied quickly is not worth barriers of its own.
        return 2, (2, 1) if column_bytes <= 128 else (1,)
    # More warps hide a table's latency, but leave too few registers for a schedule or the costliest decoders.
    has_registers = split_k > 1 and encoding.decode_cost < 2 * COSTLY_DECODE
    return (4, (2,)) if column_bytes <= 128 and has_registers else (2, (1,))
