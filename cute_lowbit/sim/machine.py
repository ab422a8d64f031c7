"""The state of a running cluster, its blocks and their warps."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from . import lanes, poison
from .errors import SimulationError
from .lanes import FULL, Array
from .launch import Dim3, Launch
from .mbarrier import MBarrier
from .memory import RANK_SHIFT, GlobalMemory, Memory, SharedMemory
from .ordering import INIT_FENCED, ORDERED, PROXY_FENCED, VISIBLE, Access, Agents, agent_of, join, stamp
from .rendezvous import Rendezvous, Round
from .targets import Target
from .tensor_memory import TensorMemory
from .work import Stream, Wait

_AGENTS_PER_WARP, _MBARRIERS_PER_BLOCK = 6, 128


@dataclass
class Device:
    """What all the clusters of a launch have in common."""

    launch: Launch
    target: Target
    waived: frozenset[str]
    eager: bool
    memory: GlobalMemory
    early_memory: GlobalMemory  # the same, as it is before griddepcontrol.wait
    parameters: Memory
    symbols: dict[str, tuple[str, int]]  # a variable's space and address
    shared_bytes: int
    local_bytes: int
    source: dict[int, str]
    skipped: Counter[str]  # opcodes whose guard was false in every lane
    parameters_read: dict[Hashable, Array] = field(default_factory=dict)  # every warp reads the same ones


class Cluster:
    def __init__(self, device: Device, index: Dim3) -> None:
        self.device = device
        self.index = index
        size, threads = math.prod(device.launch.cluster), math.prod(device.launch.block)
        capacity = size * (_AGENTS_PER_WARP * math.ceil(threads / 32) + _MBARRIERS_PER_BLOCK)
        self.agents = Agents(capacity, device.source)
        self.previous_kernel = self.agents.add("the previous kernel")
        self.running: set[int] = set()
        self.barrier = Rendezvous("the cluster barrier", self.agents, self.running)
        self.busy: list[Stream] = []
        self.blocks = [Block(self, rank, threads) for rank in range(size)]

    def close(self) -> None:
        """Its parts refer to each other, so their megabytes would wait for the garbage collector."""
        for block in self.blocks:
            block.warps.clear()
        self.blocks.clear()


class Block:
    def __init__(self, cluster: Cluster, rank: int, threads: int) -> None:
        self.cluster = cluster
        self.rank = rank
        shape = cluster.device.launch.cluster
        self.place = (rank % shape[0], rank // shape[0] % shape[1], rank // (shape[0] * shape[1]))
        self.index = tuple(c * n + p for c, n, p in zip(cluster.index, shape, self.place, strict=True))
        self.name = f"block {self.index}"
        self.shared = SharedMemory(cluster.device.shared_bytes, cluster.agents)
        self.mbarriers: dict[int, MBarrier] = {}
        self.barriers: dict[str, Rendezvous] = {}
        self.running: set[int] = set()
        self.departed = cluster.agents.new_clock()  # all that its exited warps knew
        self.warps = [Warp(self, n, min(32, threads - 32 * n)) for n in range(math.ceil(threads / 32))]

    @functools.cached_property
    def tensor_memory(self) -> TensorMemory:
        return TensorMemory(self.cluster.agents)

    def barrier(self, name: str) -> Rendezvous:
        if name not in self.barriers:
            self.barriers[name] = Rendezvous(name, self.cluster.agents, self.running)
        return self.barriers[name]

    def check_exit(self) -> None:
        """The block's memories now pass to another, so nothing may still be using them."""
        if "tensor_memory" in vars(self) and self.tensor_memory.allocations:
            raise SimulationError("tmem-leak", f"{self.name} exits without freeing its tensor memory")
        known = self.departed[ORDERED]
        # The hardware itself holds a warp until its cp.async copies have landed.
        harmless = {warp.streams["cp.async"].agent for warp in self.warps if "cp.async" in warp.streams}
        for agent, last in self.shared.history.latest.items():
            if last > known[agent] and agent not in harmless:
                what = f"{self.name} exits while its shared memory may be in use"
                raise self.cluster.agents.conflict(what, last, Access(0, known, known, "exit"))


class Warp:
    """A register holds an array of 32 unsigned integers or booleans, which is replaced but never changed."""

    def __init__(self, block: Block, index: int, threads: int) -> None:
        self.block = block
        self.cluster = block.cluster
        self.device = block.cluster.device
        self.index = index
        self.name = f"warp {index} of {block.name}"
        self.values: list[Array] = []
        self.poison: list[int] = []

        self.alive = (1 << threads) - 1
        self.paths = {0: self.alive}  # the lanes that are ready to run each basic block
        self.joins: dict[int, int] = {}  # the lanes that will meet again at a basic block
        self.waits: list[tuple[Wait, int, int]] = []  # with the basic block that blocked, and its lanes
        self.failed_polls: set[tuple[int, int, int]] = set()
        self.cluster_round: Round | None = None

        self.agent = self.cluster.agents.add(self.name)
        self.time = 0
        self.clock = self.cluster.agents.new_clock()
        self._ordered, self._visible = self.clock[ORDERED], self.clock[VISIBLE]  # views
        self.released = self.clock[VISIBLE].copy()  # as of the last memory fence
        self.tmem_seen = self.clock[ORDERED].copy()  # what its own tcgen05 instructions come after
        self.unreleased = 0  # the lanes that have stored to global memory since their last barrier
        self.streams: dict[str, Stream] = {}
        self.wgmma_fenced = False
        self.tick()
        block.running.add(self.agent)
        self.cluster.running.add(self.agent)

    @functools.cached_property
    def local(self) -> Memory:
        return Memory("local", 0, 32 * self.device.local_bytes)

    @property
    def memory(self) -> GlobalMemory:
        previous = self.cluster.previous_kernel
        settled = self._ordered.item(previous) >= stamp(previous, 1)
        return self.device.memory if settled else self.device.early_memory

    def write(self, slot: int, value: Array, mask: int, undefined: int = 0) -> None:
        if mask == FULL:
            self.values[slot], self.poison[slot] = value, undefined
        else:
            kept = poison.outside(mask)
            self.values[slot] = np.where(lanes.flags(mask), value, self.values[slot])
            self.poison[slot] = self.poison[slot] & kept | undefined & ~kept

    def write_all(self, slots: Sequence[int], rows: Array, mask: int, undefined: Array | None) -> None:
        """`rows` is indexed by register and lane, and `undefined` by register, lane and byte."""
        rows, values, poisons = np.ascontiguousarray(rows), self.values, self.poison
        if mask == FULL and undefined is None and len(rows) == len(slots):
            for n, slot in enumerate(slots):
                values[slot], poisons[slot] = rows[n], 0
            return
        bad = [0] * len(slots) if undefined is None else poison.from_flags(undefined)
        for slot, row, each in zip(slots, rows, bad, strict=True):
            self.write(slot, row, mask, each)

    def read_all(self, slots: Sequence[int], size: int = 4, mask: int = FULL) -> tuple[Array, Array | None]:
        """The inverse of `write_all`. What is undefined outside `mask` may go unmarked."""
        values, poisons, rows, undefined = self.values, self.poison, [], 0
        for slot in slots:
            rows.append(values[slot])
            undefined |= poisons[slot]
        if undefined and undefined & ~poison.outside(mask):
            return np.array(rows), poison.to_flags([poisons[slot] for slot in slots], size)
        return np.array(rows), None

    def tick(self) -> None:
        """Called after its clock has been shared, so that later accesses are not taken for earlier ones."""
        self.time += 1
        self.clock[:PROXY_FENCED, self.agent] = stamp(self.agent, self.time)

    def release(self, arriving: int = 0, relaxed: bool = False) -> Array:
        """The clock to hand to whoever synchronises with this warp. `arriving` lanes are at a barrier."""
        clock = self.clock.copy()
        if relaxed:
            clock[VISIBLE] = self.released
        else:
            self.unreleased &= ~arriving
        self.tick()
        return clock

    def acquire(self, clock: Array) -> None:
        join(self.clock, clock)

    def stream(self, kind: str) -> Stream:
        if kind not in self.streams:
            self.streams[kind] = Stream(self.cluster.agents.add(f"the {kind} of {self.name}"))
        return self.streams[kind]

    def submit(self, stream: Stream, line: int, operation: Callable[[], None]) -> None:
        """Queues `operation` behind the stream's others. The schedule decides when it runs."""

        def complete() -> None:
            try:
                operation()
            except SimulationError as error:
                error.locate(f"the completion of line {line}, `{self.device.source[line]}`, from {self.name}")
                raise

        if self.device.eager:
            operation()
            return
        stream.queue.append((stream.issued, complete))
        if stream not in self.cluster.busy:
            self.cluster.busy.append(stream)

    def await_stream(self, stream: Stream, time: int) -> None:
        stream.finish_through(time)
        known = self.clock[:PROXY_FENCED, stream.agent]
        np.maximum(known, stamp(stream.agent, time), out=known)

    def stamp(self, line: int) -> int:
        return stamp(self.agent, self.time, line)

    def reading(self, at: int) -> Access:
        return Access(at, self._ordered, self._visible, "release")

    def writing(self, at: int) -> Access:
        return Access(at, self._ordered, self._ordered, "race")

    def reading_by_proxy(self, at: int) -> Access:
        """A read of shared memory by TMA or a tensor core."""
        row = VISIBLE if "proxy-fence" in self.device.waived else PROXY_FENCED
        return Access(at, self._ordered, self.clock[row], "proxy-fence")

    def peer(self, rank: int, remote: bool = True) -> Block:
        """The block with this rank, which must be the warp's own unless `remote`."""
        if rank == self.block.rank:
            return self.block
        if not remote or not 0 <= rank < len(self.cluster.blocks):
            scope = "cluster" if remote else "block"
            raise SimulationError("bounds", f"a shared address with rank {rank} is outside this {scope}")
        block = self.cluster.blocks[rank]
        if not block.running:
            raise SimulationError("exit", f"this reaches into {block.name}, which has exited")
        if all(self._ordered.item(warp.agent) < stamp(warp.agent, 1) for warp in block.warps):
            raise SimulationError("race", f"this reaches into {block.name}, which may not have started")
        return block

    def locate(self, address: int, remote: bool = False) -> tuple[Block, int]:
        """The block that a shared address belongs to, and the offset there."""
        return self.peer(address >> RANK_SHIFT, remote), address & (1 << RANK_SHIFT) - 1

    def mbarrier(self, block: Block, offset: int, asynchronous: bool = False) -> MBarrier:
        """The barrier at `offset`, whose initialisation this warp must have seen."""
        barrier = block.mbarriers.get(offset)
        if barrier is None or not barrier.live:
            raise SimulationError("mbarrier", f"no mbarrier is initialised at {offset:#x} of {block.name}")
        fenced = (asynchronous or block is not self.block) and "mbarrier-init-fence" not in self.device.waived
        seen = self.clock[INIT_FENCED if fenced else ORDERED]
        if barrier.initialised_at > seen.item(agent_of(barrier.initialised_at)):
            access = Access(0, self.clock[ORDERED], seen, "mbarrier-init-fence")
            what = f"this uses {barrier.name}, initialised"
            raise self.cluster.agents.conflict(what, barrier.initialised_at, access)
        return barrier

    def exit(self, mask: int) -> None:
        self.alive &= ~mask
        if self.alive:
            return
        self.block.running.remove(self.agent)
        self.cluster.running.remove(self.agent)
        join(self.block.departed, self.clock)
        for barrier in (self.cluster.barrier, *self.block.barriers.values()):
            barrier.leave(self.clock)
        if not self.block.running:
            self.block.check_exit()
