"""Where the FlashAttention interface matches the original, and where it is deliberately stricter."""

import inspect
from types import SimpleNamespace

import cutlass
import pytest
from cutlass.cute.nvgpu import OperandMajorMode

import descriptors
from descriptors import DescriptorWarning, Layout, Major, make_instr_desc, make_smem_desc_base, mma_sm100_desc

BF16 = (cutlass.BFloat16, cutlass.BFloat16, cutlass.Float32)
SW128 = (3, 4, 3)
MN_MAJOR = Layout(((8, 2), 16), ((1, 512), 8))


def test_enums():
    members = {
        "Major": "K 0 MN 1",
        "ScaleIn": "One 0 Neg 1",
        "Saturate": "False_ 0 True_ 1",
        "CFormat": "F16 0 F32 1 S32 2",
        "F16F32Format": "F16 0 BF16 1 TF32 2",
        "S8Format": "UINT8 0 INT8 1",
        "MXF8F6F4Format": "E4M3 0 E5M2 1 E2M3 3 E3M2 4 E2M1 5",
        "MaxShift": "NoShift 0 MaxShift8 1 MaxShift16 2 MaxShift32 3",
        "LayoutType": "SWIZZLE_NONE 0 SWIZZLE_128B_BASE32B 1 SWIZZLE_128B 2 SWIZZLE_64B 4 SWIZZLE_32B 6",
    }
    for name, expected in members.items():
        assert " ".join(f"{member.name} {member + 0}" for member in getattr(descriptors, name)) == expected


def test_parameter_names():
    parameters = {
        "to_UMMA_format": "cutlass_type",
        "to_C_format": "cutlass_type",
        "make_instr_desc": "a_type b_type c_type M N a_major b_major a_neg b_neg c_sat is_sparse max_shift",
        "mma_op_to_idesc": "op",
        "_layout_type": "swizzle",
        "make_smem_desc_base": "layout swizzle major",
        "make_smem_desc_start_addr": "start_addr",
        "smem_desc_base_from_tensor": "sA major",
    }
    for name, expected in parameters.items():
        assert getattr(descriptors, name) is getattr(mma_sm100_desc, name)
        assert " ".join(inspect.signature(getattr(descriptors, name)).parameters) == expected


def test_types_map_to_members_of_their_own_enum():
    assert descriptors.to_UMMA_format(cutlass.Int8) is descriptors.S8Format.INT8
    assert descriptors.to_UMMA_format(cutlass.TFloat32) is descriptors.F16F32Format.TF32
    assert descriptors.to_UMMA_format(cutlass.Float8E5M2) is descriptors.MXF8F6F4Format.E5M2
    assert descriptors.to_C_format(cutlass.Int32) is descriptors.CFormat.S32


@pytest.mark.parametrize("convert", [descriptors.to_UMMA_format, descriptors.to_C_format])
@pytest.mark.parametrize("value", [1, "f16", cutlass.Float64, cutlass.Float4E2M1FN, cutlass.Float16(1)])
def test_other_types_are_refused(convert, value):
    with pytest.raises(TypeError, match="cutlass_type"):
        convert(value)


def test_types_are_checked_before_the_shape():
    with pytest.raises(TypeError):
        make_instr_desc(cutlass.Float32, *BF16[1:], 32, 7, Major.K, Major.K)


@pytest.mark.parametrize(
    ("arguments", "word", "rule"),
    [
        ((*BF16, 256, 8, 0, 0), 0x10020490, "N"),
        ((*BF16, 128, 64, 2, 0), 0x08100490, "flag"),
        ((*BF16, 128, 72, 0, 0, 0, 0, 0, False, 1), 0x48120490, "max_shift"),
        ((*BF16, 128, 64, 0, 0, 0, 0, 1), 0x08100498, "saturate"),
        ((cutlass.Float16, cutlass.TFloat32, cutlass.Float32, 128, 64, 0, 0), 0x08100810, "operand_type"),
        ((cutlass.Int8, cutlass.Int8, cutlass.Int32, 128, 40, 0, 0), 0x080A04A0, "N"),
    ],
)
def test_a_forbidden_word_is_returned_with_a_warning_at_the_caller(arguments, word, rule):
    with pytest.warns(DescriptorWarning, match=f"rule '{rule}'") as caught:
        assert make_instr_desc(*arguments) == word
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("major", [Major.MN, 1, OperandMajorMode.MN])
def test_mn_major_is_understood_in_any_spelling(major):
    assert make_smem_desc_base(MN_MAJOR, SW128, major) == 0x4000404002000000
    assert make_instr_desc(*BF16, 128, 128, Major.K, major) == 0x08210490


@pytest.mark.parametrize(
    ("layout", "swizzle", "major", "error"),
    [
        (None, (4, 4, 3), 0, KeyError),
        (None, (3, 4, 2), 0, ValueError),
        (None, (1, 5, 2), 0, ValueError),
        (None, SW128, 0, TypeError),
        (MN_MAJOR, SW128, 2, ValueError),
        (Layout(((8, 2), 2), ((8, -64), 1)), SW128, 0, ValueError),
        (Layout(((8, 2), 2), ((8, 1 << 14), 1)), SW128, 0, ValueError),
        (Layout((128, 4), (2, 1)), (1, 4, 3), 0, ValueError),
        (Layout((128, 1), (8, 1)), SW128, 0, ValueError),
        (Layout((8, 4), (1, 8)), SW128, 1, ValueError),
        (Layout(((3, 8), 2), ((8, 64), 1)), SW128, 0, ValueError),
        (Layout((128, 2, 2), (8, 1, 2)), SW128, 0, ValueError),
    ],
)
def test_what_no_word_describes_raises(layout, swizzle, major, error):
    with pytest.raises(error):
        make_smem_desc_base(layout, swizzle, major)


def test_a_layout_must_be_well_formed():
    with pytest.raises(ValueError, match="nested alike"):
        Layout(((8, 2), 2), (8, 1))
    with pytest.raises(ValueError, match="positive"):
        Layout((0, 2), (8, 1))


def test_a_known_start_is_wrapped_but_never_truncated():
    assert descriptors.make_smem_desc_start_addr(SimpleNamespace(toint=lambda: 0x1000400)) == 0x40
    for misaligned in (0x408, SimpleNamespace(toint=lambda: cutlass.Int32(0x408))):
        with pytest.raises(ValueError, match="1024 or 1040"):
            descriptors.make_smem_desc_start_addr(misaligned)
