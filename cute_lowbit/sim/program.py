"""A kernel decoded into basic blocks of steps."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from . import instructions, lanes  # noqa: F401  Importing the instructions registers their decoders.
from .decoding import Instruction, Reader, ScalarReader, Step
from .errors import SimulationError
from .machine import Warp
from .ptx import Kernel, Statement
from .registers import RegisterFile
from .work import Wait

EXIT = -1
_JUMPS = ("bra", "brx", "ret", "exit")


@dataclass
class BasicBlock:
    """Only its first step may need other lanes, and only its last may block or jump."""

    statements: list[Statement] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    members: ScalarReader | None = None
    following: int = EXIT
    targets: list[int] = field(default_factory=list)  # of its jump
    condition: ScalarReader | None = None  # the lanes that jump
    selector: Reader | None = None  # which target


def _is_jump(statement: Statement) -> bool:
    return statement.opcode.partition(".")[0] in _JUMPS


def _label_targets(statement: Statement) -> list[int]:
    if _is_jump(statement) and statement.operands:
        return statement.scope.find_label(str(statement.operands[-1]))
    return []


def _guard(instruction: Instruction, guard: str) -> ScalarReader:
    read = instruction.defined(guard.lstrip("!"), "pred", "the guard")
    flip = lanes.FULL if guard.startswith("!") else 0
    return lambda warp, mask: (lanes.mask_of(read(warp, mask)) ^ flip) & mask


def _guarded(step: Step, guard: ScalarReader, opcode: str) -> Step:
    def run(warp: Warp, mask: int) -> Wait | None:
        if chosen := guard(warp, mask):
            return step(warp, chosen)
        warp.device.skipped[opcode] += 1
        return None

    return run


def describe(statement: Statement) -> str:
    return f"line {statement.line}, `{statement.text[:200]}`"


class Program:
    def __init__(self, kernel: Kernel) -> None:
        self.registers = RegisterFile(kernel)
        self.source = {statement.line: statement.text[:200] for statement in kernel.statements}
        # Keyed by the index of the first statement.
        self.blocks = {0: BasicBlock()}
        self._labelled = {index for each in kernel.statements for index in _label_targets(each)}
        self._open = self.blocks[0]
        for index, statement in enumerate(kernel.statements):
            try:
                self._append(index, statement)
            except SimulationError as error:
                error.locate(describe(statement))
                raise
        self._start_block(len(kernel.statements))

    def _start_block(self, index: int) -> None:
        if index not in self.blocks:
            self._open.following = index
            self._open = self.blocks[index] = BasicBlock()

    def _append(self, index: int, statement: Statement) -> None:
        instruction = Instruction(statement, self.registers)
        guard = _guard(instruction, statement.guard) if statement.guard else None
        step = None if _is_jump(statement) else instruction.decode()
        if index in self._labelled or instruction.members:
            self._start_block(index)
            self._open.members = None if guard else instruction.members
        block = self._open
        block.statements.append(statement)
        if step:
            block.steps.append(_guarded(step, guard, statement.opcode) if guard else step)
        else:
            block.targets, block.condition = _label_targets(statement) or [EXIT], guard
            if statement.opcode.startswith("brx"):
                block.selector = instruction.defined(statement.operands[0], "u32", "the jump")
        if instruction.blocks or not step:
            self._start_block(index + 1)

    @functools.cached_property
    def meeting_points(self) -> dict[int, int]:
        """Where lanes that part at the end of a block are sure to meet: its nearest post-dominator."""
        starts = list(self.blocks)
        bit = {start: 1 << n for n, start in enumerate(starts)}
        after = {EXIT: 0, **dict.fromkeys(starts, (1 << len(starts)) - 1)}
        changed = True
        while changed:
            changed = False
            for start in reversed(starts):
                block = self.blocks[start]
                falls_through = block.condition or not block.targets
                common = after[block.following] if falls_through else -1
                for target in block.targets:
                    common &= after[target]
                changed |= after[start] != common | bit[start]
                after[start] = common | bit[start]
        # A block's post-dominators are itself and those of its nearest one.
        owner = {dominators: start for start, dominators in after.items()}
        return {start: owner.get(after[start] ^ bit[start], EXIT) for start in starts}


@functools.lru_cache(maxsize=32)
def load(kernel: Kernel) -> Program:
    return Program(kernel)
