"""`cute-lowbit tune`: times the plausible tiles of some layers on this GPU, and stores the winners."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from cute_lowbit import checkpoints
from cute_lowbit.formats import registry
from cute_lowbit.gemm import select, tuning
from cute_lowbit.gemm.spec import GemmSpec
from cute_lowbit.layers.format import PackedWeights
from cute_lowbit.measure import tables, tile_choice, timing, worker
from cute_lowbit.measure.tile_choice import TileChoice
from cute_lowbit.runtime import cache, devices, settings, toolchain, workshop
from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.plan import Choice, Launch
from cute_lowbit.runtime.program import Program
from cute_lowbit.runtime.recipe import Recipe

_BUDGET_MS = 10.0
# Of an output's size plus its feature's usual size. A lost or misplaced part of K is well beyond it.
_TOLERANCE = 2**-4
_SIZE_TOKENS = 64
# The graphs of one M each hold their outputs: about this many tensors as wide as the input and the output.
_LIVE_TENSORS = 64


def tune_all(formats: list[str], shapes: list[tuple[int, int]], model: str | None, dtype: str | None) -> int:
    """Layers of those formats and shapes, and a checkpoint's. Gives the number of tiles that failed."""
    place, device = _gpu()
    if toolchain.dsl_version() is None:
        raise RuntimeError("tuning compiles kernels, and the CuTe DSL is not installed")
    if cache.writable_folder() != settings.cache_dir().resolve():
        raise OSError(f"the winners can't be kept in {settings.cache_dir()}; set CUTE_LOWBIT_CACHE")
    with torch.no_grad(), tuning.ignored():
        layers = [
            *_samples(formats, shapes, dtype, place),
            *(_of_model(model, dtype, place) if model else ()),
        ]
        by_spec = {_spec(weights, device, taken): (weights, taken) for weights, taken in layers}
        trials = [Trials(device, spec, *layer) for spec, layer in by_spec.items()]
        try:
            workshop.compile_all((recipe for each in trials for recipe in each.recipes()), device)
        except workshop.CompileError as error:  # Each fails again in its trial.
            print(worker.summarise(error))
        for each in trials:
            each.run()
            tuning.store(device, each.choice.spec, each.choice.winners(each.times))
            print(each.report(), end="\n\n", flush=True)
    print(f"Processes that start from now on use these tiles. To undo that, delete {tuning.folder()}")
    return sum(len(each.faults) for each in trials)


def _gpu() -> tuple[str, Device]:
    if not torch.cuda.is_available():
        raise RuntimeError("tuning needs a CUDA GPU, and PyTorch finds none")
    devices.check_target(device := devices.gpu(torch.cuda.current_device()))
    return "cuda", device


def _samples(
    formats: list[str], shapes: list[tuple[int, int]], dtype: str | None, place: str
) -> Iterator[tuple[PackedWeights, torch.dtype]]:
    for name in formats:
        if name not in registry.samples():
            raise ValueError(f"--formats has {name!r}; wanted some of {' '.join(registry.samples())}")
        for n, k in shapes:
            weights = registry.random_layer(name, n, k, place)._packed
            yield weights, getattr(torch, dtype) if dtype else weights.format.ACTIVATIONS[0]


def _of_model(model: str, dtype: str | None, place: str) -> Iterable[tuple[PackedWeights, torch.dtype]]:
    checkpoints.require_extra()
    from cute_lowbit.checkpoints.checkpoint import Checkpoint
    from cute_lowbit.checkpoints.plans import distinct_weights

    checkpoint = Checkpoint(model, dtype)
    return [(weights, checkpoint.config.dtype) for weights in distinct_weights(checkpoint, place)]


def _spec(weights: PackedWeights, device: Device, dtype: torch.dtype) -> GemmSpec:
    """Of its product at many tokens, where no tile has a decoder of its own."""
    steps = weights.plan(Choice(device), tile_choice.MS[-1], dtype).steps
    product = next(s for s in steps if isinstance(s, Launch) and hasattr(s.arguments, "problem"))
    encoding, problem = product.recipe.arguments[0], product.arguments.problem  # type: ignore[attr-defined]
    return GemmSpec(encoding, problem.n, problem.x_pitch // encoding.operand.itemsize)


class Trials:
    """Of the whole layer, so that each tile meets the kernels that run before it in service."""

    def __init__(self, device: Device, spec: GemmSpec, weights: PackedWeights, dtype: torch.dtype) -> None:
        self.device, self.weights, self.dtype = device, weights, dtype
        self.place = weights.tensors["weights"].device
        room = torch.cuda.mem_get_info(self.place)[0] if self.place.type == "cuda" else torch.inf
        ms = [m for m in tile_choice.MS if _LIVE_TENSORS * m * (spec.n + spec.k) * dtype.itemsize < room]
        self.choice = TileChoice(device, spec, ms or tile_choice.MS[:1])
        self.tiles = {m: self.choice.plausible(m) for m in self.choice.ms if self._takes_a_tile(m)}
        self.times: dict[int, dict[Any, float]] = {}
        self.faults: dict[Any, str] = {}

    def _recipes(self, m: int, tile: Any) -> tuple[Recipe, ...]:
        return self.weights.plan(Choice(self.device, tile=tile), m, self.dtype).recipes

    def _takes_a_tile(self, m: int) -> bool:
        """A single token in activation order doesn't: it has a kernel of its own."""
        plain = select.recipe(self.choice.spec.encoding, self.choice.modelled[m])
        return plain in (each._replace(arguments=each.arguments[:2]) for each in self._recipes(m, None))

    def recipes(self) -> Iterator[Recipe]:
        return (recipe for m, tiles in self.tiles.items() for t in tiles for recipe in self._recipes(m, t))

    def run(self) -> None:
        operands = self.weights.operands.values()
        count = timing.copies_needed(sum(each.nbytes for each in operands))
        copies = [[each.clone() for each in operands] for _ in range(count)]
        usual_size = self._problem(_SIZE_TOKENS)[1].square().mean(dim=0).sqrt()
        for m in tqdm(self.tiles, self._title(), leave=False, unit="M"):
            self.times[m] = self._time(m, copies, usual_size)
            torch.cuda.empty_cache()  # Only this returns the memory of finished graphs.
        for times in self.times.values():  # A tile that failed at one M is trusted at none.
            for tile in times.keys() & self.faults.keys():
                del times[tile]

    def _problem(self, m: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Random tokens, and the PyTorch reference's outputs."""
        x = torch.randn(m, self.weights.format.k, dtype=self.dtype, device=self.place)
        return x, self.weights.multiply(Choice(None, "torch"), x).float()

    def _time(self, m: int, copies: list[list[torch.Tensor]], usual_size: torch.Tensor) -> dict[Any, float]:
        x, wanted = self._problem(m)
        allowed, graphs = _TOLERANCE * (wanted.abs() + usual_size), {}
        for tile in (tile for tile in self.tiles[m] if tile not in self.faults):
            try:
                graph = timing.Graph(self._calls(tile, x, copies))
                if wrong := int((~((graph.result - wanted).abs() <= allowed)).sum()):  # type: ignore[operator]
                    raise worker.WrongOutputError(f"{wrong} of {wanted.numel()} outputs are wrong")
                graphs[tile] = graph
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.faults[tile] = f"{tile} fails at M={m}: {worker.summarise(error)}"
                if tile in self.choice.modelled.values():
                    raise RuntimeError(
                        f"for {self._title()}, the untuned choice {self.faults[tile]}. "
                        "Please report this, with the output of `cute-lowbit check`"
                    ) from error
        return dict(zip(graphs, timing.time_graphs(list(graphs.values()), _BUDGET_MS), strict=True))

    def _calls(self, tile: Any, x: torch.Tensor, copies: Sequence[list[torch.Tensor]]) -> list[timing.Call]:
        """`PackedWeights.multiply` would plan again for each of hundreds of copies."""
        choice, tokens, buffers = Choice(self.device, tile=tile), x.to("meta"), self.weights.buffers()
        plan = self.weights.format.plan(choice, tokens, self.dtype, buffers)
        program = Program(plan, choice, [tokens, *buffers.values()], [x, *copies[0]], set())
        return [partial(program.run, x, *operands) for operands in copies]

    def _title(self) -> str:
        described = self.weights.format
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{type(described).__name__} {described.n}x{described.k} in {dtype}"

    def report(self) -> str:
        rows, gains = [], []
        for m, times in self.times.items():
            old, new = self.choice.modelled[m], self.choice.best(self.times, m)
            gains.append(times[old] / times[new])
            tuned = [_tile_name(new), f"{times[new]:.1f}", f"{gains[-1]:.2f}x"] if new != old else ["-"] * 3
            rows.append([str(m), str(len(times)), _tile_name(old), f"{times[old]:.1f}", *tuned])
        table = tables.markdown(["M", "Tiles", "Old choice", "us", "New choice", "us", "Gain"], rows)
        title = f"{self._title()}: {statistics.geometric_mean(gains):.2f}x over these token counts"
        return "\n\n".join(
            [title, table, *(f"FAILED, and left out: {each}" for each in self.faults.values())]
        )


def _tile_name(tile: Any) -> str:
    return f"{select.mainloop_of(tile).name}({', '.join(map(str, tile))})"
