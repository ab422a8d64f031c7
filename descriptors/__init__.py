"""Build, check and explain the descriptors of NVIDIA's tensor cores, on any CPU."""

from .errors import DescriptorError, DescriptorWarning
from .instr import InstrDescriptor
from .kinds import supports, targets_for
from .layout import Layout
from .smem import SmemDescriptor
from .tile import Tile

__all__ = [
    "DescriptorError",
    "DescriptorWarning",
    "InstrDescriptor",
    "Layout",
    "SmemDescriptor",
    "Tile",
    "supports",
    "targets_for",
]
