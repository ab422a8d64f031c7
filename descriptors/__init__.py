"""Build, check and explain the descriptors of NVIDIA's tensor cores, on any CPU."""

from .errors import DescriptorError, DescriptorWarning
from .instr import InstrDescriptor
from .kinds import supports, targets_for
from .layout import Layout
from .mma_sm100_desc import (
    CFormat,
    F16F32Format,
    LayoutType,
    Major,
    MaxShift,
    MXF8F6F4Format,
    S8Format,
    Saturate,
    ScaleIn,
    make_instr_desc,
    make_smem_desc_base,
    make_smem_desc_start_addr,
    mma_op_to_idesc,
    smem_desc_base_from_tensor,
    to_C_format,
    to_UMMA_format,
)
from .mma_sm100_desc import _layout_type as _layout_type
from .smem import SmemDescriptor
from .tile import Tile

__all__ = [
    "CFormat",
    "DescriptorError",
    "DescriptorWarning",
    "F16F32Format",
    "InstrDescriptor",
    "Layout",
    "LayoutType",
    "MXF8F6F4Format",
    "Major",
    "MaxShift",
    "S8Format",
    "Saturate",
    "ScaleIn",
    "SmemDescriptor",
    "Tile",
    "make_instr_desc",
    "make_smem_desc_base",
    "make_smem_desc_start_addr",
    "mma_op_to_idesc",
    "smem_desc_base_from_tensor",
    "supports",
    "targets_for",
    "to_C_format",
    "to_UMMA_format",
]
