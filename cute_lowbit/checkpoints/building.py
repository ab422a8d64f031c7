"""From slots to packed layers, with errors that name the file and the layer."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from cute_lowbit.checkpoints.methods.base import Builder, Method, Slot
from cute_lowbit.formats.gptq.format import Gptq
from cute_lowbit.formats.gptq.layer import GPTQLinear
from cute_lowbit.layers.linear import PackedLinear

_T = TypeVar("_T")
_PACKED_AT_ONCE = 2**27


def batches(matrices: Sequence[_T], n: int, k: int) -> list[Sequence[_T]]:
    """Runs of [n, k] matrices that are small enough to be held twice."""
    count = max(1, _PACKED_AT_ONCE // (n * k or 1))
    return [matrices[first : first + count] for first in range(0, len(matrices), count)]


def layer(method: Method, slot: Slot, backend: str) -> PackedLinear:
    return _built(slot, _read(method, slot), backend)


def layers(method: Method, batch: Sequence[Slot], backend: str) -> Iterator[PackedLinear]:
    """Of one shape, and from one repacking where they allow it."""
    if len(batch) == 1 or not method.marks:  # Those that come dense are too large to wait for each other.
        return (layer(method, slot, backend) for slot in batch)
    builders = [_read(method, slot) for slot in batch]
    if all(builder.func is GPTQLinear for builder in builders):
        with suppress(ValueError, TypeError):  # Alone, the one at fault is named.
            if together := Gptq.pack_together([builder.keywords for builder in builders]):
                return (GPTQLinear._holding(weights, backend) for weights in together)
    return (_built(slot, builder, backend) for slot, builder in zip(batch, builders, strict=True))


def _read(method: Method, slot: Slot) -> Builder:
    builder = method.read(slot)
    slot.check_all_read()
    return builder


def _built(slot: Slot, builder: Builder, backend: str) -> PackedLinear:
    try:
        return builder(backend=backend)
    except (ValueError, TypeError) as error:
        paths = {str(slot.tensors.file_of(f"{slot.stored_name}.{part}")) for part in slot.parts}
        raise ValueError(f"{' and '.join(sorted(paths))}: in {slot.stored_name}, {error}") from error
