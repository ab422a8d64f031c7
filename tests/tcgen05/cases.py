"""One product in each format, and ways to run it on a chosen tile."""

from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from cute_lowbit import BitLinear, pack_int2, simulate
from cute_lowbit.formats import bitnet, gptq_units, qtip_units
from cute_lowbit.formats.encoding import Encoding
from cute_lowbit.ops.qtip import parse_config
from cute_lowbit.runtime import tcgen05_tiles
from cute_lowbit.runtime.devices import SIMULATED, Device
from tests.support import grouped, ternary, trellis
from tests.support.compare import assert_same_bits
from tests.support.forced import forcing

B200_SMS = 148


def _ternary(m, n, k, backend):
    a, w, s, ws = ternary.problem(m, n, k, scales=n)
    bias = torch.randn(n)
    got = BitLinear(pack_int2(w), ws, bias=bias, backend=backend).matmul(a, s)
    assert_same_bits(got, ternary.expected(a, w, s, ws, bias=bias))


def _gptq(m, n, k, backend):
    made, x = grouped.checkpoint(n, k, bias=True), torch.randn(m, k).half()
    grouped.assert_as_accurate_as_torch(made.layer(backend)(x), x, made.weights(x.dtype), made.bias)


def _trellis(m, n, k, backend, mode="quantlut_sym"):
    # Hadamard transforms of width 128 allow any whole number of units.
    made = trellis.problem(n, k, trellis.config(mode), rcp=1, tp_rank=k // 128)
    x = torch.randn(m, k).bfloat16()
    grouped.assert_as_accurate_as_torch(made.layer(backend)._product(x), x, made.decoded().T.to(x.dtype))


def trellis_encoding(mode, bits=2, operand=torch.bfloat16):
    stored = torch.float16 if "lut" in mode else None
    return qtip_units.encoding(
        parse_config(trellis.config(mode, bits)), 128, 128, operand, stored, 227 * 1024
    )


class Format(NamedTuple):
    name: str
    target: str
    encoding: Encoding
    """What its layer uses where K is a multiple of 128."""
    check: Callable[[int, int, int, str], None]
    """Multiplies a random M x N x K problem on a backend, and compares that with an independent answer."""

    def __str__(self):
        return self.name

    def device(self, sm_count=B200_SMS):
        return Device(self.target, sm_count, SIMULATED)

    def tiles(self):
        """One of each width: three that split K, and a persistent one."""
        shapes = [(32, 4), (64, 3), (128, 2), (192, 1)]
        return [tcgen05_tiles.fitted(self.device(), self.encoding, *shape) for shape in shapes]


TERNARY = Format("ternary", "sm_100a", bitnet.encoding(128, fragment_layout=True), _ternary)
GPTQ = Format(
    "gptq", "sm_100a", gptq_units.encoding(gptq_units.Layout(zero_points=True), torch.float16), _gptq
)
TRELLIS = Format("trellis", "sm_103a", trellis_encoding("quantlut_sym"), _trellis)
COMPUTED_TRELLIS = Format("3inst", "sm_100a", trellis_encoding("3inst"), partial(_trellis, mode="3inst"))
FORMATS = [TERNARY, GPTQ, TRELLIS]


@contextmanager
def simulating(target, tile, schedule="random", sm_count=B200_SMS):
    """A simulation in which `tcgen05` takes this tile for every shape."""
    with forcing(lambda *_: tile), simulate(target, schedule) as run:
        run.sm_count = sm_count
        yield run


def executed(run, opcode):
    return sum(count for name, count in run.instructions.items() if name.startswith(opcode))
