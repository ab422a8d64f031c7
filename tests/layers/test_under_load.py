"""What only a GPU shows: graphs, streams, overlapping kernels and very large tensors."""

import copy
import gc
import random
from functools import partial

import pytest
import torch

from cute_lowbit import bitlinear_fused_int8xint2, pack_int2, packbits, quantize_activations, unpackbits
from cute_lowbit.measure import timing
from cute_lowbit.runtime import settings
from tests.experts import made as experts
from tests.support import bitnet
from tests.support.compare import assert_same_bits
from tests.support.machines import GPU_DEVICE, needs_gpu
from tests.support.subjects import MAKERS, every_format, subject

pytestmark = [pytest.mark.gpu, needs_gpu, pytest.mark.usefixtures("back_to_back")]
LARGE = {"n": 2560, "k": 2560}
sizes = pytest.mark.parametrize("size", [{}, LARGE], ids=["small", "large"])


def two_streams():
    torch.cuda.synchronize()
    return torch.cuda.Stream(), torch.cuda.Stream()


@every_format
@sizes
def test_a_thousand_repeats_on_two_streams_give_the_same_bits(kind, size):
    made = subject(kind, GPU_DEVICE, **size)
    for m in (1, 16, 64, 700):
        x = made.inputs(m)
        want = made.layer(x)
        made.check(want[-3:], x[-3:])
        outputs, streams = [], two_streams()
        for repeat in range(1000):
            with torch.cuda.stream(streams[repeat // 10 % 2]):
                outputs.append(made.layer(x))
        torch.cuda.synchronize()
        assert (torch.stack(outputs) == want).all()


@every_format
def test_graphs_follow_new_inputs_and_outlive_larger_calls(kind):
    made = subject(kind, GPU_DEVICE)
    inputs, graph = [made.inputs(m) for m in (1, 16, 100)], torch.cuda.CUDAGraph()
    warm_up, capture = two_streams()
    with torch.cuda.stream(warm_up):
        for x in inputs:
            made.layer(x)
    with torch.cuda.graph(graph, stream=capture):
        outputs = [made.layer(x) for x in inputs]
    made.layer(made.inputs(5000))
    for x in inputs:
        x.normal_()
    graph.replay()
    for y, x in zip(outputs, inputs, strict=True):
        made.check(y, x)


@every_format
def test_forward_never_waits_for_the_gpu(kind):
    made = subject(kind, GPU_DEVICE)
    inputs = [made.inputs(m) for m in (1, 1, 1, 300)]
    made.layer(inputs[-1])  # On Blackwell, the first call checks tcgen05.
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = [made.layer(x) for x in inputs]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for y, x in zip(outputs, inputs, strict=True):
        made.check(y, x)


@pytest.mark.parametrize("m", [1, 16, 200])
def test_a_dependent_chain_equals_one_with_plain_launches(m):
    """In a graph, kernels are as close together as they ever get, and outputs reuse each other's memory."""
    layers = [subject(kind, GPU_DEVICE, n=512 + 8 * (kind == "act_order"), k=512).layer for kind in MAKERS]
    x = torch.randn(m, 512, device=GPU_DEVICE).half()

    def chain():
        y = x
        for _ in range(10):
            y = torch.nn.Sequential(*layers)(y)
            y = y / y.abs().max()
        return y

    with settings.override(pdl=False):
        want = chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = chain()
    assert want.isfinite().all()
    for _ in range(50):
        graph.replay()
        assert_same_bits(got, want)


def test_the_function_sees_weights_that_the_previous_kernel_wrote():
    a, w, s, ws = (tensor.to(GPU_DEVICE) for tensor in bitnet.problem(1, **LARGE))
    choices = [pack_int2(w), pack_int2(w.flip(0))]
    packed = torch.empty_like(choices[0])
    want = bitlinear_fused_int8xint2(a, choices[0], s, ws)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = [bitlinear_fused_int8xint2(a, packed.copy_(choices[i % 2]), s, ws) for i in range(100)]
    graph.replay()
    assert_same_bits(want, bitnet.expected(a, w, s, ws))
    assert_same_bits(torch.cat(outputs), torch.cat([want, want.flip(1)] * 50))


@every_format
def test_more_than_two_billion_inputs_and_outputs(kind):
    made = subject(kind, GPU_DEVICE, **LARGE)
    x = torch.randn(2**31 // 2500, LARGE["k"], dtype=made.dtype, device=GPU_DEVICE)
    y = made.layer(x)
    assert min(x.numel(), y.numel()) > 2**31
    rows = [0, 2**30 // LARGE["k"] + 1, 2**31 // LARGE["k"] + 1, -1]
    made.check(y[rows], x[rows])


@every_format
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_tensors_on_the_last_gpu_while_the_first_is_current(kind):
    made = subject(kind, torch.device(GPU_DEVICE, torch.cuda.device_count() - 1))
    with torch.cuda.device(0):
        for _ in range(3):
            x = made.inputs(5)
            made.check(made.layer(x), x)


@every_format
def test_no_m_is_far_slower_than_dense_weights(kind):
    made = subject(kind, GPU_DEVICE, **LARGE)
    dense = made.layer.dequantize().to(made.dtype)
    copies = range(timing.copies_needed(dense.nbytes))
    rivals = (
        [copy.deepcopy(made.layer) for _ in copies],
        [partial(torch.nn.functional.linear, weight=dense.clone()) for _ in copies],
    )
    for m in (1, 9, 17, 33, 65, 129, 300, 2000):
        x = made.inputs(m)
        graphs = [timing.Graph([partial(layer, x) for layer in layers]) for layers in rivals]
        ours, theirs = timing.time_graphs(graphs, budget_ms=10)
        # On a layer this small, QTIP's two transforms alone take half as long as the dense product.
        assert ours < 2.5 * theirs, f"at M={m}"


def row_wise_calls(rows):
    """Functions of a range of rows, each with the answer for all rows and a bound on its error."""
    for kind in MAKERS:
        for size in ({}, LARGE):
            made = subject(kind, GPU_DEVICE, **size)
            x = made.inputs(rows)
            yield made.layer, [x], made.answer(x.cpu()), made.tolerance
    for kind in ("act_order", "mxfp4", "bitnet", "exl3"):
        mixture = experts.made(kind, experts=9, hidden=512, width=384, device=GPU_DEVICE)
        inputs = mixture.inputs(rows, 4)
        tolerance = 3 * torch.finfo(mixture.dtype).eps
        yield mixture.layer, [each.to(GPU_DEVICE) for each in inputs], mixture.answer(*inputs), tolerance
    a, w, s, ws = (tensor.to(GPU_DEVICE) for tensor in bitnet.problem(rows, **LARGE))
    packed, want = pack_int2(w), bitnet.expected(a, w, s, ws)
    yield lambda a, s: bitlinear_fused_int8xint2(a, packed, s, ws), [a, s], want, 0
    x = torch.randn(rows, 1000).bfloat16()
    yield lambda x: quantize_activations(x)[0], [x.to(GPU_DEVICE)], bitnet.quantised(x)[0], 0
    bits = torch.rand(rows, 1000) < 0.5
    octets = (bits.view(rows, -1, 8) << torch.arange(7, -1, -1)).sum(-1).to(torch.uint8)
    yield lambda x: packbits(x, axis=1), [bits.to(GPU_DEVICE)], octets, 0
    yield lambda y: unpackbits(y, axis=1), [octets.to(GPU_DEVICE)], bits, 0


def test_ten_thousand_random_calls_are_right_and_leak_nothing():
    rows, choose = 600, random.Random(0)
    calls = [
        (function, inputs, want.to(GPU_DEVICE, torch.float32), tolerance * want.float().abs().max().item())
        for function, inputs, want, tolerance in row_wise_calls(rows)
    ]
    wrong = torch.zeros(2, dtype=torch.int64, device=GPU_DEVICE)
    gc.collect()  # Or what earlier tests left behind would make room for a leak.
    streams, held = two_streams(), torch.cuda.memory_allocated()
    for _ in range(10_000):
        function, inputs, want, bound = choose.choice(calls)
        m, which = round(rows ** choose.random()), choose.randrange(2)
        chosen = slice(first := choose.randint(0, rows - m), first + m)
        with torch.cuda.stream(streams[which]):
            wrong[which] += (~((function(*(x[chosen] for x in inputs)) - want[chosen]).abs() <= bound)).sum()
    torch.cuda.synchronize()
    assert wrong.tolist() == [0, 0]
    assert torch.cuda.memory_allocated() <= held
