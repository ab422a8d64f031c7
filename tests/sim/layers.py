"""A small random layer of each format, with an input for it."""

import torch

from cute_lowbit import BitLinear, pack_int2
from tests.support import grouped, ternary, trellis


def _bitnet(n, k, backend):
    _, w, _, ws = ternary.problem(1, n, k)
    return BitLinear(pack_int2(w), ws, bias=torch.randn(n), backend=backend)


def _gptq(n, k, backend):
    return grouped.random_layer(n, k, backend, bias=True)[0]


def _qtip(n, k, backend):
    return trellis.problem(n, k, bias=True).layer(backend)


FORMATS = {
    "bitnet": (_bitnet, torch.bfloat16),
    "gptq-f16": (_gptq, torch.half),
    "gptq-bf16": (_gptq, torch.bfloat16),
    "qtip": (_qtip, torch.half),
}


def layer_and_input(name, backend, m, n, k):
    make, dtype = FORMATS[name]
    return make(n, k, backend), torch.randn(m, k).to(dtype)
