"""Loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .. import lanes
from ..decoding import Instruction, Step, decodes, do_nothing
from ..errors import SimulationError, unsupported
from ..floats import FORMATS
from ..lanes import Array
from ..machine import Warp
from ..memory import WINDOW_SHIFT, WINDOWS, Loaded, Pieces, by_rank
from ..registers import size_of, storage
from .elementwise import Function, dtype_of, signed_if

SPACES = {name: name for name in WINDOWS} | {"shared::cta": "shared", "shared::cluster": "shared"}
_EVICTION = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
CACHE_HINTS = {
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "L2::cache_hint", "L2::64B", "L2::128B", "L2::256B"),
    *(f"{level}::{policy}" for level in ("L1", "L2") for policy in _EVICTION),
}
SCOPES = ("cta", "cluster", "gpu", "sys")
_IGNORED = {"weak", "volatile", "relaxed", "acquire", *SCOPES, *CACHE_HINTS}
_SPACE_OF_WINDOW = {window: space for space, window in WINDOWS.items() if space != "const"}


def load_shared(warp: Warp, addresses: Array, size: int, line: int, remote: bool = False) -> Loaded:
    parts, access = by_rank(addresses, size), warp.reading(warp.stamp(line))
    data, undefined = np.empty((len(addresses), size), np.uint8), None
    for rank, chosen, pieces in parts:
        memory = warp.peer(rank, remote).shared
        memory.announce_read(pieces, access)
        if len(parts) == 1:
            return memory.get(pieces)
        data[chosen], bad = memory.get(pieces)
        if bad is not None:
            undefined = np.zeros(data.shape, bool) if undefined is None else undefined
            undefined[chosen] = bad
    return data, undefined


def store_shared(warp: Warp, addresses: Array, value: Loaded, line: int, remote: bool = False) -> None:
    data, undefined = value
    for rank, chosen, pieces in by_rank(addresses, data.shape[1]):
        memory = warp.peer(rank, remote).shared
        memory.announce_write(pieces, warp.writing(warp.stamp(line)))
        memory.put(pieces, data[chosen], None if undefined is None else undefined[chosen])


class _Location:
    """The memory operand of a load or store: `size` bytes for each executing lane."""

    def __init__(self, instruction: Instruction, operand: int, size: int) -> None:
        spelling = instruction.take(*SPACES)
        self._releases = bool(instruction.take("release", "acq_rel"))
        instruction.ignore(_IGNORED)
        self.space = SPACES[spelling] if spelling else None
        self._remote = spelling in (None, "shared::cluster")
        self._read = instruction.address(instruction.operands[operand])
        self._size, self._line = size, instruction.line

    def resolve(self, warp: Warp, mask: int) -> tuple[str, Array]:
        space, addresses = self.space, lanes.active(self._read(warp, mask), mask)
        if space is None:
            window = int(addresses[0]) >> WINDOW_SHIFT
            space = _SPACE_OF_WINDOW.get(window, "global")
            addresses = addresses - (WINDOWS[space] << WINDOW_SHIFT)
        if space == "local":
            if not 0 <= addresses.min() <= addresses.max() <= warp.device.local_bytes - self._size:
                raise SimulationError("bounds", "the address is outside the thread's local memory")
            addresses = addresses + lanes.indices(mask) * warp.device.local_bytes
        if self._releases and space == "global" and (others := warp.unreleased & ~mask):
            raise SimulationError(
                "lane-release",
                f"this does not cover what lanes {others:#010x} stored to global memory; "
                "no barrier lies between the two",
            )
        return space, addresses

    def load(self, warp: Warp, mask: int) -> Loaded:
        space, addresses = self.resolve(warp, mask)
        if space == "shared":
            return load_shared(warp, addresses, self._size, self._line, self._remote)
        if space in ("global", "const"):
            return warp.memory.load(addresses, self._size)
        memory = warp.local if space == "local" else warp.device.parameters
        memory.check(pieces := Pieces(addresses, self._size))
        return memory.get(pieces)

    def store(self, warp: Warp, mask: int, value: Loaded) -> None:
        space, addresses = self.resolve(warp, mask)
        if space == "shared":
            store_shared(warp, addresses, value, self._line, self._remote)
        elif space == "global":
            warp.memory.store(addresses, *value)
            warp.unreleased |= mask
        elif space == "local":
            warp.local.check(pieces := Pieces(addresses, self._size))
            warp.local.put(pieces, *value)
        else:
            raise SimulationError("bounds", f"{space} memory is read-only")


def _vector(instruction: Instruction, operand: int) -> tuple[list[int], str]:
    instruction.take("v2", "v4", "v8")
    if len(instruction.types) != 1:
        raise instruction.unknown()
    return instruction.slots(instruction.operands[operand], instruction.types[0]), instruction.types[0]


@decodes("ld", "ldu")
def _load(instruction: Instruction) -> Step:
    results, kind = _vector(instruction, 0)
    dtype, size = dtype_of(kind), size_of(kind)
    register = max((instruction.dtype(slot) for slot in results), key=lambda each: each.itemsize)
    location = _Location(instruction, 1, size * len(results))

    def registers(data: Array, mask: int) -> Array:
        return lanes.expand(data, mask).view(dtype).T.astype(register, "C")

    def run(warp: Warp, mask: int) -> None:
        data, undefined = location.load(warp, mask)
        if undefined is not None:
            undefined = lanes.expand(undefined, mask).reshape(32, -1, size).transpose(1, 0, 2)
        warp.write_all(results, registers(data, mask), mask, undefined)

    if location.space != "param":
        return run
    base = instruction.defined(instruction.operands[1][0], "b64", "the address")

    def read_parameter(warp: Warp, mask: int) -> None:
        known, key = warp.device.parameters_read, (location, mask, base(warp, mask).tobytes())
        if (rows := known.get(key)) is None:
            rows = known[key] = registers(location.load(warp, mask)[0], mask)
        warp.write_all(results, rows, mask, None)

    return read_parameter


def stored_value(instruction: Instruction) -> tuple[Callable[[Warp, int], Loaded], int]:
    """Reads what each lane of a store has to write, and says how many bytes that is."""
    sources, kind = _vector(instruction, 1)
    dtype, size = storage(kind), size_of(kind)

    def read(warp: Warp, mask: int) -> Loaded:
        values, undefined = warp.read_all(sources, size, mask)
        if undefined is not None:
            undefined = lanes.active(undefined.transpose(1, 0, 2).reshape(32, -1), mask)
        return lanes.active(values.T.astype(dtype, "C").view(np.uint8), mask), undefined

    return read, size * len(sources)


@decodes("st")
def _store(instruction: Instruction) -> Step:
    read_value, size = stored_value(instruction)
    location = _Location(instruction, 0, size)
    return lambda warp, mask: location.store(warp, mask, read_value(warp, mask))


_ATOMICS: dict[str, Function] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "cas": lambda old, expected, new: new if old == expected else old,
}


def _atomic_operation(name: str, kind: str) -> Function:
    if kind not in FORMATS:
        return signed_if(kind, _ATOMICS[name])
    number = FORMATS[kind]
    return lambda old, new: number.encode(_ATOMICS[name](number.decode(old), number.decode(new)))


@decodes("atom", "red")
def _atomic(instruction: Instruction) -> Step:
    kind, name = instruction.types[0], instruction.require(*_ATOMICS)
    instruction.take("noftz")
    returns, dtype = instruction.name == "atom", storage(kind)
    location, operation = _Location(instruction, returns, dtype.itemsize), _atomic_operation(name, kind)
    operands = instruction.operands[returns + 1 :][: 2 if name == "cas" else 1]
    readers = [instruction.defined(operand, kind, "an atomic's operand") for operand in operands]
    result = instruction.slot(instruction.operands[0] if returns else "_", kind)

    def run(warp: Warp, mask: int) -> None:
        space, addresses = location.resolve(warp, mask)
        if space != "global":
            raise unsupported(f"atomics on {space} memory")
        memory, sources, previous = (warp.memory, [read(warp, mask) for read in readers], np.zeros(32, dtype))
        for lane, address in zip(lanes.indices(mask), addresses[:, None], strict=True):
            old = memory.load(address, dtype.itemsize)[0].view(dtype)[0]
            new = operation(old, *[source[lane : lane + 1] for source in sources])
            memory.store(address, new.view(np.uint8)[None], None)
            previous[lane] = old[0]
        warp.write(result, previous, mask)

    return run


@decodes("createpolicy")
def _create_policy(instruction: Instruction) -> Step:
    instruction.ignore({"fractional", "range", *CACHE_HINTS})
    result, policy = instruction.slot(instruction.operands[0]), np.zeros(32, np.uint64)
    return lambda warp, mask: warp.write(result, policy, mask)


@decodes("prefetch", "prefetchu", "nanosleep", "griddepcontrol.launch_dependents")
def _hint(instruction: Instruction) -> Step:
    instruction.ignore({*SPACES, *CACHE_HINTS, "L1", "L2", "tensormap"})
    return do_nothing
