"""Kernels for which Triton, a second compiler, chooses every layout, descriptor and instruction."""

import functools

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import blackwell

from cute_lowbit.sim.launch import Launch

TYPE_NAMES = {
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.int32: "i32",
    torch.half: "fp16",
    torch.bfloat16: "bf16",
    torch.float: "fp32",
}


@triton.jit
def dot_loop(
    a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STEP: tl.constexpr, FORM: tl.constexpr
):
    m, n, k = tl.arange(0, M), tl.arange(0, N), tl.arange(0, STEP)
    total = tl.zeros((M, N), c.dtype.element_ty)
    for start in range(0, K, STEP):
        left = tl.load(a + m[:, None] * K + start + k[None, :])
        if FORM == "n-major":
            right = tl.load(b + (start + k[:, None]) * N + n[None, :])
        else:
            right = tl.load(b + n[None, :] * K + start + k[:, None])
        if FORM == "negated":  # An A that is computed goes to tensor memory or registers.
            left = -left
        total = tl.dot(left, right, total, out_dtype=c.dtype.element_ty)
    tl.store(c + m[:, None] * N + n[None, :], total)


@gluon.jit
def offsets(ROWS: gl.constexpr, COLUMNS: gl.constexpr, PITCH: gl.constexpr, LAYOUT: gl.constexpr):
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return row[:, None] * PITCH + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def columns(matrix, address, LEVEL: gl.constexpr, SHAPE: gl.constexpr, STORES: gl.constexpr):
    """Moves a half of the columns, then a quarter, and so on, so that every repeat count is used."""
    width: gl.constexpr = matrix.shape[1]
    for n in gl.static_range(LEVEL + 1):
        part = matrix.slice(0 if n == LEVEL else width >> n + 1, width >> (LEVEL if n == LEVEL else n + 1))
        place = offsets(part.shape[0], part.shape[1], width, part.get_reg_layout(instr_variant=SHAPE))
        place += 0 if n == LEVEL else width >> n + 1
        if STORES:
            part.store(gl.load(address + place))
        else:
            gl.store(address + place, part.load(place.type.layout))


@gluon.jit
def through_tensor_memory(
    a, b, c, M: gl.constexpr, N: gl.constexpr, K: gl.constexpr, STORE: gl.constexpr, LOAD: gl.constexpr
):
    """STORE and LOAD each give a tcgen05 shape, and how many times to halve the columns."""
    left = blackwell.allocate_tensor_memory(
        a.dtype.element_ty, [M, K], blackwell.TensorMemoryLayout([M, K], 1)
    )
    total = blackwell.allocate_tensor_memory(
        c.dtype.element_ty, [M, N], blackwell.TensorMemoryLayout([M, N], 1)
    )
    columns(left, a, STORE[1], STORE[0], True)

    b_layout: gl.constexpr = gl.NVMMASharedLayout(128, b.dtype.element_ty.primitive_bitwidth)
    LANES: gl.constexpr = [4, 8] if N > 8 else [2, 16]
    b_values = gl.load(b + offsets(N, K, K, gl.BlockedLayout([1, 16], LANES, [4, 1], [1, 0])))
    right = gl.allocate_shared_memory(b.dtype.element_ty, [N, K], b_layout, b_values)
    blackwell.fence_async_shared()

    done = gl.allocate_shared_memory(gl.int64, [1], blackwell.mbarrier.MBarrierLayout())
    blackwell.mbarrier.init(done, count=1)
    blackwell.tcgen05_mma(left, right.permute((1, 0)), total, use_acc=False, mbarriers=[done])
    blackwell.mbarrier.wait(done, 0)
    blackwell.mbarrier.invalidate(done)

    columns(total, c, LOAD[1], LOAD[0], False)


@gluon.jit
def exchange(a, c, SIDE: gl.constexpr, BY_ROWS: gl.constexpr, BY_COLUMNS: gl.constexpr):
    """Two blocks read half of the rows each, and write half of the columns each."""
    values = gl.load(a + offsets(SIDE, SIDE, SIDE, BY_ROWS))
    gl.store(c + offsets(SIDE, SIDE, SIDE, BY_COLUMNS), gl.convert_layout(values, BY_COLUMNS))


class Kernel:
    """Runs as one cluster. `run` returns what the kernel gave, and what it should have, in float64."""

    schedules = ("eager", "late", "random")
    waived = ("tcgen05-fence", "mbarrier-init-fence")

    def __init__(self, function, dtypes, constants, target="sm_100a", blocks=1):
        self.function, self.dtypes, self.constants = function, dtypes, constants
        self.target, self.blocks = target, blocks

    @functools.cached_property
    def built(self):
        types = [f"*{TYPE_NAMES[dtype]}" for dtype in self.dtypes] + ["constexpr"] * len(self.constants)
        signature = dict(zip(self.function.arg_names, types, strict=True))
        aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(self.dtypes))}
        language = GluonASTSource if self.function.is_gluon() else ASTSource
        return triton.compile(
            language(self.function, signature, self.constants, aligned),
            target=GPUTarget("cuda", int(self.target[3:].rstrip("a")), 32),
            options={"num_warps": 4, "num_ctas": self.blocks},
        )

    def launch(self, simulation, *tensors):
        # Triton's kernels end with two scratch pointers, which these leave unused.
        parameters = (*(each.data_ptr().to_bytes(8, "little") for each in tensors), bytes(8), bytes(8))
        ptx, metadata, cluster = self.built.asm["ptx"], self.built.metadata, (self.blocks, 1, 1)
        block = (32 * metadata.num_warps, 1, 1)
        simulation.execute(
            Launch(ptx, metadata.name, cluster, block, cluster, metadata.shared, parameters, tensors)
        )


class Gemm(Kernel):
    """C = A @ B.T, on integers so small that every sum is exact in fp32, whatever its order."""

    def __init__(self, function, shape, dtype, target="sm_100a", **constants):
        dtypes = (dtype, dtype, torch.int32 if dtype is torch.int8 else torch.float)
        super().__init__(function, dtypes, dict(zip("MNK", shape, strict=True)) | constants, target)

    def run(self, simulation):
        m, n, k, form = map(self.constants.get, ("M", "N", "K", "FORM"))
        dtype, _, result_type = self.dtypes
        limit = 127 if dtype is torch.int8 else 8
        a, b = (torch.randint(-limit, limit + 1, (rows, k)).to(dtype) for rows in (m, n))
        c = torch.full((m, n), 12345, dtype=result_type)
        self.launch(
            simulation, -a if form == "negated" else a, b.T.contiguous() if form == "n-major" else b, c
        )
        return c.double(), a.double() @ b.double().T


def dot(shape, dtype, step, form="plain", target="sm_100a"):
    return Gemm(dot_loop, shape, dtype, target, STEP=step, FORM=form)


def in_shapes(shape, dtype, store, load):
    return Gemm(through_tensor_memory, shape, dtype, STORE=store, LOAD=load)


class Exchange(Kernel):
    def __init__(self, side):
        split = functools.partial(gl.BlockedLayout, [1, 4], [8, 4], [4, 1], [1, 0])
        constants = {"SIDE": side, "BY_ROWS": split([[1, 0]]), "BY_COLUMNS": split([[0, 1]])}
        super().__init__(exchange, (torch.float, torch.float), constants, blocks=2)

    def run(self, simulation):
        a = torch.randn(self.constants["SIDE"], self.constants["SIDE"])
        c = torch.full_like(a, 12345)
        self.launch(simulation, a, c)
        return c.double(), a.double()
