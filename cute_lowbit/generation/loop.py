"""The decode loop. On a GPU, all but its first steps replay one CUDA graph."""

import gc
import warnings
from collections.abc import Callable, Iterator
from functools import cache

import torch

from cute_lowbit.generation.runners import Runner


def likeliest(logits: torch.Tensor) -> torch.Tensor:
    return logits.argmax(dim=-1, keepdim=True)


WARM_UP = 3
"""The tokens that take longer: one from the prompt, one that loads the kernels, and one that is captured."""


@torch.inference_mode()
def decode(
    runner: Runner,
    ids: torch.Tensor,
    count: int,
    choose: Callable[[torch.Tensor], torch.Tensor] | None = None,
    graph: bool = True,
) -> Iterator[torch.Tensor]:
    """The next `count` tokens after [batch, tokens] `ids`, each as [batch, 1] on their device.

    `choose` takes the logits, outside the graph. Without it the graph takes the likeliest token, and the
    loop never waits for the device after the warm-up. Each tensor is overwritten by the next.
    """
    logits = runner.prefill(ids, ids.shape[1] + count).clone()
    token = (choose or likeliest)(logits)
    yield token

    def step() -> None:
        if choose:
            logits.copy_(runner.step(token))
        else:
            token.copy_(likeliest(runner.step(token)))

    advance: Callable[[], None] = step
    for index in range(1, count):
        if index == WARM_UP - 1 and graph and ids.is_cuda and runner.replayable:
            with torch.cuda.device(ids.device):
                advance = _run_and_capture(step)
        else:
            advance()
        if choose:
            token.copy_(choose(logits))
        yield token


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One serves every capture, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


def _run_and_capture(step: Callable[[], None]) -> Callable[[], None]:
    """Take one step, and return the fastest way to take more."""
    stream, graph = _side_stream(torch.cuda.current_device()), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # cuBLAS makes its workspace for this stream now, outside the graph.
        waits = _waits_for_device(step)
    torch.cuda.synchronize()
    if waits:
        warnings.warn("decoding without a CUDA graph: this model's forward waits for the GPU", stacklevel=2)
        return step
    gc.collect()  # Collecting an old graph would break this capture.
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def _waits_for_device(step: Callable[[], None]) -> bool:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught)
