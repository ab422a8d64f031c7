"""What an instruction's decoder works with. A decoder runs once and returns a step, which runs often."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable

import numpy as np

from . import lanes, poison
from .errors import SimulationError, unsupported
from .lanes import FULL, Array
from .machine import Warp
from .ptx import Address, Operand, Statement
from .registers import RegisterFile, literal
from .work import Wait

# Steps and readers take a warp and the mask of its lanes that execute.
Step = Callable[[Warp, int], Wait | None]
Reader = Callable[[Warp, int], Array]
ScalarReader = Callable[[Warp, int], int]
Decoder = Callable[["Instruction"], Step]

_TYPE = re.compile(r"pred|[bsu](8|16|32|64)|b?f16(x2)?|f32(x2)?|f64")
_decoders: dict[str, Decoder] = {}


def decodes(*names: str) -> Callable[[Decoder], Decoder]:
    """Registers the decoder of the opcodes that begin with one of `names`. The longest name wins."""

    def register(decoder: Decoder) -> Decoder:
        _decoders.update(dict.fromkeys(names, decoder))
        return decoder

    return register


def do_nothing(warp: Warp, mask: int) -> None:
    """The step of a hint."""


@functools.lru_cache(maxsize=4096)
def _split(opcode: str) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    """Into the name of its decoder, its types and its other modifiers."""
    parts = opcode.split(".")
    types = tuple(filter(_TYPE.fullmatch, parts))
    length = next((n for n in range(len(parts), 0, -1) if ".".join(parts[:n]) in _decoders), 1)
    return ".".join(parts[:length]), types, tuple(part for part in parts[length:] if part not in types)


class Instruction:
    """A statement being decoded. Its decoder must take every modifier, or the instruction is unknown."""

    def __init__(self, statement: Statement, registers: RegisterFile) -> None:
        self.operands = statement.operands
        self.line = statement.line
        self._statement = statement
        self._registers = registers
        self.name, types, modifiers = _split(statement.opcode)
        self.types, self.modifiers = list(types), list(modifiers)
        self.blocks = False  # whether the step may return a Wait
        self.members: ScalarReader | None = None  # the lanes that must execute it together

    def decode(self) -> Step:
        if self.name not in _decoders:
            raise self.unknown()
        try:
            step = _decoders[self.name](self)
        except (LookupError, ValueError) as error:  # It has other types or operands than the known forms.
            raise self.unknown() from error
        if self.modifiers:
            raise unsupported(f"the modifier .{self.modifiers[0]}")
        return _together(step, self.members) if self.members else step

    def unknown(self) -> SimulationError:
        return unsupported(f"the instruction {self._statement.opcode}")

    def take(self, *choices: str) -> str | None:
        """Removes and returns the first modifier that is among `choices`."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def require(self, *choices: str) -> str:
        if found := self.take(*choices):
            return found
        raise self.unknown()

    def match(self, pattern: str) -> re.Match[str]:
        found = next(filter(None, (re.fullmatch(pattern, modifier) for modifier in self.modifiers)), None)
        if found is None:
            raise self.unknown()
        self.modifiers.remove(found[0])
        return found

    def ignore(self, modifiers: Iterable[str]) -> None:
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in modifiers]

    def needs_whole_warp(self) -> None:
        self.ignore(("sync", "aligned"))
        self.members = lambda warp, mask: FULL

    def needs_live_lanes(self) -> None:
        self.ignore(("sync", "aligned"))
        self.members = lambda warp, mask: warp.alive

    def needs_lanes(self, member_mask: Operand) -> None:
        self.ignore(("sync",))
        read = self.defined(member_mask, "b32", "the member mask")
        self.members = lambda warp, mask: warp.alive & _union(lanes.group(mask, read(warp, mask)))

    def slot(self, operand: Operand, kind: str = "b32") -> int:
        if isinstance(operand, list) and len(operand) == 1:
            operand = operand[0]
        if not isinstance(operand, str):
            raise self.unknown()
        return self._registers.slot(operand, self._statement.scope, kind)

    def slots(self, operand: Operand, kind: str = "b32") -> list[int]:
        return [self.slot(each, kind) for each in (operand if isinstance(operand, list) else [operand])]

    def dtype(self, slot: int) -> np.dtype[np.generic]:
        return self._registers.dtype(slot)

    def constant(self, operand: Operand) -> int | None:
        return literal(operand, "b32") if isinstance(operand, str) else None

    def immediate(self, operand: Operand) -> int:
        if (value := self.constant(operand)) is None:
            raise self.unknown()
        return value

    def predicate(self, operand: Operand) -> tuple[int, bool]:
        """The slot of `p` or `!p`, and whether it is negated."""
        return self.slot(str(operand).lstrip("!"), "pred"), str(operand).startswith("!")

    def defined(self, operand: Operand, kind: str, use: str) -> Reader:
        """Reads an operand that may not be poisoned in any executing lane."""
        slot = self.slot(operand, kind)

        def read(warp: Warp, mask: int) -> Array:
            if warp.poison[slot]:
                poison.refuse(warp.poison[slot], mask, use)
            return warp.values[slot]

        return read

    def uniform(self, operand: Operand, kind: str, use: str) -> ScalarReader:
        """Reads an operand that the executing lanes must agree on."""
        read = self.address(operand) if isinstance(operand, Address) else self.defined(operand, kind, use)

        def read_one(warp: Warp, mask: int) -> int:
            if lanes.are_equal(values := read(warp, mask)):
                return values.item(0)
            (value,), *others = lanes.group(mask, values)
            if others:
                raise SimulationError("divergence", f"{use} differs between the lanes")
            return value

        return read_one

    def address(self, operand: Operand) -> Reader:
        """Reads all 32 lanes' addresses, as int64."""
        if not isinstance(operand, Address):
            raise self.unknown()
        base = self.defined(operand.base, "b64", "the address")
        offset = lanes.broadcast(operand.offset, self.dtype(self.slot(operand.base, "b64")))
        if not operand.offset:
            return lambda warp, mask: base(warp, mask).astype(np.int64)
        return lambda warp, mask: (base(warp, mask) + offset).astype(np.int64)


def _union(groups: Iterable[tuple[int, ...]]) -> int:
    result = 0
    for (members,) in groups:
        result |= members
    return result


def _together(step: Step, members: ScalarReader) -> Step:
    def run(warp: Warp, mask: int) -> Wait | None:
        if (wanted := members(warp, mask)) != mask:
            raise SimulationError("divergence", f"lanes {mask:#010x} execute what needs lanes {wanted:#010x}")
        return step(warp, mask)

    return run
