"""The numbers of NVFP4 and MXFP4, and rounding to them.

A code is E2M1: a sign, then one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6. A byte holds two, the earlier input in its
low half. Scales are handled as their bytes: E4M3 for NVFP4, and an exponent plus 127 for MXFP4.
"""

import torch

NVFP4_BLOCK, MXFP4_BLOCK = 16, 32
SCALE_DTYPES = {NVFP4_BLOCK: torch.float8_e4m3fn, MXFP4_BLOCK: torch.uint8}
LARGEST_CODE, LARGEST_E4M3, LEAST_E4M3 = 6, 448, 2.0**-9
EXPONENT_BITS, FRACTION_BITS = 0x7F800000, 23
"""Of fp32."""
CARRY_FROM_7 = 1 << FRACTION_BITS - 2
"""Added to a float's bits, it raises the exponent if the significand is at least 7 / 4."""
_BAND = 2**22


def code_values(codes: torch.Tensor) -> torch.Tensor:
    """uint8 [N, K / 2] -> fp32 [N, K]. It copies no table to the device, which a CUDA graph would forbid."""
    fields = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).short()
    # At the low end of fp16's exponent, 0.5 falls on a subnormal number just as it does in E2M1.
    return ((fields & 7) << 9 | (fields & 8) << 12).view(torch.float16).float().mul_(2.0**14)


def scale_values(scales: torch.Tensor, block: int) -> torch.Tensor:
    return scales.view(torch.float8_e4m3fn if block == NVFP4_BLOCK else torch.float8_e8m0fnu).float()


def nearest(values: torch.Tensor) -> torch.Tensor:
    """The nearest code's value, for fp32. Ties go to the even code."""
    values = values.clamp(-LARGEST_CODE, LARGEST_CODE)
    spacing = (values.view(torch.int32) & EXPONENT_BITS).view(torch.float32).clamp(min=1) / 2
    return (values / spacing).round() * spacing


def _codes(values: torch.Tensor) -> torch.Tensor:
    """The inverse of `code_values`."""
    bits = (values * 2.0**-14).half().view(torch.int16)
    fields = (bits >> 9 & 7 | bits >> 12 & 8).to(torch.uint8)
    return fields[..., ::2] | fields[..., 1::2] << 4


def exponents(largest: torch.Tensor) -> torch.Tensor:
    """The least MXFP4 scales under which `largest` stays below 7, so that it rounds to a code."""
    return ((largest.view(torch.int32) + CARRY_FROM_7 >> FRACTION_BITS) - 2).clamp(0, 252).to(torch.uint8)


def quantise(
    weight: torch.Tensor, block: int, amax: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Codes, scales and global scale, by ModelOpt's rule for NVFP4 and compressed-tensors' for MXFP4.

    `amax` sets the global scale in place of the weight's own largest magnitude, so that layers can share it.
    """
    if weight.shape[1] % block:
        raise ValueError(f"weight has shape {list(weight.shape)}; wanted K to be a multiple of {block}")
    global_scale, parts = None, []
    if block == NVFP4_BLOCK:
        amax = (torch.stack(weight.aminmax()).abs().max() if amax is None else amax).float().reshape(1)
        least = torch.finfo(torch.float32).tiny / LEAST_E4M3
        global_scale = (amax / (LARGEST_CODE * LARGEST_E4M3)).clamp(min=least).where(amax > 0, 1)
    for band in weight.split(max(1, _BAND // weight.shape[1])):
        blocks = band.float().unflatten(1, (-1, block))
        largest = blocks.abs().amax(-1, keepdim=True)
        if global_scale is None:
            scales = exponents(largest)
            divisors = scale_values(scales, block)
        else:
            wanted = (largest / (LARGEST_CODE * global_scale)).where(largest > 0, 1)
            scales = wanted.clamp(LEAST_E4M3, LARGEST_E4M3).to(torch.float8_e4m3fn).view(torch.uint8)
            divisors = scale_values(scales, block) * global_scale
        parts.append((_codes(nearest(blocks / divisors).flatten(1)), scales[..., 0]))
    codes, scales = map(torch.cat, zip(*parts, strict=True))
    return codes, scales.view(SCALE_DTYPES[block]), global_scale
