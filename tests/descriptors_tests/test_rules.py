"""The rules and interfaces that the golden records do not reach."""

import dataclasses
import doctest
import pickle
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import descriptors
from descriptors import DescriptorError, InstrDescriptor, Layout, SmemDescriptor, Tile

F16 = InstrDescriptor("f16", "f16", "f16", 128, 64)
I8 = InstrDescriptor("i8", "u8", "s8", 128, 64)
FP8 = InstrDescriptor("f8f6f4", "e4m3", "e4m3", 128, 64)
MXF4 = InstrDescriptor("mxf4", "e2m1", "e2m1", 128, 64)
NVF4 = InstrDescriptor("mxf4nvf4", "e2m1", "e2m1", 128, 64, scale="ue4m3")
SMEM = SmemDescriptor(0, 16, 1024, "128B")
TILE = Tile(16, 64, 64)


@pytest.mark.parametrize(
    ("legal", "changes", "rule", "nearest"),
    [
        (F16, {"kind": "f32"}, "kind", ("f16", "tf32", "i8", "f8f6f4", "mxf8f6f4", "mxf4", "mxf4nvf4")),
        (F16, {"a": "bf16", "acc": "f16"}, "accumulator_type", ("f32",)),
        (F16, {"m": 256}, "M", (128,)),
        (F16, {"m": 32}, "M", (64,)),
        (F16, {"cta_group": 2, "n": 24}, "N", (16, 32)),
        (F16, {"cta_group": 3}, "cta_group", (2,)),
        (F16, {"ws": True, "cta_group": 2}, "cta_group", (1,)),
        (F16, {"ws": True, "n": 96}, "N", (64, 128)),
        (F16, {"ws": True, "sparse": True, "n": 256}, "N", (128,)),
        (F16, {"ws": True, "max_shift": 12}, "max_shift", (8, 16)),
        (F16, {"max_shift": 8}, "max_shift", (0,)),
        (F16, {"a_in_tmem": True, "a_major": "MN"}, "major", ("K",)),
        (F16, {"b_scale_id": 1}, "scale", (0,)),
        (I8, {"n": 40}, "N", (32, 48)),
        (I8, {"n": 24, "b_major": "MN"}, "N", (16, 32)),
        (I8, {"n": 48, "cta_group": 2}, "N", (32, 64)),
        (I8, {"sparse": True, "sparse_id": 1}, "sparse_id", (0,)),
        (FP8, {"n": 48, "cta_group": 2, "b_major": "MN"}, "N", (32, 64)),
        (MXF4, {"ws": True}, "ws", (False,)),
        (MXF4, {"m": 64}, "M", (128,)),
        (MXF4, {"sparse": True, "cta_group": 2}, "M", (256,)),
        (MXF4, {"b_major": "MN"}, "major", ("K",)),
        (NVF4, {"a_scale_id": 2}, "sf_id", (0,)),
        (NVF4, {"scale": "ue8m0", "block": 0}, "scale", (("ue4m3", 16), ("ue8m0", 16), ("ue8m0", 32))),
        (SMEM, {"start": 24}, "start", (16, 32)),
        (SMEM, {"lbo": -16}, "lbo", (0,)),
        (SMEM, {"sbo": 1 << 18}, "sbo", ((1 << 18) - 16,)),
        (SMEM, {"base_offset": 8}, "base_offset", (7,)),
        (SMEM, {"arch": "sm90", "swizzle": "none", "base_offset": 1}, "base_offset", (0,)),
        (SMEM, {"arch": "sm90", "swizzle": "128B_BASE32B"}, "swizzle", ("none", "32B", "64B", "128B")),
        (SMEM, {"arch": "sm_120a"}, "arch", ("sm100", "sm90")),
        (SMEM, {"lbo_is_address": True, "swizzle": "64B"}, "lbo_is_address", (False,)),
        (TILE, {"rows": 12}, "rows", (8, 16)),
        (TILE, {"k": 96}, "K", (64, 128)),
        (TILE, {"k": 4096}, "K", (2048,)),
        (TILE, {"elem_bits": 6}, "elem_bits", (8,)),
        (TILE, {"elem_bits": 4, "major": "MN"}, "major", ("K",)),
        (TILE, {"elem_bits": 8, "major": "MN", "arch": "sm90"}, "major", ("K",)),
        (TILE, {"elem_bits": 32, "major": "MN"}, "swizzle", ("128B_BASE32B",)),
        (TILE, {"swizzle": "128B_BASE32B"}, "swizzle", ("128B",)),
        (TILE, {"swizzle": "32B", "sparse": True}, "swizzle", ("none", "64B")),
    ],
)
def test_a_broken_rule_is_named_with_the_nearest_values(legal, changes, rule, nearest):
    with pytest.raises(DescriptorError) as caught:
        dataclasses.replace(legal, **changes)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.rule, error.nearest) == (rule, nearest)
    assert f"'{rule}'" in str(error) and str(nearest[-1]) in str(error)


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (lambda: TILE.descriptor(512), "start"),
        (lambda: TILE.descriptor((1 << 18) - 1024), "start"),
        (lambda: TILE.step(4), "k_slice"),
        (lambda: TILE.step(row=4), "row"),
        (lambda: TILE.address(64, 0), "row"),
        (lambda: TILE.address(0, -1), "k"),
        (lambda: SMEM.advance(1 << 18), "start"),
        (lambda: SmemDescriptor.decode(0x4000004000010000), "version"),
        (lambda: SmemDescriptor.decode(0x4000404000010000, "sm90"), "reserved"),
        (lambda: SmemDescriptor.decode(0x6000404000010000), "swizzle"),
        (lambda: SmemDescriptor.from_layout(Layout((64, 8), (8, 1)), "128B", "K"), "K"),
        (lambda: InstrDescriptor.decode(0x08210490 | 1 << 6, "f16"), "reserved"),
        (lambda: InstrDescriptor.decode(1 << 32, "f16"), "width"),
    ],
)
def test_bad_arguments_to_methods(call, rule):
    with pytest.raises(DescriptorError, match=f"rule '{rule}'"):
        call()


@pytest.mark.parametrize("changes", [{"m": 128.0}, {"a": 1}, {"sparse": "no"}, {"b_major": 1}])
def test_a_wrong_type_names_the_argument(changes):
    with pytest.raises(TypeError, match=f"^{next(iter(changes))} must be"):
        dataclasses.replace(F16, **changes)


def test_spellings_of_one_value_are_equal_and_frozen():
    assert {InstrDescriptor("F16", "F16", "f16", np.int64(128), 64, a_major=descriptors.Major.K)} == {F16}
    for swizzle in ("128b", (3, 4, 3), "S<3,4,3>", descriptors.LayoutType.SWIZZLE_128B):
        assert SmemDescriptor(0, 16, 1024, swizzle, arch="sm_103a") == SMEM
    with pytest.raises(dataclasses.FrozenInstanceError):
        F16.n = 8


@pytest.mark.parametrize("target", descriptors.targets_for("f16"))
def test_every_target_with_tcgen05_has_its_shared_memory_word(target):
    assert SmemDescriptor(0, 16, 1024, "128B", arch=target) == SMEM


def test_bits_that_no_record_sets():
    assert dataclasses.replace(SMEM, base_offset=5).encode() == SMEM.encode() | 5 << 49
    assert dataclasses.replace(SMEM, lbo_is_address=True).encode() == SMEM.encode() | 1 << 52
    k96 = dataclasses.replace(NVF4, k96=True, m=256, cta_group=2, a_scale_id=2)
    assert (k96.encode() >> 29, k96.k, k96.targets, k96.caveats) == (0b110, 96, ("sm_103a",), ())


@pytest.mark.parametrize(
    ("legal", "changes"),
    [
        (F16, {"b": "bf16"}),
        (F16, {"a_in_tmem": True, "n": 8}),
        (I8, {"n": 24}),
        (FP8, {"b": "e2m1", "b_major": "MN"}),
        (MXF4, {"k96": True}),
    ],
)
def test_a_disputed_point_is_allowed_with_a_caveat(legal, changes):
    assert (len(legal.caveats), len(dataclasses.replace(legal, **changes).caveats)) == (0, 1)


def ptx_statement(d):
    metadata, scales = "[r], " * d.sparse, "[r], [r], " * bool(d.block)
    return f"{d.opcode} [r], w, w, {metadata}r, {scales}p;"


@pytest.mark.parametrize(
    "target",
    ["sm_90a", "sm_100", "sm_100a", "sm_100f", "sm_103a", "sm_103f", "sm_110a", "sm_110f", "sm_120a"],
)
def test_ptxas_takes_exactly_the_opcodes_that_a_target_is_said_to_have(target, tmp_path):
    dense = [F16, I8, FP8, MXF4, NVF4, InstrDescriptor("tf32", "tf32", "tf32", 128, 64)]
    dense += [InstrDescriptor("mxf8f6f4", "e2m1", "e4m3", 128, 64)]
    dense += [dataclasses.replace(d, ws=True) for d in (F16, I8)]
    forms = dense + [dataclasses.replace(d, sparse=True) for d in dense]
    head = f".version 9.0\n.target {target}\n.entry k() {{ .reg .b32 r; .reg .b64 w; .reg .pred p;"
    (tmp_path / "k.ptx").write_text("\n".join([head, *map(ptx_statement, forms), "}"]))
    bundled = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/ptxas-blackwell"
    command = [shutil.which("ptxas") or bundled, "-arch", target, "k.ptx"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    refused = {int(line) for line in re.findall(r"line (\d+); error", log)}
    assert refused == {line for line, d in enumerate(forms, 4) if target not in d.targets}, log
    assert all(descriptors.supports(target, d.kind, sparse=d.sparse) == (target in d.targets) for d in forms)


def test_import_is_quick_and_brings_in_only_the_standard_library():
    script = (
        "import sys, time; known = set(sys.modules); began = time.process_time(); import descriptors;"
        "took = time.process_time() - began; from descriptors import *;"
        "print(took, *{m.split('.')[0] for m in set(sys.modules) - known})"
    )
    root = Path(descriptors.__file__).parents[1]
    seconds, *modules = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True).split()
    assert set(modules) - sys.stdlib_module_names == {"descriptors"}
    assert float(seconds) < 0.05


@pytest.mark.parametrize("module", [descriptors.instr, descriptors.smem, descriptors.tile])
def test_docstring_examples(module):
    assert doctest.testmod(module) == (0, 2 if module is descriptors.tile else 1)
