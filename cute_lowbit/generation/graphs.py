"""All that the loop asks of CUDA: replaying work as a graph, and reading results while later work runs."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

Work = Callable[[], None]

# In older PyTorch a capture puts the process's random generator out of use, so draws take this lock too.
_lock = threading.RLock()
_foreign_draws = 0


@contextmanager
def ordinary() -> Iterator[None]:
    """For what outlives a call: an inference tensor takes no later write, and counts none."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def draw_exponential(noise: torch.Tensor) -> torch.Tensor:
    with _lock:
        return noise.exponential_()


@contextmanager
def no_captures() -> Iterator[None]:
    """Around code that draws random numbers without the lock. Other threads meanwhile step eagerly."""
    global _foreign_draws
    with _lock:
        _foreign_draws += 1
    try:
        yield
    finally:
        with _lock:
            _foreign_draws -= 1


class Lane:
    """A caller's stream, with one stream for capturing its graphs and one for reading its results."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.capturing = stream, torch.cuda.Stream(stream.device)
        self.reading = torch.cuda.Stream(stream.device, priority=-1)
        self._newest: Any = None
        """It keeps alive the one pool that serves all. They run in turn, and leave nothing in it."""

    @contextmanager
    def beside(self, later: Work) -> Iterator[None]:
        """Launch `later`. The body sees all that was launched before it, and never waits for it."""
        ready = self.stream.record_event()
        later()
        self.reading.wait_event(ready)
        with torch.cuda.stream(self.reading):
            yield

    def run_aside(self, work: Work) -> None:
        """cuBLAS makes its workspace for the capturing stream now, outside the graph."""
        self.capturing.wait_stream(self.stream)
        with torch.cuda.stream(self.capturing):
            work()
        self.stream.wait_stream(self.capturing)

    def capture(self, work: Work) -> Any:
        """Unlike `torch.cuda.graph` it waits for the whole GPU and empties its cache only if it has to."""
        with suppress(torch.OutOfMemoryError):
            return self._capture(work)
        torch.cuda.empty_cache()  # PyTorch does that for itself, but never during a capture.
        return self._capture(work)

    def _capture(self, work: Work) -> Any:
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # Collecting an old graph in this thread would break the capture.
        try:
            with torch.cuda.stream(self.capturing):
                graph.capture_begin(self._newest and self._newest.pool(), capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
        self._newest = graph
        return graph


_lane_of = cache(Lane)


def lane_for(device: torch.device) -> Lane | None:
    return _lane_of(torch.cuda.current_stream(device)) if device.type == "cuda" else None


class Replay:
    """Does the same work at each call: once to load its kernels, once to capture it, and then as a graph.

    The work has to leave its results in tensors that were there before. It is passed each time, so that its
    owner is in no cycle, and frees its memory when it is dropped.
    """

    def __init__(self, lane: Lane | None, may_wait: bool = False) -> None:
        self._lane, self._may_wait, self._is_warm = lane, may_wait, False
        self._graph: Any = None

    def __call__(self, work: Work) -> None:
        if self._graph is not None:
            with _lock:
                return self._graph.replay()
        with ordinary():
            with _lock:
                if self._lane and self._is_warm and not _foreign_draws:
                    return self._run_and_capture(self._lane, work)
            work()
        self._is_warm = True

    def _run_and_capture(self, lane: Lane, work: Work) -> None:
        if not self._may_wait:
            lane.run_aside(work)
        elif _waits_for_device(lambda: lane.run_aside(work)):
            self._lane = None
            return warnings.warn("decoding without a CUDA graph: this model waits for the GPU", stacklevel=2)
        self._graph = lane.capture(work)


def _waits_for_device(work: Work) -> bool:
    mode, waiting = torch.cuda.get_sync_debug_mode(), set()

    def note(message: Any, *_: Any) -> None:
        if "called a synchronizing" in str(message):
            waiting.add(threading.get_ident())

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return threading.get_ident() in waiting
