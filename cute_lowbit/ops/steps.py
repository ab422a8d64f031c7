"""The small steps around a product. Each can run inside its kernel, or on its own in `rowwise`."""

from typing import NamedTuple

import torch
from torch.nn import functional

from cute_lowbit.runtime.arguments import Float, Pointer

ACTIVATIONS = ("silu", "relu2", "gelu_tanh", "swiglu_oai")


class Gate(NamedTuple):
    """`activation(gate) * up`, worked out in fp32. `alpha` and `limit` are for gpt-oss's "swiglu_oai"."""

    activation: str
    alpha: float = 1.702
    limit: float = 7.0

    def reference(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        wide, factor = gate.float(), up.float()
        match self.activation:
            case "silu":
                wide = functional.silu(wide)
            case "relu2":
                wide = wide.relu().square()
            case "gelu_tanh":
                wide = functional.gelu(wide, approximate="tanh")
            case "swiglu_oai":
                wide = wide.clamp(max=self.limit)
                wide, factor = wide * (self.alpha * wide).sigmoid(), factor.clamp(-self.limit, self.limit) + 1
            case other:
                raise ValueError(f"activation is {other!r}; wanted one of {', '.join(ACTIVATIONS)}")
        return (wide * factor).to(gate.dtype)


class Norm(NamedTuple):
    """An RMS norm whose gains are `weight + offset`, worked out in fp32."""

    weight: torch.Tensor
    eps: float
    offset: float = 0.0

    def reference(self, x: torch.Tensor) -> torch.Tensor:
        gains = self.weight.float() + self.offset
        return functional.rms_norm(x.float(), gains.shape, gains, self.eps).to(x.dtype)


class Transform(NamedTuple):
    """`H(x * scales) * gain` of each 128 values, interleaved, as in `hadamard_blocks`."""

    scales: torch.Tensor
    gain: torch.Tensor


class SourceKind(NamedTuple):
    """What a kernel is compiled for, of a `Source`."""

    dtype: torch.dtype
    normalises: bool
    gathers: bool
    quantiser: torch.dtype | None
    transforms: bool

    @property
    def scratch_bytes(self) -> int:
        """A word for each warp, in each of two reductions."""
        return 256 if self.normalises or self.quantiser else 0


class SourceArguments(NamedTuple):
    gains: Pointer
    x_map: Pointer
    eps: Float
    offset: Float
    scales: Pointer
    gain: Pointer


class Source(NamedTuple):
    """How a token becomes a product's activations: normalised, then gathered, quantised or transformed."""

    norm: Norm | None = None
    x_map: torch.Tensor | None = None
    """The weights meet `x[..., x_map]`, with zero for an entry of -1."""
    quantiser: torch.dtype | None = None
    """For int8 codes: the type that each step of `quantize` is rounded to."""
    transform: Transform | None = None
    """Only for a product that `takes_source`."""

    def __bool__(self) -> bool:
        return any(step is not None for step in self)

    @property
    def static(self) -> tuple[torch.Tensor | None, ...]:
        return (self.norm.weight if self.norm else None, self.x_map, *(self.transform or ()))

    def fits_kernels(self, x: torch.Tensor) -> bool:
        """They move 16 bytes at a time, and take only a map that is a permutation."""
        is_permuted = self.x_map is None or len(self.x_map) == x.shape[-1]
        has_like_gains = self.norm is None or self.norm.weight.dtype == x.dtype
        scales = self.transform.scales if self.transform else None
        has_like_scales = scales is None or (scales.dtype, len(scales)) == (torch.float16, x.shape[-1])
        return x.itemsize == 2 and x.shape[-1] % 8 == 0 and is_permuted and has_like_gains and has_like_scales

    def kind(self, dtype: torch.dtype) -> SourceKind:
        return SourceKind(
            dtype, self.norm is not None, self.x_map is not None, self.quantiser, self.transform is not None
        )

    def arguments(self) -> SourceArguments:
        gains, eps, offset = self.norm or (None, 0, 0)
        return SourceArguments(
            gains, self.x_map, float(eps), float(offset), *(self.transform or (None, None))
        )
