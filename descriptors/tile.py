"""An operand tile in shared memory: where its elements lie and how a tensor core is told so."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from .arguments import as_flag, as_index, as_int, as_major, store
from .errors import DescriptorError, Faults, check_multiple, raise_first
from .layout import Layout
from .smem import SmemDescriptor, as_arch, element_faults
from .swizzle import ADDRESS_LIMIT, MODES, UNIT, as_mode


@dataclass(frozen=True)
class Tile:
    """`rows` (M or N) by `k` elements, stored as densely packed swizzle atoms.

    `atom_order` is the direction in which atoms are adjacent: "MN", as TMA boxes one atom wide land
    when K-major, or "K". `sparse` marks the B of a sparse product, whose K slices are twice as long.

    >>> tile = Tile(16, rows=128, k=128, swizzle="128B")
    >>> hex(tile.descriptor().encode()), tile.k_steps
    ('0x4000404000010000', (0, 2, 4, 6, 1024, 1026, 1028, 1030))
    """

    elem_bits: int
    rows: int
    k: int
    major: str = "K"
    swizzle: str = "128B"
    _: KW_ONLY
    atom_order: str = "MN"
    sparse: bool = False
    arch: str = "sm100"

    def __post_init__(self) -> None:
        store(self, **{name: as_int(name, getattr(self, name)) for name in ("elem_bits", "rows", "k")})
        store(self, major=as_major("major", self.major), atom_order=as_major("atom_order", self.atom_order))
        store(self, swizzle=as_mode(self.swizzle).name, arch=as_arch(self.arch))
        store(self, sparse=as_flag("sparse", self.sparse))
        raise_first(self._faults())

    def _faults(self) -> Faults:
        yield from element_faults(self.elem_bits, self.major, self.swizzle, self.arch)
        if self.sparse and (self.major, self.swizzle) == ("K", "32B"):
            yield DescriptorError(
                "swizzle", "swizzle is 32B, but a sparse K slice is 64 bytes", ["none", "64B"]
            )
        atom_rows, atom_k = self.atom_shape
        why = f"whole {self.major}-major atoms of {self.elem_bits}-bit elements with swizzle {self.swizzle}"
        row_step, k_step = max(atom_rows, 8), max(atom_k, self.slice_k)
        elements = ADDRESS_LIMIT * 8 // self.elem_bits
        yield from check_multiple("rows", "rows", self.rows, row_step, row_step, elements // k_step, why)
        why += ", whole K slices, and 256 KiB in all"
        yield from check_multiple("K", "k", self.k, k_step, k_step, elements // self.rows, why)

    @property
    def atom_shape(self) -> tuple[int, int]:
        """The (rows, K) elements of one swizzle atom."""
        mode = MODES[self.swizzle]
        line = mode.width * 8 // self.elem_bits
        return (mode.lines, line) if self.major == "K" else (line, mode.lines)

    @property
    def slice_k(self) -> int:
        """The elements along K that one instruction reads."""
        return (512 if self.sparse else 256) // self.elem_bits

    @property
    def nbytes(self) -> int:
        return self.rows * self.k * self.elem_bits // 8

    @property
    def alignment(self) -> int:
        """The tile must start at a multiple of this many bytes."""
        return MODES[self.swizzle].alignment

    @property
    def _atom_strides(self) -> tuple[int, int]:
        """Bytes to the next atom along the rows and along K."""
        atom_rows, atom_k = self.atom_shape
        atom = atom_rows * atom_k * self.elem_bits // 8
        if self.atom_order == "MN":
            return atom, atom * (self.rows // atom_rows)
        return atom * (self.k // atom_k), atom

    @property
    def layout(self) -> Layout:
        """The canonical (rows, K) layout of one K slice, in 16-byte units and before swizzling."""
        mode = MODES[self.swizzle]
        width = mode.width // UNIT
        next_rows, next_k = (stride // UNIT for stride in self._atom_strides)
        atoms = self.rows // self.atom_shape[0]
        if self.major == "MN":
            shape = ((width, atoms), (mode.lines, self.slice_k // mode.lines))
            return Layout(shape, ((1, next_rows), (width, next_k)))
        units = self.slice_k * self.elem_bits // 8 // UNIT
        return Layout(((8, atoms), units), ((width, next_rows), next_k if width == 1 else 1))

    @property
    def k_steps(self) -> tuple[int, ...]:
        """What to add to the tile's descriptor word to reach each K slice."""
        return tuple(self.step(index) for index in range(self.k // self.slice_k))

    def step(self, k_slice: int = 0, *, row: int = 0) -> int:
        """What to add to the tile's descriptor word to reach a K slice of the rows from `row` on."""
        row, atom_rows = as_int("row", row), self.atom_shape[0]
        raise_first(check_multiple("row", "row", row, atom_rows, 0, self.rows - 1, "an atom's first row"))
        return self._offset(row, as_index("k_slice", k_slice, self.k // self.slice_k) * self.slice_k) // UNIT

    def descriptor(self, start: int = 0, *, k_slice: int = 0, row: int = 0) -> SmemDescriptor:
        """The descriptor of a K slice, for a tile whose first byte is at address `start`."""
        first = self._checked_start(start) + UNIT * self.step(k_slice, row=row)
        return SmemDescriptor.from_layout(self.layout, self.swizzle, self.major, start=first, arch=self.arch)

    def address(self, row: int, k: int, start: int = 0) -> int:
        """The swizzled address of the byte at which element (row, k) begins."""
        offset = self._offset(as_index("row", row, self.rows), as_index("k", k, self.k))
        return MODES[self.swizzle].apply(self._checked_start(start) + offset)

    def _offset(self, row: int, k: int) -> int:
        (atom_rows, atom_k), (next_rows, next_k) = self.atom_shape, self._atom_strides
        atom = row // atom_rows * next_rows + k // atom_k * next_k
        row, k = row % atom_rows, k % atom_k
        inside = row * atom_k + k if self.major == "K" else k * atom_rows + row
        return atom + inside * self.elem_bits // 8

    def _checked_start(self, start: int) -> int:
        start = as_int("start", start)
        why = f"swizzle {self.swizzle} sets the alignment, and the tile must end by 256 KiB"
        raise_first(
            check_multiple("start", "start", start, self.alignment, 0, ADDRESS_LIMIT - self.nbytes, why)
        )
        return start
