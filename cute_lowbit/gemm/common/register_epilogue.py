"""The epilogue of large tiles, which `epilogue` would keep from their tensor cores for too long.

Sums are finished in the registers that hold them. Only the 16-bit results pass through shared
memory, a round of tokens at a time, to be transposed and stored as whole lines.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.cutlass_dsl import BaseDSL

from cute_lowbit.device import ptx
from cute_lowbit.gemm.common.epilogue import Epilogue, short_quotient
from cute_lowbit.gemm.common.kernel import Gemm
from cute_lowbit.gemm.common.smem import round_pitch
from cute_lowbit.gemm.common.steps import Run, features_of
from cute_lowbit.gemm.spec import BF16, FP16, UNIT_ROWS, Problem, dtype_of
from cute_lowbit.runtime.hardware import WARP, WARPGROUP

_STORE_BYTES = 16
_CODES = {cutlass.BFloat16: BF16, cutlass.Float16: FP16}


def _has_stmatrix() -> bool:
    return BaseDSL._get_dsl().get_arch_enum().major >= 9


class Patch(NamedTuple):
    """What one thread needs in every round. Addresses are those of the first round."""

    biases: list[Float32]
    scales: list[Float32]
    divisors: Int32
    transposed: Int32
    """Where it puts its fragments."""
    line: Int32
    """Where it picks up its piece of a token."""
    out: Int64
    tokens: Int32
    """It may store a piece that lies fewer than this many tokens past its first."""
    corner: tuple[Int32, Int32]
    piece: tuple[Int32, Int32]
    """Its first token and column in the patch."""


class RegisterEpilogue:
    """Lets four warps, with the features side by side, finish what `epilogue` has published."""

    def __init__(self, epilogue: Epilogue, round_tokens: int, dtype: Any) -> None:
        self.epilogue, self.round_tokens, self.dtype = epilogue, round_tokens, dtype
        self.warp_features = epilogue.features // 4
        self.pitch = round_pitch(epilogue.features)
        self.line_threads = 2 * epilogue.columns // _STORE_BYTES

    @staticmethod
    def for_each_output(gemm: Gemm, epilogue: Epilogue, round_tokens: int) -> list["RegisterEpilogue"]:
        """Float products come out in their operands' type, and integer ones in either."""
        dtypes = _CODES if epilogue.divided else [gemm.operand]
        dtypes = [epilogue.steps.dtype] if epilogue.steps else dtypes
        return [RegisterEpilogue(epilogue, round_tokens, dtype) for dtype in dtypes]

    def suffice(self, problem: Problem, scale_buffer: Int32, thread: Int32) -> Boolean:
        """Whether the output has this type and every scale allows the short division. All warps agree."""
        epilogue = self.epilogue
        unfit = dtype_of(problem, "out") != _CODES[self.dtype]
        for first in range(0, epilogue.tokens if epilogue.divided else 0, WARP):
            token = cutlass.min(first + (thread & 31), epilogue.tokens - 1)
            unfit |= ptx.load("shared", epilogue.divisors(scale_buffer, token) + 4, 1, Float32)[0] == 0
        return ptx.emit("vote.sync.all.pred $0, !$1, 0xffffffff", [Boolean], unfit)[0]

    def open(
        self, problem: Problem, scale_buffer: Int32, staging: Int32, thread: Int32, corner: tuple
    ) -> Patch:
        epilogue = self.epilogue
        lane, first_feature = thread & 31, (thread >> 5) * self.warp_features
        features = [first_feature + (lane >> 2) + row for row in range(0, self.warp_features, 8)]
        token, piece = ptx.divide(thread, self.line_threads)
        feature = features_of(8 * piece, epilogue.is_gated)[0]
        out_token, out_feature = corner[0] + token, corner[1] + feature
        return Patch(
            biases=[ptx.load("shared", epilogue.biases(scale_buffer, f), 1, Float32)[0] for f in features],
            scales=[
                ptx.load("shared", epilogue.scales(scale_buffer, f), 1, Float32)[0]
                for f in features * epilogue.scaled
            ],
            divisors=epilogue.divisors(scale_buffer, 2 * (lane & 3)),
            transposed=staging + 2 * first_feature + self._lane_offset(lane),
            line=staging + token * self.pitch + 2 * feature,
            out=problem.out + 2 * (Int64(out_token) * Int64(problem.n) + Int64(out_feature)),
            tokens=Int32(cutlass.select_(out_feature < problem.n, problem.m - out_token, 0)),
            corner=corner,
            piece=(token, 8 * piece),
        )

    def finish(
        self,
        problem: Problem,
        patch: Patch,
        fragments: Sequence[Sequence[Sequence[Any]]],
        index: Int32 | int,
        barrier: Callable[[], None],
    ) -> None:
        """Store round `index`, given as [16 features][8 tokens][4 sums] for an even number of 8 tokens.

        Rounds take turns at two buffers, so one `barrier` of the four warps is enough for each.
        """
        start, buffer = index * self.round_tokens, (index & 1) * (self.round_tokens * self.pitch)
        tokens = 8 * len(fragments[0])
        lines = range(0, tokens, WARPGROUP // self.line_threads)
        runs = [self._run(problem, patch, start + token, tokens - token) for token in lines]
        for token in range(0, tokens, 16):
            divisors = [self._divisors(patch, start + token + eight) for eight in (0, 8)]
            for row, groups in enumerate(fragments):
                words = [
                    word
                    for sums, pair in zip(groups[token // 8 :], divisors, strict=False)
                    for word in self._results(patch, row, sums, pair)
                ]
                place = buffer + (token * self.pitch + 2 * UNIT_ROWS * row)
                self._transpose(patch.transposed + place, words)
        barrier()
        for token, run in zip(lines, runs, strict=True):
            line = patch.line + (buffer + token * self.pitch)
            if self.epilogue.steps and run:
                halves = range(0, 2 * UNIT_ROWS * (1 + self.epilogue.is_gated), 2 * UNIT_ROWS)
                words = [
                    word for half in halves for word in ptx.load("shared", line + half, 4, when=run.inside)
                ]
                self.epilogue.steps.store(problem, run, words)
            else:
                address = patch.out + Int64(problem.n) * Int64(2 * (start + token))
                ptx.store("global", address, ptx.load("shared", line, 4), when=start + token < patch.tokens)

    def _run(self, problem: Problem, patch: Patch, first: Int32 | int, left: int) -> Run | None:
        """Gated lines are short, so the threads may span more tokens than a round has `left`."""
        if not self.epilogue.steps:
            return None
        (token, column), inside = patch.piece, first < patch.tokens
        if left < WARPGROUP // self.line_threads:
            inside &= token < left
        return self.epilogue.steps.fetch(
            problem, patch.corner[0] + first + token, patch.corner[1], column, 8, inside
        )

    def _lane_offset(self, lane: Int32) -> Int32:
        if _has_stmatrix():
            return (lane & 7 | lane >> 1 & 8) * self.pitch + 2 * (lane & 8)
        return (lane >> 2) * self.pitch + 4 * (lane & 3)

    def _transpose(self, address: Int32, words: list[Int32]) -> None:
        """16 features of 16 tokens."""
        if _has_stmatrix():
            ptx.store_matrices_transposed(address, words)
            return
        for index, word in enumerate(words):
            moved = ptx.transpose(word)
            ptx.store("shared", address + (index // 2 * 8 * self.pitch + index % 2 * 16), [moved])

    def _divisors(self, patch: Patch, token: Int32 | int) -> list[Float32]:
        """Divisor and reciprocal of this lane's two tokens among eight."""
        return ptx.load("shared", patch.divisors + 8 * token, 4, Float32) if self.epilogue.divided else []

    def _results(self, patch: Patch, row: int, sums: Sequence[Any], divisors: list[Float32]) -> list[Int32]:
        values = []
        for index, value in enumerate(map(Float32, sums)):
            feature, token = 2 * row + index // 2, index % 2
            if self.epilogue.divided:
                value = short_quotient(value, *divisors[2 * token : 2 * token + 2])
            else:
                value = self.epilogue.without_gain(value)
            if self.epilogue.scaled:
                value = ptx.compute("mul.rn.f32", Float32, value, patch.scales[feature])
            values.append(ptx.compute("add.rn.f32", Float32, value, patch.biases[feature]))
        return [ptx.pack_pair(self.dtype, *values[:2]), ptx.pack_pair(self.dtype, *values[2:])]


@cute.jit
def take_first_fit(
    epilogues: cutlass.Constexpr, fits: list, short: cutlass.Constexpr, general: cutlass.Constexpr, job: tuple
) -> None:
    """Call `short(epilogue, *job)` for the first of the `epilogues` that fits, or else `general(*job)`."""
    if cutlass.const_expr(not epilogues):
        general(*job)
    elif fits[0]:
        short(epilogues[0], *job)
    else:
        take_first_fit(epilogues[1:], fits[1:], short, general, job)
