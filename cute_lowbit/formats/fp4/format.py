"""NVFP4 and MXFP4 weights as a `Format`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cute_lowbit.formats import small_floats
from cute_lowbit.formats.fp4 import activations, layout, numbers
from cute_lowbit.formats.fp4.layout import Layout
from cute_lowbit.formats.fp4.numbers import MXFP4_BLOCK, NVFP4_BLOCK, SCALE_DTYPES
from cute_lowbit.gemm import select
from cute_lowbit.gemm.arguments import Matrix, Operands
from cute_lowbit.gemm.plan import product
from cute_lowbit.gemm.spec import BLOCK_SCALED, STREAMED_TOKENS, UNIT_ROWS, Encoding
from cute_lowbit.layers import cpu
from cute_lowbit.layers.format import PackedWeights, Stacked, Tensors, joined_biases, kernel_vector, pick
from cute_lowbit.runtime import checks
from cute_lowbit.runtime.plan import Buffer, Choice, Plan, buffer

BLOCKS = {"nvfp4": NVFP4_BLOCK, "mxfp4": MXFP4_BLOCK}
MODES = ("exact", "fp4", "auto")
# Beyond these, FP4 tensor cores take over. By the data sheets, 16-bit MMAs set the pace from about 80 tokens
# on a B200 and 40 on an RTX 5090. "fp4" pays for a quantiser either way, and "auto" should gain clearly.
_MOST_DECODED_TOKENS = {"fp4": STREAMED_TOKENS, "auto": 128}
_SIGNS = 0x88
# The bytes of scales from 1/4 to 2.
_ORDINARY_SCALES = {NVFP4_BLOCK: (0x28, 0x41), MXFP4_BLOCK: (125, 129)}


@dataclass(frozen=True)
class Fp4(small_floats.SmallFloats):
    """`output_scales` is the global scale, and `w4a4_scales` its product with the input scale.

    The fastest decoder can't make a scale of zero. So such a block keeps only its signs in `weights`, and
    `export` finds its codes in `muted_codes`.
    """

    layout: Layout
    activations: str
    global_shape: tuple[int, ...] | None
    input_shape: tuple[int, ...] | None

    OPERANDS = ("weights", "output_scales", "input_scale", "w4a4_scales", "bias")
    SAMPLES = tuple(BLOCKS)
    ACTIVATIONS = (torch.bfloat16, torch.float16)

    @classmethod
    def pack(
        cls,
        codes: torch.Tensor,
        scales: torch.Tensor,
        global_scale: torch.Tensor | None = None,
        input_scale: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        activations: str = "exact",
    ) -> PackedWeights:
        n, k, block = _check_shapes(codes, scales, global_scale, input_scale, bias)
        _check_values(scales, block, global_scale, input_scale, activations)
        scales = scales.detach().view(torch.uint8)
        chosen = Layout(block, block == MXFP4_BLOCK and bool(scales.max() > layout.MOST_PLAIN_EXPONENT))
        codes, muted = _mute(codes, scales, block)
        weights = layout.pack(codes, scales, chosen)
        rows = len(weights) * UNIT_ROWS
        by_output = None if global_scale is None else small_floats.kernel_scales(global_scale, rows)
        by_input = None if input_scale is None else small_floats.kernel_scales(input_scale.float(), 1)
        both = None
        if activations != "exact" and by_input is not None:
            both = by_input * (1 if by_output is None else by_output.float())
        tensors = {"weights": weights, "output_scales": by_output, "input_scale": by_input}
        tensors |= {"w4a4_scales": both, "bias": kernel_vector(bias, rows), **muted}
        global_shape, input_shape = (
            None if t is None else tuple(t.shape) for t in (global_scale, input_scale)
        )
        return PackedWeights(cls(n, k, chosen, activations, global_shape, input_shape), tensors)

    @classmethod
    def sample(cls, name: str, n: int, k: int, device: Any) -> PackedWeights:
        return cls.pack(*numbers.quantise(torch.randn(n, k, device=device) / k**0.5, BLOCKS[name]))

    def export(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        block = self.layout.block
        codes, scales = (t[: self.n].clone() for t in layout.unpack(tensors["weights"], self.k, self.layout))
        codes.view(-1, block // 2)[tensors["muted_blocks"]] = tensors["muted_codes"]
        given = {"codes": codes, "scales": scales.view(SCALE_DTYPES[block])}
        if self.global_shape is not None:
            given["global_scale"] = self.exported_scales(tensors, self.global_shape)
        if self.input_shape is not None:
            given["input_scale"] = tensors["input_scale"].reshape(self.input_shape).clone()
        return given | self.exported_bias(tensors)

    def keywords(self) -> dict[str, Any]:
        return {"activations": self.activations}

    def decoded(self, weights: torch.Tensor) -> torch.Tensor:
        codes, scales = layout.unpack(weights, self.k, self.layout)
        blocks = numbers.code_values(codes).unflatten(1, (-1, self.layout.block))
        return blocks.mul_(numbers.scale_values(scales, self.layout.block)[..., None]).flatten(1)

    def encoding(self, operand: torch.dtype, sm: int) -> Encoding:
        return layout.encoding(
            self.layout, operand, sm >= 100, self.global_shape is not None or self._scales_inputs
        )

    def cpu_decoder(self) -> cpu.Decoder:
        return layout.cpu_decoder(self.layout)

    def random_units(self, n: int, k: int, generator: torch.Generator) -> tuple[torch.Tensor, None]:
        block = self.layout.block
        codes = torch.randint(256, (n, k // 2), generator=generator, dtype=torch.uint8)
        scales = torch.randint(
            *_ORDINARY_SCALES[block], (n, k // block), generator=generator, dtype=torch.uint8
        )
        return layout.pack(codes, scales, self.layout), None

    @property
    def _scales_inputs(self) -> bool:
        return self.activations == "fp4" and self.input_shape is not None

    def matrix(self, choice: Choice, dtype: torch.dtype, tensors: Tensors, m: int = 1) -> Matrix | None:
        matrix = None if self.activations == "fp4" else super().matrix(choice, dtype, tensors)
        return None if matrix and self._takes_fp4_cores(choice, buffer(m, self.k, dtype=dtype)) else matrix

    def plan(self, choice: Choice, x: Buffer, dtype: torch.dtype, tensors: Tensors) -> Plan:
        is_native = self._takes_fp4_cores(choice, x)
        if not is_native and self.activations != "fp4":
            return self.product(choice, x, tensors)
        if self.input_shape is not None:
            tensors = {**tensors, "output_scales": tensors["w4a4_scales"]}
        if is_native:
            return self.product(choice, x, tensors)
        plan = activations.plan(choice, x, tensors.get("input_scale"))
        return plan + self.product(choice, plan.result, tensors, after_pre_pass=True)

    def on_kernels(self, choice: Choice, encoding: Encoding, operands: Operands, tensors: Tensors) -> Plan:
        if not self._takes_fp4_cores(choice, operands.x):
            return super().on_kernels(choice, encoding, operands, tensors)
        plain = encoding._replace(scales_features=operands.scales is not None)
        operands = operands._replace(table=tensors.get("input_scale"))
        return product(
            choice, layout.block_scaled(self.layout, plain), operands, self._random_units_and_scale
        )

    def _random_units_and_scale(self, n: int, k: int, generator: torch.Generator) -> tuple[torch.Tensor, Any]:
        return self.random_units(n, k, generator)[0], torch.ones(1)

    def _takes_fp4_cores(self, choice: Choice, x: Buffer) -> bool:
        device, lacks_scale = (
            choice.for_kernels,
            self.layout.block == NVFP4_BLOCK and self.input_shape is None,
        )
        if device is None or self.activations == "exact" or lacks_scale:
            return False
        backend = choice.backend if choice.tile is None else select.mainloop_of(choice.tile).name
        if backend != "auto":
            return backend == BLOCK_SCALED
        encoding = layout.block_scaled(self.layout, self.encoding(x.dtype, sm=100))
        able = any(
            each.name == BLOCK_SCALED and not each.why_not(device, encoding) for each in select.MAINLOOPS
        )
        return able and x.shape[:-1].numel() > _MOST_DECODED_TOKENS[self.activations]

    def columns(self, tensors: Tensors, runs: Sequence[range]) -> PackedWeights:
        whole = self.export(tensors)
        cut = {name: pick(whole.get(name), runs) for name in ("codes", "scales", "bias")}
        if "global_scale" in whole:
            cut["global_scale"] = small_floats.cut_scales(whole["global_scale"], runs)
        return self.pack(**whole | cut, activations=self.activations)

    def rows(self, tensors: Tensors, inputs: range, with_bias: bool) -> PackedWeights:
        start, stop, block = inputs.start, inputs.stop, self.layout.block
        if start % block or stop % block:
            raise ValueError(f"inputs {start} to {stop} cut a block of {block}, which shares a scale, in two")
        whole = self.export(tensors)
        cut: dict[str, Any] = {
            "codes": whole["codes"][:, start // 2 : stop // 2],
            "scales": whole["scales"][:, start // block : stop // block],
            "bias": whole.get("bias") if with_bias else None,
        }
        return self.pack(**whole | cut, activations=self.activations)

    @classmethod
    def join(cls, parts: Sequence[PackedWeights]) -> PackedWeights | None:
        """Layers that would round their input differently stay apart."""
        first, widths = parts[0].format, [each.n for each, _ in parts]
        input_scales = {None if (s := held["input_scale"]) is None else s.item() for _, held in parts}
        if len({(each.layout.block, each.activations) for each, _ in parts}) > 1 or (
            len(input_scales) > 1 and first.activations != "exact"
        ):
            return None
        states = [each.export(held) for each, held in parts]
        codes, scales = (torch.cat([state[name] for state in states]) for name in ("codes", "scales"))
        global_scale, one = None, codes.new_ones(1)
        if any("global_scale" in state for state in states):
            global_scale = small_floats.joined_scales([s.get("global_scale", one) for s in states], widths)
        input_scale = states[0].get("input_scale") if len(input_scales) == 1 else None
        bias = joined_biases([state.get("bias") for state in states], widths)
        return cls.pack(codes, scales, global_scale, input_scale, bias, first.activations)

    @classmethod
    def stack(cls, parts: Sequence[PackedWeights]) -> Stacked | None:
        """Grouped products leave activations as they are, which "auto" allows and "fp4" does not."""
        first = parts[0].format
        if any(each.layout.block != first.layout.block or each.activations == "fp4" for each, _ in parts):
            return None
        tensors = small_floats.stacked_operands(parts)
        n, chosen = len(tensors["weights"]) * UNIT_ROWS, max(each.layout for each, _ in parts)
        whole = cls(n, first.k, chosen, "exact", None if tensors["output_scales"] is None else (n,), None)
        return Stacked(PackedWeights(whole, tensors), parts)


def _check_shapes(codes: Any, scales: Any, global_scale: Any, input_scale: Any, bias: Any) -> tuple[int, ...]:
    """N, K and the block."""
    small_floats.check_matrix("codes", codes, (torch.uint8,))
    checks.tensor("scales", scales, tuple(SCALE_DTYPES.values()), dims=2)
    (n, k), kind = (len(codes), 2 * codes.shape[1]), "mxfp4" if scales.dtype == torch.uint8 else "nvfp4"
    if k % (block := BLOCKS[kind]):
        raise ValueError(
            f"codes has shape {list(codes.shape)}; wanted [N, K / 2] with K a multiple of {block} for {kind}"
        )
    if scales.shape != (n, k // block):
        raise ValueError(
            f"scales has shape {list(scales.shape)}; wanted {[n, k // block]}, since its dtype means {kind}. "
            "NVFP4 has float8_e4m3fn [N, K / 16], and MXFP4 uint8 [N, K / 32]"
        )
    for name, value, wanted in (
        ("global_scale", global_scale, f"1 or N = {n}"),
        ("input_scale", input_scale, 1),
    ):
        if value is not None:
            checks.tensor(name, value, (*checks.FLOATS, torch.float64))
            if value.numel() != 1 and (wanted == 1 or value.shape not in ((n,), (n, 1))):
                raise ValueError(f"{name} has shape {list(value.shape)}; wanted {wanted} values")
    if bias is not None:
        checks.float_vector("bias", bias, n)
    checks.same_device(
        "codes", codes, scales=scales, global_scale=global_scale, input_scale=input_scale, bias=bias
    )
    return n, k, block


def _check_values(scales: torch.Tensor, block: int, global_scale: Any, input_scale: Any, mode: str) -> None:
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f"activations is {mode!r}; wanted one of {', '.join(MODES)}")
    small_floats.check_scales("scales", numbers.scale_values(scales.detach(), block))
    if global_scale is not None:
        small_floats.check_scales("global_scale", global_scale.float())
    if input_scale is None:
        if mode == "fp4" and block == NVFP4_BLOCK:
            raise ValueError(
                "input_scale is None, and NVFP4 activations need one from calibration; "
                "pass it, or use activations='exact'"
            )
    elif block == MXFP4_BLOCK:
        raise ValueError("input_scale is given, but MXFP4 activations have none; wanted None")
    elif not 0 < input_scale.float().item() < torch.inf:
        raise ValueError(f"input_scale is {input_scale.item()}; wanted a positive, finite number")


def _mute(codes: torch.Tensor, scales: torch.Tensor, block: int) -> tuple[torch.Tensor, dict[str, Any]]:
    """Zeroes the codes whose scale is zero, and sets aside those that this changes."""
    blocks = codes.reshape(-1, block // 2)
    places = ((scales.flatten() == 0) & (block == NVFP4_BLOCK)).nonzero()[:, 0]
    places = places[(blocks[places] | _SIGNS != _SIGNS).any(1)]
    aside = blocks[places]
    if len(places):
        codes = blocks.index_put((places,), aside & _SIGNS).view(codes.shape)
    return codes, {"muted_blocks": places, "muted_codes": aside}
