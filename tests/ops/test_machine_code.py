"""What the assembler made of the decode loop's kernels, at real models' sizes."""

import re

import pytest
import torch

from cute_lowbit.ops.attention import attend
from cute_lowbit.ops.head import head, likeliest
from cute_lowbit.ops.rotary import rotate
from cute_lowbit.ops.router import route
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.plan import Choice, buffer
from tests.support import sass
from tests.support.machines import sampled


def like(*shape, dtype=torch.bfloat16):
    return buffer(*shape, dtype=dtype)


def attention(choice, width, group, rotated=None, gains=None, sinks=False):
    table, gain = like(4096, rotated or width), gains and like(width, dtype=gains)
    traits = (None, like(group) if sinks else None, gain, gain, 1.0, like(group * width, dtype=torch.int32))
    tensors = (like(1, 1, group + 2, width), like(1, 2, 4096, width), table, table)
    return attend.plan(choice, *tensors, 1.0, like(1, dtype=torch.int64), None, *traits)


def prompt(choice, width):
    table, gain = like(4096, width), like(width, dtype=torch.float32)
    return rotate.plan(
        choice, like(1, 9, 3, width), like(1, 2, 4096, width), table, table, None, gain, gain, 1.0
    )


def dense_head(choice, m):
    return head.plan(choice, like(m, 4096), like(128256, 4096), like(4096, dtype=torch.float32), 1.0)


def router(choice, m, k, experts):
    return route.plan(choice, like(m, k), like(experts, k), like(experts), like(k), 1.0, 2, True)


# With each, the copies and the loads that it has to start before its last wait.
KERNELS = {
    "llama": (lambda choice: attention(choice, 128, 4), 24, 5),
    "qwen3": (lambda choice: attention(choice, 128, 8, gains=torch.bfloat16), 24, 7),
    "gemma3": (lambda choice: attention(choice, 256, 2, gains=torch.float32), 48, 9),
    "phi3": (lambda choice: attention(choice, 96, 1), 24, 5),
    "gpt-oss": (lambda choice: attention(choice, 64, 8, sinks=True), 24, 6),
    "rotation": (lambda choice: prompt(choice, 256), 0, 0),
    **{f"head-{m}": (lambda choice, m=m: dense_head(choice, m), 16, 0) for m in (1, 16, 32, 64)},
    "likeliest": (lambda choice: likeliest.plan(choice, like(1, 128256)), 0, 0),
    "router-qwen3": (lambda choice: router(choice, 1, 2048, 128), 0, 10),
    "router-mixtral": (lambda choice: router(choice, 256, 4096, 8), 0, 19),
    "router-deepseek": (lambda choice: router(choice, 64, 7168, 256), 0, 37),
}


def recipe_of(name, target):
    [recipe] = KERNELS[name][0](Choice(Device(target, 132))).recipes
    return recipe


def is_usual(name, target="sm_90a"):
    return target == "sm_90a" and name in ("llama", "router-qwen3")


@pytest.mark.parametrize(
    ("name", "target"),
    sampled([(n, t) for n in KERNELS for t in ("sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120a")], is_usual),
)
def test_nothing_spills(name, target):
    assert sass.registers_and_spills(recipe_of(name, target), target)[1] == 0


@pytest.mark.parametrize("name", sampled([(name,) for name in KERNELS], is_usual))
def test_no_load_crosses_the_wait(name):
    """One that sank below it would cost a trip to memory, and one that rose would read a stale input."""
    listing = sass.listing(recipe_of(name, "sm_90a"), "sm_90a")
    early = listing.partition("BAR.SYNC")[0].rpartition("ACQBULK")[0]
    assert (len(re.findall(r"\bLDGSTS\.", early)), len(re.findall(r"\bLDG\.", early))) == KERNELS[name][1:]
    assert not re.search(r"\b(STG|ATOMG)\.", early)
