"""Tiles of the block-scaled `mma.sync` mainloop, ranked by a model of an RTX 5090. No number is a timing."""

from collections.abc import Iterator

from cute_lowbit.gemm.block_scaled import STAGES, BlockScaled, first_that_fits
from cute_lowbit.gemm.common.image import STEP_K, Image, scaling
from cute_lowbit.gemm.common.smem import BARRIER_BYTES, Regions, round_bytes, scale_buffer_bytes
from cute_lowbit.gemm.spec import UNIT_ROWS, Encoding, GemmSpec
from cute_lowbit.gemm.tiled_mma.config import TiledMmaTile
from cute_lowbit.gemm.tiled_mma.mainloop import TiledMma
from cute_lowbit.runtime.devices import Device

_TARGETS = ("sm_120a", "sm_121a")
# Tokens, and tiles of 16 features for each of eight warps.
_SHAPES = [(32, 1), (64, 1), (128, 1), (64, 2), (96, 2)]


class ScaledMmaTile(TiledMmaTile):
    """A stage holds one unit of weights and of activations.

    Its `ahead` is 0, which also keeps it from equalling a decoding tile, as tuples would.
    """

    def image(self, encoding: Encoding) -> Image:
        """A word for each step, so that no MMA needs to select bytes."""
        block = scaling(encoding).block
        return Image(self.tokens, self.depth, block, word_scales=STEP_K // block)

    def x_bytes(self, encoding: Encoding) -> int:
        return self.image(encoding).slot_bytes(1)

    def weight_bytes(self, encoding: Encoding) -> int:
        return self.features // UNIT_ROWS * encoding.unit_bytes

    def regions(self, encoding: Encoding) -> Regions:
        return Regions(
            x=self.stages * self.x_bytes(encoding),
            weights=self.stages * self.weight_bytes(encoding),
            staging=self.warpgroups * round_bytes(self.round_tokens(encoding), self.group_features),
            scale_buffer=self.warpgroups * scale_buffer_bytes(self.tokens, self.group_features),
            barriers=BARRIER_BYTES,
        )


class ScaledMma(BlockScaled):
    tile_type, kernel = ScaledMmaTile, f"{__package__}.scaled_kernel.ScaledMmaGemm"
    # The data sheet gives an SM 4096 FLOP and 4.4 bytes of DRAM in a clock. The rest is the tiled mainloop's.
    rates = TiledMma.rates._replace(token=2, decode=1, l2_byte=1 / 32, dram_byte=1 / 4.4, crowding=0)

    def why_not(self, device: Device, encoding: Encoding) -> str | None:
        if encoding.block_scale and device.target not in _TARGETS:
            return f"needs Blackwell's FP4 tensor cores, and this is {device.target}"
        return super().why_not(device, encoding)

    def candidates(self, device: Device, spec: GemmSpec) -> Iterator[ScaledMmaTile]:
        return (fitted(device, spec.encoding, *shape) for shape in _SHAPES)


def fitted(device: Device, encoding: Encoding, tokens: int, row_tiles: int) -> ScaledMmaTile:
    return first_that_fits(
        device, encoding, (ScaledMmaTile(tokens, row_tiles, 2, n, 1, ahead=0) for n in STAGES)
    )
