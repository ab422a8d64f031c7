"""The GPUs that can be simulated."""

from typing import NamedTuple


class Target(NamedTuple):
    capability: int
    sm_count: int
    shared_bytes: int  # the most that one block may have


TARGETS = {
    "sm_80": Target(80, 108, 163 * 1024),
    "sm_86": Target(86, 84, 99 * 1024),
    "sm_89": Target(89, 128, 99 * 1024),
    "sm_90a": Target(90, 132, 227 * 1024),
    "sm_100a": Target(100, 148, 227 * 1024),
    "sm_103a": Target(103, 148, 227 * 1024),
    "sm_107a": Target(107, 148, 227 * 1024),  # With a B200's sizes.
    "sm_110a": Target(110, 20, 227 * 1024),
    "sm_120a": Target(120, 170, 99 * 1024),
    "sm_121a": Target(121, 48, 99 * 1024),
}
