"""One product in each format, and ways to run it on a chosen tile."""

from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from cute_lowbit import BitLinear, pack_int2, simulate
from cute_lowbit.formats.bitnet import layout as bitnet_layout
from cute_lowbit.formats.bitnet.layer import bitnet_matmul
from cute_lowbit.formats.gptq import layout as gptq_layout
from cute_lowbit.formats.qtip import layout as qtip_layout
from cute_lowbit.formats.qtip.trellis import parse_config
from cute_lowbit.gemm import select
from cute_lowbit.gemm.spec import Encoding, GemmSpec
from cute_lowbit.gemm.tcgen05 import mainloop
from cute_lowbit.ops.hadamard_blocks import interleave
from cute_lowbit.runtime.devices import SIMULATED, Device, device_for
from cute_lowbit.runtime.plan import Choice
from tests.support import bitnet, exl3, gptq, qtip
from tests.support.compare import assert_same_bits
from tests.support.subjects import OTHERS, subject
from tests.support.tiles import bare, encoding_of, on_tile

B200_SMS = 148


def _multiply(layer, x, tile):
    return on_tile(layer._packed, x, tile) if tile else layer(x)


def _bitnet(m, n, k, backend, tile=None):
    a, w, s, ws = bitnet.problem(m, n, k, scales=n)
    bias = torch.randn(n)
    layer = BitLinear(pack_int2(w), ws, bias=bias, backend=backend)
    if tile:
        arguments = (a, s, layer._key, torch.bfloat16, *layer._packed.operands.values())
        got = bitnet_matmul.run_as(Choice(device_for(a, "auto"), tile=tile), *arguments)
    else:
        got = layer.matmul(a, s)
    assert_same_bits(got, bitnet.expected(a, w, s, ws, bias=bias))


def _gptq(m, n, k, backend, tile=None):
    made, x = gptq.checkpoint(n, k, bias=True), torch.randn(m, k).half()
    gptq.assert_as_accurate_as_torch(
        _multiply(made.layer(backend), x, tile), x, made.weights(x.dtype), made.bias
    )


def _qtip(m, n, k, backend, tile=None, mode="quantlut_sym"):
    # Hadamard transforms of width 128 allow any whole number of units.
    made = qtip.problem(n, k, qtip.config(mode), rcp=1, tp_rank=k // 128)
    x = torch.randn(m, k).bfloat16()
    gptq.assert_as_accurate_as_torch(
        _multiply(bare(made.layer(backend)), x, tile), x, made.decoded().T.to(x.dtype)
    )


def _exl3(m, n, k, backend, tile=None):
    made, x = exl3.problem(n, k), torch.randn(m, k).half()
    got = _multiply(bare(made.layer(backend)), interleave(x), tile)
    gptq.assert_as_accurate_as_torch(got, x, exl3.decode(made.trellis, exl3.codebook("mul1")).half())


def _registered(kind):
    def check(m, n, k, backend, tile=None):
        made = subject(kind, backend=backend, n=n, k=k)
        x = made.inputs(m)
        made.check(_multiply(made.layer, x, tile), x)

    made = subject(kind)
    return Format(
        kind, "sm_100a", encoding_of(made.layer._packed, Device("sm_100a", B200_SMS), made.dtype), check
    )


def qtip_encoding(mode, bits=2, operand=torch.bfloat16):
    stored = torch.float16 if "lut" in mode else None
    return qtip_layout.encoding(parse_config(qtip.config(mode, bits)), 128, 128, operand, stored, 227 * 1024)


class Format(NamedTuple):
    name: str
    target: str
    encoding: Encoding
    """What its layer uses where K is a multiple of 128."""
    check: Callable[..., None]
    """Multiplies a random M x N x K problem on a backend or a tile, and checks the answer."""

    def __str__(self):
        return self.name

    @property
    def has_ragged_k(self):
        """Whether `check` can stop short of a unit and keep the encoding."""
        return self.name == "gptq"

    def device(self, sm_count=B200_SMS):
        return Device(self.target, sm_count, SIMULATED)

    def tiles(self):
        """One of each width: three that split K, and a persistent one."""
        shapes = [(32, 4), (64, 3), (128, 2), (192, 1)]
        return [self.tile(*shape) for shape in shapes]

    def widest_cluster(self):
        """The tile for the most tokens."""
        offered = select.candidates(self.device(), "tcgen05", GemmSpec(self.encoding, 4096, 4096))
        return max((tile for tile in offered if tile.abreast > 1), key=lambda tile: tile.tokens)

    def tile(self, tokens, split_k=1, abreast=1, k=4096):
        return mainloop.fitted(self.device(), GemmSpec(self.encoding, 4096, k), tokens, split_k, abreast)


BITNET = Format("bitnet", "sm_100a", bitnet_layout.encoding(128, fragment_layout=True), _bitnet)
WIDE_BITNET = BITNET._replace(name="bitnet-fp16", target="sm_103a")
GPTQ = Format(
    "gptq", "sm_100a", gptq_layout.encoding(gptq_layout.Layout(zero_points=True), torch.float16), _gptq
)
QTIP = Format("qtip", "sm_103a", qtip_encoding("quantlut_sym"), _qtip)
COMPUTED_QTIP = Format("3inst", "sm_100a", qtip_encoding("3inst"), partial(_qtip, mode="3inst"))
FORMATS = [BITNET, WIDE_BITNET, GPTQ, QTIP, *map(_registered, OTHERS)]
FORMATS = [form._replace(check=_exl3) if form.name == "exl3_3" else form for form in FORMATS]


@contextmanager
def simulating(target, schedule="random", sm_count=B200_SMS):
    with simulate(target, schedule) as run:
        run.sm_count = sm_count
        yield run


def executed(run, opcode):
    return sum(count for name, count in run.instructions.items() if name.startswith(opcode))
