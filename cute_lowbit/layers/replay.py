"""Repeating a layer's eager call without its checks and choices, which take longer than the kernels.

The second call with inputs of one kind is watched. If all that it did was allocate tensors and launch
DSL kernels, later calls with such inputs do just that.
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch._C._dynamo import guards
from torch.compiler import is_dynamo_compiling

from cute_lowbit import sim
from cute_lowbit.runtime import launch, settings

Method = TypeVar("Method", bound=Callable[..., torch.Tensor])

_ALLOCATORS = {torch.empty, torch.empty_like, torch.Tensor.new_empty}
_VIEWS = {"contiguous", "view", "reshape", "flatten", "to", "__getitem__"}
_MOST_SHAPES, _MOST_PER_SHAPE = 256, 4


class Replay(NamedTuple):
    accepts: Callable[..., bool]
    """PyTorch's own test, in one call, of type, dtype, device, shape, strides and active modes."""
    locate: Callable[[], object]
    location: object
    """The CUDA device that was current, or the simulation."""
    allocations: Sequence[Callable[[], torch.Tensor]] = ()
    """The result comes last. There are none where the call can't be repeated."""
    launches: Sequence[tuple[launch.Launcher, Callable[[list], tuple], Sequence[int | float]]] = ()
    """Each picks its tensors from [None, the inputs, the buffers, the allocations]."""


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
        key = (method, x.shape, len(inputs), layer.backend, settings.dependent_launch, settings.tcgen05)
        known = layer._replays.get(key)
        for accepts, locate, location, allocations, launches in known or ():
            if accepts(*inputs, layer._buffers["_weights"]) and locate() == location:
                if not allocations or x.data_ptr() % 16:
                    return method(layer, *inputs)
                tensors = [None, *inputs, *layer._buffers.values()]
                for allocate in allocations:
                    tensors.append(allocate())
                for launcher, pick, scalars in launches:
                    launcher(pick(tensors), scalars)
                return tensors[-1]
        if known is None:
            if len(layer._replays) >= _MOST_SHAPES:
                layer._replays.clear()
            layer._replays[key] = []
        elif len(known) < _MOST_PER_SHAPE and _worth_watching(inputs):
            return _watch(method, layer, inputs, known)
        return method(layer, *inputs)

    return cast(Method, call)


def _worth_watching(inputs: tuple) -> bool:
    if any(type(each) is not torch.Tensor or each.requires_grad for each in inputs):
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
    replay = Replay(accepts, locate, locate())

    scratch = [each for each in watcher.allocated if each.data_ptr() != result.data_ptr()]
    outputs = [each for each in watcher.allocated if each.data_ptr() == result.data_ptr()]
    sources = [None, *inputs, *layer._buffers.values(), *scratch, result]
    addresses = [0 if each is None else each.data_ptr() for each in sources]
    used = [[0 if each is None else each.data_ptr() for each in tensors] for _, tensors, _ in log]
    is_whole = [each.nbytes for each in outputs] == [result.nbytes] and result.is_contiguous()
    written_by_us = bool(used) and addresses[-1] in used[-1]
    # Otherwise a launch could pick one tensor where the next call needs another.
    traceable = all(addresses.count(address) == 1 for launched in used for address in launched if address)
    if is_whole and written_by_us and traceable and not watcher.saw_other_work:
        picks = [itemgetter(*map(addresses.index, launched)) for launched in used]
        launches = [
            (launcher, pick, scalars) for (launcher, _, scalars), pick in zip(log, picks, strict=True)
        ]
        replay = replay._replace(allocations=[*map(_allocator, (*scratch, result))], launches=launches)
    known.append(replay)
    return result


def _allocator(like: torch.Tensor) -> Callable[[], torch.Tensor]:
    layout = (tuple(like.shape), like.stride())
    if like.is_cuda and not torch.are_deterministic_algorithms_enabled():
        return functools.partial(guards._empty_strided_cuda, *layout, like.dtype)  # As Inductor's code does.
    return functools.partial(torch.empty_strided, *layout, dtype=like.dtype, device=like.device)
