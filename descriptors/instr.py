"""The 32-bit instruction descriptor of `tcgen05.mma`."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from . import instr_rules
from .arguments import as_choice, as_flag, as_int, as_major, as_name, as_word, store
from .bitfields import check_reserved, pack, unpack
from .dsl_objects import read_op
from .errors import raise_first
from .kinds import KINDS, instr_fields, targets_for

_READERS = {
    as_name: ("a", "b", "acc", "scale"),
    as_major: ("a_major", "b_major"),
    as_int: ("m", "n", "cta_group", "sparse_id", "max_shift", "block", "a_scale_id", "b_scale_id"),
    as_flag: ("a_neg", "b_neg", "saturate", "sparse", "ws", "a_in_tmem", "k96"),
}


@dataclass(frozen=True)
class InstrFields:
    """What an instruction descriptor and its qualifiers say, legal or not."""

    kind: str
    a: str
    b: str
    m: int
    n: int
    _: KW_ONLY
    acc: str = ""
    a_major: str = "K"
    b_major: str = "K"
    a_neg: bool = False
    b_neg: bool = False
    saturate: bool = False
    sparse: bool = False
    sparse_id: int = 0
    max_shift: int = 0
    scale: str = ""
    a_scale_id: int = 0
    b_scale_id: int = 0
    k96: bool = False
    # The rest belong to the instruction. They decide what is legal, but are not in the word.
    cta_group: int = 1
    ws: bool = False
    block: int = 0
    a_in_tmem: bool = False

    def __post_init__(self) -> None:
        store(self, kind=as_choice("kind", self.kind, KINDS))
        for read, names in _READERS.items():
            store(self, **{name: read(name, getattr(self, name)) for name in names})
        kind = KINDS[self.kind]
        store(self, acc=self.acc or kind.accumulators[0])
        # A guess at the scales would give wrong numbers, so fill them in only where there is no choice.
        fitting = [(s, b) for s, b in kind.scales if self.scale in ("", s) and self.block in (0, b)]
        if len(fitting) == 1:
            store(self, scale=fitting[0][0], block=fitting[0][1])


def read_instr(
    word: int, kind: str, cta_group: int | None = None, ws: bool | None = None, block: int | None = None
) -> dict[str, Any]:
    """Constructor arguments for a word. A qualifier that is None becomes the plainest one that fits."""
    values = unpack(instr_fields(kind), word)
    if cta_group is None:
        cta_group = 2 if values["m"] == 256 and not ws else 1
    if ws is None:
        ws = not KINDS[kind].scales and cta_group == 1 and (values["m"] == 32 or values["max_shift"] > 0)
    if block is None:
        block = {"ue4m3": 16, "ue8m0": 32}.get(values.get("scale", ""), 0)
    return {**values, "kind": kind, "cta_group": cta_group, "ws": ws, "block": block}


@dataclass(frozen=True)
class InstrDescriptor(InstrFields):
    """A legal instruction descriptor. Constructing an illegal one raises `DescriptorError`.

    Kinds and types are spelled as in PTX. `acc` defaults to f32, or s32 for i8. With `cta_group=2`,
    `m` and `n` are the pair's totals.

    >>> hex(InstrDescriptor("f16", "bf16", "bf16", m=128, n=128, b_major="MN").encode())
    '0x8210490'
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        raise_first(instr_rules.faults(self))

    def encode(self) -> int:
        """The word, as an unsigned 32-bit number."""
        return pack(instr_fields(self.kind), vars(self))

    @classmethod
    def decode(
        cls,
        word: int,
        kind: str,
        *,
        cta_group: int | None = None,
        ws: bool | None = None,
        block: int | None = None,
        a_in_tmem: bool = False,
    ) -> InstrDescriptor:
        """Read a signed or unsigned word. Qualifiers left out become the plainest ones that fit it."""
        word, kind = as_word(word, 32), as_choice("kind", kind, KINDS)
        raise_first(check_reserved(instr_fields(kind), word))
        return cls(**read_instr(word, kind, cta_group, ws, block), a_in_tmem=a_in_tmem)

    @classmethod
    def from_op(cls, op: Any) -> InstrDescriptor:
        """The descriptor that the DSL emits for one of its `tcgen05` MMA ops. Its i8 op saturates."""
        values = read_op(op)
        return cls(**values, saturate=values["kind"] == "i8")

    @property
    def k(self) -> int:
        """The elements along K that one instruction sums over."""
        return 96 if self.k96 else KINDS[self.kind].dense_k * (2 if self.sparse else 1)

    @property
    def opcode(self) -> str:
        """The PTX instruction that this descriptor was checked for."""
        scaling = f".block_scale.block{self.block}" if self.block else ""
        form = ".ws" * self.ws + ".sp" * self.sparse
        return f"tcgen05.mma{form}.cta_group::{self.cta_group}.kind::{self.kind}{scaling}"

    @property
    def targets(self) -> tuple[str, ...]:
        """The targets that have this instruction."""
        return ("sm_103a",) if self.k96 else targets_for(self.kind, sparse=self.sparse)

    @property
    def caveats(self) -> tuple[str, ...]:
        """The points, if any, on which NVIDIA's sources disagree about this descriptor."""
        return tuple(instr_rules.caveats(self))
