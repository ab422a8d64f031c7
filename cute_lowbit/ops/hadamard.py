"""Hadamard transforms of tokens, with the scales that go before or after them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from cute_lowbit.ops import hadamard_matrices
from cute_lowbit.runtime import checks, settings
from cute_lowbit.runtime.arguments import Int, Optional, Pointer
from cute_lowbit.runtime.hardware import WARP, ceil_div
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call, launch
from cute_lowbit.runtime.recipe import Recipe

_MAX_THREADS = 704
_MAX_FOLDS = 16
_MAX_VALUES = 32
# Inputs enter the product about 2**5 times smaller than they came, which leaves fp16 room for the sums.
HEADROOM_BITS = 5
_MAX_GAIN_BITS = 64


class Transform(NamedTuple):
    """What is computed; see `scaled_hadamard`."""

    width: int
    order: int
    inbound: bool
    x: torch.dtype
    """Also the output's."""
    scales: torch.dtype
    bias: torch.dtype | None


class HadamardTile(NamedTuple):
    """A block makes `columns` outputs in each of the dense factor's rows, with `lanes` threads to a row."""

    columns: int
    lanes: int

    def threads(self, order: int) -> int:
        return WARP * ceil_div(order * self.lanes, WARP)

    @property
    def pitch(self) -> int:
        """Bytes per row in shared memory. Eight words of padding spread an MMA's operand over all banks."""
        return 4 * (self.columns + 8)


class Part(NamedTuple):
    """One tensor's transform. Its tokens go to those of `out`, from `column` on."""

    x: Pointer
    signs: Pointer
    scales: Pointer
    bias: Pointer
    gain: Pointer
    out: Pointer
    column: Int = 0


class Arguments(NamedTuple):
    runs: Int
    runs_per_token: Int
    out_pitch: Int
    pdl: Int
    parts: Optional


def _lanes(order: int, most: int) -> int:
    """The largest power of two up to `most` that keeps a block within its threads."""
    return min(most, 1 << (_MAX_THREADS // order).bit_length() - 1)


def wide_tile(order: int, width: int) -> HadamardTile:
    """For many tokens: few blocks to a token, since each reads all of it, and few shuffles."""
    lanes = _lanes(order, 16)
    columns = min(width // order, lanes * _MAX_VALUES)
    return HadamardTile(columns, min(lanes, max(columns // _MAX_VALUES, min(columns // 4, 8), 1)))


def spread_tile(order: int, width: int) -> HadamardTile:
    """For few tokens: many blocks to a token, with little to do but read it."""
    lanes, length = _lanes(order, 16), width // order
    columns = min(length, max(4 * lanes, length // _MAX_FOLDS), lanes * _MAX_VALUES)
    return HadamardTile(columns, max(min(lanes, columns // 4), 1))


def gain_for(scales: torch.Tensor) -> torch.Tensor:
    """The power of two that the input's transform multiplies by, and the output's divides by.

    It also cancels the size of the input's scales, so that it does not matter which side carries that.
    """
    size = scales.double().square().mean().sqrt().log2().round().nan_to_num(0, 0, 0)
    return torch.exp2(-size.clamp(-_MAX_GAIN_BITS, _MAX_GAIN_BITS) - HEADROOM_BITS).float().view(1)


def _reference(
    x: Any, signs: Any, scales: Any, bias: Any, gain: Any, width: int, inbound: bool
) -> torch.Tensor:
    if inbound:
        return (hadamard_matrices.transform(x.float() * scales, signs, width) * gain).to(x.dtype)
    result = hadamard_matrices.transform(x.float(), signs, width) / gain * scales
    return (result if bias is None else result + bias).to(x.dtype)


@operation(returns=1)
def scaled_hadamard(
    choice: Choice,
    x: Buffer,
    signs: Buffer,
    scales: Buffer,
    bias: Buffer | None,
    gain: Buffer,
    width: int,
    inbound: bool,
) -> Plan:
    """`U(x * scales) * gain` if `inbound`, and else `U(x) / gain * scales + bias`, worked in fp32.

    U acts on each run of `width`. All tensors but x are static.
    """
    out, static = x.new_empty(x.shape), (signs, scales, bias, gain)
    if not x.numel():
        return Plan(results=(out,))
    if choice.for_kernels is None:
        return call(_reference, (x, *static, width, inbound), out)
    return together(choice, [(Part(x, *static, out), width)], inbound)


def together(choice: Choice, parts: Sequence[tuple[Part, int]], inbound: bool) -> Plan:
    """Kernels for parts, each with its transform's width. Those that are alike share a launch."""
    alike: dict[tuple, list[Part]] = {}
    for part, width in parts:
        checks.half_operand(part.x)
        dtypes = (None if each is None else each.dtype for each in (part.x, part.scales, part.bias))
        transform = Transform(width, len(part.signs), inbound, *dtypes)  # type: ignore[arg-type]
        alike.setdefault((transform, part.x.shape, part.out.shape), []).append(part)
    return sum((_launch(choice, kind[0], group) for kind, group in alike.items()), Plan())


def _launch(choice: Choice, transform: Transform, parts: list[Part]) -> Plan:
    assert choice.device is not None
    (width, order, *_), x, out = transform, parts[0].x, parts[0].out
    tile = spread_tile(order, width)
    if len(parts) * x.numel() // (order * tile.columns) > 2 * choice.device.sm_count:
        tile = wide_tile(order, width)
    counts = (x.numel() // width, x.shape[-1] // width, out.shape[-1])
    static = tuple(each for part in parts for each in (part.signs, part.scales, part.bias, part.gain))
    recipe = Recipe(f"{__name__}_kernel.Hadamard", (transform, tile, len(parts)))
    return launch(recipe, Arguments(*counts, settings.switches.pdl, tuple(parts)), out, static=static)
