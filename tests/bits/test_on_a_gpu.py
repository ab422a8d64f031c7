"""What only a GPU can show: huge tensors, graphs, streams and kernels that overlap."""

import contextlib

import numpy as np
import pytest
import torch

from cute_lowbit import packbits, segment_packbits, unpackbits
from tests.support.bits import flags, never_falls_back, offsets, packed, packed_segments
from tests.support.compare import assert_same_bits
from tests.support.machines import GPU_DEVICE, needs_gpu

pytestmark = [pytest.mark.gpu, needs_gpu, never_falls_back, pytest.mark.usefixtures("back_to_back")]

PERIOD = 8 * 1009  # An offset that wraps at a power of two lands elsewhere in the pattern.


def on_gpu(*tensors):
    return [tensor.to(GPU_DEVICE) for tensor in tensors]


def repeated(pattern, length):
    """At least `length` elements."""
    return pattern.to(GPU_DEVICE).expand(length // len(pattern) + 1, -1).contiguous().view(-1)


def repeats(tensor, pattern):
    rows = tensor.view(-1, len(pattern))
    pattern = pattern.to(GPU_DEVICE)
    return all(torch.equal(part, pattern.expand_as(part)) for part in rows.split(2**28 // len(pattern)))


def problem(lengths):
    """The arguments of the form that needs no sync: x, indptr, out and output_indptr. Then the answer."""
    x, indptr = flags(sum(lengths)), offsets(lengths)
    want, new_indptr = packed_segments(x, indptr)
    return on_gpu(x, indptr, torch.full((len(x) // 8 + len(lengths),), 85).byte(), new_indptr), want


def chain(x, indptr, out, output_indptr):
    """Each kernel reads what the one before it wrote."""
    again = unpackbits(packbits(x), count=len(x))
    return segment_packbits(again, indptr, out=out, output_indptr=output_indptr)[0]


@pytest.fixture
def memory_returned():
    yield
    torch.cuda.empty_cache()


def test_beyond_two_to_the_32_elements(memory_returned):
    pattern = flags(PERIOD)
    x = repeated(pattern, 2**32)
    y = packbits(x)
    assert len(y) == len(x) // 8
    assert repeats(y, packed(pattern))
    again = unpackbits(y)
    assert len(again) == len(x)
    assert repeats(again, pattern.byte())
    del again

    y, new_indptr = segment_packbits(x, torch.tensor([0, 3, PERIOD, len(x)]))
    assert_same_bits(new_indptr, offsets([1, PERIOD // 8, (len(x) - PERIOD) // 8]))
    assert_same_bits(y[: 1 + PERIOD // 8], packed_segments(pattern, torch.tensor([0, 3, PERIOD]))[0])
    assert repeats(y[1 + PERIOD // 8 :], packed(pattern))


def test_beyond_two_to_the_31_bytes_of_output(memory_returned):
    if torch.cuda.get_device_properties(0).total_memory < 30 * 2**30:
        pytest.skip("this GPU has less than 30 GiB")
    pattern = flags(PERIOD)
    x = repeated(pattern, 2**34 + 2**20)
    y, new_indptr = segment_packbits(x, torch.tensor([0, len(x) - PERIOD, len(x)], device=GPU_DEVICE))
    assert_same_bits(new_indptr, torch.tensor([0, len(x) - PERIOD, len(x)]) // 8)
    assert repeats(y, packed(pattern))
    assert repeats(packbits(x, "little", out=y), packed(pattern, "little"))


def test_lengths_that_differ_by_millions():
    tiny = np.random.default_rng(0).integers(4, size=20_000).tolist()
    arguments, want = problem([*tiny, 5_000_003, *tiny, 1, 3_000_000])
    assert_same_bits(chain(*arguments)[: len(want)], want)


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_nothing_waits_for_the_gpu_unless_it_must_read_offsets():
    (x, indptr, out, output_indptr), want = problem([1000, 0, 515, 30])
    cpu_indptr, cpu_output_indptr = indptr.cpu(), output_indptr.cpu()
    with no_sync():
        results = [
            chain(x, indptr, out.clone(), output_indptr),
            chain(x, cpu_indptr, out.clone(), cpu_output_indptr),
            segment_packbits(x, indptr, out=out, output_indptr=output_indptr, backend="torch")[0],
            segment_packbits(x, cpu_indptr)[0],
        ]
        rows = packbits(x.view(3, 515), axis=1)
        with pytest.raises(RuntimeError, match="synchronizing"):
            segment_packbits(x, indptr)
    for y in results:
        assert_same_bits(y[: len(want)], want)
    assert_same_bits(rows, packed(x.view(3, 515), axis=1))


def test_a_graph_follows_new_bits_and_new_offsets():
    arguments, _ = problem([50_000, 0, 9, 30_001])
    chain(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = chain(*arguments)
    for lengths in ([1, 1, 80_000, 8], [20_003, 20_001, 20_005, 20_001]):
        changed, want = problem(lengths)
        for argument, value in zip(arguments, changed, strict=True):
            argument.copy_(value)
        graph.replay()
        assert_same_bits(y[: len(want)], want)


def test_forms_that_a_graph_cannot_hold_say_so():
    (x, indptr, out, output_indptr), _ = problem([9, 30])
    cpu_indptr = indptr.cpu()
    chain(x, indptr, out, output_indptr)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        chain(x, indptr, out, output_indptr)
        with pytest.raises(ValueError, match="wanted both while a CUDA graph is captured"):
            segment_packbits(x, indptr)
        with pytest.raises(ValueError, match="indptr is on the CPU"):
            segment_packbits(x, cpu_indptr, out=out, output_indptr=output_indptr)


@pytest.mark.parametrize("longest", [100, 100_000])
def test_overlapping_kernels_on_two_streams_give_the_same_bits_every_time(longest):
    """Two problems take turns in one scratch memory, so a kernel that starts early reads the wrong one."""
    lengths = np.random.default_rng(0).integers(longest, size=40).tolist()
    problems = [problem(lengths), problem(lengths[::-1])]
    outs = [problems[0][0][2].repeat(2, 100, 1) for _ in range(2)]
    outs = [torch.nn.functional.pad(out, (0, -out.shape[-1] % 16)) for out in outs]
    graphs, streams = [torch.cuda.CUDAGraph() for _ in outs], [torch.cuda.Stream() for _ in outs]
    chain(*problems[0][0])
    for graph, out in zip(graphs, outs, strict=True):
        with torch.cuda.graph(graph):
            for turn in range(200):
                (x, indptr, _, output_indptr), _ = problems[turn % 2]
                chain(x, indptr, out[turn % 2, turn // 2], output_indptr)
    torch.cuda.synchronize()
    for graph, stream in zip(graphs, streams, strict=True):
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    for out in outs:
        for rows, (_, want) in zip(out, problems, strict=True):
            assert torch.equal(rows[:, : len(want)], want.to(GPU_DEVICE).expand(100, -1))
