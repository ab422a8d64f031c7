"""The shape of the package: what importing costs, which way imports run, and what is public."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cute_lowbit

PACKAGE = Path(cute_lowbit.__file__).parent
# Each part may import those after it.
ORDER = ["cli", "measure", "generation", "checkpoints", "layers", "ops", "runtime", "kernels"]
LEAVES = ["formats", "sim"]
MAINLOOPS = ["gemm", "mma", "wgmma", "tcgen05", "pipeline", "epilogue", "rounds"]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            parent = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [f"{parent}{alias.name}".split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "cute_lowbit" and len(name) > 1)


@pytest.mark.parametrize("part", ORDER + LEAVES)
def test_imports_run_one_way(part):
    paths = [*PACKAGE.glob(f"{part}/**/*.py"), *PACKAGE.glob(f"{part}.py")]
    allowed = {part} if part in LEAVES else {*ORDER[ORDER.index(part) :], *LEAVES}
    forbidden = set(ORDER + LEAVES) - allowed
    assert paths
    assert not [(path.name, name) for path in paths for name in imported_parts(path) if name in forbidden]


@pytest.mark.parametrize("name", MAINLOOPS)
def test_no_mainloop_names_a_format(name):
    text = (PACKAGE / "kernels" / f"{name}.py").read_text(encoding="utf-8")
    assert not re.findall("bitnet|ternary|gptq|int4|qtip|trellis", text, re.IGNORECASE)


def test_the_public_names():
    assert set(cute_lowbit.__all__) == {
        *("pack_int2", "unpack_int2", "quantize_activations", "bitlinear_fused_int8xint2", "BitLinear"),
        *("Q4Matrix", "GPTQLinear", "decode_compressed", "TrellisLinear"),
        *("packbits", "unpackbits", "segment_packbits", "from_pretrained", "simulate", "SimulationError"),
    }


def test_importing_loads_no_dsl_starts_no_cuda_and_survives_a_fork():
    code = """
import os, sys, torch, cute_lowbit, cute_lowbit.cli
from cute_lowbit import *
assert not {"cutlass", "tvm_ffi", "transformers", "triton"} & sys.modules.keys()
assert not torch.cuda.is_initialized()
if os.fork() == 0:
    layer = cute_lowbit.BitLinear.from_float(torch.ones(16, 32))
    os._exit(int(layer(torch.ones(32))[0]))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "32\n"
