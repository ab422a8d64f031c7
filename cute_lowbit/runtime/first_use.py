"""Whether a call may use `tcgen05`, which has run only in the simulator.

`auto` trusts it with a format on a device once a small product there has agreed with `mma`.
"""

import warnings
from contextlib import AbstractContextManager, nullcontext

import torch

from cute_lowbit import sim
from cute_lowbit.formats.encoding import UNIT_K, UNIT_ROWS, Encoding
from cute_lowbit.kernels.tcgen05_geometry import Tcgen05Tile
from cute_lowbit.runtime import problem, settings, tcgen05_tiles, tiles
from cute_lowbit.runtime.devices import REHEARSED, SIMULATED, Device, Unavailable
from cute_lowbit.runtime.launch import launcher

_TOKENS = 16
# Sums in another order may round to the next 16-bit float. A wrong layout is off by the whole value.
_FLOAT_TOLERANCE = 2**-6

verdicts: dict[tuple[Device, Encoding], bool] = {}


def permitted(
    device: Device, backend: str, encoding: Encoding, n: int, k: int, table: torch.Tensor | None
) -> str:
    """The backend to plan with. One that was asked for by name is not checked, and never replaced."""
    if backend == "tcgen05" and not settings.tcgen05:
        raise Unavailable("backend 'tcgen05' is turned off by CUTE_LOWBIT_TCGEN05")
    if backend != "auto" or tiles.large_mainloop(device, encoding.operand) != "tcgen05":
        return backend
    if not settings.tcgen05:
        return "mma"
    if device.ordinal == REHEARSED:
        return "auto"
    if (device, encoding) not in verdicts:
        # The comparison waits for the GPU, which a capture forbids.
        if _is_capturing(device):
            return "mma"
        verdicts[device, encoding] = _passes(device, encoding, n, k, table)
    return "auto" if verdicts[device, encoding] else "mma"


def _is_capturing(device: Device) -> bool:
    if device.ordinal == SIMULATED:
        return False
    with torch.cuda.device(device.ordinal):
        return torch.cuda.is_current_stream_capturing()


def _passes(device: Device, encoding: Encoding, n: int, k: int, table: torch.Tensor | None) -> bool:
    """Both kernels come from the menus of an N x K layer, so a build of that layer has them."""
    candidate = tcgen05_tiles.menu(device, encoding, n, k)[0]
    reference = tiles.choose(device, "mma", encoding, _TOKENS, n, k)
    trial = _Trial(device, encoding, candidate, table)
    with _unrecorded(device):
        want = trial.result(reference)
        try:
            fault = trial.mismatch(trial.result(candidate), want)
        except RuntimeError as error:
            fault = f"its kernel failed: {error}"
    if fault:
        warnings.warn(
            f"cute_lowbit is staying on its 'mma' backend, because 'tcgen05' failed its first-use check on "
            f"{device.target}: {fault}. Please report this, with the output of `cute-lowbit check`",
            RuntimeWarning,
            stacklevel=2,
        )
    return not fault


def _unrecorded(device: Device) -> AbstractContextManager:
    """The caller's simulation should count only the caller's product."""
    return sim.simulate(device.target) if device.ordinal == SIMULATED else nullcontext()


class _Trial:
    """Random inputs for one tile of outputs, with enough of K to reuse a stage or fill a cluster."""

    def __init__(
        self, device: Device, encoding: Encoding, tile: Tcgen05Tile, table: torch.Tensor | None
    ) -> None:
        self.device, self.encoding, self.table = device, encoding, table
        self.integers = encoding.operand == torch.int8
        place = "cpu" if device.ordinal == SIMULATED else f"cuda:{device.ordinal}"
        generator = torch.Generator().manual_seed(0)

        def draw(low: int, high: int, *shape: int) -> torch.Tensor:
            return torch.randint(low, high, shape, generator=generator, device="cpu").to(place)

        units = tile.depth * max(tile.stages + 1, tile.split)
        # Bytes below 64 make a finite float of any width, wherever a format keeps its scales.
        codes = draw(0, 256 if self.integers else 64, tile.features // UNIT_ROWS, units * encoding.unit_bytes)
        self.weights = codes.to(torch.uint8)
        x = draw(-128, 128, _TOKENS, units * UNIT_K)
        self.x = (x if self.integers else x / 1024).to(encoding.operand)
        self.token_scales = draw(1, 64, _TOKENS).float() if self.integers else None
        self.feature_scales = draw(1, 8, tile.features).float() if self.integers else None

    def result(self, tile: tiles.Tile) -> torch.Tensor:
        scales = None
        if self.token_scales is not None and self.feature_scales is not None:
            scales = (self.token_scales, self.feature_scales, 1, ())
        dtype = torch.bfloat16 if self.integers else self.encoding.operand
        out = self.x.new_full((_TOKENS, len(self.weights) * UNIT_ROWS), torch.nan, dtype=dtype)
        launcher(tiles.recipe(self.encoding, tile), self.device)(
            (self.x, self.weights, self.table, out, self.token_scales, self.feature_scales, None),
            problem.scalars(self.device, self.x, self.weights, out, False, None, scales),
        )
        return out.cpu()

    def mismatch(self, got: torch.Tensor, want: torch.Tensor) -> str:
        """Empty if there is none."""
        scale = want.abs().amax(dim=0).double().clamp(min=torch.finfo(want.dtype).tiny)
        close = (got.double() - want.double()).abs() <= (0 if self.integers else _FLOAT_TOLERANCE * scale)
        return "" if close.all() else f"{int((~close).sum())} of {close.numel()} outputs differ"
