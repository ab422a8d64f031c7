"""CUDA graphs for a CPU, as strict as the real ones.

A capture computes nothing and can read no value. A replay runs no Python of the captured code: only the
operators that it reached, with the same tensors and the same numbers.
"""

import threading
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from cute_lowbit.generation import graphs
from cute_lowbit.runtime.operation import Operation
from cute_lowbit.runtime.plan import Choice

_thread = threading.local()
_call_operation = Operation.__call__


def _on_meta(value):
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _unwritten(results):
    return tree_map_only(
        torch.Tensor, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype), results
    )


class Graph(TorchDispatchMode):
    made = []  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.nodes = []
        self.made.append(SimpleNamespace(replays=0))
        self.count = self.made[-1]

    def capture_begin(self, pool, capture_error_mode):
        assert capture_error_mode == "thread_local"
        assert not torch.is_inference_mode_enabled()
        _thread.graph = self.__enter__()

    def capture_end(self):
        _thread.graph = None
        self.__exit__(None, None, None)

    def pool(self):
        return (1, 0)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # Assigning one number to a slice is a fill.
        assert operator is not torch.ops.aten.lift_fresh.default or not args[0].dim(), "a copy from the host"
        assert operator is not torch.ops.aten.exponential_.default, "our graphs draw no random numbers"
        if operator.is_view or operator is torch.ops.aten._unsafe_view.default:
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            self.nodes.append((operator, args, kwargs, None))
            return kwargs.get("out", args[0])
        results = _unwritten(operator(*tree_map(_on_meta, args), **tree_map(_on_meta, kwargs)))
        self.nodes.append((operator, args, kwargs, results))
        return results

    def add_operation(self, operation, backend, *given):
        with _disable_current_modes():
            results = _unwritten(operation.plan(Choice(None), *map(_on_meta, given)).results)
        self.nodes.append((_call_operation, (operation, backend, *given), {}, results))
        return results if len(results) > 1 else results[0]

    def replay(self):
        self.count.replays += 1
        for function, args, kwargs, results in self.nodes:
            fresh = function(*args, **kwargs)
            for old, new in zip(tree_leaves(results), tree_leaves(fresh), strict=False):
                if old is not None:
                    old.copy_(new)


def _operation(operation, *arguments):
    graph = getattr(_thread, "graph", None)
    if graph:
        return graph.add_operation(operation, *arguments)
    with _disable_current_modes():
        return _call_operation(operation, *arguments)


class _Waits(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return operator(*args, **kwargs or {})


class Stream:
    def __init__(self, device, priority=0):
        self.device = device

    def record_event(self):
        pass

    wait_event = wait_stream = staticmethod(lambda other: None)


def install(monkeypatch, memory=2**34):
    """Gives a list with an entry for each capture, which counts its `replays`."""
    waits = _Waits()
    replaced = {
        "Stream": Stream,
        "stream": nullcontext,
        "CUDAGraph": Graph,
        "get_device_properties": lambda _: SimpleNamespace(total_memory=memory),
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda mode: waits.__enter__() if mode else waits.__exit__(None, None, None),
    }
    for name, value in replaced.items():
        monkeypatch.setattr(torch.cuda, name, value)
    lane = graphs.Lane(Stream("cpu"))
    monkeypatch.setattr(graphs, "lane_for", lambda _: lane)
    monkeypatch.setattr(Operation, "__call__", _operation)
    monkeypatch.setattr(Graph, "made", [])
    return Graph.made
