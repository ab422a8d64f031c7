"""Device time per call, from replays of a CUDA graph that rotates over copies of the weights.

A graph leaves out the host's launch cost, and the copies keep the weights out of the L2 cache:

    layers = [copy.deepcopy(layer) for _ in range(copies_needed(layer_bytes))]
    microseconds = time_calls([functools.partial(each.matmul, a, s) for each in layers])
"""

import functools
import gc
import statistics
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]

COLD_BYTES = 300_000_000  # Several times any GPU's L2 cache.
BUDGET_MS = 40.0

_MIN_COPIES = 3
_MIN_GRAPH_US = 1000.0  # A replay costs a few microseconds of its own, which a long graph hides.
_SLOW_CALL_US = 1000.0  # Whatever fits in the L2 cache loads in under 2% of this, so few copies will do.
_MIN_REPLAYS, _MAX_REPLAYS = 3, 21


def copies_needed(weight_bytes: int) -> int:
    """How many copies of some weights must take turns, so that each call finds its own cold."""
    return max(_MIN_COPIES, -(-COLD_BYTES // weight_bytes))


def time_calls(calls: Sequence[Call], budget_ms: float = BUDGET_MS) -> float:
    """Median microseconds per call of `calls`, which take no arguments, one for each copy of the weights."""
    return time_graphs([Graph(calls)], budget_ms)[0]


class Graph:
    """`calls` captured in order, as many times over as it takes to make a graph worth timing.

    `result` is what the last call returned. A tensor was poisoned and then written by a replay, so checking
    it checks the very thing that is timed.
    """

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls  # They hold the tensors that the graph reads.
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
            calls[0]()  # Compiling, and cuBLAS's workspace for this stream, must stay out of the graph.
            if len(calls) > _MIN_COPIES:
                self._capture(calls[:1])
                # Twice, or a pause of the host could pass for a slow call, and leave the weights warm.
                if all(self._first_replay_us() > _SLOW_CALL_US for _ in range(2)):
                    calls = calls[:_MIN_COPIES]
            for call in calls[1:]:  # So must the fence before the first use of each copy.
                call()
            self._capture(calls)
            self.estimate_us = self._first_replay_us()
            if self.estimate_us < _MIN_GRAPH_US / 2:
                self._capture(list(calls) * round(_MIN_GRAPH_US / self.estimate_us))
                self.estimate_us = self._first_replay_us()

    def _capture(self, calls: Sequence[Call]) -> None:
        # `torch.cuda.graph` would also empty the allocator's cache, at every capture.
        self.call_count = len(calls)
        self.graph = torch.cuda.CUDAGraph()
        gc.disable()  # Collecting an old graph would break this capture.
        self.graph.capture_begin()
        try:
            for call in calls[:-1]:
                call()
            self.result = calls[-1]()
        finally:
            gc.enable()
            self.graph.capture_end()

    def _first_replay_us(self) -> float:
        if isinstance(self.result, torch.Tensor):
            self.result.fill_(torch.nan if self.result.is_floating_point() else 85)
        elapsed_us = self.replay()
        torch.cuda.synchronize()
        return elapsed_us()

    def replay(self) -> Callable[[], float]:
        """Queue one replay. Once the device has finished, the result gives its microseconds."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        self.graph.replay()
        end.record()
        return lambda: 1000 * start.elapsed_time(end)


def time_graphs(graphs: Sequence[Graph], budget_ms: float = BUDGET_MS) -> list[float]:
    """Median microseconds per call of each graph. They take turns, so that all meet the same clock speeds."""
    wanted = [
        min(max(round(1000 * budget_ms / graph.estimate_us), _MIN_REPLAYS), _MAX_REPLAYS) for graph in graphs
    ]
    replays: list[list[Callable[[], float]]] = [[] for _ in graphs]
    rounds = max(wanted, default=0)
    for turn in range(rounds):
        for graph, count, done in zip(graphs, wanted, replays, strict=True):
            if len(done) * rounds <= turn * count:  # Spreads a slow graph's few replays over all the rounds.
                done.append(graph.replay())
    torch.cuda.synchronize()
    return [
        statistics.median(elapsed_us() for elapsed_us in done) / graph.call_count
        for graph, done in zip(graphs, replays, strict=True)
    ]


def time_host(call: Call, batch: int = 100, batches: int = 15) -> float:
    """Median microseconds of host time per eager call. A batch is too short to fill the launch queue."""
    samples = []
    for _ in range(batches):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(batch):
            call()
        samples.append(1e6 * (time.perf_counter() - start) / batch)
    torch.cuda.synchronize()
    return statistics.median(samples)


@functools.cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)
