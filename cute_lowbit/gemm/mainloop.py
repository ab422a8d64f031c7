"""What the selector and the planner need to know of a mainloop."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import torch

from cute_lowbit.gemm import cost
from cute_lowbit.gemm.arguments import Operands
from cute_lowbit.gemm.fusion import PLAIN, Fusion
from cute_lowbit.gemm.schedule import Cut, Grid
from cute_lowbit.gemm.spec import UNIT_ROWS, Arguments, Encoding, GemmSpec, Placement, Schedule
from cute_lowbit.ops.steps import SourceKind
from cute_lowbit.runtime import settings
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.hardware import ceil_div, smem_for_occupancy
from cute_lowbit.runtime.plan import Plan, launch
from cute_lowbit.runtime.recipe import Recipe

Tile = TypeVar("Tile", bound=Any)


class Mainloop(ABC, Generic[Tile]):
    name: str
    """The backend that asks for it."""
    tile_type: type[Tile]
    """It has `tokens`, `features`, `depth`, `split_k`, `shared_bytes` and `blocks_per_sm`."""
    kernel: str
    """Its class. The constructor takes an encoding, a tile and any `Fusion`."""
    rates: cost.Rates
    is_proven = True
    """Whether it has run on hardware. If not, `auto` checks it on first use."""

    def why_not(self, device: Device, encoding: Encoding) -> str | None:
        """Why it can't multiply those weights there, if it can't."""
        return None

    @abstractmethod
    def candidates(self, device: Device, spec: GemmSpec) -> Iterable[Tile]:
        """Tiles that fit the device and the problem."""

    def recipe(self, encoding: Encoding, tile: Tile, fusion: Fusion = PLAIN) -> Recipe:
        return Recipe(self.kernel, (encoding, tile) if fusion == PLAIN else (encoding, tile, fusion))

    def takes_source(self, tile: Tile, kind: SourceKind, values: int) -> bool:
        """Whether it can make the activations of one token of so many values."""
        return False

    def takes_steps(self, tile: Tile, operands: Operands) -> bool:
        """Whether its epilogue can. The first-use check tries them only with groups."""
        is_checked = self.is_proven or operands.groups is not None
        return is_checked and not operands.order and operands.out.itemsize == 2

    def takes_transform(self, tile: Tile, encoding: Encoding) -> bool:
        """Whether it can be compiled with `Fusion.transforms`."""
        return False

    def for_gate(self, tile: Tile, device: Device, spec: GemmSpec) -> Tile:
        """A candidate in which each 16 features of a gate have their up projection's beside them."""
        return tile

    def for_groups(self, tile: Tile, device: Device, encoding: Encoding) -> Tile | None:
        """A candidate as experts can use it. Their blocks work alone, and need a few more registers."""
        return tile if tile.split_k == 1 else None

    def cost(self, tile: Tile, device: Device, spec: GemmSpec, m: int) -> float:
        """Estimated clocks. The selector takes the least."""
        return self.cheapest(tile, device, spec, m)[0]

    def cheapest(self, tile: Tile, device: Device, spec: GemmSpec, m: int) -> tuple[float, Cut]:
        return cost.cheapest(
            self.rates, tile, self.grid(tile, device, spec, m), spec, m, _usable_sms(tile, device)
        )

    def grid(self, tile: Tile, device: Device, spec: GemmSpec, m: int) -> Grid:
        grid = Grid.over(tile, spec, m, device.sm_count * tile.blocks_per_sm(spec.encoding))
        return grid if tile.split_k == 1 else grid._replace(resident=grid.tiles)

    def schedule(self, tile: Tile, grid: Grid, cut: Cut, m: int) -> Schedule:
        # A ragged last tile would take as long as a whole one, and its padding longer.
        return grid.schedule(tile, cut, last_start=max(m - tile.tokens, 0))

    def keeps_blocks_apart(self, operands: Operands) -> bool:
        """With room for two, blocks would double up on some SMs while others stand idle."""
        return True

    def arguments(
        self, tile: Tile, device: Device, spec: GemmSpec, operands: Operands, cut: Cut | None = None
    ) -> Arguments:
        m, size = operands.m, tile.shared_bytes(self.recipe(spec.encoding, tile).arguments[0])
        grid = self.grid(
            tile, device, spec, operands.groups.most_tiles * tile.tokens if operands.groups else m
        )
        if operands.groups:
            grid, cut = grid._replace(row_blocks=ceil_div(spec.n, tile.features)), grid.uncut
        elif operands.gate:
            grid = grid._replace(row_blocks=min(grid.row_blocks, spec.n // (2 * UNIT_ROWS)))
        schedule = self.schedule(tile, grid, cut or self.cheapest(tile, device, spec, m)[1], m)
        if schedule.workers * tile.split_k <= _usable_sms(tile, device) and self.keeps_blocks_apart(operands):
            size = max(size, smem_for_occupancy(device.shared_bytes, 1))
        return Arguments(operands.problem(), schedule, Placement(settings.switches.pdl, size))

    def plan(
        self, tile: Tile, device: Device, spec: GemmSpec, operands: Operands, cut: Cut | None = None
    ) -> Plan:
        """The launch, after any kernel that makes the activations that the tile reads."""
        arguments = self.arguments(tile, device, spec, operands, cut)
        recipe = self.recipe(spec.encoding, tile, operands.fusion())
        return launch(recipe, arguments, operands.out, static=operands.static)

    def sample_x(self, encoding: Encoding, m: int, k: int, generator: torch.Generator) -> torch.Tensor:
        """Random activations, for which it gives what the baseline does with `encoding.plain`."""
        x = torch.randint(-128, 128, (m, k), generator=generator)
        return (x if encoding.is_integer else x / 1024).to(encoding.operand)


def _usable_sms(tile: Any, device: Device) -> int:
    """A cluster lies within one GPC, which leaves some SMs over."""
    return device.sm_count if tile.split_k <= 2 else -(-8 * device.sm_count // 9)
