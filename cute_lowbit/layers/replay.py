"""Repeating a layer's eager call without its checks and choices, which take longer than the kernels.

The second call with inputs of one kind is watched. If all that it did was allocate tensors and launch
DSL kernels, later calls with such inputs do just that.
"""

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch._C._dynamo import guards
from torch.compiler import is_dynamo_compiling

from cute_lowbit import sim
from cute_lowbit.ops.registry import needs_dispatcher
from cute_lowbit.runtime import launch, settings, stamps

Method = TypeVar("Method", bound=Callable[..., torch.Tensor])

_ALLOCATORS = {torch.empty, torch.empty_like, torch.Tensor.new_empty}
_VIEWS = {"contiguous", "view", "reshape", "flatten", "to", "__getitem__"}
_MOST_SIZES, _MOST_PER_SIZE = 256, 4


class Replay(NamedTuple):
    accepts: Callable[..., bool]
    """PyTorch's own test, in one call, of type, dtype, device, shape, strides and active modes."""
    locate: Callable[[], object]
    location: object
    """The CUDA device that was current, or the simulation."""
    repeat: Callable[[tuple, dict], torch.Tensor] | None
    """From the inputs and the layer's buffers to the result, if the call can be repeated."""


class Replays(dict[tuple, list[Replay]]):
    def __reduce__(self) -> tuple:
        """A copy of a layer starts with none."""
        return Replays, ()


def replayed(method: Method) -> Method:
    """For a layer's method from tensors to a new tensor. The layer has `_replays`, new with its buffers."""

    @functools.wraps(method)
    def call(layer: Any, *inputs: Any, **named: Any) -> torch.Tensor:
        if is_dynamo_compiling() or named or not inputs or type(x := inputs[0]) is not torch.Tensor:
            return method(layer, *inputs, **named)
        key = (method, x.numel(), len(inputs), layer.backend, settings.dependent_launch, settings.tcgen05)
        known, buffers = layer._replays.get(key), layer._buffers
        for accepts, locate, location, repeat in known or ():
            if accepts(*inputs, buffers["_weights"]) and locate() == location:
                return repeat(inputs, buffers) if repeat and not x.data_ptr() % 16 else method(layer, *inputs)
        if known is None:
            if len(layer._replays) >= _MOST_SIZES:
                layer._replays.clear()
            layer._replays[key] = []
        elif len(known) < _MOST_PER_SIZE and _worth_watching(inputs):
            return _watch(method, layer, inputs, known)
        return method(layer, *inputs)

    return cast(Method, call)


def _worth_watching(inputs: tuple) -> bool:
    are_plain = all(type(each) is torch.Tensor and not each.requires_grad for each in inputs)
    if not are_plain or needs_dispatcher(inputs):
        return False
    x = inputs[0]
    # A graph may have to make do with a stand-in for a kernel that is still unchecked.
    on_gpu = x.is_cuda and x.get_device() == torch.cuda.current_device()
    runs_kernels = not torch.cuda.is_current_stream_capturing() if on_gpu else x.is_cpu and sim.active()
    return bool(runs_kernels) and x.data_ptr() % 16 == 0


class _Watcher(torch.overrides.TorchFunctionMode):
    """Collects allocations, and notices any other work than looking at a tensor or viewing it."""

    def __init__(self) -> None:
        super().__init__()
        self.allocated: list[torch.Tensor] = []
        self.saw_other_work = False

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = getattr(function, "__name__", "")
        if function in _ALLOCATORS:
            self.allocated.append(result)
        elif name in _VIEWS:
            self.saw_other_work |= result.data_ptr() != args[0].data_ptr()
        else:
            self.saw_other_work |= isinstance(result, torch.Tensor) or name == "__setitem__"
        return result


def _watch(method: Callable[..., torch.Tensor], layer: Any, inputs: tuple, known: list[Replay]) -> Any:
    with launch.logging() as log, _Watcher() as watcher:
        result = method(layer, *inputs)
    tensors = (*inputs, layer._buffers["_weights"])
    accepts = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    locate = torch._C._cuda_getDevice if result.is_cuda else sim.active
    repeat = (
        None if watcher.saw_other_work else _repeater(log, inputs, layer._buffers, watcher.allocated, result)
    )
    known.append(Replay(accepts, locate, locate(), repeat))
    return result


def _repeater(
    log: list[launch.Logged],
    inputs: tuple,
    buffers: dict,
    allocated: list[torch.Tensor],
    result: torch.Tensor,
) -> Callable[[tuple, dict], torch.Tensor] | None:
    """None unless the last launch wrote the result, and each tensor of a launch has exactly one source."""
    used = [[0 if each is None else each.data_ptr() for each in logged.tensors] for logged in log]
    outputs = [each for each in allocated if each.data_ptr() == result.data_ptr()]
    is_whole = [each.nbytes for each in outputs] == [result.nbytes] and result.is_contiguous()
    if not (is_whole and used and result.data_ptr() in used[-1]):
        return None
    wanted = {address for addresses in used for address in addresses if address}
    names = [name for name, held in buffers.items() if held is not None and held.data_ptr() in wanted]
    made = [*(each for each in allocated if each is not outputs[0]), result]
    sources = [0, *(each.data_ptr() for each in (*inputs, *map(buffers.__getitem__, names), *made))]
    if any(sources.count(address) != 1 for address in wanted):
        return None

    allocators, address, stream = [*map(_allocator, made)], log[0].address, log[0].stream
    launches = [
        (logged.entry, itemgetter(*map(sources.index, addresses)), logged.scalars)
        for logged, addresses in zip(log, used, strict=True)
    ]

    def repeat(inputs: tuple, buffers: dict) -> torch.Tensor:
        tensors = [*inputs, *map(buffers.__getitem__, names)]
        stamps.fence_if_written(*tensors[len(inputs) :])
        for allocate in allocators:
            tensors.append(allocate())
        addresses = [0, *map(address, tensors)]
        for entry, pick, scalars in launches:
            entry(*pick(addresses), *scalars, stream())
        return tensors[-1]

    return repeat


def _allocator(like: torch.Tensor) -> Callable[[], torch.Tensor]:
    layout = (tuple(like.shape), like.stride())
    if like.is_cuda and not torch.are_deterministic_algorithms_enabled():
        # As Inductor's code does: it takes less than half the time.
        return functools.partial(guards._empty_strided_cuda, *layout, like.dtype)  # type: ignore[attr-defined]
    return functools.partial(torch.empty_strided, *layout, dtype=like.dtype, device=like.device)
