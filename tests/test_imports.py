"""The shape of the package: what importing costs, which way imports run, and what is public."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import cute_lowbit
from cute_lowbit.runtime import recipe

PACKAGE = Path(cute_lowbit.__file__).parent
# Each may import those after it.
ORDER = [
    *("cli", "integrations", "measure", "_public", "checkpoints", "generation", "formats", "layers"),
    *("gemm", "ops", "device", "runtime", "sim"),
]
DEVICE_CODE = re.compile(r"^(device\.|gemm\.common\.|runtime\.compiler$)|(kernel|decoder|epilogue)$")


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def imports_in(path):
    """Imports inside functions count too."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    return set(recipe.imports_of(path.read_text(encoding="utf-8"), package))


PATHS = {module_of(path): path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"}
NAMES = {module: imports_in(path) for module, path in PATHS.items()}
# Importing a sibling names the package that holds both, which is no use of that package.
GRAPH = {
    module: {name for name in names & PATHS.keys() if not f"{module}.".startswith(f"{name}.")}
    for module, names in NAMES.items()
}


def reached_from(module):
    found, pending = set(), [module]
    while pending:
        new = GRAPH[pending.pop()] - found
        found |= new
        pending += new
    return found


def test_imports_run_down_the_packages():
    def rank(module):
        return ORDER.index(module.split(".")[1])

    assert [(a, b) for a, imported in GRAPH.items() for b in imported if rank(b) < rank(a)] == []


def test_there_is_no_cycle():
    assert len(list(TopologicalSorter(GRAPH).static_order())) == len(GRAPH) > 100


def test_no_format_imports_another_and_no_mainloop_another():
    for parent in ("formats", "gemm"):
        folders = [path.name for path in (PACKAGE / parent).glob("[a-z]*/") if path.is_dir()]
        prefixes = [f"cute_lowbit.{parent}.{name}." for name in folders if name != "common"]
        assert len(prefixes) >= 3
        for module in (module for module in GRAPH if module.startswith(tuple(prefixes))):
            others = tuple(prefix for prefix in prefixes if not module.startswith(prefix))
            assert [name for name in GRAPH[module] if name.startswith(others)] == []


def test_only_device_code_needs_the_dsl():
    needs = {module for module, names in NAMES.items() if "cutlass" in {n.partition(".")[0] for n in names}}
    assert len(needs) > 20
    assert [m for m in needs if not DEVICE_CODE.search(m.removeprefix("cute_lowbit."))] == []
    assert reached_from("cute_lowbit._public") & needs == {"cute_lowbit.runtime.compiler"}


def test_importing_needs_nothing_private_of_pytorch():
    def at_import(node):
        yield node
        for child in () if isinstance(node, ast.FunctionDef | ast.Lambda) else ast.iter_child_nodes(node):
            yield from at_import(child)

    for module, path in PATHS.items():
        nodes = at_import(ast.parse(path.read_text(encoding="utf-8")))
        used = [*NAMES[module], *(ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))]
        assert [name for name in used if re.match(r"torch(\.\w+)*\._[^_]", name)] == [], module


def test_the_public_names():
    assert set(cute_lowbit.__all__) == {
        *("pack_int2", "unpack_int2", "quantize_activations", "bitlinear_fused_int8xint2", "BitLinear"),
        *("Q4Matrix", "GPTQLinear", "decode_compressed", "TrellisLinear", "FP4Linear", "FP8Linear"),
        *("packbits", "unpackbits", "segment_packbits", "from_pretrained", "simulate", "SimulationError"),
        *("register", "EXL3Linear", "Experts"),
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
