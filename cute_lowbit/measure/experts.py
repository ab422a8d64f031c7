"""Cases for mixtures of experts, in bf16 with random routing. N is their width, and K the hidden size."""

import functools
from abc import abstractmethod
from typing import Any, NamedTuple

import torch

import cute_lowbit
from cute_lowbit.layers.experts_grouped import Grouped
from cute_lowbit.layers.experts_plan import experts
from cute_lowbit.layers.experts_weights import GATED, mixture_of
from cute_lowbit.layers.linear import PackedLinear
from cute_lowbit.measure import cases, fp4, gptq
from cute_lowbit.measure.cases import MS, PLAIN, Builder, Contender, Op
from cute_lowbit.measure.timing import Call, copies_needed
from cute_lowbit.runtime.devices import device_for
from cute_lowbit.runtime.hardware import ceil_div
from cute_lowbit.runtime.operation import operation
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, buffer

QWEN3_30B, MIXTRAL, GPT_OSS_20B = (768, 2048), (14336, 4096), (2880, 2880)
_COUNTS = {QWEN3_30B: (128, 8), MIXTRAL: (8, 2), GPT_OSS_20B: (32, 4)}
"""The experts of a layer, and of a token."""
_OTHER_COUNTS = (4, 2)
_SYMMETRIC_ZEROS = 0x88888888 - 2**32


class Stacked(NamedTuple):
    """One product of every expert, as [E, N, ...]. A byte of codes has the earlier input in its low half."""

    codes: torch.Tensor
    scales: torch.Tensor
    bias: torch.Tensor | None


class Tokens(NamedTuple):
    x: torch.Tensor
    routings: list[torch.Tensor]
    """int32 ids that take turns, so that a few tokens find their experts cold. The last one is checked."""
    weights: torch.Tensor

    def combined(self, rows: torch.Tensor) -> torch.Tensor:
        """From a row for each route."""
        return (rows.view(*self.weights.shape, -1).float() * self.weights[..., None]).sum(1)


@operation()
def _sorted(choice: Choice, x: Buffer, ids: Buffer, key: str, *tensors: Buffer) -> Plan:
    grouped = Grouped(choice, mixture_of(key), x.dtype, ids, tensors)
    plan = grouped.rows_for(GATED, x, sorts=True)
    return plan + Plan(results=(plan.result, *(grouped.order or (ids, ids, ids))[:3]))


@operation()
def _products(choice: Choice, rows: Buffer, ids: Buffer, tiles: Buffer, key: str, *tensors: Buffer) -> Plan:
    grouped = Grouped(choice, mixture_of(key), rows.dtype, ids, tensors)
    grouped.order = grouped.order and grouped.order._replace(tiles=tiles)
    plan = grouped.product(GATED, rows)
    return plan + grouped.down(plan.result)


class _Planner(NamedTuple):
    """Tells the benchmark what to compile first."""

    layer: Any
    slots: int
    combines: bool

    def plan(self, choice: Choice, m: int, dtype: torch.dtype) -> Plan:
        x, ids = buffer(m, self.layer.hidden_size, dtype=dtype), buffer(m, self.slots, dtype=torch.int32)
        tensors = (each.to("meta") for each in self.layer._tensors)
        plan = experts.plan(choice, x, ids, ids.float(), None, self.layer._key, *tensors)
        return plan if self.combines else Plan(plan.steps[:-1])


class Mixture(cases.Problem):
    """Both products and the activation. The `whole_layer` also sorts, copies and combines."""

    operand_dtype = torch.bfloat16
    tolerance = 1e-2  # Two sets of weights and four results are rounded to bf16, each by 1.7e-3.
    activation = "silu"
    whole_layer = False

    def __init__(self, n: int, k: int, device: str) -> None:
        super().__init__(n, k, device)
        self.count, self.slots = _COUNTS.get((n, k), _OTHER_COUNTS)
        self.gated, self.down = self.random_matrices(2 * n, k), self.random_matrices(k, n)
        self.all_bytes = sum(each.nbytes for each in (*self.gated, *self.down) if each is not None)

    @abstractmethod
    def random_matrices(self, n: int, k: int) -> Stacked: ...

    @abstractmethod
    def dense(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def linear(
        self, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None
    ) -> PackedLinear: ...

    @abstractmethod
    def gate(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor: ...

    def multiplications(self, m: int) -> int:
        return 3 * m * self.slots * self.n * self.k

    def inputs(self, m: int) -> Tokens:
        """Every routing is the same but for the experts' numbers, and no two share an expert."""
        scores, ids = torch.randn(m, self.count, device=self.device).topk(self.slots)
        used, ranks = ids.unique(return_inverse=True)
        self.read_bytes = self.all_bytes // self.count * len(used)
        turns = (
            ceil_div(copies_needed(self.read_bytes), copies_needed(self.all_bytes)) if self.is_timed else 1
        )
        numbers = torch.randperm(self.count, dtype=torch.int32, device=self.device)
        routings = [numbers[ranks + turn * len(used)] for turn in range(min(turns, self.count // len(used)))]
        x = torch.randn(m, self.k, dtype=torch.bfloat16, device=self.device)
        return Tokens(x, routings, scores.softmax(-1))

    def reference(self, inputs: Tokens) -> torch.Tensor:
        def product(matrices: Stacked, expert: int, x: torch.Tensor) -> torch.Tensor:
            sums = x @ self.dense(matrices.codes[expert], matrices.scales[expert]).T
            return sums if matrices.bias is None else sums + matrices.bias[expert]

        ids = inputs.routings[-1]
        rows = torch.empty(*ids.shape, self.k, device=self.device)
        for expert in ids.unique().tolist():
            tokens, slots = (ids == expert).nonzero(as_tuple=True)
            gated = self.gate(*product(self.gated, expert, inputs.x[tokens].float()).chunk(2, dim=1))
            rows[tokens, slots] = product(self.down, expert, gated)
        return inputs.combined(rows)

    def builders(self) -> dict[str, Builder]:
        ours = cases.each_backend(self.forward if self.whole_layer else self.products, cases.DSL_BACKENDS)
        return ours | ({PLAIN: functools.partial(self.products, "auto")} if self.whole_layer else {})

    @functools.cached_property
    def layer(self) -> Any:
        def layers(matrices: Stacked, rows: slice) -> list[PackedLinear]:
            codes, scales, bias = matrices
            biases = [None] * self.count if bias is None else bias[:, rows]
            return list(map(self.linear, codes[:, rows], scales[:, rows], biases))

        gate, up = layers(self.gated, slice(self.n)), layers(self.gated, slice(self.n, None))
        return cute_lowbit.Experts(gate, up, layers(self.down, slice(None)), activation=self.activation)

    def _copies(self, backend: str, combines: bool) -> list[Any]:
        self.layer.backend = backend
        self.packed_weights.append((_Planner(self.layer, self.slots, combines), backend))
        return self.cold_copies(self.layer, self.all_bytes)

    def forward(self, backend: str) -> Contender:
        layers = self._copies(backend, True)

        def calls(inputs: Tokens) -> list[Call]:
            x, routings, weights = inputs
            return [functools.partial(layer, x, ids, weights) for ids in routings for layer in layers]

        return Contender(calls, self.tolerance)

    def products(self, backend: str) -> Contender:
        if device_for(self.down.codes, backend) is None and not self.is_timed:
            return self.forward(backend)  # The reference has no stages.
        layers, places = self._copies(backend, False), list[torch.Tensor | None]()

        def calls(inputs: Tokens) -> list[Call]:
            key, made = layers[0]._key, list[Call]()
            for ids in inputs.routings:
                rows, order, _, tiles = _sorted(backend, inputs.x, ids, key, *layers[0]._tensors)
                places[:] = [None if order is ids else order]
                made += [
                    functools.partial(_products, backend, rows, ids, tiles, key, *each._tensors)
                    for each in layers
                ]
            return made

        def finish(rows: torch.Tensor, inputs: Tokens) -> torch.Tensor:
            return inputs.combined(rows if places[0] is None else rows[places[0]])

        return Contender(calls, self.tolerance, finish)


class Int4(Mixture):
    """Symmetric, with bf16 scales for groups of 128, as llmcompressor's W4A16."""

    def random_matrices(self, n: int, k: int) -> Stacked:
        codes = self.random_integers(0, 256, self.count, n, k // 2, dtype=torch.uint8)
        scales = 0.5 + torch.rand(self.count, n, ceil_div(k, gptq.GROUP_SIZE), device=self.device)
        return Stacked(codes, (scales / (4.6 * k**0.5)).bfloat16(), None)

    def dense(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        values = torch.stack([codes & 15, codes >> 4], -1).flatten(1).float() - 8
        return values * scales.repeat_interleave(gptq.GROUP_SIZE, 1)[:, : values.shape[1]]

    def linear(self, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None) -> PackedLinear:
        qweight = codes.view(torch.int32).T
        qzeros = qweight.new_full((scales.shape[1], len(scales) // 8), _SYMMETRIC_ZEROS)
        config = {"bits": 4, "group_size": gptq.GROUP_SIZE, "sym": True, "checkpoint_format": "gptq_v2"}
        return cute_lowbit.GPTQLinear(qweight, qzeros, scales.T, config=config, bias=bias)

    def gate(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return gate * gate.sigmoid() * up


class Mxfp4(Mixture):
    """As gpt-oss, with its biases and activation."""

    activation = "swiglu_oai"

    def random_matrices(self, n: int, k: int) -> Stacked:
        codes = self.random_integers(0, 256, self.count, n, k // 2, dtype=torch.uint8)
        scales = self.random_integers(118, 123, self.count, n, k // fp4.Mxfp4.block, dtype=torch.uint8)
        return Stacked(codes, scales, torch.randn(self.count, n, dtype=torch.bfloat16, device=self.device))

    def dense(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return fp4.decoded(codes, scales.view(fp4.Mxfp4.scale_dtype))

    def linear(self, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None) -> PackedLinear:
        return cute_lowbit.FP4Linear(codes, scales, bias=bias)

    def gate(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        capped = gate.clamp(max=7)
        return (up.clamp(-7, 7) + 1) * capped * (1.702 * capped).sigmoid()


class Int4Layer(Int4):
    whole_layer = True


class Mxfp4Layer(Mxfp4):
    whole_layer = True


OPS = (
    Op("moe_int4", "Int4 experts' products", Int4, (QWEN3_30B, MIXTRAL), MS),
    Op("moe_int4_layer", "Int4 experts' layer", Int4Layer, (QWEN3_30B, MIXTRAL), MS, variant_of="moe_int4"),
    Op("moe_mxfp4", "MXFP4 experts' products", Mxfp4, (GPT_OSS_20B,), MS),
    Op(
        "moe_mxfp4_layer",
        "MXFP4 experts' layer",
        Mxfp4Layer,
        (GPT_OSS_20B,),
        MS,
        variant_of="moe_mxfp4",
        simulated=True,
    ),
)
