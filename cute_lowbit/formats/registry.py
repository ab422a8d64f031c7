"""The formats. `build`, `check`, `bench` and the tests of the common rules all walk this list."""

from typing import Any

from cute_lowbit.formats.bitnet.layer import BitLinear
from cute_lowbit.formats.exl3.layer import EXL3Linear
from cute_lowbit.formats.fp4.layer import FP4Linear
from cute_lowbit.formats.fp8.layer import FP8Linear
from cute_lowbit.formats.gptq.layer import GPTQLinear
from cute_lowbit.formats.qtip.layer import TrellisLinear
from cute_lowbit.layers.linear import PackedLinear

LAYERS: list[type[PackedLinear]] = [BitLinear, GPTQLinear, TrellisLinear, FP4Linear, FP8Linear, EXL3Linear]


def samples() -> dict[str, type[PackedLinear]]:
    return {name: layer for layer in LAYERS for name in layer._FORMAT.SAMPLES}


def random_layer(name: str, n: int, k: int, device: Any = "cpu", backend: str = "auto") -> Any:
    layer = samples()[name]
    return layer._holding(layer._FORMAT.sample(name, n, k, device), backend)
