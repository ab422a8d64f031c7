"""The cost model's rates for a B200, worked out from its data sheet. None of them is a timing."""

from cute_lowbit.gemm.cost import Rates
from cute_lowbit.runtime.hardware import WARPGROUP

_SMS, _HERTZ = 148, 1.9e9
_DRAM_BYTES = 0.9 * 8e12 / _SMS / _HERTZ
"""An SM's share in a clock, at the 90% that a good kernel reaches."""
TOKEN_CLOCKS = 0.5
"""Of an MMA on 128 features, for each token. The sheet's 2.25 PFLOP/s in fp16 are 8000 a clock on each SM."""

# The sheet gives neither of these, so they are assumptions.
L2_BYTES = 45
"""What every SM can have in a clock: 70% of a port of 64 bytes."""
_ROUND_TRIP = 600e-9 * _HERTZ

RATES = Rates(
    start=2 * _ROUND_TRIP,
    token=TOKEN_CLOCKS / 2,
    # Four warps decode 64 features, on four schedulers. MMAs are asynchronous, so no warp waits for one.
    decode=1,
    l2_byte=1 / L2_BYTES,
    dram_byte=1 / _DRAM_BYTES,
    # The epilogue runs beside the MMAs, and takes from them only its share of the schedulers.
    tile=0,
    stored_sum=6 / WARPGROUP,
    sent_sum=4 / L2_BYTES,
    # A piece reads the ticket, then draws one.
    meeting=2 * _ROUND_TRIP,
    moved_sum=4 / L2_BYTES,
    fetch=_ROUND_TRIP,
)
_THROUGHPUTS = ("token", "decode", "l2_byte", "dram_byte", "stored_sum", "moved_sum")


def rates_of(sms: int) -> Rates:
    """So many that work side by side on one tile."""
    return RATES._replace(**{name: getattr(RATES, name) / sms for name in _THROUGHPUTS})
