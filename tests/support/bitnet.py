"""Random BitNet problems, and their answers worked out in NumPy without any of our code."""

import numpy as np
import torch


def problem(m, n, k, scales=1, dtype=torch.bfloat16):
    """Activations, weights in -2..1, token scales and weight scales."""
    a = torch.randint(-128, 128, (m, k), dtype=torch.int8)
    w = torch.randint(-2, 2, (n, k), dtype=torch.int8)
    return a, w, (torch.rand(m) * 60 + 1).to(dtype), (torch.rand(scales) + 0.5).to(dtype)


def expected(a, w, s, ws, segments=None, bias=None, dtype=torch.bfloat16):
    a, w = a.cpu().numpy(), w.cpu().numpy()
    s, ws = (scale.cpu().float().numpy().ravel() for scale in (s, ws))
    sums = a.reshape(-1, a.shape[-1]).astype(np.float64) @ w.T.astype(np.float64) + 0.0
    with np.errstate(all="ignore"):
        out = sums.astype(np.float32) / s[:, None] * np.repeat(ws, segments or len(w) // len(ws))
        if bias is not None:
            out += bias.cpu().float().numpy()
    return torch.from_numpy(out).to(dtype).reshape(*a.shape[:-1], len(w))


def quantised(x):
    """The published quantiser, in the type that a layer works in."""
    x = x if x.dtype == torch.bfloat16 else x.float()
    s = 127 / x.abs().amax(-1, keepdim=True).clamp(min=1e-5)
    return (x * s).round().clamp(-128, 127).to(torch.int8), s
