"""A random layer of each format behind one face, for the rules that all of them keep."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch

from cute_lowbit import BitLinear, GPTQLinear, TrellisLinear, pack_int2
from cute_lowbit.formats import registry
from tests.support import bitnet, exl3, gptq, qtip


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
    _, w, _, ws = bitnet.problem(1, n, k)
    arguments = {"packed": pack_int2(w), "ws": ws.float() / 37, "bias": torch.randn(n)}

    def answer(x):
        a, s = bitnet.quantised(x)
        return bitnet.expected(a, w, s, arguments["ws"], bias=arguments["bias"], dtype=x.dtype)

    return Subject(BitLinear(**arguments, backend=backend), answer, torch.bfloat16, 0, arguments)


def _gptq(n, k, backend, act_order=False):
    made = gptq.checkpoint(n, k, bias=True, act_order=act_order)
    arguments = dict(zip(("qweight", "qzeros", "scales", "g_idx"), made.tensors(), strict=True))
    return Subject(made.layer(backend), made.answer, torch.float16, 1e-3, {**arguments, "bias": made.bias})


def _padded_act_order(n, k, backend):
    return _gptq(n - 8, k, backend, act_order=True)


def _qtip(n, k, backend):
    made = qtip.problem(n, k, bias=True)
    arguments = {name: value for name, value in made._asdict().items() if torch.is_tensor(value)}
    return Subject(made.layer(backend), made.expected, torch.float16, 2e-3, arguments)


def _exl3(n, k, backend):
    made = exl3.problem(n, k, bias=True)
    arguments = {name: value for name, value in made._asdict().items() if torch.is_tensor(value)}
    return Subject(made.layer(backend), made.expected, torch.float16, 2e-3, arguments)


def _registered(sample, n, k, backend):
    """For a format whose own tests hold `dequantize` to independent answers."""
    plain = registry.random_layer(sample, n, k)
    arguments = {**plain.state_dict(), "bias": torch.randn(n)}
    layer = plain._holding(plain._FORMAT.pack(**arguments, **plain._format.keywords()), backend)
    dense, bias = layer.dequantize().double(), arguments["bias"].clone()
    return Subject(
        layer, lambda x: x.double() @ dense.T + bias, plain._FORMAT.ACTIVATIONS[0], 2e-2, arguments
    )


MAKERS = {"bitnet": _bitnet, "gptq": _gptq, "act_order": _padded_act_order, "qtip": _qtip}
_WITH_OWN_MAKERS = (BitLinear, GPTQLinear, TrellisLinear)
# Any other registered format is enrolled through its first sample.
OTHERS = [layer._FORMAT.SAMPLES[0] for layer in registry.LAYERS if layer not in _WITH_OWN_MAKERS]
MAKERS |= {sample: partial(_registered, sample) for sample in OTHERS} | {"exl3_3": _exl3}
every_format = pytest.mark.parametrize("kind", MAKERS)
FORMATS = [kind for kind in MAKERS if kind != "act_order"]


def subject(kind, device="cpu", backend="auto", n=96, k=384):
    made = MAKERS[kind](n, k, backend)
    made.layer.to(device)
    return made


FORMATS_AND_DTYPES = [*((kind, None) for kind in FORMATS), ("gptq", torch.bfloat16)]


def layer_and_input(kind_and_dtype, backend, m, n, k):
    made = subject(kind_and_dtype[0], backend=backend, n=n, k=k)
    return made.layer, made.inputs(m).to(kind_and_dtype[1] or made.dtype)
