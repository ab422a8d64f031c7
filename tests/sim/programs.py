"""Runs a few lines of PTX as a kernel."""

import ctypes

import torch

from cute_lowbit import simulate
from cute_lowbit.sim.launch import Launch

SHARED_BYTES = 8192
# The body finds its tensors in g0, g1 and so on, and its own place in tid, lane, warp and block.
_KERNEL = """.version 8.7
.target {target}
.address_size 64
.extern .shared .align 1024 .b8 smem[];
.visible .entry program({parameters})
{{
.reg .pred p<8>, leader;
.reg .b16 h<8>;
.reg .b32 r<16>, tid, lane, warp, block, base;
.reg .b64 d<8>, g<8>;
{loads}
mov.u32 tid, %tid.x; mov.u32 block, %ctaid.x; mov.u32 base, smem;
and.b32 lane, tid, 31; shr.u32 warp, tid, 5; setp.eq.u32 leader, tid, 0;
{body}
ret;
}}
"""


def source(body, tensor_count, target):
    parameters = ", ".join(f".param .u64 tensor{n}" for n in range(tensor_count))
    loads = " ".join(f"ld.param.u64 g{n}, [tensor{n}];" for n in range(tensor_count))
    return _KERNEL.format(target=target, parameters=parameters, loads=loads, body=body)


def run(
    body, *tensors, threads=32, blocks=1, cluster=1, target="sm_100a", schedule="random", seed=0, unsettled=()
):
    addresses = tuple(tensor.data_ptr().to_bytes(8, "little") for tensor in tensors)
    shapes = ((count, 1, 1) for count in (blocks, threads, cluster))
    launch = Launch(
        source(body, len(tensors), target), "program", *shapes, SHARED_BYTES, addresses, tensors, unsettled
    )
    with simulate(target, schedule, seed) as simulation:
        simulation.execute(launch)
    return simulation


def gpu_target():
    major, minor = torch.cuda.get_device_capability()
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def run_on_gpu(body, *tensors, threads=32, blocks=1):
    """The same through the CUDA driver, which assembles the PTX. The CPU tensors receive the results."""
    driver, copies = ctypes.CDLL("libcuda.so.1"), [tensor.cuda() for tensor in tensors]
    torch.cuda.synchronize()
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    addresses = [ctypes.c_void_p(copy.data_ptr()) for copy in copies]
    arguments = (ctypes.c_void_p * len(addresses))(*map(ctypes.addressof, addresses))
    text = source(body, len(tensors), gpu_target()).encode()
    assert driver.cuModuleLoadData(ctypes.byref(module), text) == 0
    assert driver.cuModuleGetFunction(ctypes.byref(function), module, b"program") == 0
    assert (
        driver.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, SHARED_BYTES, None, arguments, None) == 0
    )
    torch.cuda.synchronize()
    assert driver.cuModuleUnload(module) == 0
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.copy_(copy)


def wait(barrier, parity=0):
    """One line that spins on an mbarrier."""
    poll = f"mbarrier.try_wait.parity.shared.b64 done, [{barrier}], {parity};"
    return f"{{ .reg .pred done; again: {poll} @!done bra again; }}"
