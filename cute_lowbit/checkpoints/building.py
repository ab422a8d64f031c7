"""From slots to packed layers, with errors that name the file and the layer."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from cute_lowbit.checkpoints.methods import gptq
from cute_lowbit.checkpoints.methods.base import Method, Slot
from cute_lowbit.layers.linear import PackedLinear

_T = TypeVar("_T")
_PACKED_AT_ONCE = 2**27


def batches(matrices: Sequence[_T], n: int, k: int) -> list[Sequence[_T]]:
    """Runs of [n, k] matrices that are small enough to be held twice."""
    count = max(1, _PACKED_AT_ONCE // (n * k or 1))
    return [matrices[first : first + count] for first in range(0, len(matrices), count)]


def layer(method: Method, slot: Slot, backend: str) -> PackedLinear:
    return _built(method, slot, backend, _read(method, slot))


def layers(method: Method, batch: Sequence[Slot], backend: str) -> Iterator[PackedLinear]:
    """Of one shape, and from one repacking where they allow it."""
    if len(batch) == 1 or not method.marks:  # Those that come dense are too large to wait for each other.
        return (layer(method, slot, backend) for slot in batch)
    given = [_read(method, slot) for slot in batch]
    with suppress(ValueError, TypeError):  # Alone, the one at fault is named.
        if together := gptq.build_together(backend, given):
            return iter(together)
    return (_built(method, slot, backend, arguments) for slot, arguments in zip(batch, given, strict=True))


def _read(method: Method, slot: Slot) -> dict[str, Any]:
    arguments = method.read(slot)
    slot.check_all_read()
    return arguments


def _built(method: Method, slot: Slot, backend: str, arguments: dict[str, Any]) -> PackedLinear:
    try:
        return method.build(backend, **arguments)
    except (ValueError, TypeError) as error:
        paths = {str(slot.tensors.file_of(f"{slot.stored_name}.{part}")) for part in slot.parts}
        raise ValueError(f"{' and '.join(sorted(paths))}: in {slot.stored_name}, {error}") from error
