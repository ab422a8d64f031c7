"""The `mma` mainloop whose warps share K. `streaming` has its tiles for few tokens."""

import math
from collections.abc import Iterator

from cute_lowbit.gemm.arguments import Operands
from cute_lowbit.gemm.common.smem import STEP_BYTES, unit_x_bytes
from cute_lowbit.gemm.cost import Rates, overlapped
from cute_lowbit.gemm.fusion import PLAIN, Fusion
from cute_lowbit.gemm.mainloop import Mainloop
from cute_lowbit.gemm.mma import streaming
from cute_lowbit.gemm.mma.config import MmaTile
from cute_lowbit.gemm.schedule import Cut, Grid
from cute_lowbit.gemm.spec import STREAMED_TOKENS, UNIT_K, UNIT_ROWS, Encoding, GemmSpec
from cute_lowbit.ops.steps import SourceKind
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.hardware import REGISTER_FILE, ceil_div
from cute_lowbit.runtime.recipe import Recipe

# A kernel that takes in its source keeps the token in registers.
_SOURCE_REGISTERS, _OTHER_REGISTERS = 96, 24


class Mma(Mainloop[MmaTile]):
    name, tile_type, kernel = "mma", MmaTile, f"{__package__}.kernel.MmaGemm"

    rates = Rates(
        start=3700, token=1.1, decode=1.2, l2_byte=0.0145, dram_byte=0.075, stored_sum=0.165, tile=480
    )

    def candidates(self, device: Device, spec: GemmSpec) -> tuple[MmaTile, ...]:
        tiled = (_fitted(tile, device, spec.encoding) for tile in _tiled(device, spec.encoding, spec.n))
        return (*streaming.candidates(device, *spec), *tiled)

    def cheapest(self, tile: MmaTile, device: Device, spec: GemmSpec, m: int) -> tuple[float, Cut]:
        """A block's warps share its K, so it is never cut."""
        grid, rates = self.grid(tile, device, spec, m), self.rates
        if tile.tokens < min(m, STREAMED_TOKENS + 1):
            return math.inf, grid.uncut
        encoding, blocks = (
            self.recipe(spec.encoding, tile).arguments[0],
            ceil_div(grid.tiles, device.sm_count),
        )
        units, x_bytes = ceil_div(spec.k, UNIT_K), unit_x_bytes(encoding)
        steps = blocks * units * x_bytes / STEP_BYTES * tile.features / 64
        multiplying = overlapped(
            steps * (tile.tokens * rates.token + encoding.decode_cost * rates.decode),
            blocks * units * tile.tokens * x_bytes * rates.l2_byte,
            spec.n
            / UNIT_ROWS
            * units
            * encoding.unit_bytes
            / min(grid.tiles, device.sm_count)
            * rates.dram_byte,
        )
        epilogue = rates.tile + tile.tokens * tile.features * rates.stored_sum
        return rates.start + multiplying + blocks * epilogue, grid.uncut

    def grid(self, tile: MmaTile, device: Device, spec: GemmSpec, m: int) -> Grid:
        grid = super().grid(tile, device, spec, m)
        if tile.tokens <= STREAMED_TOKENS:
            # With as many blocks on every SM, the next kernel's blocks also land evenly.
            even = device.sm_count * ceil_div(grid.row_blocks, device.sm_count)
            grid = grid._replace(row_blocks=min(even, spec.n // UNIT_ROWS))
        return grid._replace(resident=grid.tiles)

    def keeps_blocks_apart(self, operands: Operands) -> bool:
        """Otherwise the room is for the next kernel, to fetch its weights meanwhile.

        A product that adds to the residual is followed by a small kernel, which needs no such room.
        """
        ends_a_step = operands.m == 1 and operands.residual is not None and not operands.source
        return operands.after_pre_pass or ends_a_step

    def recipe(self, encoding: Encoding, tile: MmaTile, fusion: Fusion = PLAIN) -> Recipe:
        streamed = encoding.streamed if tile.tokens <= STREAMED_TOKENS else None
        recipe = super().recipe(streamed or encoding, tile, fusion)
        return (
            recipe._replace(kernel=f"{__package__}.sourced_kernel.SourcedMmaGemm")
            if fusion.source
            else recipe
        )

    def for_gate(self, tile: MmaTile, device: Device, spec: GemmSpec) -> MmaTile:
        if tile.tokens > STREAMED_TOKENS or tile.features % (2 * UNIT_ROWS) == 0:
            return tile
        rows = tile.features // UNIT_ROWS
        return streaming.streaming_tile(device, spec.encoding, rows, spec.k, tile.tokens, pairs=True)

    def takes_source(self, tile: MmaTile, kind: SourceKind, values: int) -> bool:
        piece_registers = 4 + 4 * (kind.normalises + kind.transforms) + 8 * kind.gathers
        spare = REGISTER_FILE // (tile.threads * tile.blocks) - _OTHER_REGISTERS
        return ceil_div(values, 8 * tile.threads) * piece_registers <= min(spare, _SOURCE_REGISTERS)

    def takes_steps(self, tile: MmaTile, operands: Operands) -> bool:
        """Scattered stores cost less than a gather kernel only while they are few."""
        scatters_well = not operands.order or tile.tokens <= STREAMED_TOKENS
        return (
            scatters_well
            and operands.out.itemsize == 2
            and not (operands.gate and tile.features % (2 * UNIT_ROWS))
        )


def _tiled(device: Device, encoding: Encoding, n: int) -> Iterator[MmaTile]:
    narrow = n <= 2 * UNIT_ROWS * device.sm_count
    yield MmaTile(32, 2, 1, 8, 1, 2) if narrow else MmaTile(32, 2, 2, 4, 1, 2)
    yield MmaTile(64, 2, 2, 2, 1, 2)


def _fitted(tile: MmaTile, device: Device, encoding: Encoding) -> MmaTile:
    while tile.shared_bytes(encoding) > device.shared_bytes:
        if tile.k_warps > 1:
            tile = tile._replace(k_warps=tile.k_warps // 2)
        else:
            tile = tile._replace(row_tiles=tile.row_tiles // 2)
    return tile
