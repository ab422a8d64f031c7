"""The kernel of `rowwise`."""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64

from cute_lowbit.device import dtypes, pdl
from cute_lowbit.device.memory import shared_base
from cute_lowbit.ops.gate_kernel import added, gated
from cute_lowbit.ops.rowwise import Arguments
from cute_lowbit.ops.source_kernel import RowSource
from cute_lowbit.ops.steps import Gate, SourceKind
from cute_lowbit.runtime.hardware import ceil_div


class Rowwise:
    """A block takes a token, or part of one if its source does nothing."""

    def __init__(self, kind: SourceKind, gate: Gate | None, adds: bool, threads: int, count: int) -> None:
        self.source, self.gate, self.adds = RowSource(kind, threads, count), gate, adds
        self.block_values = dtypes.PIECE_VALUES * count * threads
        self.shared_bytes = kind.scratch_bytes + 2 * self.block_values * kind.gathers

    @cute.jit
    def __call__(self, arguments: Arguments, stream: CUstream) -> None:
        grid = [arguments.m, ceil_div(arguments.width, self.block_values)]
        pdl.launch(
            self.kernel(arguments), arguments.pdl, stream, grid, self.source.threads, self.shared_bytes
        )

    @cute.kernel(preprocess=False)
    def kernel(self, arguments: Arguments) -> None:
        source, thread = self.source, Int32(cute.arch.thread_idx()[0])
        token, part = (Int32(index) for index in cute.arch.block_idx()[:2])
        first = Int64(token) * Int64(arguments.width)
        pdl.launch_dependents()
        share = source.prefetch(arguments.source, thread, arguments.width, part)
        pdl.wait()

        residual = source.load(share, arguments.residual + 2 * first) if self.adds else []
        if self.gate:
            rows = (arguments.x + 4 * first + Int64(2 * half * arguments.width) for half in range(2))
            halves = [source.load(share, row) for row in rows]
            pieces = [gated(self.gate, source.dtype, *pair) for pair in zip(*halves, strict=True)]
        else:
            pieces = source.load(share, arguments.x + 2 * first)
        row = shared_base() + source.kind.scratch_bytes
        pieces, scales = source.make(arguments.source, share, pieces, shared_base(), row)
        if self.adds:
            pieces = [added(source.dtype, *pair) for pair in zip(pieces, residual, strict=True)]
        source.store(share, "global", arguments.out + (first if source.quantiser else 2 * first), pieces)
        if source.quantiser:
            source.quantiser.store_scale(arguments.scales, token, scales[0], when=thread == 0)
