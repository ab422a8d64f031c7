"""Looking into a layer's plans, and running it on a tile of the test's choice."""

from cute_lowbit.gemm.spec import Encoding
from cute_lowbit.runtime.devices import device_for
from cute_lowbit.runtime.plan import Choice


def products(plans):
    """The recipes of their mainloops. The arguments of each are an encoding and a tile."""
    recipes = (recipe for plan in plans for recipe in plan.recipes)
    return list(dict.fromkeys(r for r in recipes if r.arguments and isinstance(r.arguments[0], Encoding)))


def encoding_of(weights, device, dtype):
    """That of the tiles for many tokens."""
    return products([weights.plan(Choice(device), 4096, dtype)])[0].arguments[0]


def on_tile(weights, x, tile, sm_count=None, cut=None):
    device = device_for(x, "auto")
    return weights.multiply(
        Choice(device._replace(sm_count=sm_count or device.sm_count), tile=tile, cut=cut), x
    )


def bare(layer):
    """A `TrellisLinear` or an `EXL3Linear` without its transforms."""
    return layer._like(layer._format.bare(layer._packed.tensors))
