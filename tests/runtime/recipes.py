"""What the tests' own processes compile. It is apart from the tests, whose imports take seconds."""

import os
import signal
import time
from pathlib import Path

import torch

from cute_lowbit.runtime.devices import Device
from cute_lowbit.runtime.recipe import Recipe

A100 = Device("sm_80", 108)
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
SMALL = [Recipe("cute_lowbit.ops.quantize_kernel.Quantize", (dtype, torch.float32)) for dtype in FLOATS]


def stalling(marker, index):
    """In place of a kernel's class."""
    Path(marker).write_text(str(os.getpid()))
    time.sleep(60)


def killing_the_server(index):
    os.kill(os.getsid(0), signal.SIGKILL)
    time.sleep(60)


def noting_the_driver(marker, dtype):
    """A real kernel, in a process that leaves a file if it starts CUDA."""
    from cuda.bindings import driver

    from cute_lowbit.ops.quantize_kernel import Quantize

    driver.cuInit = lambda _: Path(marker).touch()
    return Quantize(dtype, torch.float32)
