"""Tiles of the block-scaled `tcgen05` mainloop, ranked by the same model as the decoding ones."""

from typing import Any

from cute_lowbit.gemm.block_scaled import STAGES, BlockScaled, first_that_fits
from cute_lowbit.gemm.common.image import ATOM_BYTES, ATOM_COLUMNS, Image, scaling
from cute_lowbit.gemm.schedule import Cut
from cute_lowbit.gemm.spec import Encoding, GemmSpec
from cute_lowbit.gemm.tcgen05.config import COLUMNS, LANES, Tcgen05Tile
from cute_lowbit.gemm.tcgen05.mainloop import Tcgen05
from cute_lowbit.runtime.devices import Device

# Tokens, and blocks abreast.
_SHAPES = [(64, 1), (128, 1), (192, 1), (128, 2), (192, 2), (256, 2), (192, 4), (256, 4)]
# An epilogue warp has its scheduler to itself, and about six instructions for each token.
_STORED_TOKEN_CLOCKS = 8


class ScaledTcgen05Tile(Tcgen05Tile):
    @property
    def accumulators(self) -> int:
        return 2 if 2 * self.tokens < COLUMNS else 1

    def image(self, encoding: Encoding) -> Image:
        return Image(self.tokens, self.depth, scaling(encoding).block, word_scales=4)

    def x_bytes(self, encoding: Encoding) -> int:
        return self.image(encoding).slot_bytes(self.group)

    def fetched_bytes(self, encoding: Encoding) -> int:
        return self.image(encoding).bytes // self.abreast + self.weight_bytes(encoding)

    def atom_bytes(self, encoding: Encoding) -> int:
        return self.operand_slots(encoding) * self.image(encoding).words * ATOM_BYTES

    def scale_columns(self, encoding: Encoding) -> tuple[int, int]:
        """Where the scales of the weights and of the tokens start in a slot, after the weights' codes."""
        codes = super().operand_columns(encoding)
        return codes, codes + ATOM_COLUMNS * self.image(encoding).words

    def operand_columns(self, encoding: Encoding) -> int:
        return self.scale_columns(encoding)[1] + ATOM_COLUMNS * self.image(encoding).atoms

    def operand_slots(self, encoding: Encoding) -> int:
        """Each lap of the ring starts again in the first slot, and comes back to it at least once.

        So the lap's last round of slots is all the lead that the decoders then have over the MMAs.
        """
        counts = range(2, min(super().operand_slots(encoding) + 1, self.stages))
        leads = [(self.stages % count or count, count) for count in counts]
        return max([(lead, count) for lead, count in leads if lead > 1], default=(1, 1))[1]

    def blocks_per_sm(self, encoding: Encoding) -> int:
        return 1


class ScaledTcgen05(BlockScaled, Tcgen05):
    tile_type, kernel = ScaledTcgen05Tile, f"{__package__}.scaled_kernel.ScaledTcgen05Gemm"

    def candidates(self, device: Device, spec: GemmSpec) -> list[Any]:
        """Every block of a cluster should have an SM, and the last one features."""
        tiles = (fitted(device, spec.encoding, *shape) for shape in _SHAPES)
        return [t for t in tiles if t.features - LANES < spec.n and self.grid(t, device, spec, 1).resident]

    def cheapest(self, tile: Any, device: Device, spec: GemmSpec, m: int) -> tuple[float, Cut]:
        """With one accumulator, the MMAs wait for the epilogue."""
        clocks, cut = super().cheapest(tile, device, spec, m)
        waits = self.grid(tile, device, spec, m).whole_waves if tile.accumulators == 1 else 0
        return clocks + waits * tile.tokens * _STORED_TOKEN_CLOCKS, cut


def fitted(device: Device, encoding: Encoding, tokens: int, abreast: int) -> ScaledTcgen05Tile:
    """The deepest stages of which tensor memory holds two, and as many as fit."""
    tiles = (ScaledTcgen05Tile(tokens, 1, depth, stages, 1, abreast) for depth in (2, 1) for stages in STAGES)
    return first_that_fits(device, encoding, (tile for tile in tiles if tile.operand_slots(encoding) >= 2))
