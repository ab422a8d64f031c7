"""The floor: the longest of reading the weights, writing a large output, and the arithmetic at the peak rate.

It leaves out the activations' traffic, and a kernel that prefetches under dependent launch can go below it.
"""

import functools

import torch
import triton
import triton.language as tl

from cute_lowbit.measure import timing
from cute_lowbit.measure.cases import Problem

# Operations per microsecond, measured with bare wgmma loops on random data. bf16 is given fp16's.
# Other GPUs get the memory floor alone.
_PEAK_RATES = {"NVIDIA H100 80GB HBM3": {torch.int8: 1972e6, torch.float16: 873e6, torch.bfloat16: 873e6}}
_LAUNCH_SHAPES = ((1024, 4), (2048, 4), (4096, 8), (8192, 8))  # Words per block, and warps.
_BUDGET_MS = 10.0


def floor_us(problem: Problem, m: int) -> float | None:
    if not problem.read_bytes:
        return None
    times = [read_us(problem.read_bytes, problem.device)]
    if problem.write_bytes > problem.read_bytes:
        times.append(write_us(problem.write_bytes, problem.device))
    rates = _PEAK_RATES.get(torch.cuda.get_device_name(), {})
    if problem.operand_dtype in rates:
        times.append(2 * problem.multiplications(m) / rates[problem.operand_dtype])
    return max(times)


@triton.jit
def _find_negative(words, found, count, block: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    # Triton reads annotations as its own types. This is the cheapest use of every word that it cannot remove.
    index = tl.program_id(0) * block + tl.arange(0, block)
    values = tl.load(words + index, mask=index < count, other=0)
    tl.store(found + index % 4, values, mask=values < 0)


@functools.cache
def read_us(size: int, device: str) -> float:
    """The time of a kernel that only reads `size` cold bytes, with the best of a few launch shapes."""
    count = size // 128 * 32
    copies = torch.randint(2**31 - 1, (timing.copies_needed(size), count), dtype=torch.int32, device=device)
    copies[:, -1] = -1

    def read(words: torch.Tensor, found: torch.Tensor, block: int, warps: int) -> torch.Tensor:
        _find_negative[(triton.cdiv(count, block),)](words, found, count, block, num_warps=warps)
        return found

    graphs = []
    for shape in _LAUNCH_SHAPES:
        found = copies.new_zeros(4)
        graphs.append(timing.Graph([functools.partial(read, words, found, *shape) for words in copies]))
        if found[-1] != -1:
            raise RuntimeError("the read kernel did not reach the last word")
    return min(timing.time_graphs(graphs, _BUDGET_MS))


@functools.cache
def write_us(size: int, device: str) -> float:
    copies = torch.empty(timing.copies_needed(size), size // 4, dtype=torch.int32, device=device)
    return timing.time_calls([functools.partial(words.fill_, 0x12345678) for words in copies], _BUDGET_MS)
