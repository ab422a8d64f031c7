"""Tile shapes and what they need of an SM. Free of the DSL, so that the runtime can choose among them."""

from typing import NamedTuple

from cute_lowbit.formats.encoding import UNIT_K, UNIT_ROWS, Encoding

STEP_BYTES = 32
"""What one MMA takes of K, on every architecture."""
SWIZZLE_BYTES = 128
WARP = 32
WARPGROUP = 128
REGISTER_FILE = 65536
PRODUCER_REGISTERS = 24
LARGEST_SHARED_BYTES = 227 * 1024
STREAMED_TOKENS = 16
"""Up to here a product is a matter of reading the weights."""
STRIP_TOKENS = 16
"""The fewest that TMA fetches at a time. With less than 2 KiB to a box it is slow."""
BARRIER_BYTES = 256
"""Room for a pipeline's mbarriers."""

# Pointers of these element types are told apart at run time, so that one kernel serves them all.
ABSENT, BF16, FP16, FP32 = range(4)


def ceil_div(size: int, part: int) -> int:
    return (size + part - 1) // part


def _whole_lines(size: int) -> int:
    return ceil_div(size, SWIZZLE_BYTES) * SWIZZLE_BYTES


def shared_room(most_for_one: int, blocks: int) -> int:
    """The shared memory that each of so many blocks on an SM can have. The system takes 1 KiB for each."""
    return (most_for_one + 1024) // blocks - 1024


def crowding_bytes(most_for_one: int, blocks: int) -> int:
    """The shared memory to ask for, so that no more than so many blocks fit on an SM."""
    return shared_room(most_for_one, blocks + 1) + 1024


def unit_x_bytes(encoding: Encoding) -> int:
    """One token's activations for one unit of weights."""
    return UNIT_K * encoding.operand.itemsize


def staging_pitch(features: int) -> int:
    """Bytes per token of sums on their way out. Four words of padding spread a fragment over all banks."""
    return 4 * (features + 4)


def round_pitch(features: int) -> int:
    """Bytes per token of 16-bit results on their way out, padded likewise."""
    return 2 * features + 16


def round_bytes(tokens: int, features: int) -> int:
    """Two rounds of results, which is also room for one of sums."""
    return 2 * tokens * round_pitch(features)


def side_bytes(tokens: int, features: int) -> int:
    """The epilogue's two words per token and two per feature."""
    return _whole_lines(8 * (tokens + features))


class MmaTile(NamedTuple):
    """A block of the `mma` mainloop: `row_warps` x `k_warps` warps."""

    tokens: int
    row_tiles: int
    """Tiles of 16 features per warp."""
    row_warps: int
    k_warps: int
    depth: int
    """Units of K per warp and stage."""
    stages: int
    """With 1, the stage has to cover all of K."""
    blocks: int = 1
    """How many should fit on an SM, which caps their registers."""
    least_bytes: int = 0
    """Of shared memory to ask for, so that no more than that fit."""
    folds_steps: bool = False
    """For one token: whether to spend registers on half as many reads of x."""

    @property
    def features(self) -> int:
        return UNIT_ROWS * self.row_tiles * self.row_warps

    @property
    def threads(self) -> int:
        return WARP * self.row_warps * self.k_warps

    def slot_bytes(self, encoding: Encoding) -> int:
        """One stage of the warps that share a part of K."""
        weights = self.row_warps * self.row_tiles * self.depth * encoding.unit_bytes
        return _whole_lines(weights) + self.tokens * self.depth * unit_x_bytes(encoding)

    def part_bytes(self, encoding: Encoding) -> int:
        """Their ring of stages, which later takes their sums."""
        staging = _whole_lines(self.tokens * staging_pitch(self.features))
        return max(self.stages * self.slot_bytes(encoding), staging)

    def shared_bytes(self, encoding: Encoding) -> int:
        parts = self.k_warps * self.part_bytes(encoding)
        sides = side_bytes(self.tokens, self.features) + BARRIER_BYTES
        return max(encoding.table_bytes + sides + parts, self.least_bytes)


class WgmmaTile(NamedTuple):
    """A block of the `wgmma` mainloop."""

    tokens: int
    row_tiles: int
    """Tiles of 16 features per warp, which is also MMAs per step and warpgroup."""
    warpgroups: int
    depth: int
    """Units of K per stage."""
    stages: int
    split: int
    """Blocks of a cluster that share K, which needs `row_tiles` of 1. With 1, blocks are persistent."""

    @property
    def group_features(self) -> int:
        return 4 * UNIT_ROWS * self.row_tiles

    @property
    def features(self) -> int:
        return self.group_features * self.warpgroups

    @property
    def share(self) -> int:
        """The most tokens that one block finishes."""
        return 16 * ceil_div(self.tokens, 16 * self.split)

    @property
    def round_tokens(self) -> int:
        """Tokens whose sums are staged at once."""
        return 32 if self.share % 32 == 0 and self.row_tiles == 1 else 16

    def reads_ahead(self, encoding: Encoding) -> bool:
        """Narrow MMAs don't hide the wait for a unit if it has few of them, or if look-ups queue with it."""
        waits = encoding.operand.itemsize == 1 or (encoding.table_bytes > 0 and self.warpgroups > 1)
        return waits and self.row_tiles * self.tokens * self.warpgroups < 192 and self.stages > 2

    def batches_in_flight(self, encoding: Encoding) -> int:
        """Fewer than a unit has, or a batch would be decoded into registers that are still being read."""
        small = self.row_tiles == 1 and self.tokens <= 128
        return 2 if small and encoding.operand.itemsize == 2 and not self.reads_ahead(encoding) else 1

    def x_bytes(self, encoding: Encoding) -> int:
        return self.tokens * self.depth * unit_x_bytes(encoding)

    def weight_bytes(self, encoding: Encoding) -> int:
        """Each unit of K is a TMA box, which has to start on a line."""
        return self.depth * _whole_lines(self.features // UNIT_ROWS * encoding.unit_bytes)

    def stage_bytes(self, encoding: Encoding) -> int:
        return self.x_bytes(encoding) + self.weight_bytes(encoding)

    def staging_bytes(self) -> int:
        return round_bytes(self.round_tokens, self.group_features)

    def inbox_bytes(self) -> int:
        """For the other blocks' sums."""
        return 4 * (self.split - 1) * self.share * self.features

    def work_bytes(self, encoding: Encoding) -> int:
        """The pipeline, the inbox and the staged sums."""
        ring = self.stages * self.stage_bytes(encoding)
        return ring + self.inbox_bytes() + self.warpgroups * self.staging_bytes()

    def shared_bytes(self, encoding: Encoding) -> int:
        sides = self.warpgroups * side_bytes(self.share, self.group_features)
        return encoding.table_bytes + self.work_bytes(encoding) + sides + BARRIER_BYTES

    def blocks_per_sm(self, encoding: Encoding) -> int:
        """Only blocks of one warpgroup have registers enough to share an SM."""
        fits_twice = self.shared_bytes(encoding) <= shared_room(LARGEST_SHARED_BYTES, 2)
        return 2 if fits_twice and self.warpgroups == 1 and self.registers_needed(encoding) <= 160 else 1

    def usable_sms(self, sm_count: int) -> int:
        """A cluster lies within one GPC, which leaves some SMs over."""
        return sm_count if self.split <= 2 else ceil_div(8 * sm_count, 9)

    def registers_needed(self, encoding: Encoding) -> int:
        """By a consumer thread: for sums, fragments and the decoder, and for the epilogue."""
        return self.row_tiles * (self.tokens // 2 + 14 + encoding.extra_registers) + 48

    def most_registers(self) -> int:
        """What a consumer thread can have once a whole warpgroup of producers has given up theirs."""
        threads = WARPGROUP * (self.warpgroups + 1)
        pool = REGISTER_FILE // threads // 8 * 8 * threads - WARPGROUP * PRODUCER_REGISTERS
        return min(pool // (WARPGROUP * self.warpgroups) // 8 * 8, 248)
