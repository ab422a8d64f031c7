"""Whether `auto` may use a mainloop that has run only in the simulator.

It is trusted with an encoding on a device once a small product there has agreed with the baseline's.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from cute_lowbit import sim
from cute_lowbit.gemm import select
from cute_lowbit.gemm.arguments import Operands, Scales
from cute_lowbit.gemm.spec import UNIT_K, Encoding, GemmSpec
from cute_lowbit.runtime.devices import SIMULATED, Device
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, call, launch

Sample = Callable[[int, int, torch.Generator], tuple[torch.Tensor, torch.Tensor | None]]
"""From N, K and a generator to random weights of ordinary size in an encoding, and their table."""

_TOKENS = 16
# Sums in another order may round to the next 16-bit float. A wrong layout is off by the whole value.
_FLOAT_TOLERANCE = 2**-6

verdicts: dict[tuple[Device, Encoding], bool] = {}


def passes(device: Device, spec: GemmSpec, tile: Any, sample: Sample) -> bool | None:
    """None during a capture, which forbids the wait for the GPU."""
    if (device, spec.encoding) not in verdicts and not _is_capturing(device):
        # The caller's simulation should count only the caller's product.
        with sim.simulate(device.target) if device.ordinal == SIMULATED else nullcontext():
            fault = _fault(device, spec, tile, sample)
        if fault:
            warnings.warn(
                f"cute_lowbit is staying on its {select.BASELINE!r} backend, because "
                f"{select.mainloop_of(tile).name!r} failed its first-use check on {device.target}: {fault}. "
                "Please report this, with the output of `cute-lowbit check`",
                RuntimeWarning,
                stacklevel=2,
            )
        verdicts[device, spec.encoding] = not fault
    return verdicts.get((device, spec.encoding))


def _is_capturing(device: Device) -> bool:
    if device.ordinal == SIMULATED:
        return False
    with torch.cuda.device(device.ordinal):
        return torch.cuda.is_current_stream_capturing()


def _fault(device: Device, spec: GemmSpec, tile: Any, sample: Sample) -> str:
    """One tile of outputs, with enough of K to reuse a stage or fill a cluster. Empty if all is well."""
    generator, encoding = torch.Generator().manual_seed(0), spec.encoding
    n, k, integers = (
        tile.features,
        UNIT_K * tile.depth * max(tile.stages + 1, tile.split_k),
        encoding.is_integer,
    )
    with torch.device("cpu"):
        x = torch.randint(-128, 128, (_TOKENS, k), generator=generator)
        scales = [torch.randint(1, 8, (size,), generator=generator).float() for size in (_TOKENS, n)]
        tensors = [(x if integers else x / 1024).to(encoding.operand), *sample(n, k, generator), *scales]
    place = "cpu" if device.ordinal == SIMULATED else f"cuda:{device.ordinal}"
    given = [None if tensor is None else tensor.to(place) for tensor in tensors]

    def result(tile: Any) -> torch.Tensor:
        """Both tiles are on the layer's menus, so a build of that layer has them."""
        return _trial.run_as(Choice(device, tile=tile), encoding, *given).cpu().double()

    want = result(select.choose(device, select.BASELINE, spec, _TOKENS))
    if not (want.isfinite().all() and want.any(dim=0).all()):
        return "its sample gives outputs that are zero or not finite, which would prove nothing"
    try:
        got = result(tile)
    except RuntimeError as error:
        return f"its kernel failed: {error}"
    close = (got - want).abs() <= (0 if integers else _FLOAT_TOLERANCE * want.abs().amax(dim=0))
    return "" if close.all() else f"{int((~close).sum())} of {close.numel()} outputs differ"


@operation()
def _trial(
    choice: Choice,
    encoding: Encoding,
    x: Buffer,
    weights: Buffer,
    table: Any,
    tokens: Buffer,
    features: Buffer,
) -> Plan:
    assert choice.device is not None
    out = x.new_empty((len(x), len(features)), dtype=torch.bfloat16 if encoding.is_integer else x.dtype)
    operands = Operands(
        x, weights, out, table=table, scales=Scales(tokens, features, 1), weights_static=False
    )
    poison = call(torch.Tensor.fill_, (out, torch.nan))
    spec, tile = GemmSpec(encoding, len(features), x.shape[-1]), choice.tile
    arguments = select.mainloop_of(tile).arguments(tile, choice.device, spec, operands, choice.cut)
    return poison + launch(select.recipe(encoding, tile), arguments, out)
