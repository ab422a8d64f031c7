"""Named barriers, cluster barriers, mbarriers and fences."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .. import lanes, poison
from ..decoding import Instruction, Reader, Step, decodes
from ..errors import SimulationError
from ..lanes import FULL, Array
from ..machine import Warp
from ..mbarrier import MBarrier
from ..memory import WINDOW_SHIFT, WINDOWS
from ..ordering import INIT_FENCED, PROXY_FENCED, VISIBLE, stamp
from ..ptx import Operand
from ..rendezvous import Rendezvous, Round
from ..work import Wait
from .loads_stores import SCOPES

SHARED_SPACES = ("shared", "shared::cta", "shared::cluster")


def _wait_for(warp: Warp, barrier: Rendezvous, current: Round) -> Wait:
    return Wait(lambda: current.done, lambda: warp.acquire(current.clock), barrier.__str__)


def meet(warp: Warp, barrier: Rendezvous, clock: Array, warps: int | None) -> Wait:
    return _wait_for(warp, barrier, barrier.arrive(warp.agent, clock, warps))


def _named(
    instruction: Instruction, operands: list[Operand]
) -> Callable[[Warp, int], tuple[Rendezvous, int | None]]:
    """Reads which barrier is meant, and how many warps it is for, if not all."""
    instruction.needs_live_lanes()
    read_id, *read_count = (instruction.uniform(each, "u32", "the barrier") for each in operands)

    def read(warp: Warp, mask: int) -> tuple[Rendezvous, int | None]:
        number = read_id(warp, mask)
        threads = read_count[0](warp, mask) if read_count else None
        if number > 15 or (threads is not None and (threads % 32 or not threads)):
            raise SimulationError("barrier", f"there is no barrier {number} for {threads or 'all'} threads")
        return warp.block.barrier(f"barrier {number}"), threads and threads // 32

    return read


@decodes("bar", "barrier")
def _named_barrier(instruction: Instruction) -> Step:
    instruction.take("cta")
    instruction.blocks = waits = instruction.require("sync", "arrive") == "sync"
    read_barrier = _named(instruction, instruction.operands)

    def run(warp: Warp, mask: int) -> Wait | None:
        barrier, warps = read_barrier(warp, mask)
        wait = meet(warp, barrier, warp.release(mask), warps)
        return wait if waits else None

    return run


@decodes("bar.red.popc", "barrier.red.popc")
def _counting_barrier(instruction: Instruction) -> Step:
    instruction.blocks = True
    target, *naming, vote = instruction.operands
    read_barrier = _named(instruction, naming)
    result, read_vote = instruction.slot(target), instruction.defined(vote, "pred", "the vote")

    def run(warp: Warp, mask: int) -> Wait:
        barrier, warps = read_barrier(warp, mask)
        current = barrier.arrive(warp.agent, warp.release(mask), warps)
        current.votes += (lanes.mask_of(read_vote(warp, mask)) & mask).bit_count()
        wait = _wait_for(warp, barrier, current)

        def finish() -> None:
            wait.finish()
            warp.write(result, np.full(32, current.votes, np.uint32), mask)

        return wait._replace(finish=finish)

    return run


@decodes("barrier.cluster.arrive")
def _cluster_arrive(instruction: Instruction) -> Step:
    instruction.needs_live_lanes()
    relaxed = instruction.take("release", "relaxed") == "relaxed"

    def run(warp: Warp, mask: int) -> None:
        if warp.cluster_round:
            raise SimulationError("barrier", "the warp has not waited since its last arrival")
        warp.cluster_round = warp.cluster.barrier.arrive(warp.agent, warp.release(mask, relaxed), None)

    return run


@decodes("barrier.cluster.wait")
def _cluster_wait(instruction: Instruction) -> Step:
    instruction.needs_live_lanes()
    instruction.take("acquire")
    instruction.blocks = True

    def run(warp: Warp, mask: int) -> Wait:
        current, warp.cluster_round = warp.cluster_round, None
        if current is None:
            raise SimulationError("barrier", "the warp waits at the cluster barrier without having arrived")
        return _wait_for(warp, warp.cluster.barrier, current)

    return run


@decodes("griddepcontrol.wait")
def _wait_for_previous_kernel(instruction: Instruction) -> Step:
    def run(warp: Warp, mask: int) -> None:
        warp.clock[:, warp.cluster.previous_kernel] = stamp(warp.cluster.previous_kernel, 1)

    return run


@decodes("fence", "membar")
def _fence(instruction: Instruction) -> Step:
    rows = [INIT_FENCED]
    if instruction.take("proxy"):
        instruction.require("async")
        if not instruction.take("global"):
            rows.append(PROXY_FENCED)
    releases = len(rows) == 1 and not instruction.take("mbarrier_init", "acquire")
    instruction.ignore(("sc", "acq_rel", "release", "gl", *SCOPES, *SHARED_SPACES))

    def run(warp: Warp, mask: int) -> None:
        for row in rows:
            np.maximum(warp.clock[row], warp.clock[VISIBLE], out=warp.clock[row])
        if releases:
            warp.released = warp.clock[VISIBLE].copy()
        warp.tick()

    return run


def barrier_address(instruction: Instruction, operand: Operand) -> tuple[Reader, bool]:
    """Reads an mbarrier's shared address, and says whether it may be another block's."""
    space, read = instruction.take(*SHARED_SPACES), instruction.address(operand)
    instruction.ignore(("release", "acquire", *SCOPES))
    if space:
        return read, space == "shared::cluster"
    return lambda warp, mask: read(warp, mask) & (WINDOWS["shared"] << WINDOW_SHIFT) - 1, True


@decodes("mbarrier.init")
def _initialise(instruction: Instruction) -> Step:
    address, _ = barrier_address(instruction, instruction.operands[0])
    read_count = instruction.defined(instruction.operands[1], "u32", "the arrival count")

    def run(warp: Warp, mask: int) -> None:
        for where, count in lanes.group(mask, address(warp, mask), read_count(warp, mask)):
            block, offset = warp.locate(where)
            at = warp.stamp(instruction.line)
            block.shared.reserve(offset, instruction.line)
            if offset not in block.mbarriers:
                name = f"the mbarrier at {offset:#x} of {block.name}"
                block.mbarriers[offset] = MBarrier(name, warp.cluster.agents)
            block.mbarriers[offset].initialise(count, at)

    return run


@decodes("mbarrier.inval")
def _invalidate(instruction: Instruction) -> Step:
    address, _ = barrier_address(instruction, instruction.operands[0])

    def run(warp: Warp, mask: int) -> None:
        for (where,) in lanes.group(mask, address(warp, mask)):
            block, offset = warp.locate(where)
            warp.mbarrier(block, offset).live = False
            block.shared.reserve(offset, None)

    return run


@decodes("mbarrier.arrive", "mbarrier.expect_tx")
def _arrive(instruction: Instruction) -> Step:
    arrives = instruction.name == "mbarrier.arrive"
    expects = not arrives or instruction.take("expect_tx")
    relaxed = bool(instruction.take("relaxed"))
    where, amount = [*instruction.operands[arrives:], "1"][:2]
    address, remote = barrier_address(instruction, where)
    read_amount = instruction.defined(amount, "u32", "the count")
    # Only waits by parity are modelled, so the state that an arrival returns is left undefined.
    state = instruction.slot(instruction.operands[0] if arrives else "_", "b64")

    def run(warp: Warp, mask: int) -> None:
        for (place, count), team in lanes.group(mask, address(warp, mask), read_amount(warp, mask)).items():
            block, offset = warp.locate(place, remote)
            barrier, threads = warp.mbarrier(block, offset), team.bit_count()
            block.shared.history.latest[warp.agent] = warp.stamp(instruction.line)  # It must not have exited.
            if expects:
                barrier.expect_bytes(threads * count)
            if arrives:
                barrier.arrive(threads if expects else threads * count, warp.release(team, relaxed))
        warp.poison[state] = poison.whole(FULL, 8)

    return run


@decodes("mbarrier.try_wait.parity", "mbarrier.test_wait.parity")
def _poll(instruction: Instruction) -> Step:
    instruction.blocks = True
    result = instruction.slot(instruction.operands[0])
    address, _ = barrier_address(instruction, instruction.operands[1])
    read_parity = instruction.defined(instruction.operands[2], "u32", "the parity")

    def run(warp: Warp, mask: int) -> Wait | None:
        groups = lanes.group(mask, address(warp, mask), read_parity(warp, mask) & 1)
        polls = [
            (warp.mbarrier(*warp.locate(place)), parity, team) for (place, parity), team in groups.items()
        ]

        def answer() -> None:
            for barrier, parity, team in polls:
                if passed := barrier.passes(parity):
                    warp.acquire(barrier.observe())
                warp.write(result, lanes.flags(FULL if passed else 0), team)

        # A first failure may be a peek, and must return. A second is a loop, which may as well sleep.
        failures = {(instruction.line, b.agent, b.time) for b, parity, _ in polls if not b.passes(parity)}
        if len(failures) == len(polls) and failures <= warp.failed_polls:
            return Wait(lambda: any(b.passes(parity) for b, parity, _ in polls), answer, polls[0][0].__str__)
        warp.failed_polls |= failures
        answer()
        return None

    return run
