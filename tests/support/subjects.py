"""A random layer of each format behind one face, for the rules that all of them keep."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from cute_lowbit import BitLinear, pack_int2
from tests.support import grouped, ternary, trellis


class Subject(NamedTuple):
    layer: torch.nn.Module
    answer: Callable
    """From a CPU input to the right output, worked out without our code."""
    dtype: torch.dtype
    tolerance: float
    """On the largest error, over the largest output."""
    arguments: dict
    """The constructor's tensors."""

    def inputs(self, *batch):
        device = next(self.layer.buffers()).device
        return torch.randn(*batch, self.layer.in_features).to(device, self.dtype)

    def check(self, got, x):
        want = self.answer(x.detach().cpu()).double()
        assert (got.shape, got.dtype) == (want.shape, x.dtype)
        assert (got.detach().cpu() - want).abs().max() <= self.tolerance * want.abs().max()


def _bitnet(n, k, backend):
    _, w, _, ws = ternary.problem(1, n, k)
    arguments = {"packed": pack_int2(w), "ws": ws.float() / 37, "bias": torch.randn(n)}

    def answer(x):
        a, s = ternary.quantised(x)
        return ternary.expected(a, w, s, arguments["ws"], bias=arguments["bias"], dtype=x.dtype)

    return Subject(BitLinear(**arguments, backend=backend), answer, torch.bfloat16, 0, arguments)


def _gptq(n, k, backend, act_order=False):
    made = grouped.checkpoint(n, k, bias=True, act_order=act_order)
    arguments = dict(zip(("qweight", "qzeros", "scales", "g_idx"), made.tensors(), strict=True))
    return Subject(made.layer(backend), made.answer, torch.float16, 1e-3, {**arguments, "bias": made.bias})


def _padded_act_order(n, k, backend):
    return _gptq(n - 8, k, backend, act_order=True)


def _qtip(n, k, backend):
    made = trellis.problem(n, k, bias=True)
    arguments = {name: value for name, value in made._asdict().items() if torch.is_tensor(value)}
    return Subject(made.layer(backend), made.expected, torch.float16, 2e-3, arguments)


MAKERS = {"bitnet": _bitnet, "gptq": _gptq, "act_order": _padded_act_order, "qtip": _qtip}
every_format = pytest.mark.parametrize("kind", MAKERS)


def subject(kind, device="cpu", backend="auto", n=96, k=384):
    made = MAKERS[kind](n, k, backend)
    made.layer.to(device)
    return made
