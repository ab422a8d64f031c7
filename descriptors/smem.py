"""The 64-bit shared-memory descriptor of `tcgen05.mma` (SM100) and `wgmma` (SM90)."""

from __future__ import annotations

import re
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from .arguments import as_flag, as_index, as_int, as_major, as_name, as_word, store
from .bitfields import FLAG, Field, check_reserved, counting, pack, unpack
from .errors import DescriptorError, Faults, check_member, check_multiple, raise_first
from .layout import leading_and_stride, operand_modes, size
from .swizzle import ADDRESS_LIMIT, BASE32B, MODES, UNIT, as_mode

_COMMON_FIELDS = (
    counting("start", 0, 14, UNIT, "start address / 16"),
    counting("lbo", 16, 14, UNIT, "leading byte offset / 16"),
    counting("sbo", 32, 14, UNIT, "stride byte offset / 16"),
)
_BASE_OFFSET = counting("base_offset", 49, 3, 1, "for a misaligned first atom")
SMEM_FIELDS = {
    "sm100": (
        *_COMMON_FIELDS,
        counting("version", 46, 3, 1, "always 1"),
        _BASE_OFFSET,
        Field("lbo_is_address", 52, 1, FLAG, "LBO is an address (K = 96)"),
        Field("swizzle", 61, 3, ("none", BASE32B, "128B", None, "64B", None, "32B"), "swizzle mode"),
    ),
    "sm90": (
        *_COMMON_FIELDS,
        _BASE_OFFSET,
        Field("swizzle", 62, 2, ("none", "128B", "64B", "32B"), "swizzle mode"),
    ),
}


def as_arch(value: Any) -> str:
    """The word's format, "sm90" or "sm100", from that name or a target such as "sm_103a"."""
    match = re.fullmatch(r"sm_?(90|100|103|107|110)[af]?", as_name("arch", value))
    if not match:
        raise DescriptorError("arch", f"arch is {value!r}, which has neither wgmma nor tcgen05", SMEM_FIELDS)
    return "sm90" if match[1] == "90" else "sm100"


def value_faults(arch: str, values: dict[str, Any]) -> Faults:
    swizzle, base_offset = values["swizzle"], values["base_offset"]
    for name in ("start", "lbo", "sbo"):
        yield from check_multiple(name, name, values[name], UNIT, 0, ADDRESS_LIMIT - 1, "14 bits of 16 bytes")
    modes = [name for name in MODES if arch == "sm100" or name != BASE32B]
    yield from check_member("swizzle", "swizzle", swizzle, modes, arch)
    offsets = [0] if arch == "sm90" and swizzle == "none" else range(8)
    yield from check_member(
        "base_offset", "base_offset", base_offset, offsets, f"{arch} with swizzle {swizzle}"
    )
    if values.get("lbo_is_address") and (arch, swizzle, base_offset) != ("sm100", "128B", 0):
        problem = "lbo_is_address is set, but needs sm100, swizzle 128B and base_offset 0"
        yield DescriptorError("lbo_is_address", problem, [False])


def word_faults(arch: str, word: int) -> Faults:
    values = unpack(SMEM_FIELDS[arch], word)
    yield from check_member("version", "version (bits 46-48)", values.get("version", 1), [1], "an sm100 word")
    yield from check_reserved(SMEM_FIELDS[arch], word)
    yield from value_faults(arch, values)


def element_faults(elem_bits: int, major: str, swizzle: str, arch: str) -> Faults:
    """Whether elements of this width can be read in this major mode and swizzle."""
    if elem_bits == 6:
        yield DescriptorError("elem_bits", "elem_bits is 6, but 16 such elements are padded to 16 bytes", [8])
    yield from check_member("elem_bits", "elem_bits", elem_bits, [4, 8, 16, 32], "a tensor core")
    if arch == "sm90" and elem_bits == 4:
        yield DescriptorError("elem_bits", "elem_bits is 4, but wgmma has no 4-bit type", [8])
    if major == "MN" and (elem_bits == 4 or (arch == "sm90" and elem_bits != 16)):
        yield DescriptorError(
            "major", f"major is MN, but {arch} reads {elem_bits}-bit elements K-major", ["K"]
        )
    yield from swizzle_faults(elem_bits, major, swizzle)


def swizzle_faults(elem_bits: int, major: str, swizzle: str) -> Faults:
    if major == "MN" and elem_bits == 32:
        yield from check_member("swizzle", "swizzle", swizzle, [BASE32B], "MN-major tf32")
    elif swizzle == BASE32B:
        yield DescriptorError("swizzle", f"swizzle is {BASE32B}, which is only for MN-major tf32", ["128B"])


@dataclass(frozen=True)
class SmemDescriptor:
    """A legal shared-memory descriptor. `start`, `lbo` and `sbo` are in bytes.

    >>> hex(SmemDescriptor(start=0, lbo=16, sbo=1024, swizzle="128B").encode())
    '0x4000404000010000'
    """

    start: int
    lbo: int
    sbo: int
    swizzle: str
    _: KW_ONLY
    base_offset: int = 0
    lbo_is_address: bool = False
    arch: str = "sm100"

    def __post_init__(self) -> None:
        store(
            self,
            **{name: as_int(name, getattr(self, name)) for name in ("start", "lbo", "sbo", "base_offset")},
        )
        store(self, swizzle=as_mode(self.swizzle).name, arch=as_arch(self.arch))
        store(self, lbo_is_address=as_flag("lbo_is_address", self.lbo_is_address))
        raise_first(value_faults(self.arch, vars(self)))

    def encode(self) -> int:
        """The word, as an unsigned 64-bit number."""
        return pack(SMEM_FIELDS[self.arch], {**vars(self), "version": 1})

    @classmethod
    def decode(cls, word: int, arch: str = "sm100") -> SmemDescriptor:
        """Read a signed or unsigned word."""
        word, arch = as_word(word, 64), as_arch(arch)
        raise_first(word_faults(arch, word))
        values = unpack(SMEM_FIELDS[arch], word)
        values.pop("version", None)
        return cls(**values, arch=arch)

    @classmethod
    def from_layout(
        cls, layout: Any, swizzle: Any, major: Any, *, start: int = 0, arch: str = "sm100"
    ) -> SmemDescriptor:
        """Describe one instruction's operand from its (rows, K) layout in 16-byte units."""
        mode, major = as_mode(swizzle), as_major("major", major)
        lbo, sbo = leading_and_stride(layout, mode, major)
        _, k = operand_modes(layout)
        # A K-major row is 32 bytes, 48 when K is 96, or 64 when sparse. MN-major K counts elements.
        mn_major_extents = [8, 16] if mode.name == BASE32B else [16, 32, 64]
        extents = [2, 3, 4] if major == "K" else mn_major_extents
        context = f"one instruction's {major}-major operand with swizzle {mode.name}"
        raise_first(check_member("K", "the K extent", size(k), extents, context))
        if major == "K" and len(k) > 1:
            raise DescriptorError("layout", "the 16-byte pieces of a K-major row must be evenly spaced")
        return cls(start, lbo, sbo, mode.name, arch=arch)

    @classmethod
    def of_scales(cls, start: int = 0) -> SmemDescriptor:
        """What `tcgen05.cp.32x128b` takes for an atom of block scales: 32 rows of 16 bytes, unswizzled."""
        return cls(start, lbo=UNIT, sbo=8 * UNIT, swizzle="none")

    def advance(self, nbytes: int) -> SmemDescriptor:
        """Move the start by an unswizzled byte offset. Unlike adding to the word, this cannot overflow."""
        return replace(self, start=self.start + as_int("nbytes", nbytes))

    def address(self, row: int, k: int, *, elem_bits: int, major: Any = "K") -> int:
        """The byte that the tensor core reads for element (row, k) of one instruction's operand."""
        major, bits, mode = as_major("major", major), as_int("elem_bits", elem_bits), MODES[self.swizzle]
        raise_first(element_faults(bits, major, self.swizzle, self.arch))
        if self.base_offset or self.lbo_is_address:
            raise ValueError("addresses are defined only for base_offset 0 and lbo_is_address False")
        k_bytes = 32 if (major, self.swizzle) == ("K", "32B") else 64
        row, k = as_index("row", row, 256), as_index("k", k, k_bytes * 8 // bits)
        line, along = (row, k) if major == "K" else (k, row)
        atom_down, line = divmod(line, mode.lines)
        atom_across, byte = divmod(along * bits // 8, mode.width)
        across, down = (self.sbo, self.lbo) if (major, mode.name) == ("MN", "none") else (self.lbo, self.sbo)
        return mode.apply(self.start + atom_down * down + atom_across * across + line * mode.width + byte)
