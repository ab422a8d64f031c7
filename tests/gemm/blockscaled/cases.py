"""FP4 times FP4 on a chosen tile, against the float64 product of the rounded operands."""

from typing import Any, NamedTuple

import torch

from cute_lowbit.formats.fp4 import layout
from cute_lowbit.gemm.tcgen05 import scaled_mainloop as tcgen05
from cute_lowbit.gemm.tiled_mma import scaled_mainloop as mma
from cute_lowbit.runtime.devices import Device
from tests.small_floats.test_rounding import rounded
from tests.support.small_floats import BLOCK, fp4
from tests.support.tiles import on_tile

INPUT_SCALE = torch.tensor(0.0013)


def encoding_of(name, dtype=torch.bfloat16):
    chosen = layout.Layout(BLOCK[name])
    return layout.block_scaled(chosen, layout.encoding(chosen, dtype, True, name == "nvfp4"))


class Product:
    def __init__(self, name, m, n, k, dtype=torch.bfloat16):
        self.name, self.made, self.x = name, fp4(name, n, k), torch.randn(m, k).to(dtype)

    def layer(self, backend="auto", activations="fp4"):
        scale = {"input_scale": INPUT_SCALE} if self.name == "nvfp4" else {}
        return self.made.layer(backend, activations=activations, **scale)

    def check(self, got):
        """It may differ by its one rounding to 16 bits, and by those of an fp32 sum."""
        unit = INPUT_SCALE.item() if self.name == "nvfp4" else 1
        x, dense = rounded(self.x, self.name, unit) * unit, self.made.dense
        want = x @ dense.T + self.made.arguments["bias"]
        allowed = torch.finfo(self.x.dtype).eps / 2 * want.abs() + 2**-21 * (x.abs() @ dense.abs().T)
        assert (got.dtype, got.shape) == (self.x.dtype, want.shape)
        assert ((got - want).abs() <= allowed).all()


class Kernel(NamedTuple):
    name: str
    target: str
    tokens: int
    width: int
    """Blocks abreast, or on sm_120a and sm_121a each warp's tiles of 16 features."""

    def __str__(self):
        return "-".join(map(str, self))

    @property
    def tile(self) -> Any:
        fitted = mma.fitted if self.target.startswith("sm_12") else tcgen05.fitted
        return fitted(Device(self.target, 148), encoding_of(self.name), self.tokens, self.width)

    @property
    def blocks(self):
        return getattr(self.tile, "abreast", 1)

    def sms(self, workers):
        """Clusters of four are planned with a ninth of the SMs left over."""
        return workers * self.blocks * 9 // 8 if self.blocks == 4 else workers * self.blocks

    def check(self, m, n, k, workers=1, cut=None, dtype=torch.bfloat16):
        product = Product(self.name, m, n, k, dtype)
        product.check(on_tile(product.layer()._packed, product.x, self.tile, self.sms(workers), cut))


KERNELS = [
    Kernel(name, target, *shape)
    for target, family in (("sm_100a", tcgen05), ("sm_120a", mma))
    for shape in family._SHAPES
    for name in BLOCK
]
