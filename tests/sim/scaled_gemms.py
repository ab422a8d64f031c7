"""Block-scaled FP4 products and conversions by NVIDIA's and Triton's code."""

import functools

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
import torch
import triton
import triton.language as tl
from cutlass import Float4E2M1FN, Float8E4M3FN, Float8E8M0FNU, Float32, Int64
from cutlass.cute.nvgpu import OperandMajorMode
from cutlass.operators.providers.cutedsl.gemm.implementations import (
    sm100_dense_blockscaled_static_persistent_impl as nvidia,
)
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell

from cute_lowbit.sim import products
from tests.sim import nvidia_gemms, triton_gemms
from tests.sim.triton_gemms import offsets

SCALE_TYPES = {16: torch.float8_e4m3fn, 32: torch.uint8}
SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.double)
VALUES = torch.cat([SIZES, -SIZES])


def operand(rows, k, block):
    """Codes, scales and their meaning. Scales lie so close that fp32 holds every sum exactly."""
    codes = torch.randint(16, (rows, k))
    if block == 16:
        factors = torch.randint(1, 7, (rows, k // block)) / 2
        scales = factors.to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        scales = torch.randint(126, 130, (rows, k // block)).byte()
        factors = 2.0 ** (scales - 127.0)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).byte()
    return packed, scales, VALUES[codes] * factors.repeat_interleave(block, dim=1)


def in_atoms(scales):
    """As NVIDIA's kernel wants them: 128 rows of 4 scales at a time."""
    padded = torch.nn.functional.pad(scales, (0, -scales.shape[1] % 4, 0, -len(scales) % 128))
    return padded.view(-1, 4, 32, padded.shape[1] // 4, 4).transpose(1, 3).contiguous()


def _pointer(dtype, address):
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=16)


class Nvidia:
    target, schedules = nvidia_gemms.Gemm.target, nvidia_gemms.Gemm.schedules
    waived = (*nvidia_gemms.Gemm.waived, "copy-after-mma")

    def __init__(self, shape, block, tile, cluster=(1, 1), out=Float32):
        self.shape, self.block, self.out = shape, block, out
        self.kernel = self.make(block, tile, cluster)

    def make(self, block, tile, cluster):
        return nvidia.PersistentDenseBlockScaledGemmKernel(block, tile, cluster)

    def call(self, pointers, k, stream):
        layouts = (OperandMajorMode.K, OperandMajorMode.K, cutlass.tensor_utils.LayoutEnum.ROW_MAJOR)
        self.kernel(*pointers, layouts, (*self.shape[:2], k, 1), nvidia_gemms.CLUSTERS, stream)

    @functools.cached_property
    def built(self):
        scale = Float8E4M3FN if self.block == 16 else Float8E8M0FNU
        types = (Float4E2M1FN, Float4E2M1FN, scale, scale, self.out)

        @cute.jit
        def host(a: Int64, b: Int64, sa: Int64, sb: Int64, c: Int64, k: cutlass.Int32, stream: cuda.CUstream):
            self.call(list(map(_pointer, types, (a, b, sa, sb, c))), k, stream)

        return nvidia_gemms.build(host, self.target, *[Int64(0)] * 5, cutlass.Int32(0))

    def run(self, simulation):
        m, n, k = self.shape
        (a, a_scales, left), (b, b_scales, right) = (operand(rows, k, self.block) for rows in (m, n))
        c = torch.full((m, n), 12345.0, dtype=torch.float if self.out is Float32 else torch.bfloat16)
        simulation.launch(*self.built, [a, b, in_atoms(a_scales), in_atoms(b_scales), c, k, None])
        return c.double(), (left @ right.T).to(c.dtype).double()


class Conversion:
    """The DSL's own conversions, from fp32 to small floats in memory."""

    target, schedules, waived = "sm_100a", ("eager",), ()

    def __init__(self, bits):
        self.bits, self.dtype = bits, Float4E2M1FN if bits == 4 else Float8E4M3FN

    @cute.kernel
    def kernel(self, source: Int64, target: Int64):
        thread = Int64(cute.arch.thread_idx()[0])
        values = cute.make_tensor(_pointer(Float32, source + 128 * thread), 32).load()
        cute.make_tensor(_pointer(self.dtype, target + 4 * self.bits * thread), 32).store(
            values.to(self.dtype)
        )

    @functools.cached_property
    def built(self):
        @cute.jit
        def host(source: Int64, target: Int64, stream: cuda.CUstream):
            self.kernel(source, target).launch(grid=[1], block=[32], stream=stream)

        return nvidia_gemms.build(host, self.target, Int64(0), Int64(0))

    def run(self, simulation):
        """Sixteenths meet every tie of E2M1, and go beyond its range."""
        source, target = (torch.randperm(1024) % 256 - 128) / 16, torch.zeros(128 * self.bits).byte()
        if self.bits == 8:
            source *= 2.0 ** torch.randint(-9, 8, source.shape)
        simulation.launch(*self.built, [source, target, None])
        if self.bits == 8:
            return target, source.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        # The MMAs' reader unpacks them, since no product can show a swap in both its operands.
        # An odd code is made to seem a little further away.
        nearest = ((source.abs()[:, None] - SIZES).abs() + torch.arange(8) % 2 / 64).argmin(1)
        return torch.from_numpy(products.codes_of(target.numpy()[None]))[
            0
        ].long(), nearest + 8 * source.signbit()


@triton.jit
def scaled_loop(a, b, sa, sb, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr):
    m, n, k, s = tl.arange(0, M), tl.arange(0, N), tl.arange(0, 64), tl.arange(0, 128 // BLOCK)
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, K, 128):
        left = tl.load(a + m[:, None] * (K // 2) + start // 2 + k[None, :])
        right = tl.load(b + n[None, :] * (K // 2) + start // 2 + k[:, None])
        left_scales = tl.load(sa + m[:, None] * (K // BLOCK) + start // BLOCK + s[None, :])
        right_scales = tl.load(sb + n[:, None] * (K // BLOCK) + start // BLOCK + s[None, :])
        total = tl.dot_scaled(left, left_scales, "e2m1", right, right_scales, "e2m1", total)
    tl.store(c + m[:, None] * N + n[None, :], total)


@gluon.jit
def _scales(source, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    held = blackwell.allocate_tensor_memory(
        source.dtype.element_ty, [ROWS, COLUMNS], blackwell.TensorMemoryScalesLayout()
    )
    held.store(gl.load(source + offsets(ROWS, COLUMNS, COLUMNS, held.get_reg_layout())))
    return held


@gluon.jit
def scaled_from_tensor_memory(
    a, b, sa, sb, c, M: gl.constexpr, N: gl.constexpr, K: gl.constexpr, BLOCK: gl.constexpr
):
    left = blackwell.allocate_tensor_memory(
        gl.uint8, [M, K // 2], blackwell.TensorMemoryLayout([M, K // 2], 1)
    )
    triton_gemms.columns(left, a, 0, "16x128b", True)
    total = blackwell.allocate_tensor_memory(gl.float32, [M, N], blackwell.TensorMemoryLayout([M, N], 1))
    codes = gl.load(b + offsets(N, K // 2, K // 2, gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])))
    right = gl.allocate_shared_memory(gl.uint8, [N, K // 2], gl.NVMMASharedLayout(128, 8), codes)
    left_scales, right_scales = _scales(sa, M, K // BLOCK), _scales(sb, N, K // BLOCK)
    blackwell.fence_async_shared()
    done = gl.allocate_shared_memory(gl.int64, [1], blackwell.mbarrier.MBarrierLayout())
    blackwell.mbarrier.init(done, count=1)
    blackwell.tcgen05_mma_scaled(
        left,
        right.permute((1, 0)),
        total,
        left_scales,
        right_scales,
        "e2m1",
        "e2m1",
        use_acc=False,
        mbarriers=[done],
    )
    blackwell.mbarrier.wait(done, 0)
    blackwell.mbarrier.invalidate(done)
    triton_gemms.columns(total, c, 0, "16x256b", False)


class Triton(triton_gemms.Kernel):
    def __init__(self, shape, block, target="sm_100a", a_in_tmem=False):
        dtypes = (torch.uint8, torch.uint8, SCALE_TYPES[block], SCALE_TYPES[block], torch.float)
        constants = dict(zip(("M", "N", "K", "BLOCK"), (*shape, block), strict=True))
        super().__init__(scaled_from_tensor_memory if a_in_tmem else scaled_loop, dtypes, constants, target)

    def run(self, simulation):
        m, n, k, block = self.constants.values()
        (a, a_scales, left), (b, b_scales, right) = (operand(rows, k, block) for rows in (m, n))
        c = torch.full((m, n), 12345.0)
        self.launch(simulation, a, b, a_scales, b_scales, c)
        return c.double(), left @ right.T
