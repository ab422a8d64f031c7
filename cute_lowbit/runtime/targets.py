"""The GPUs that have kernels. The command line reads these without PyTorch."""

from typing import NamedTuple


class Target(NamedTuple):
    shared_kib: int
    """The most that a block takes."""
    usual_sm_count: int | None = None
    """That of its best-known GPU."""


TARGETS = {
    "sm_80": Target(163, 108),
    "sm_86": Target(99, 84),
    "sm_87": Target(163),
    "sm_89": Target(99, 128),
    "sm_90a": Target(227, 132),
    "sm_100a": Target(227, 148),
    "sm_103a": Target(227, 148),
    "sm_107a": Target(227),  # It has more, which no kernel here has been tried with.
    "sm_110a": Target(227),
    "sm_120a": Target(99, 170),
    "sm_121a": Target(99, 48),
}
