"""Every layer behaves as PyTorch expects of a module."""

import copy
import gc
import pickle
import pickletools

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from cute_lowbit import BitLinear
from cute_lowbit.layers.format import linear
from cute_lowbit.runtime import stamps
from tests.support.compare import assert_same_bits
from tests.support.machines import ONE_OF_EACH, REFERENCE, on
from tests.support.subjects import every_format, subject

pytestmark = every_format


class OurCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "cute_lowbit":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


@on(ONE_OF_EACH)
def test_one_compiled_graph_serves_every_m(machine, kind):
    made = subject(kind, machine.device)
    torch.compiler.reset()
    compiler = "inductor" if machine.target == "cuda" else "aot_eager"
    compiled = torch.compile(made.layer, fullgraph=True, dynamic=True, backend=compiler)
    with machine.running():
        for m, stance in [(3, "default"), (20, "fail_on_recompile")]:
            x = made.inputs(m)
            with torch.compiler.set_stance(stance):
                made.check(compiled(x), x)


@on(REFERENCE + ONE_OF_EACH[2:])
def test_operators_pass_opcheck(machine, kind):
    made = subject(kind, machine.device)
    x = made.inputs(3)
    for _ in range(3):  # A mode has to see the operators of a call that is already planned, too.
        made.layer(x)
    with OurCalls() as seen:
        made.layer(x)
    assert seen.calls
    for operator, arguments in seen.calls:
        torch.library.opcheck(operator, arguments)


@on(ONE_OF_EACH)
@pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace", "ignore:.*batching rule"
)
@pytest.mark.parametrize("transform", ["trace", "vmap", "functionalize"])
def test_tracing_and_transforms_see_the_kernels(machine, kind, transform):
    made = subject(kind, machine.device)
    example, x = made.inputs(2), made.inputs(2)
    with machine.running():
        for warm_up in (example, example[0]) * 2:  # Such calls are planned from now on.
            made.layer(warm_up)
        if transform == "trace":
            transformed = torch.jit.trace(made.layer, example, check_trace=False)
        else:
            transformed = getattr(torch.func, transform)(made.layer)
        made.check(transformed(x), x)


@on(ONE_OF_EACH)
def test_the_inputs_gradient_is_the_dense_twins(machine, kind):
    made = subject(kind, machine.device)
    x, upstream = made.inputs(2, 3), torch.randn(2, 3, made.layer.out_features)
    with machine.running():
        with torch.no_grad():
            for _ in range(2):
                made.layer(x)
        y = made.layer(x.requires_grad_())
    made.check(y, x)
    y.add_(1).backward(upstream.to(y))  # Adapters add to the output in place.
    assert_gradient(x.grad, upstream.to(y), made.layer)


def assert_gradient(got, upstream, layer):
    want = upstream.double() @ layer.dequantize().double()
    assert got.dtype == upstream.dtype
    assert (got - want).abs().max() <= 2 * torch.finfo(got.dtype).eps * want.abs().max()


@pytest.mark.parametrize("way", ["eager", "compiled", "functional"])
def test_no_dense_weight_is_kept_between_the_passes(kind, way):
    made, kept = subject(kind), []
    layer, x = made.layer, made.inputs(3).requires_grad_()
    upstream = torch.randn(3, layer.out_features).to(x)
    if way == "functional":
        return assert_gradient(torch.func.vjp(layer, x)[1](upstream)[0], upstream, layer)
    torch.compiler.reset()
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if way == "compiled" else layer
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.data_ptr()) or t, lambda t: t):
        y = call(x)
    assert kept and set(kept) <= {buffer.data_ptr() for buffer in layer.buffers()}
    assert_gradient(torch.autograd.grad(y, x, upstream)[0], upstream, layer)


@on(ONE_OF_EACH)
def test_repeated_calls_are_planned_once_and_follow_their_inputs(machine, kind, monkeypatch):
    made = subject(kind, machine.device, n=104 if kind == "act_order" else 96)
    with machine.running(), torch.inference_mode():
        made.layer(made.inputs(2))
        monkeypatch.setattr(linear, "plan", None)
        inputs = [made.inputs(2) for _ in range(3)]
        outputs = [made.layer(x) for x in inputs]
    for y, x in zip(outputs, inputs, strict=True):
        made.check(y, x)


@on(ONE_OF_EACH)
def test_no_call_keeps_its_tensors(machine, kind, quick_collections):
    made = subject(kind, machine.device)
    with machine.running() as simulation:
        for _ in range(2):
            x = made.inputs(2)
            storages = [StorageWeakRef(each.untyped_storage()) for each in (x, made.layer(x))]
            del x
            if simulation:
                simulation.launches.clear()
                gc.collect()
            assert [storage.expired() for storage in storages] == [True, True]


@on(ONE_OF_EACH)
def test_views_and_empty_batches(machine, kind):
    made = subject(kind, machine.device)
    x, n = made.inputs(4), made.layer.out_features
    untouched = x.clone()
    guarded = torch.cat([x.new_full((1,), torch.nan), x.flatten(), x.new_full((64,), torch.nan)])
    with machine.running():
        assert made.layer(x[:0]).shape == (0, n)
        want = made.layer(x)
        assert_same_bits(made.layer(x), want)
        for view in (
            x.T.contiguous().T,
            guarded[1:-64].view_as(x),
            x.repeat_interleave(2, 1)[:, ::2],
            x.view(2, 2, -1),
        ):
            assert_same_bits(made.layer(view), want.view(*view.shape[:-1], n))
        assert_same_bits(made.layer(x[2]), made.layer(x[2:3])[0])
    made.check(want, x)
    assert_same_bits(x, untouched)


@on(ONE_OF_EACH)
@pytest.mark.parametrize("m", [3, 20])
def test_nan_stays_in_its_row_and_is_not_read_past_the_end(machine, kind, m):
    made = subject(kind, machine.device)
    x = made.inputs(m + 1)
    x[1, 5] = x[m] = torch.nan
    with machine.running():
        y = made.layer(x[:m])
    clean = [0, *range(2, m)]
    assert y[1].isnan().all()
    made.check(y[clean], x[clean])


def test_state_dict_mirrors_the_constructor_and_loads_into_another_layer(kind):
    made, other = subject(kind), subject(kind)
    state = made.layer.state_dict()
    assert state.keys() == made.arguments.keys()
    for name, tensor in made.arguments.items():
        assert_same_bits(state[name], tensor)
    other.layer.load_state_dict(state)
    x = made.inputs(3)
    made.check(other.layer(x), x)
    with pytest.raises(RuntimeError, match="bias is"):
        other.layer.load_state_dict({**state, "bias": state["bias"][1:]})


def test_loading_reads_the_old_buffers_only_for_what_is_missing(kind):
    made, other = subject(kind), subject(kind)
    for buffer in other.layer.to_empty(device="cpu").buffers():
        buffer.fill_(torch.nan if buffer.is_floating_point() else torch.iinfo(buffer.dtype).max)
    other.layer.load_state_dict(made.layer.state_dict())
    x = made.inputs(3)
    made.check(other.layer(x), x)
    bias = made.arguments["bias"] + 1
    other.layer.load_state_dict({"bias": bias}, strict=False)
    for name, tensor in other.layer.state_dict().items():
        assert_same_bits(tensor, {**made.arguments, "bias": bias}[name])


def test_casts_and_copies_change_no_number(kind):
    made = subject(kind)
    layer = pickle.loads(pickle.dumps(copy.deepcopy(made.layer.bfloat16().half().double())))
    for name, tensor in layer.state_dict().items():
        assert_same_bits(tensor, made.arguments[name])
    x = made.inputs(3)
    made.check(layer(x), x)


def test_a_pickle_holds_the_public_class_and_the_constructors_tensors(kind):
    made = subject(kind)
    made.layer(made.inputs(1))
    named = {name for _, name, _ in pickletools.genops(pickle.dumps(made.layer, 4)) if isinstance(name, str)}
    assert [name for name in named if "cute_lowbit" in name] == ["cute_lowbit"]
    state = made.layer.__getstate__()
    assert not state["_buffers"] and not any(map(torch.is_tensor, state.values()))
    assert {
        name for name, value in state["arguments"].items() if torch.is_tensor(value)
    } == made.arguments.keys()


def test_the_constructor_keeps_nothing_of_its_arguments(kind):
    made = subject(kind)
    x = made.inputs(3)
    before = made.layer(x)
    for tensor in made.arguments.values():
        tensor.zero_()
    assert_same_bits(made.layer(x), before)


def test_dequantize_gives_the_weights_that_forward_uses(kind):
    made = subject(kind)
    x = made.inputs(3)
    dense = x.double() @ made.layer.dequantize().double().T + made.arguments["bias"]
    tolerance = 0.03 if isinstance(made.layer, BitLinear) else made.tolerance  # BitNet rounds x to 8 bits.
    assert (made.layer(x) - dense).abs().max() <= tolerance * dense.abs().max()


def test_a_state_dict_shares_nothing_with_its_layer(kind):
    made = subject(kind)
    for tensor in made.layer.state_dict().values():
        tensor.zero_()
    x = made.inputs(3)
    made.check(made.layer(x), x)


def test_weight_and_bias_can_be_read_and_not_written(kind):
    made = subject(kind)
    layer = made.layer.bfloat16()
    dense = layer.dequantize().bfloat16()
    assert (layer.weight.shape, layer.weight.dtype) == (dense.shape, torch.bfloat16)
    assert_same_bits(layer.weight[:, 8:24].T.clone(), dense[:, 8:24].T)
    x = made.inputs(3).bfloat16()
    got = torch.nn.functional.linear(x, layer.weight, layer.bias)
    assert_same_bits(got, torch.nn.functional.linear(x, dense, made.arguments["bias"].bfloat16()))
    for write in (
        lambda: layer.weight.data.mul_(2),
        lambda: layer.weight[0].zero_(),
        lambda: setattr(layer.weight, "data", dense),
        layer.bias.zero_,
    ):
        with pytest.raises(RuntimeError, match="read-only"):
            write()


def test_autocast_casts_the_input_as_for_a_dense_layer(kind):
    made = subject(kind)
    x = made.inputs(3).float()
    with torch.autocast("cpu", torch.bfloat16):
        got = made.layer(x)
    assert_same_bits(got, made.layer(x.bfloat16()))


@on(ONE_OF_EACH[1:])
def test_no_kernel_starts_early_on_weights_that_were_just_written(machine, kind, monkeypatch):
    made, other = subject(kind, machine.device), subject(kind, machine.device)
    fences, fence, x = [], stamps.fence, made.inputs(1)
    monkeypatch.setattr(stamps, "fence", lambda static: fences.append(fence(static)))

    def is_fenced(call):
        fences.clear()
        with machine.running():
            other.check(call(x), x)
        return bool(fences)

    with machine.running():
        for _ in range(3):
            made.layer(x)
    swapped = {name: buffer.clone() for name, buffer in other.layer.named_buffers()}
    assert is_fenced(lambda x: torch.func.functional_call(made.layer, swapped, x))
    for name, buffer in made.layer.named_buffers():
        buffer.copy_(swapped[name])
    assert is_fenced(made.layer)
    assert not is_fenced(made.layer)


def test_bad_input_is_named(kind):
    made = subject(kind)
    x = made.inputs(3)
    for bad, error, message in [
        (x.int(), TypeError, "x has dtype int32"),
        (x[:, 1:], ValueError, r"x has shape \[3, 383\]; wanted \[..., 384\]"),
        (x.to("meta"), ValueError, "x is on meta; wanted cpu"),
        (x.tolist(), TypeError, "x is a list"),
    ]:
        with pytest.raises(error, match=message):
            made.layer(bad)
