"""Every record that CUTLASS C++ computed, through the strict interface and FlashAttention's."""

import json
import warnings
from pathlib import Path

import cutlass
import pytest

import descriptors
from descriptors import (
    DescriptorError,
    DescriptorWarning,
    InstrDescriptor,
    Layout,
    Major,
    SmemDescriptor,
    Tile,
)

RECORDS = json.loads((Path(__file__).parents[1] / "data" / "descriptors.json").read_text())["records"]
RENAMED = {"M": "m", "N": "n", "d": "acc", "sf": "scale", "a_sf_id": "a_scale_id", "b_sf_id": "b_scale_id"}
DSL_TYPES = {
    "f16": cutlass.Float16,
    "bf16": cutlass.BFloat16,
    "tf32": cutlass.TFloat32,
    "f32": cutlass.Float32,
    "s32": cutlass.Int32,
    "u8": cutlass.Uint8,
    "s8": cutlass.Int8,
    "e4m3": cutlass.Float8E4M3FN,
    "e5m2": cutlass.Float8E5M2,
    "e2m1": cutlass.Float4E2M1FN,
}


def each(*types, where=lambda record: True):
    chosen = {i: r for i, r in enumerate(RECORDS) if r["type"] in types and where(r)}
    assert chosen
    return pytest.mark.parametrize("r", chosen.values(), ids=map(str, chosen))


def arguments(r):
    return {RENAMED.get(k, k): v for k, v in r.items() if k not in ("type", "desc", "checked", "rule", "fa")}


def flash_word(r):
    types = [DSL_TYPES[r[name]] for name in "abd"]
    flags = [r[name] for name in ("a_neg", "b_neg", "saturate", "sparse")]
    majors, shift = [Major[r["a_major"]], Major[r["b_major"]]], [0, 8, 16, 32].index(r["max_shift"])
    return descriptors.make_instr_desc(*types, r["M"], r["N"], *majors, *flags, shift)


def operand(r):
    return Layout(r["shape"], r["stride"]), tuple(r["swizzle"]), Major[r["major"]]


def arch(r):
    return "sm90" if r["type"] == "smem_sm90" else "sm100"


def test_no_type_of_record_is_left_out():
    types = {"instr", "instr_scaled", "instr_illegal", "smem", "smem_sm90", "smem_illegal"}
    assert {r["type"] for r in RECORDS} == types


@each("instr", "instr_scaled")
def test_instruction(r):
    d, word = InstrDescriptor(**arguments(r)), int(r["desc"], 16)
    assert d.encode() == word
    assert InstrDescriptor.decode(word, r["kind"], cta_group=d.cta_group, ws=d.ws, block=d.block) == d
    assert InstrDescriptor.decode(word, r["kind"]).encode() == word


@each("instr_illegal")
def test_illegal_instruction_names_its_rule(r):
    with pytest.raises(DescriptorError, match=r["rule"]) as caught:
        InstrDescriptor(**arguments(r))
    assert caught.value.rule == r["rule"]
    assert caught.value.nearest


@each("instr", where=lambda r: "fa" in r["checked"])
def test_flash_packs_a_legal_instruction_silently(r):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert flash_word(r) == int(r["desc"], 16)


@each("instr_illegal", where=lambda r: "fa" in r)
def test_flash_warns_or_raises_on_an_illegal_instruction(r):
    if r["fa"].startswith("0x"):
        with pytest.warns(DescriptorWarning, match="rule '"):
            assert flash_word(r) == int(r["fa"], 16)
    else:
        with pytest.raises({"TypeError": TypeError, "ValueError": ValueError}[r["fa"]]):
            flash_word(r)


@each("smem", "smem_sm90")
def test_shared_memory(r):
    d = SmemDescriptor.from_layout(*operand(r), start=r["start"], arch=arch(r))
    assert (d.lbo, d.sbo, d.encode()) == (16 * r["lbo"], 16 * r["sbo"], int(r["desc"], 16))
    assert SmemDescriptor.decode(int(r["desc"], 16), arch(r)) == d
    if arch(r) == "sm100":
        base = descriptors.make_smem_desc_base(*operand(r))
        assert base == int(r["base"], 16)
        assert base | descriptors.make_smem_desc_start_addr(r["start"]) == d.encode()


@each("smem", "smem_sm90", where=lambda r: "rows" in r)
def test_tile(r):
    bits, k, start = r["elem_bits"], r["k"], r["start"]
    options = {"atom_order": r["atom_order"], "sparse": k * bits == 512, "arch": arch(r)}
    tile = Tile(bits, r["rows"], k * len(r["k_steps"]), r["major"], r["swizzle"], **options)
    assert tile.descriptor(start).encode() == int(r["desc"], 16)
    assert list(tile.k_steps) == r["k_steps"]
    for j, row, column, address in r["probes"]:
        assert tile.address(row, j * k + column, start) == address
        stepped = SmemDescriptor.decode(int(r["desc"], 16) + r["k_steps"][j], arch(r))
        assert stepped.address(row, column, elem_bits=bits, major=r["major"]) == address


@each("smem_illegal")
@pytest.mark.parametrize("build", [SmemDescriptor.from_layout, descriptors.make_smem_desc_base])
def test_illegal_layout(r, build):
    with pytest.raises(DescriptorError):
        build(*operand(r))
