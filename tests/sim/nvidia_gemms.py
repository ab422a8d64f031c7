"""GEMMs from the nvidia-cutlass-operators package, compiled for the simulator as they are shipped."""

import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
import torch
from cutlass import BFloat16, Float16, Float32, Int4, Int8, Int32, Int64
from cutlass.operators.providers.cutedsl.gemm.implementations import (
    operator_helpers,
    sm90_static_persistent_impl,
    sm100_mixed_input_impl,
    sm100_persistent_impl,
    sm100_tgv_gemm_impl,
)

DSL_TYPES = {
    torch.int4: Int4,
    torch.int8: Int8,
    torch.int32: Int32,
    torch.half: Float16,
    torch.bfloat16: BFloat16,
    torch.float: Float32,
}
CLUSTERS = 2  # fewer than there are tiles, so that persistent kernels loop
_scratch = tempfile.TemporaryDirectory()


class Build(NamedTuple):
    object_file: Path
    entry: str
    ptx: str


def build(function, target, *placeholders):
    folder = Path(tempfile.mkdtemp(dir=_scratch.name))
    options = f"--enable-tvm-ffi --gpu-arch {target} --keep-ptx --dump-dir {folder}"
    compiled = cute.compile(
        function, *placeholders, cute.runtime.make_fake_stream(), options=options, no_jit_engine=True
    )
    compiled.export_to_c(str(folder / "kernel.o"), function_name="gemm")
    return Build(folder / "kernel.o", "gemm", compiled.__ptx__)


def tensor(address, dtype, shape, strides):
    pointer = cute.make_ptr(DSL_TYPES[dtype], address, cutlass.AddressSpace.gmem, assumed_align=16)
    return cute.make_tensor(pointer, cute.make_layout(shape, stride=strides))


def small_integers(dtype, *shape):
    """Every sum of their products is exact in fp32, whatever its order."""
    limit = 128 if dtype is torch.int8 else 8
    return torch.randint(-limit, limit, shape).to(dtype)


class Gemm:
    """C = A @ B.T with K-major operands. `run` returns what the kernel gave, and the float64 product."""

    target = "sm_100a"
    schedules = ("eager", "late", "random")
    waived = ("tcgen05-fence", "tcgen05-wait-ld", "single-store-issuer")

    def __init__(self, shape, a_type, b_type, c_type):
        self.m, self.n, self.k = shape
        self.a_type, self.b_type, self.c_type = a_type, b_type, c_type

    def tensors(self, a, b, c):
        m, n, k = self.m, self.n, self.k
        return (
            tensor(a, self.a_type, (1, m, k), (m * k, k, 1)),
            tensor(b, self.b_type, (1, k, n), (n * k, 1, k)),
            tensor(c, self.c_type, (1, m, n), (m * n, n, 1)),
        )

    @functools.cached_property
    def built(self):
        @cute.jit
        def host(a: Int64, b: Int64, c: Int64, scale: Int64, stream: cuda.CUstream):
            self.call(*self.tensors(a, b, c), scale, stream)

        return build(host, self.target, *[Int64(0)] * 4)

    def weights(self):
        """A as it is stored, as it is meant, and its scales."""
        a = small_integers(self.a_type, self.m, self.k)
        return a, a.double(), 0

    def run(self, simulation):
        (stored, a, scale), b = self.weights(), small_integers(self.b_type, self.n, self.k)
        c = torch.full((self.m, self.n), 12345, dtype=self.c_type)
        simulation.launch(*self.built, [stored, b, c, scale, None])
        return c.double(), a @ b.double().T


class Dense(Gemm):
    def __init__(self, shape, dtype, tile, cluster=(1, 1), paired=False, tma_store=True):
        super().__init__(shape, dtype, dtype, torch.int32 if dtype is torch.int8 else torch.float)
        self.configuration = (paired, tile, cluster, tma_store)

    def call(self, a, b, c, scale, stream):
        scheduler = operator_helpers.PersistentTileSchedulerType.STATIC_PERSISTENT
        kernel = sm100_persistent_impl.PersistentDenseGemmKernel(
            DSL_TYPES[self.c_type], *self.configuration, scheduler, lambda x: x
        )
        kernel(a, b, c, stream, CLUSTERS)


class MixedInput(Gemm):
    """Converts A to bf16 in tensor memory, scaling each 128 of K if it is int4."""

    def __init__(self, shape, a_type, cluster=(1, 1)):
        super().__init__(shape, a_type, torch.bfloat16, torch.float)
        self.cluster = cluster

    def weights(self):
        if self.a_type is torch.int8:
            return super().weights()
        a, scale = torch.randint(-8, 8, (self.m, self.k)), torch.randint(1, 5, (self.k // 128, self.m))
        packed = (a[:, 0::2] & 15 | (a[:, 1::2] & 15) << 4).to(torch.uint8)
        return packed, (a * scale.T.repeat_interleave(128, dim=1)).double(), scale.bfloat16()

    def call(self, a, b, c, scale, stream):
        scaled, groups = self.a_type is torch.int4, self.k // 128
        paired = self.cluster[0] > 1
        granularity, tile = (
            (1, 128) if scaled else (0, 0),
            (256 if paired else 128, 128, 128 if scaled else 64),
        )
        kernel = sm100_mixed_input_impl.MixedInputGemmKernel(
            *granularity, Float32, paired, tile, self.cluster, True, False, DSL_TYPES[self.a_type]
        )
        scales = (
            tensor(scale, torch.bfloat16, (1, self.m, groups), (self.m * groups, 1, self.m))
            if scaled
            else None
        )
        kernel(a, scales, b, c, CLUSTERS, stream)


class LowLatency(Gemm):
    """NVIDIA's TGV kernel, whose C is M-major."""

    # Its MMA warp can free tensor memory under its own MMAs. Only this schedule orders the two.
    schedules = ("late",)

    def __init__(self, shape):
        super().__init__(shape, torch.bfloat16, torch.bfloat16, torch.float)

    def tensors(self, a, b, c):
        m, n, k = self.m, self.n, self.k
        return (
            tensor(a, self.a_type, (m, k, 1), (k, 1, m * k)),
            tensor(b, self.b_type, (n, k, 1), (k, 1, n * k)),
            tensor(c, self.c_type, (m, n, 1), (1, m, m * n)),
        )

    def call(self, a, b, c, scale, stream):
        sm100_tgv_gemm_impl.TgvGemmKernel()(a, b, c, stream)

    def run(self, simulation):
        got, expected = super().run(simulation)
        return got.view(self.n, self.m).T, expected


class Hopper(Gemm):
    """wgmma with TMA multicast. Keep K short, so that the sums are exact in its fp16 output."""

    target = "sm_90a"
    waived = ("single-store-issuer",)

    def __init__(self, shape):
        super().__init__(shape, torch.half, torch.half, torch.half)

    def call(self, a, b, c, scale, stream):
        kernel = sm90_static_persistent_impl.Sm90StaticPersistentGemmKernel(Float32, (128, 64), (2, 1))
        kernel(a, b, c, CLUSTERS, stream)
