"""From sums to the output tensor, for every mainloop.

MMAs leave a thread with few features of many tokens, while the output is contiguous along
features. So sums pass through shared memory as [token][feature] words. That is also where the parts
of a split K meet, in a fixed order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from cute_lowbit.device import dtypes, ptx
from cute_lowbit.gemm.common.kernel import Gemm
from cute_lowbit.gemm.common.smem import staging_pitch
from cute_lowbit.gemm.common.steps import EpilogueSteps, Run, features_of
from cute_lowbit.gemm.spec import ABSENT, BF16, FP16, FP32, UNIT_ROWS, Problem, dtype_of
from cute_lowbit.ops.hadamard_kernel import sylvester
from cute_lowbit.runtime.hardware import ceil_div

# Within these bounds no step of the short division overflows or loses bits to underflow.
_TAME_SCALES = (2.0**-60, 2.0**60)


class EpilogueSmem(NamedTuple):
    """An epilogue's shared memory."""

    staging: Int32
    scale_buffer: Int32


def _fetch(base: Int64, index: Int32, dtype: Int32) -> list[Int32]:
    """Start loading a float of any dtype. Nothing here waits for it; `_widen` does."""
    narrow = ptx.load_narrow("global", base + Int64(index) * 2, 16, when=(dtype == BF16) | (dtype == FP16))
    return [narrow, *ptx.load("global", base + Int64(index) * 4, when=dtype == FP32)]


def _widen(fetched: Sequence[Int32], dtype: Int32) -> Float32:
    """An absent value becomes -0.0, which leaves every sum as it is."""
    narrow, wide = fetched
    exact = cutlass.select_(dtype == ABSENT, ptx.bits(0x80000000), wide | narrow << 16)
    half = ptx.unpack_pair(cutlass.Float16, narrow)[0]
    return Float32(cutlass.select_(dtype == FP16, half, ptx.bitcast(Int32(exact), Float32)))


def short_quotient(dividend: Float32, divisor: Float32, reciprocal: Float32) -> Float32:
    """One correction makes a product with the correctly rounded reciprocal the IEEE quotient."""
    estimate = ptx.compute("mul.rn.f32", Float32, dividend, reciprocal)
    remainder = ptx.compute("fma.rn.f32", Float32, -divisor, estimate, dividend)
    return ptx.compute("fma.rn.f32", Float32, remainder, reciprocal, estimate)


class Epilogue:
    """Lets a team of `threads` finish a patch of `tokens` x `features` outputs.

    In order: `fetch`, early enough to hide its latency; `publish`; the mainloop; `stage`; a barrier;
    `drain`. The last three may repeat over rounds of `round_tokens`. Only integer sums are divided
    by their tokens' scales.
    """

    def __init__(
        self,
        gemm: Gemm,
        threads: int,
        tokens: int,
        features: int,
        round_tokens: int,
        teams: int = 1,
        transforms: bool = False,
    ) -> None:
        """`teams` is how many teams share the patch, each draining some of its tokens.

        If it `transforms`, as in `Fusion`, `drain` has to give a warp the 128 features of a token.
        """
        self.transforms = transforms
        self.sum_type, self.stored_feature = gemm.sum_type, gemm.stored_feature
        self.steps = EpilogueSteps(gemm.fusion.steps) if gemm.fusion.steps else None
        self.is_gated = gemm.fusion.gate is not None
        self.columns = features // 2 if self.is_gated else features
        self.divided = gemm.sum_type is Int32
        self.scaled = self.divided or gemm.encoding.scales_features or gemm.fusion.transforms
        self.gain = float(gemm.decoder.gain)
        self.threads, self.tokens, self.features = threads, tokens, features
        self.pitch = staging_pitch(features)
        # A small patch is a matter of latency, so it is spread over as many threads as there are.
        outputs_per_thread = ceil_div(round_tokens * self.columns, threads * teams)
        self.width = 4 if outputs_per_thread > 2 or self.columns > 2 * threads else 2
        self.row_threads = self.columns // self.width
        self.team_rows = threads // self.row_threads
        self.pass_rows = self.team_rows * teams
        # Later rounds' sums, or many teams' parts, leave registers for fewer tokens at a time.
        unrolls = (4, 2) if round_tokens == tokens and teams < 4 else (2,)
        self.unroll = next((n for n in unrolls if round_tokens % (n * self.pass_rows) == 0), 1)
        self.takes_one_pass = tokens <= self.unroll * self.pass_rows

    def biases(self, scale_buffer: Int32, feature: Int32) -> Int32:
        """Where `publish` puts a feature's bias."""
        return scale_buffer + 4 * feature

    def scales(self, scale_buffer: Int32, feature: Int32) -> Int32:
        return scale_buffer + 4 * self.features + 4 * feature

    def divisors(self, scale_buffer: Int32, token: Int32 | int) -> Int32:
        """A token's divisor, and then its reciprocal."""
        return scale_buffer + 8 * self.features + 8 * token

    def _indices(self, thread: Int32, count: int) -> list[Int32]:
        return [thread + first for first in range(0, count, self.threads)]

    def fetch(self, problem: Problem, thread: Int32, first_token: Int32, first_feature: Int32) -> tuple:
        """Start loading the patch's scales and bias. Past an edge, the last ones stand in."""
        return self.fetch_tokens(problem, thread, first_token), self.fetch_features(
            problem, thread, first_feature
        )

    def fetch_tokens(self, problem: Problem, thread: Int32, first_token: Int32) -> list:
        indices = self._indices(thread, self.tokens if self.divided else 0)
        tokens = [cutlass.min(first_token + index, problem.m - 1) for index in indices]
        return [_fetch(problem.token_scales, token, dtype_of(problem, "token_scales")) for token in tokens]

    def as_fetched(self, value: Float32) -> list[Int32]:
        """A scale that the kernel has worked out itself, where the problem says that they are fp32."""
        return [Int32(0), ptx.bitcast(value, Int32)]

    def fetch_runs(self, problem: Problem, thread: Int32, corner: tuple, extent: tuple) -> list[Run]:
        """What the steps read, ahead of the mainloop, if it takes few registers. It is for `drain`."""
        if not (self.steps and self.takes_one_pass):
            return []
        row, column = ptx.divide(thread, self.row_threads)
        rows = [row + i * self.pass_rows for i in range(self.unroll)]
        return self._runs(problem, rows, column * self.width, corner, extent)

    def _runs(
        self, problem: Problem, rows: list[Int32], column: Int32, corner: tuple, extent: tuple
    ) -> list[Run]:
        if not self.steps:
            return []
        inside = features_of(column, self.is_gated)[0] < extent[1]
        return [
            self.steps.fetch(
                problem, corner[0] + row, corner[1], column, self.width, inside & (row < extent[0])
            )
            for row in rows
        ]

    def fetch_features(self, problem: Problem, thread: Int32, first_feature: Int32) -> tuple[list, list]:
        """These are as cold as the weights, and as free to be fetched early."""
        scales, biases = [], []
        for index in self._indices(thread, self.features):
            feature = self.stored_feature(problem, cutlass.min(first_feature + index, problem.n - 1))
            biases.append(_fetch(problem.bias, feature, dtype_of(problem, "bias")))
            if self.scaled:
                segment = ptx.quotient(feature, problem.scale_width)
                segment += sum(Int32(feature >= edge) for edge in problem.scale_edges)
                scales.append(_fetch(problem.feature_scales, segment, dtype_of(problem, "feature_scales")))
        return scales, biases

    def publish(self, problem: Problem, fetched: tuple, scale_buffer: Int32, thread: Int32) -> None:
        """Put what `fetch` returned into shared memory, as fp32."""
        tokens, (scales, biases) = fetched
        for place, which, values in ((self.biases, "bias", biases), (self.scales, "feature_scales", scales)):
            for index, value in zip(self._indices(thread, self.features), values, strict=False):
                widened = _widen(value, dtype_of(problem, which))
                ptx.store("shared", place(scale_buffer, index), [widened], when=index < self.features)
        for index, value in zip(self._indices(thread, self.tokens), tokens, strict=False):
            scale = _widen(value, dtype_of(problem, "token_scales"))
            size = ptx.compute("abs.f32", Float32, scale)
            tame = (size > _TAME_SCALES[0]) & (size < _TAME_SCALES[1])
            # A zero reciprocal sends the token to the real division, which wants the scale as it came.
            divisor = Float32(cutlass.select_(tame, scale * self.gain, scale))
            reciprocal = Float32(
                cutlass.select_(tame, ptx.compute("rcp.rn.f32", Float32, divisor), Float32(0))
            )
            ptx.store(
                "shared", self.divisors(scale_buffer, index), [divisor, reciprocal], when=index < self.tokens
            )

    def stage(self, corner: Int32, lane: Int32, sums: Sequence[Sequence[Sequence[Any]]]) -> None:
        """Put a warp's [16 features][8 tokens][4 sums] at their `corner` in the staged patch."""
        for row, fragments in enumerate(sums):
            for group, fragment in enumerate(fragments):
                self._stage_fragment(corner + (8 * group * self.pitch + 4 * UNIT_ROWS * row), lane, fragment)

    def _stage_fragment(self, corner: Int32, lane: Int32, sums: Sequence[Any]) -> None:
        token, tokens = 2 * (lane & 3), min(self.tokens, 8)
        address = corner + token * self.pitch + (lane & 28)
        for index, value in enumerate(sums):
            if index % 2 < tokens:
                wanted = token + index % 2 < tokens if tokens < 8 else None
                ptx.store(
                    "shared", address + (index % 2 * self.pitch + index // 2 * 32), [value], when=wanted
                )

    @cute.jit
    def drain(
        self,
        problem: Problem,
        parts: list[Int32],
        space: cutlass.Constexpr[str],
        scale_buffer: Int32,
        thread: Int32,
        corner: tuple[Int32, Int32],
        extent: tuple[Int32, Int32],
        round_start: Int32 | int = 0,
        team: Int32 | int = 0,
        early: Sequence[Run] = (),
    ) -> None:
        """Add up the staged `parts` and store them.

        `corner` is the patch's first (token, feature); `extent` is how many (tokens, features) of
        the round, which begins `round_start` tokens into the patch, are inside the output.
        """
        row, column = ptx.divide(thread, self.row_threads)
        column = column * self.width
        features = features_of(column, self.is_gated)
        if (row < self.team_rows) & (features[0] < extent[1]):
            bias = self._published([self.biases(scale_buffer, each) for each in features])
            scales = self._published([self.scales(scale_buffer, each) for each in features * self.scaled])
            first_row = row + team * self.team_rows
            for top in cutlass.range(first_row, extent[0], self.unroll * self.pass_rows, unroll=1):
                rows = [top + i * self.pass_rows for i in range(self.unroll)]
                runs = self._runs(
                    problem, rows * (not early), column, (corner[0] + round_start, corner[1]), extent
                )
                values = [self._add_parts(parts, space, r, features) for r in rows]
                if cutlass.const_expr(self.divided):
                    values = self._divide(
                        values, [self.divisors(scale_buffer, round_start + r) for r in rows]
                    )
                else:
                    values = [[self.without_gain(value) for value in line] for line in values]
                if cutlass.const_expr(self.transforms):
                    values = [sylvester(line, thread, self.row_threads) for line in values]
                if cutlass.const_expr(self.scaled):
                    values = [self._each("mul.rn.f32", line, scales) for line in values]
                values = [self._each("add.rn.f32", line, bias) for line in values]
                if cutlass.const_expr(self.steps is not None):
                    self._take_steps(problem, [*early, *runs], values)
                else:
                    first = Int64(corner[0] + round_start + top) * Int64(problem.n) + Int64(
                        corner[1] + column
                    )
                    self._store(problem, first, values, [r < extent[0] for r in rows])

    def _published(self, addresses: list[Int32]) -> list[Float32]:
        return [value for address in addresses for value in ptx.load("shared", address, self.width, Float32)]

    def _take_steps(self, problem: Problem, runs: list[Run], values: list[list[Float32]]) -> None:
        assert self.steps is not None
        for run, line in zip(runs, values, strict=True):
            self.steps.store(problem, run, dtypes.to_words(self.steps.dtype, line))

    def without_gain(self, value: Float32) -> Float32:
        """For float sums. Integer ones lose the decoder's gain with their divisor."""
        return value if self.gain == 1 else ptx.compute("mul.rn.f32", Float32, value, Float32(1 / self.gain))

    def _add_parts(
        self, parts: list[Int32], space: str, token: Int32, features: list[Int32]
    ) -> list[Float32]:
        offsets = [token * self.pitch + 4 * feature for feature in features]
        loaded = [
            [v for at in offsets for v in ptx.load(space, part + at, self.width, self.sum_type)]
            for part in parts
        ]
        return [Float32(sum(rest, first)) for first, *rest in zip(*loaded, strict=True)]

    def _each(self, opcode: str, values: list[Float32], others: list[Float32]) -> list[Float32]:
        """The explicit rounding mode keeps the compiler from fusing a product with the sum after it."""
        return [ptx.compute(opcode, Float32, *pair) for pair in zip(values, others, strict=True)]

    @cute.jit
    def _divide(self, sums: list[list[Float32]], addresses: list[Int32]) -> list[list[Float32]]:
        divisors = [ptx.load("shared", address, 2, Float32) for address in addresses]
        quotients = [[short_quotient(v, *divisors[i]) for v in sums[i]] for i in range(len(sums))]
        extreme = Boolean(False)
        for i in cutlass.range_constexpr(len(sums)):
            extreme = extreme | (divisors[i][1] == 0)
        if extreme:
            quotients = [[self._long_quotient(v, *divisors[i]) for v in sums[i]] for i in range(len(sums))]
        return quotients

    def _long_quotient(self, dividend: Float32, divisor: Float32, reciprocal: Float32) -> Float32:
        dividend = Float32(cutlass.select_(reciprocal == 0, dividend * (1 / self.gain), dividend))
        return ptx.emit("div.rn.f32 $0, $1, $2", [Float32], dividend, divisor)[0]

    @cute.jit
    def _store(
        self, problem: Problem, first: Int64, values: list[list[Float32]], inside: list[Boolean]
    ) -> None:
        dtype = dtype_of(problem, "out")
        if dtype == BF16:
            self._store_as(cutlass.BFloat16, problem, first, values, inside)
        elif dtype == FP16:
            self._store_as(cutlass.Float16, problem, first, values, inside)
        else:
            self._store_as(Float32, problem, first, values, inside)

    def _store_as(
        self, dtype: Any, problem: Problem, first: Int64, values: list, inside: list[Boolean]
    ) -> None:
        size = dtype.width // 8
        address = problem.out + first * size
        for line, wanted in zip(values, inside, strict=True):
            if dtype is not Float32:
                line = [ptx.pack_pair(dtype, *line[i : i + 2]) for i in range(0, self.width, 2)]
            ptx.store("global", address, line, when=wanted)
            address += Int64(problem.n) * (self.pass_rows * size)
