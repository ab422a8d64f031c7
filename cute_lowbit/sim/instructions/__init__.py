"""The meaning of each instruction. Importing a module registers its decoders."""

from . import (  # noqa: F401
    arithmetic,
    barriers,
    bits,
    bulk_copies,
    conversions,
    copies,
    loads_stores,
    matrices,
    mma,
    moves,
    tcgen05,
    tcgen05_mma,
    warp_wide,
)
