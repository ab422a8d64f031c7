"""The life of one of vLLM's layers: taking delivery of its tensors, running, and being reloaded.

A layout depends on the weights' values. vLLM traces a model once and caches the graph by its configuration,
so no packed tensor may show in the trace. The graph holds an opaque operator and a one-element handle.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch

from cute_lowbit.integrations.vllm import RENAMED_PARTS
from cute_lowbit.integrations.vllm.fold import Fold
from cute_lowbit.integrations.vllm.source import Received, Shape, Source
from cute_lowbit.layers.module import settle
from cute_lowbit.layers.warm_up import warm_up
from cute_lowbit.runtime.operators import operator

_BY_HANDLE: WeakValueDictionary[int, torch.nn.Module] = WeakValueDictionary()


@operator(fake=lambda x, handle, width: x.new_empty((*x.shape[:-1], width)))
def served_linear(x: torch.Tensor, handle: torch.Tensor, width: int) -> torch.Tensor:
    return _BY_HANDLE[handle.data_ptr()](x)


@operator(fake=lambda x, *_: x.new_empty(x.shape))
def served_experts(
    x: torch.Tensor, handle: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    return _BY_HANDLE[handle.data_ptr()](x, ids, weights)


class Receiver(torch.nn.Parameter):
    """Stands in vLLM's layer for a stored tensor, with an element for each delivery that it expects.

    A reload goes on to the next layer once it has seen that many elements copied.
    """

    @property
    def output_dim(self) -> int:
        """Models ask for it to shuffle a tensor, and would skip that in silence if there were none."""
        raise ValueError(
            "vLLM's class for this model rearranges weights while it loads them, which cute_lowbit can't "
            "follow; try --model-impl transformers"
        )

    def tick(self) -> None:
        element = self.data[:1]
        element.copy_(element)


@contextmanager
def usual_defaults() -> Iterator[None]:
    """vLLM loads with the model's dtype as the default, in which our readers' constants would be rounded."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)


class Served(ABC):
    """Stored layers are repacked and cut once their batch's tensors are all here, so few are held twice."""

    def __init__(self, source: Source, names: list[str], device: torch.device, role: str) -> None:
        """`names` are those of the stored layers that make up vLLM's."""
        self.source, self.names, self.device, self.role = source, names, device, role
        self.module: torch.nn.Module | None = None
        self.running: torch.nn.Module | None = None
        """What the operator calls: `module`, or what a `fold` has made of it."""
        self.fold: Fold | None = None
        self._is_new = False
        """Whether `module` has had weights since the last check."""
        self.handle = torch.zeros(1, dtype=torch.int32, device=device)
        self._received: dict[str, Received] = {}
        self._complete: dict[str, Received] = {}
        self._pieces: dict[str, Any] = {}

    @abstractmethod
    def attach(self, layer: torch.nn.Module) -> None:
        """Give it a receiver for each tensor, under the name that vLLM looks for."""

    @abstractmethod
    def shape(self, name: str) -> Shape:
        """Of that stored layer."""

    @abstractmethod
    def cut(self, name: str, whole: Any) -> Any:
        """This rank's share of it."""

    @abstractmethod
    def assemble(self, pieces: list[Any]) -> torch.nn.Module:
        """From those shares, in the order of `names`."""

    def batches(self) -> Iterable[Sequence[str]]:
        """Those repacked together. They are fixed, so that no layout depends on the order of delivery."""
        return ([name] for name in self.names)

    @cached_property
    def _batch_of(self) -> dict[str, Sequence[str]]:
        return {name: batch for batch in self.batches() for name in batch}

    def parts(self, name: str) -> dict[str, torch.dtype]:
        return self.source.parts(name, self.role)

    def stand_ins(self) -> Iterable[Received]:
        """For dummy loading."""
        return self.source.stand_ins({name: self.shape(name) for name in self.names}, self.role, self.device)

    def add_receivers(
        self, layer: torch.nn.Module, names: list[str], loader: Callable[[str], Any], prefix: str = ""
    ) -> None:
        """For the tensors of those stored layers. `loader(part)` gives the function for vLLM to call."""
        parts = [self.parts(name) for name in names]
        for part, dtype in {part: dtype for each in parts for part, dtype in each.items()}.items():
            count = sum(part in each for each in parts)
            self.add_receiver(layer, prefix + RENAMED_PARTS.get(part, part), count, dtype, loader(part))

    def add_receiver(self, layer: torch.nn.Module, name: str, count: int, dtype: Any, loader: Any) -> None:
        receiver = Receiver(torch.empty(count, dtype=dtype, device=self.device), False)
        vars(receiver)["weight_loader"] = loader
        layer.register_parameter(name, receiver)

    def deliver(self, receiver: Receiver, name: str, part: str, tensor: torch.Tensor) -> None:
        receiver.tick()
        if not receiver.is_meta:  # That is a reload's rehearsal.
            with usual_defaults():  # It is copied, since some loaders reuse their buffers.
                self.receive(name, {part: tensor.to(self.device, copy=True)})

    def fill_with_stand_ins(self) -> None:
        for name, tensors in zip(self.names, self.stand_ins(), strict=True):
            self.receive(name, tensors)

    def receive(self, name: str, tensors: Received) -> None:
        received = self._received[name] = self._received.get(name, {}) | tensors
        if not received.keys() >= self.parts(name).keys():
            return
        self._complete[name], batch = self._received.pop(name), self._batch_of[name]
        if not all(each in self._complete for each in reversed(batch)):
            return
        given = {each: self._complete.pop(each) for each in batch}
        wholes = self.source.build(given, self.shape(name), self.role)
        for each, whole in zip(batch, wholes, strict=True):
            try:
                self._pieces[each] = self.cut(each, whole)
            except ValueError as error:
                raise ValueError(f"{each} can't be split as vLLM splits it: {error}") from error
        if len(self._pieces) == len(self.names):
            new = self.assemble([self._pieces.pop(each) for each in self.names]).requires_grad_(False)
            with self.fold.lifted() if self.fold else nullcontext():
                self._hold(new)

    def run(self, module: torch.nn.Module) -> None:
        self.running = _BY_HANDLE[self.handle.data_ptr()] = module

    def _hold(self, new: torch.nn.Module) -> None:
        """A reload goes into the old memory, whose addresses are in vLLM's CUDA graphs."""
        if self.module is None:
            self.module = new
            self.run(new)
        elif _layout(new) == _layout(self.module):
            for held, fresh in zip(_tensors(self.module), _tensors(new), strict=True):
                held.copy_(fresh)
        else:
            raise ValueError(
                f"the new weights of {self.names[0]} pack into another layout than the old; "
                "they may differ in zero points, order or the dtype of scales. Restart the engine on them"
            )
        self._is_new = True

    def check_delivery(self) -> None:
        """vLLM itself does not notice that a quantised layer's tensors are missing."""
        is_partial = self._received or self._complete or self._pieces
        for name in self.names if is_partial or not self._is_new else ():
            if name not in self._pieces and name not in self._complete:
                missing = sorted(self.parts(name).keys() - self._received.get(name, {}).keys())
                raise ValueError(
                    f"vLLM did not deliver {name}.{missing[0]}. cute_lowbit needs all of a layer's tensors "
                    "as the checkpoint stores them, so it can't take a load format that is already sharded"
                )
        self._is_new = False


class Roster:
    """A model's served layers."""

    def __init__(self, dtype: torch.dtype, is_dummy: bool) -> None:
        self.dtype, self.is_dummy = dtype, is_dummy
        self._unprepared: list[Served] = []

    def enrol(self, served: Served, layer: torch.nn.Module) -> None:
        served.attach(layer)
        self._unprepared.append(served)

    def finish(self, served: Served) -> None:
        """The first call prepares every layer, so that all their kernels compile side by side."""
        pending, self._unprepared = self._unprepared, []
        with usual_defaults():
            for each in pending if self.is_dummy else ():
                each.fill_with_stand_ins()
            modules = [each.running for each in pending if each.running is not None]
            warm_up(torch.nn.ModuleList(modules), self.dtype)
        served.check_delivery()
        settle(served.handle)


def _tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*module.buffers(), *module.parameters()]


def _layout(module: torch.nn.Module) -> list[Any]:
    kinds = [(type(each), getattr(each, "_key", None)) for each in module.modules()]
    return [*kinds, *((each.shape, each.dtype) for each in _tensors(module))]
