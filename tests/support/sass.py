"""Reading the machine code of our kernels."""

import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path

from cute_lowbit.runtime import cache


def _cuobjdump(recipe, target, option):
    """Triton's wheel carries the tool. An object file may stand for the recipe."""
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    content = (recipe if isinstance(recipe, Path) else cache.compiled(recipe, target, 1)[0]).read_bytes()
    # Such a call reserves gigabytes for its stack. Every test that reads machine code looks for it.
    assert isinstance(recipe, Path) or b"__cuda_syscall" not in content
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(content[content.index(b"\x7fELF", 1) :])
        command = [tools / "cuobjdump", option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def listing(recipe, target):
    return _cuobjdump(recipe, target, "-sass")


def registers_and_spills(recipe, target):
    """The most registers, and the bytes of local memory, among the recipe's kernels."""
    usage = re.findall(
        r"REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", _cuobjdump(recipe, target, "-res-usage")
    )
    assert usage
    return max(int(each[0]) for each in usage), sum(int(stack) + int(local) for _, stack, local in usage)
