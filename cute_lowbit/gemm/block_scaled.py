"""What the mainloops for FP4 weights and FP4 activations share. They have run only in the simulator."""

from collections.abc import Iterable
from typing import Any

import torch

from cute_lowbit.gemm.arguments import Operands
from cute_lowbit.gemm.common.image import QuantiserArguments, scaling
from cute_lowbit.gemm.mainloop import Mainloop
from cute_lowbit.gemm.schedule import Cut, Grid
from cute_lowbit.gemm.spec import BLOCK_SCALED, Encoding, GemmSpec, Schedule
from cute_lowbit.runtime import settings
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.plan import Plan, buffer, launch
from cute_lowbit.runtime.recipe import Recipe

STAGES = range(8, 1, -1)
_CODE_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class BlockScaled(Mainloop[Any]):
    name, is_proven = BLOCK_SCALED, False

    def why_not(self, device: Device, encoding: Encoding) -> str | None:
        if not encoding.block_scale:
            return "needs an FP4Linear with activations='fp4' or 'auto', and for NVFP4 an input_scale"
        return super().why_not(device, encoding)

    def schedule(self, tile: Any, grid: Grid, cut: Cut, m: int) -> Schedule:
        """A ragged last tile stays where its image is."""
        return grid.schedule(tile, cut, last_start=m)

    def plan(
        self, tile: Any, device: Device, spec: GemmSpec, operands: Operands, cut: Cut | None = None
    ) -> Plan:
        encoding, image = spec.encoding, tile.image(spec.encoding)
        arguments = self.arguments(tile, device, spec, operands, cut)
        pitch = arguments.schedule.k_stages * image.bytes
        images = buffer(arguments.schedule.token_blocks, pitch, dtype=torch.uint8)
        quantising = launch(
            Recipe(scaling(encoding).quantiser, (encoding.operand, image)),
            QuantiserArguments(operands.x, operands.table, images, operands.m, spec.k, settings.switches.pdl),
        )
        arguments = arguments._replace(problem=arguments.problem._replace(x=images, x_pitch=pitch))
        return quantising + launch(
            self.recipe(encoding, tile), arguments, operands.out, static=operands.static
        )

    def sample_x(self, encoding: Encoding, m: int, k: int, generator: torch.Generator) -> torch.Tensor:
        """Codes times a power of two. Each block has the largest code, so quantising changes nothing."""
        shape = (m, k // scaling(encoding).block, scaling(encoding).block)
        codes = torch.randint(len(_CODE_SIZES), shape, generator=generator)
        codes.scatter_(2, torch.randint(shape[2], (*shape[:2], 1), generator=generator), len(_CODE_SIZES) - 1)
        signs = 1 - 2 * torch.randint(2, shape, generator=generator)
        scales = 2.0 ** torch.randint(-6, -3, (*shape[:2], 1), generator=generator)
        return (torch.tensor(_CODE_SIZES)[codes] * signs * scales).flatten(1).to(encoding.operand)


def first_that_fits(device: Device, encoding: Encoding, tiles: Iterable[Any]) -> Any:
    return next(tile for tile in tiles if tile.shared_bytes(encoding) <= device.shared_bytes)
