"""Damaged PTX is decoded, or refused with a `SimulationError`."""

import random

import pytest

from cute_lowbit import SimulationError
from cute_lowbit.sim import program, ptx
from tests.fuzz import mutations
from tests.support.machines import SIMULATED, on
from tests.support.subjects import subject

_DIRECTIVES = (".reg", ".param", ".shared", ".extern", ".entry", ".branchtargets", "ntid", "bra", "{", "}")


def one_line_of_each_kind(source):
    """A kernel of thousands of lines has a few dozen kinds, and decoding them all would leave no time."""
    seen, kept = set(), []
    for line in source.split("\n"):
        kind = line.split()[line.lstrip().startswith("@") :][:1]
        if (
            not line.rstrip().endswith(";")
            or any(map(line.__contains__, _DIRECTIVES))
            or str(kind) not in seen
        ):
            kept += [line] * bool(kind and not line.lstrip().startswith("//"))
        seen.add(str(kind))
    return kept


def decoded(lines):
    return [program.Program(kernel).meeting_points for kernel in ptx.parse("\n".join(lines)).values()]


@on(SIMULATED)
@mutations.seeds
def test_mutations(machine, seed):
    made, choose, refused = subject("gptq", backend=machine.backend), random.Random(seed), 0
    with machine.running() as run:
        made.layer(made.inputs(40))
    lines = one_line_of_each_kind(run.launches[-1].ptx)
    assert decoded(lines)
    for _ in range(rounds := 150):
        at = choose.randrange(len(lines))
        damaged = mutations.text(lines[at].strip(), choose)
        try:
            decoded([*lines[:at], damaged, *lines[at + 1 :]])
        except SimulationError:
            refused += 1
        except Exception as error:
            pytest.fail(f"{lines[at]!r} became {damaged[:200]!r}: {error!r}")
    assert refused > rounds / 4
