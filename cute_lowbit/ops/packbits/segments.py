"""`segment_packbits`, as FlashInfer has it."""

from typing import Any

import torch

from cute_lowbit.ops.packbits import plans, reference
from cute_lowbit.ops.packbits.rows import apart_from, check_out, elements, is_big
from cute_lowbit.runtime import checks
from cute_lowbit.runtime.devices import check_backend
from cute_lowbit.runtime.operators import nothing, operator

_OFFSETS = (torch.int32, torch.int64)
_INT32_MAX = 2**31 - 1


def segment_packbits(
    x: torch.Tensor,
    indptr: torch.Tensor,
    bitorder: str = "big",
    *,
    out: torch.Tensor | None = None,
    output_indptr: torch.Tensor | None = None,
    backend: str = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Pack each `x[indptr[i]:indptr[i + 1]]` alone, into `y[new_indptr[i]:new_indptr[i + 1]]`.

    Returns `(y, new_indptr)`. Given both as `out` and `output_indptr`, it reads no offset on the host,
    and so checks none: bad ones then give wrong bytes in `out`, and touch nothing else.
    """
    big, backend = is_big(bitorder), check_backend(backend)
    x = elements(x).flatten()
    checks.tensor("indptr", indptr, _OFFSETS, dims=1)
    if not 0 <= indptr.shape[0] - 1 <= plans.MAX_SEGMENTS:
        raise ValueError(f"indptr has {len(indptr)} entries; wanted 1 to {plans.MAX_SEGMENTS + 1}")
    if out is not None:
        check_out(out, x, dims=1)
    if output_indptr is not None:
        checks.tensor("output_indptr", output_indptr, _OFFSETS, dims=1)
        if output_indptr.shape != indptr.shape:
            raise ValueError(
                f"output_indptr has {len(output_indptr)} entries; wanted {len(indptr)}, like indptr"
            )
    if out is None and output_indptr is None:
        return pack_new_segments(x, indptr, big, backend)
    if out is None or output_indptr is None:
        out, output_indptr = _complete(x, indptr, out, output_indptr)
    pack_segments(x, indptr, output_indptr, out, big, backend)
    return out, output_indptr


def _complete(
    x: torch.Tensor, indptr: torch.Tensor, out: torch.Tensor | None, output_indptr: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Make whichever of the two results is missing, and check the other against `indptr`."""
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError("out or output_indptr is None; wanted both while a CUDA graph is captured")
    offsets, size = checked_offsets(indptr, len(x))
    if out is not None and len(out) < size:
        raise ValueError(f"out has {len(out)} bytes; wanted at least {size}")
    if (
        output_indptr is not None
        and (wrong := (output_indptr.to(offsets.device) != offsets).nonzero()).numel()
    ):
        i = int(wrong[0])
        raise ValueError(f"output_indptr[{i}] is {int(output_indptr[i])}; wanted {int(offsets[i])}")
    return (
        x.new_empty(size, dtype=torch.uint8) if out is None else out,
        offsets if output_indptr is None else output_indptr,
    )


def checked_offsets(indptr: torch.Tensor, length: int) -> tuple[torch.Tensor, int]:
    """`new_indptr` and its last entry. Good offsets cost one trip to the host."""
    offsets, falls = reference.output_offsets(indptr), indptr[1:] < indptr[:-1]
    fall_count, first, last, size = torch.stack([falls.sum(), indptr[0], indptr[-1], offsets[-1]]).tolist()
    if fall_count:
        i = int(falls.nonzero()[0])
        before, after = indptr[i : i + 2].tolist()
        raise ValueError(
            f"indptr falls from {before} to {after} at entry {i + 1}; wanted it never to decrease"
        )
    if first < 0 or last > length:
        raise ValueError(f"indptr runs from {first} to {last}; wanted it within 0 to {length}, x's length")
    return offsets.int() if size <= _INT32_MAX else offsets, size


def _new_segments_like(x: torch.Tensor, indptr: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if x.numel() // 8 + indptr.numel() > _INT32_MAX:
        raise ValueError(
            f"x has {x.numel()} elements, so new_indptr's dtype depends on the data and can't be traced; "
            "wanted out and output_indptr"
        )
    size = torch.library.get_ctx().new_dynamic_size()
    return x.new_empty(size, dtype=torch.uint8), indptr.new_empty(indptr.shape, dtype=torch.int32)


@operator(_new_segments_like)
def pack_new_segments(
    x: torch.Tensor, indptr: torch.Tensor, big: bool, backend: str
) -> tuple[torch.Tensor, torch.Tensor]:
    y, output_indptr = _complete(x, indptr, None, None)
    pack_segments(x, indptr, output_indptr, y, big, backend)
    return y, output_indptr


@operator(nothing, mutates=("y",))
def pack_segments(
    x: torch.Tensor,
    indptr: torch.Tensor,
    output_indptr: torch.Tensor,
    y: torch.Tensor,
    big: bool,
    backend: str,
) -> None:
    if y.numel() and len(indptr) > 1:
        offsets = _beside(x, "indptr", indptr), _beside(x, "output_indptr", output_indptr)
        plans.pack_segments(backend, apart_from(y, x), *offsets, big, y)


def _beside(x: torch.Tensor, name: str, offsets: torch.Tensor) -> torch.Tensor:
    """The offsets, contiguous and on x's device."""
    if offsets.device == x.device:
        return offsets.contiguous()
    if not (x.is_cuda and offsets.is_cpu):
        return offsets.to(x.device).contiguous()
    if torch.cuda.is_current_stream_capturing():
        raise ValueError(f"{name} is on the CPU; wanted {x.device} while a CUDA graph is captured")
    # Nothing waits for this copy, so its source must be memory that the caller can't change meanwhile.
    private = torch.empty(offsets.shape, dtype=offsets.dtype, device="cpu", pin_memory=True)
    return private.copy_(offsets).to(x.device, non_blocking=True)
