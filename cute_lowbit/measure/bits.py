"""Cases for packing and unpacking bits. `n` counts the unpacked elements."""

import functools

import torch

import cute_lowbit
from cute_lowbit.measure import cases
from cute_lowbit.measure.cases import OURS, Builder, Contender, Op

_SEGMENTS = 4096


def _big_endian_bytes(bits: torch.Tensor) -> torch.Tensor:
    columns = bits.view(torch.uint8).view(-1, 8).unbind(1)
    return functools.reduce(lambda byte, bit: byte << 1 | bit, columns)


class Pack(cases.Problem):
    def __init__(self, n: int, k: int, device: str) -> None:
        super().__init__(n, k, device)
        self.read_bytes, self.write_bytes = n, n // 8
        self.bits = self.random_integers(0, 2, n, dtype=torch.bool)

    def reference(self, inputs: None) -> torch.Tensor:
        return _big_endian_bytes(self.bits)

    def builders(self) -> dict[str, Builder]:
        return {OURS: self.ours}

    def ours(self) -> Contender:
        return cases.on_each_copy(self.run, self.cold_copies(self.bits))

    def run(self, bits: torch.Tensor) -> torch.Tensor:
        return cute_lowbit.packbits(bits)


class Segments(Pack):
    """Segments of uniformly random length, with the output's offsets ready."""

    def __init__(self, n: int, k: int, device: str) -> None:
        super().__init__(n, k, device)
        ends = torch.rand(_SEGMENTS, dtype=torch.float64).cumsum(0)
        indptr = torch.nn.functional.pad((ends / ends[-1] * n).round().long(), (1, 0))
        output_indptr = torch.nn.functional.pad(((indptr.diff() + 7) // 8).cumsum(0), (1, 0))
        self.write_bytes = int(output_indptr[-1])
        self.indptr, self.output_indptr = (each.to(device, torch.int32) for each in (indptr, output_indptr))

    def reference(self, inputs: None) -> torch.Tensor:
        gaps = (8 * self.output_indptr.long() - self.indptr)[:-1].repeat_interleave(self.indptr.diff().long())
        padded = self.bits.new_zeros(8 * self.write_bytes)
        padded[torch.arange(self.n, device=self.device) + gaps] = self.bits
        return _big_endian_bytes(padded)

    def run(self, bits: torch.Tensor) -> torch.Tensor:
        out = torch.empty(self.write_bytes, dtype=torch.uint8, device=self.device)
        cute_lowbit.segment_packbits(bits, self.indptr, out=out, output_indptr=self.output_indptr)
        return out


class Unpack(Pack):
    def __init__(self, n: int, k: int, device: str) -> None:
        super().__init__(n, k, device)
        self.read_bytes, self.write_bytes = n // 8, n

    def reference(self, inputs: None) -> torch.Tensor:
        return self.bits.view(torch.uint8)

    def ours(self) -> Contender:
        return cases.on_each_copy(cute_lowbit.unpackbits, self.cold_copies(_big_endian_bytes(self.bits)))


OPS = (
    Op("packbits", "packbits", Pack, ((2**28, 0),)),
    Op(
        "segment_packbits",
        f"segment_packbits, {_SEGMENTS} segments",
        Segments,
        ((33_800_000, 0), (270_000_000, 0)),
    ),
    Op("unpackbits", "unpackbits", Unpack, ((2**28, 0),)),
)
