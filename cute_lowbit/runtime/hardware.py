"""Sizes of an SM, for the host and the device alike."""

WARP = 32
WARPGROUP = 128
REGISTER_FILE = 65536
LARGEST_SHARED_BYTES = 227 * 1024


def ceil_div(size: int, part: int) -> int:
    return (size + part - 1) // part


def shared_room(most_for_one: int, blocks: int) -> int:
    """The shared memory that each of so many blocks on an SM can have. The system takes 1 KiB for each."""
    return (most_for_one + 1024) // blocks - 1024


def smem_for_occupancy(most_for_one: int, blocks: int) -> int:
    """The shared memory to ask for, so that no more than so many blocks fit on an SM."""
    return shared_room(most_for_one, blocks + 1) + 1024
