"""One of vLLM's layers of experts. vLLM routes the tokens, runs shared experts and adds up the ranks."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from cute_lowbit.checkpoints import building
from cute_lowbit.formats.fp4.numbers import MXFP4_BLOCK
from cute_lowbit.formats.registry import BitLinear
from cute_lowbit.integrations.vllm.served import Receiver, Served, usual_defaults
from cute_lowbit.integrations.vllm.source import Received, Shape, Source
from cute_lowbit.layers.experts import Experts
from cute_lowbit.layers.sharding import ExpertsShard
from cute_lowbit.runtime.hardware import ceil_div

_SHARD_IDS = ("w1", "w3", "w2")
_GATE, _UP, _DOWN = range(3)


class Mixture(NamedTuple):
    """This rank holds those `experts`, or else its share of the `width` of every one."""

    hidden: int
    width: int
    activation: str
    per_token: int
    experts: range
    rank: int = 0
    ranks: int = 1


class ServedExperts(Served):
    def __init__(self, source: Source, names: list[str], mixture: Mixture, device: torch.device) -> None:
        """`names` are the gate, up and down of one expert after another."""
        super().__init__(source, names, device, "expert")
        self.mixture = mixture
        self._roles = {name: index % 3 for index, name in enumerate(names)}

    def attach(self, layer: torch.nn.Module) -> None:
        self.add_receivers(layer, self.names[_GATE::3] + self.names[_UP::3], self._loader, "w13_")
        self.add_receivers(layer, self.names[_DOWN::3], self._loader, "w2_")

    def _loader(self, part: str) -> Callable[..., bool]:
        experts = self.mixture.experts

        def load(
            param: Receiver,
            loaded_weight: torch.Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            return_success: bool = False,
        ) -> bool:
            if expert_id in experts:
                name = self.names[3 * experts.index(expert_id) + _SHARD_IDS.index(shard_id)]
                self.deliver(param, name, part, loaded_weight)
            return expert_id in experts

        return load

    def shape(self, name: str) -> Shape:
        hidden, width = self.mixture[:2]
        return Shape(hidden, width) if self._roles[name] == _DOWN else Shape(width, hidden)

    def batches(self) -> Iterable[Sequence[str]]:
        if self.mixture.ranks > 1:  # While they wait they are whole, and many times this rank's share.
            return super().batches()
        roles = (self.names[role::3] for role in range(3))
        return (batch for names in roles for batch in building.batches(names, *self.shape(names[0])))

    def cut(self, name: str, whole: Any) -> Any:
        rank, ranks = self.mixture.rank, self.mixture.ranks
        if ranks == 1:
            return whole
        if isinstance(whole, BitLinear):
            raise ValueError("ternary experts look at the whole width; pass --enable-expert-parallel")
        return whole.shard("row" if self._roles[name] == _DOWN else "column", rank, ranks)

    def assemble(self, pieces: list[Any]) -> torch.nn.Module:
        experts = Experts(*(pieces[role::3] for role in range(3)), activation=self.mixture.activation)
        experts._slots = self.mixture.per_token
        return ExpertsShard(experts, self.mixture.experts.start, None)


class ServedStacks(ServedExperts):
    """gpt-oss's. A tensor holds all experts, gate and up take turns, and vLLM delivers it already cut."""

    _PARTS = (("weight", "blocks"), ("weight_scale", "scales"), ("bias", "bias"))

    def __init__(self, source: Source, prefix: str, mixture: Mixture, device: torch.device) -> None:
        names = [f"{prefix}.{e}.{role}_proj" for e in mixture.experts for role in ("gate", "up", "down")]
        step = MXFP4_BLOCK * ceil_div(mixture.width // MXFP4_BLOCK, mixture.ranks)
        width = min(step, mixture.width - step * mixture.rank)
        super().__init__(source, names, mixture._replace(width=width, rank=0, ranks=1), device)

    def parts(self, name: str) -> dict[str, torch.dtype]:
        return {"blocks": torch.uint8, "scales": torch.uint8, "bias": torch.float32}

    def attach(self, layer: torch.nn.Module) -> None:
        for theirs, part in self._PARTS:
            for prefix, roles in (("w13_", (_GATE, _UP)), ("w2_", (_DOWN,))):
                self.add_receiver(
                    layer, prefix + theirs, 1, self.parts("")[part], self._unstacker(part, roles)
                )

    def _unstacker(self, part: str, roles: tuple[int, ...]) -> Callable[..., None]:
        def load(param: Receiver, loaded_weight: torch.Tensor, **unused: Any) -> None:
            param.tick()
            if param.is_meta:
                return
            with usual_defaults():
                stack = loaded_weight.to(self.device, torch.float32 if part == "bias" else None)
                stack = stack.unflatten(2, (-1, MXFP4_BLOCK // 2)) if part == "blocks" else stack
                for turn, role in enumerate(roles):
                    for name, rows in zip(self.names[role::3], stack, strict=True):
                        matrix = rows[turn :: len(roles)].clone(memory_format=torch.contiguous_format)
                        self.receive(name, {part: matrix})

        return load

    def stand_ins(self) -> list[Received]:
        def random(n: int, k: int) -> Received:
            shape, draw = (n, k // MXFP4_BLOCK), partial(torch.randint, dtype=torch.uint8, device=self.device)
            return {
                "blocks": draw(256, (*shape, MXFP4_BLOCK // 2)),
                "scales": draw(118, 121, shape),
                "bias": torch.randn(n, device=self.device) / 100,
            }

        return [random(*self.shape(name)) for name in self.names]
