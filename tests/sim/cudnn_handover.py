"""The tensor-memory Hadamard round of NVIDIA's cuDNN frontend, which has both `tcgen05.fence`s.

Its stores, MMAs, loads, barriers and fences run as shipped. We add only the allocation around it.
"""

import functools
import importlib.metadata
import importlib.util

import cuda.bindings.driver as cuda
import cutlass.cute as cute
import torch
from cutlass import BFloat16, Float32, Int32, Int64, pipeline, range_constexpr, utils

from tests.sim.nvidia_gemms import build, tensor

SIDE, THREADS, ROUNDS, COLUMNS = 16, 128, 2, 32


def _load(path):
    """By its path, since importing its package would need cuDNN itself."""
    file = importlib.metadata.distribution("nvidia-cudnn-frontend").locate_file(path)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


theirs = _load("cudnn/gemm/cutedsl/grouped/glu_hadamard/hadamard_utils.py")


@cute.struct
class Shared:
    matrix: cute.struct.Align[cute.struct.MemRange[BFloat16, THREADS], 256]
    barriers: cute.struct.MemRange[Int64, 2]
    allocation: Int32


def _hand_over(synchronise):
    theirs.tcgen05_fence_before_thread_sync()
    synchronise()
    theirs.tcgen05_fence_after_thread_sync()


def _meet_as_a_pair():
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()


@cute.kernel
def rounds(x, matrix, largest):
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    shared = utils.SmemAllocator().allocate(Shared)
    allocation = shared.allocation.ptr
    handover = pipeline.PipelineUmmaAsync.create(
        barrier_storage=shared.barriers.data_ptr(),
        num_stages=1,
        producer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread),
        consumer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread, 2 * THREADS),
        cta_layout_vmnk=cute.make_layout((2, 1, 1, 1)),
    )
    mma = theirs.hadamard_setup(matrix[block, None], shared.matrix.get_tensor(THREADS), thread)
    cute.arch.fence_view_async_shared()
    if thread < 32:
        cute.arch.alloc_tmem(COLUMNS, allocation, is_two_cta=True)
    _hand_over(_meet_as_a_pair)

    memory = cute.arch.retrieve_tmem_ptr(Float32, 16, allocation)
    state = pipeline.make_pipeline_state(pipeline.PipelineUserType.Consumer, 1)
    for each in range_constexpr(ROUNDS):
        operands = (mma, memory, memory + SIDE, shared.matrix)
        largest[block, thread, each] = theirs.hadamard_tmem_round(
            x, block, each * SIDE, *operands, thread, handover, state, Float32(0)
        )
        state.advance()

    _hand_over(_meet_as_a_pair)
    if thread < 32:
        cute.arch.dealloc_tmem(memory, COLUMNS, is_two_cta=True)


class Handover:
    """Each thread gets the largest output of a 16 x 16 matrix, applied to 16 tokens of one feature."""

    target = "sm_100a"
    schedules = ("eager", "late", "random")
    waived = ("tcgen05-one-address",)  # Each lane of its loads names its own row.

    @functools.cached_property
    def built(self):
        width = ROUNDS * SIDE

        @cute.jit
        def host(x: Int64, matrix: Int64, largest: Int64, stream: cuda.CUstream):
            rounds(
                tensor(x, torch.bfloat16, (THREADS, width, 2), (width, 1, THREADS * width)),
                tensor(matrix, torch.bfloat16, (2, THREADS), (THREADS, 1)),
                tensor(largest, torch.float, (2, THREADS, ROUNDS), (THREADS * ROUNDS, ROUNDS, 1)),
            ).launch(grid=(2, 1, 1), block=(THREADS, 1, 1), cluster=(2, 1, 1), stream=stream)

        return build(host, self.target, *[Int64(0)] * 3)

    def run(self, simulation):
        # No sum passes 256, so their rounding to bf16 changes none.
        x = torch.randint(-4, 5, (2 * THREADS // SIDE, SIDE, ROUNDS, SIDE)).bfloat16()
        matrix = torch.randint(-4, 5, (SIDE, SIDE)).bfloat16()
        largest = torch.full((2 * THREADS // SIDE, SIDE, ROUNDS), 12345.0)
        simulation.launch(*self.built, [x, matrix, largest, None])
        products = torch.einsum("nt,gtrf->gfrn", matrix.double(), x.double())
        return largest.double(), products.abs().amax(-1)
