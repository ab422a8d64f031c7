"""One of vLLM's linear layers: several stored layers side by side, each cut for this rank."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from cute_lowbit.checkpoints.wrappers import Rotated, Rotation
from cute_lowbit.formats.registry import BitLinear
from cute_lowbit.integrations.vllm.fold import Fold
from cute_lowbit.integrations.vllm.served import Receiver, Served
from cute_lowbit.integrations.vllm.source import Shape, Source
from cute_lowbit.layers import sharding
from cute_lowbit.layers.fused import Projected
from cute_lowbit.ops.steps import Gate

_LETTERS = "qkv"
_DEVICE_TELLERS = ("weight", "weight_packed", "qweight")
"""LoRA and latent attention find a layer's device by one of these."""


class Share(NamedTuple):
    """This rank's `run` of `whole` features."""

    whole: int
    run: range

    @classmethod
    def of(cls, whole: int, width: int, rank: int, ranks: int) -> "Share":
        """Where there are fewer runs than ranks, as of key heads, neighbours hold the same one."""
        start = rank * (whole // width) // ranks * width
        return cls(whole, range(start, start + width))

    @property
    def is_whole(self) -> bool:
        return len(self.run) == self.whole


class Split(NamedTuple):
    """How vLLM divides a layer."""

    inputs: Share
    outputs: list[Share]
    """One for each of its shard ids."""
    width: int
    """Of this rank's output. An output head's is padded."""
    gather: Callable[[torch.Tensor], torch.Tensor] | None = None
    """From this rank's inputs to all of them."""


class ServedLinear(Served):
    def __init__(
        self,
        source: Source,
        names: list[str],
        device: torch.device,
        role: str,
        split: Split,
        fold: Fold | None = None,
    ) -> None:
        super().__init__(source, names, device, role)
        self.split, self.fold = split, fold
        self.gate: Gate | None = None
        """Of gate and up, once it has taken that over from their MLP."""
        if fold:
            fold.members.append(self)
        # Where ids outnumber stored layers, the first holds several, as when q, k and v are stored fused.
        extra = len(split.outputs) - len(names)
        if extra < 0:
            raise ValueError(f"vLLM joins {' and '.join(names)} in a way that cute_lowbit does not know")
        ids = [range(extra + 1), *(range(extra + i, extra + i + 1) for i in range(1, len(names)))]
        self._ids = dict(zip(names, ids, strict=True))

    @property
    def width(self) -> int:
        return self.split.width // (2 if self.gate else 1)

    def attach(self, layer: torch.nn.Module) -> None:
        self.add_receivers(layer, self.names, self._loader)
        if not any(hasattr(layer, name) for name in _DEVICE_TELLERS):
            self.add_receiver(layer, "qweight", 0, torch.int32, self._loader("qweight"))

    def _loader(self, part: str) -> Callable[..., None]:
        def load(param: Receiver, loaded_weight: torch.Tensor, shard_id: Any = None) -> None:
            self.deliver(param, self._named(shard_id), part, loaded_weight)

        return load

    def _named(self, shard_id: Any) -> str:
        ids = range(len(self.split.outputs)) if shard_id is None else shard_id
        ids = [ids] if isinstance(ids, int) else [_LETTERS.find(ids)] if isinstance(ids, str) else list(ids)
        for name, held in self._ids.items():
            if list(held) == ids:
                return name
        raise ValueError(f"vLLM delivered shard {shard_id!r}, which is none of {', '.join(self.names)}")

    def shape(self, name: str) -> Shape:
        return Shape(sum(self.split.outputs[i].whole for i in self._ids[name]), self.split.inputs.whole)

    def cut(self, name: str, whole: Any) -> torch.nn.Module:
        inputs, shares = self.split.inputs, [self.split.outputs[i] for i in self._ids[name]]
        is_rotated = self.source.method.rotates and name.endswith("mlp.down_proj")
        rotation = Rotation(inputs.whole, "auto").to(self.device) if is_rotated else None
        if inputs.is_whole:
            runs = sharding.side_by_side([share.whole for share in shares], [share.run for share in shares])
            part = whole if all(share.is_whole for share in shares) else sharding.columns(whole, runs)
            return Rotated(rotation, part) if rotation else part
        if rotation or isinstance(whole, BitLinear):
            # Both look at the whole token. So each rank gathers it, and adds some outputs to vLLM's sum.
            n, width = whole.out_features, len(inputs.run)
            run = sharding.share(n, inputs.run.start // width, inputs.whole // width)
            part = sharding.columns(whole, [run])
            return Placed(Rotated(rotation, part) if rotation else part, run, n, self.split.gather)
        return whole._row_shard(inputs.run, None)

    def assemble(self, pieces: list[Any]) -> torch.nn.Module:
        layers = _joined(pieces)
        module = Projected(layers, self.gate) if self.gate or len(layers) > 1 else layers[0]
        width = sum(len(share.run) for share in self.split.outputs)
        return module if width == self.split.width else Placed(module, range(width), self.split.width)


def _joined(layers: list[Any]) -> list[Any]:
    """Neighbours become one product where they can. Each join repacks, so the longest run is tried first."""
    for count in range(len(layers), 1, -1):
        if (first := sharding.join(layers[:count])) is not None:
            return [first, *_joined(layers[count:])]
    return layers and [layers[0], *_joined(layers[1:])]


class Placed(torch.nn.Module):
    """A layer that gives that run of `width` outputs, with zeros around it."""

    def __init__(self, layer: torch.nn.Module, run: range, width: int, gather: Any = None) -> None:
        super().__init__()
        self.layer, self.padding, self.gather = layer, (run.start, width - run.stop), gather

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return pad(self.layer(self.gather(x) if self.gather else x), self.padding)
