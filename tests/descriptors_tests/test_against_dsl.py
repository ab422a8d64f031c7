"""Our words against the constants in the PTX that the installed DSL emits for its own MMA atoms."""

import re
from typing import NamedTuple

import cutlass
import numpy as np
import pytest
from cutlass import cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05, warpgroup

import descriptors
from descriptors import InstrDescriptor, Major, Tile

pytestmark = pytest.mark.filterwarnings("error::descriptors.DescriptorWarning")

TYPES = {
    "f16": cutlass.Float16,
    "bf16": cutlass.BFloat16,
    "tf32": cutlass.TFloat32,
    "f32": cutlass.Float32,
    "u8": cutlass.Uint8,
    "s8": cutlass.Int8,
    "e4m3": cutlass.Float8E4M3FN,
    "e5m2": cutlass.Float8E5M2,
    "e2m3": cutlass.Float6E2M3FN,
    "e3m2": cutlass.Float6E3M2FN,
    "e2m1": cutlass.Float4E2M1FN,
    "ue4m3": cutlass.Float8E4M3FN,
    "ue8m0": cutlass.Float8E8M0FNU,
}
ATOMS = {"none": "INTER", "32B": "SW32", "64B": "SW64", "128B": "SW128", "128B_BASE32B": "SW128_32B"}
A_START, B_START, SLICES = 1024, 132096, 8


class Case(NamedTuple):
    d: InstrDescriptor
    swizzle: str = "128B"
    order: str = "MN"

    def tile(self, operand, arch="sm100"):
        d = self.d
        rows, major = (d.m, d.a_major) if operand == "a" else (d.n, d.b_major)
        bits = 256 * (1 + d.sparse) // d.k
        sparse = d.sparse and operand == "b"
        swizzle = "128B_BASE32B" if (bits, major) == (32, "MN") else self.swizzle
        k = SLICES * (512 if sparse else 256) // bits
        return Tile(
            bits, rows // d.cta_group, k, major, swizzle, atom_order=self.order, sparse=sparse, arch=arch
        )


def cases(cta_group):
    def case(kind, a, b, n, *storage, m=128, **options):
        d = InstrDescriptor(kind, a, b, m * cta_group, n * cta_group, cta_group=cta_group, **options)
        return Case(d, *storage)

    return [
        *(
            case("f16", "bf16", "bf16", 128, swizzle, order, b_major="MN")
            for swizzle in ("none", "32B", "64B", "128B")
            for order in ("MN", "K")
        ),
        case("f16", "f16", "f16", 24, m=64, acc="f16", a_major="MN", a_neg=True),
        case("f16", "f16", "f16", 64, sparse=True, b_neg=True),
        # The DSL's MN-major tf32 atom is two of the hardware's along K, so only order K means the same.
        case("tf32", "tf32", "tf32", 64, "128B", "K", a_major="MN"),
        case("tf32", "tf32", "tf32", 32, "64B", sparse=True),
        case("tf32", "tf32", "tf32", 32, "128B", "K", sparse=True, a_major="MN"),
        case("f16", "bf16", "bf16", 64, sparse=True, a_major="MN", b_major="MN"),
        case("i8", "s8", "s8", 48, saturate=True),
        case("i8", "u8", "u8", 128, "64B", saturate=True, b_major="MN"),
        case("f8f6f4", "e4m3", "e5m2", 40, acc="f16"),
        case("f8f6f4", "e2m1", "e3m2", 64),
        case("f8f6f4", "e2m3", "e4m3", 64),
        case("f8f6f4", "e5m2", "e5m2", 64, sparse=True),
        case("mxf8f6f4", "e4m3", "e5m2", 128, b_major="MN", a_scale_id=1, b_scale_id=3),
        case("mxf8f6f4", "e2m1", "e4m3", 64),
        case("mxf4", "e2m1", "e2m1", 128, a_scale_id=2),
        case("mxf4nvf4", "e2m1", "e2m1", 64, scale="ue4m3"),
        case("mxf4nvf4", "e2m1", "e2m1", 128, scale="ue8m0", block=16),
    ]


def dsl_op(d):
    a, b, acc, shape = TYPES[d.a], TYPES[d.b], TYPES.get(d.acc), (d.m, d.n, d.k)
    place = (tcgen05.CtaGroup.TWO if d.cta_group == 2 else tcgen05.CtaGroup.ONE, tcgen05.OperandSource.SMEM)
    majors = (OperandMajorMode[d.a_major], OperandMajorMode[d.b_major])
    if d.sparse:
        name = {"f16": "F16BF16", "tf32": "TF32", "f8f6f4": "FP8"}[d.kind]
        metadata = tcgen05.mma.SparseMetadataFormat.TID
        return getattr(tcgen05.mma, f"Mma{name}SparseOp")(a, acc, shape, *place, *majors, metadata)
    return {
        "f16": lambda: tcgen05.MmaF16BF16Op(a, acc, shape, *place, *majors),
        "tf32": lambda: tcgen05.MmaTF32Op(shape, *place, *majors),
        "i8": lambda: tcgen05.MmaI8Op(a, shape, *place, *majors),
        "f8f6f4": lambda: tcgen05.MmaF8F6F4Op(a, b, acc, shape, *place, *majors),
        "mxf8f6f4": lambda: tcgen05.MmaMXF8F6F4Op(a, b, shape, *place, *majors),
        "mxf4": lambda: tcgen05.MmaMXF4Op(shape, *place),
        "mxf4nvf4": lambda: tcgen05.MmaMXF4NVF4Op(TYPES[d.scale], shape, *place),
    }[d.kind]()


def dsl_tile(tile, dtype, start, family=tcgen05, sparsity=1):
    """The DSL's own layout for the tile, as a ((rows, K), 1, slices) tensor at a fixed address."""
    dtype = dtype if dtype.width == tile.elem_bits else cutlass.Uint8
    make_atom = family.make_smem_layout_atom if sparsity == 1 else family.make_sparse_smem_layout_atom
    atom = make_atom(family.SmemLayoutAtomKind[f"{tile.major}_{ATOMS[tile.swizzle]}"], dtype)
    order = (0, 1) if tile.atom_order == "MN" else (1, 0)
    layout = cute.tile_to_shape(atom, (tile.rows, tile.k * sparsity), order)
    pointer = cute.make_ptr(dtype, start, cutlass.AddressSpace.smem, assumed_align=1024)
    stored = dtype if sparsity == 1 else cute.core.get_sparse_elem_type(sparsity, 1, dtype.mlir_type)
    tensor = cute.make_tensor(cute.recast_ptr(pointer, layout.inner, stored), layout.outer)
    return cute.tiled_divide(tensor, (tile.rows, tile.slice_k * sparsity))


def tmem(dtype, address):
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.tmem, assumed_align=16)


def issue(case):
    d, op = case.d, dsl_op(case.d)
    mma = cute.make_tiled_mma(op)
    mma.set(tcgen05.Field.NEGATE_A, d.a_neg)
    mma.set(tcgen05.Field.NEGATE_B, d.b_neg)
    if d.scale:
        mma.set(tcgen05.Field.SFA, tmem(op.sf_dtype, 256 + scale_id_bits(d.a_scale_id)))
        mma.set(tcgen05.Field.SFB, tmem(op.sf_dtype, 272 + scale_id_bits(d.b_scale_id)))
    if d.sparse:
        mma.set(tcgen05.Field.METADATA, tmem(cutlass.Uint8, 256))
    sA = dsl_tile(case.tile("a"), op.a_dtype, A_START, sparsity=1 + d.sparse)
    sB = dsl_tile(case.tile("b"), op.b_dtype, B_START)
    a, b = mma.make_fragment_A(sA), mma.make_fragment_B(sB)
    acc = cute.make_tensor(
        tmem(op.acc_dtype, 0), mma.make_fragment_C(mma.partition_shape_C((d.m, d.n))).layout
    )
    for j in range(SLICES):
        cute.gemm(mma, acc, a[None, None, j], b[None, None, j], acc)
    return op, list(map(descriptors.smem_desc_base_from_tensor, (sA, sB), (op.a_major_mode, op.b_major_mode)))


def scale_id_bits(scale_id):
    """A scale pointer carries its id in the top two bits of a signed word."""
    return (scale_id - 4 * (scale_id > 1)) << 30


def compile_ptx(trace, target, folder):
    @cute.kernel
    def kernel():
        trace()

    @cute.jit
    def launch():
        kernel().launch(grid=2, block=128, cluster=(2, 1, 1))

    return cute.compile(launch, options=f"--gpu-arch {target} --keep-ptx --dump-dir {folder}").__ptx__


def emitted(ptx, instruction):
    """Each such instruction's opcode, and those of its bare register operands that hold constants."""
    constants = {
        r: int(v) % (1 << int(n)) for n, r, v in re.findall(r"mov\.b(32|64)\s+(%\w+), (-?\d+);", ptx)
    }
    for opcode, operands in re.findall(rf"({instruction}\S+)\s([^;]+);", ptx):
        registers = re.findall(r"%rd?\d+", re.sub(r"\[.*?\]|\{.*?\}", "", operands))
        yield opcode, [constants[register] for register in registers]


def words(tile, start):
    return [tile.descriptor(start).encode() + step for step in tile.k_steps]


@pytest.fixture(scope="module", params=[1, 2], ids=["one CTA", "two CTAs"])
def blackwell(request, tmp_path_factory):
    """(case, its DSL op, the words read from its DSL tensors, its instructions in the PTX) for every case."""
    chosen, traced = cases(request.param), []
    ptx = compile_ptx(lambda: traced.extend(map(issue, chosen)), "sm_100a", tmp_path_factory.mktemp("ptx"))
    found = list(emitted(ptx, r"tcgen05\.mma"))
    assert len(found) == SLICES * len(chosen)
    return [(case, *traced[i], found[i * SLICES : (i + 1) * SLICES]) for i, case in enumerate(chosen)]


def test_instruction_words_and_opcodes(blackwell):
    for case, _, _, found in blackwell:
        assert {operands[2] for _, operands in found} == {case.d.encode()}, case
        ours = case.d.opcode.replace(
            "::mxf4.", "::mxf4nvf4."
        )  # The DSL spells mxf4 as the kind that includes it.
        assert {opcode.partition(".collector")[0] for opcode, _ in found} == {ours}


def test_tile_words_and_steps(blackwell):
    for case, _, bases, found in blackwell:
        assert [operands[0] for _, operands in found] == words(case.tile("a"), A_START), case
        assert [operands[1] for _, operands in found] == words(case.tile("b"), B_START), case
        assert [bases[0] + A_START // 16, bases[1] + B_START // 16] == found[0][1][:2], case


def test_words_read_from_ops(blackwell):
    for case, op, _, found in blackwell:
        d = case.d
        set_later = d.a_neg << 13 | d.b_neg << 14 | d.a_scale_id << 29 | d.b_scale_id << 4
        word = found[0][1][2] ^ set_later
        assert InstrDescriptor.from_op(op).encode() == word, case
        assert InstrDescriptor.from_op(op).opcode == d.opcode
        if min(op.a_dtype.width, op.b_dtype.width) < 8:
            with pytest.raises(TypeError):
                descriptors.mma_op_to_idesc(op)
        else:
            saturate = 8 if d.kind == "i8" else 0  # The DSL sets it and FlashAttention does not.
            assert descriptors.mma_op_to_idesc(op) == word - saturate, case


def test_k96_op(tmp_path):
    found = []

    def trace():
        op = tcgen05.mma.SM103MmaMXF4Op((256, 128, 96), tcgen05.CtaGroup.TWO, tcgen05.OperandSource.SMEM)
        found.append(InstrDescriptor.from_op(op))

    compile_ptx(trace, "sm_103a", tmp_path)
    assert found == [InstrDescriptor("mxf4", "e2m1", "e2m1", 256, 128, cta_group=2, k96=True)]


def test_hopper_words_and_steps(tmp_path):
    chosen = [
        Case(InstrDescriptor("f16", "bf16", "bf16", 64, 128, b_major="MN"), *c[1:]) for c in cases(1)[:8]
    ]

    def trace():
        majors = (OperandMajorMode.K, OperandMajorMode.MN)
        op = warpgroup.MmaF16BF16Op(
            TYPES["bf16"], TYPES["f32"], (64, 128, 16), warpgroup.OperandSource.SMEM, *majors
        )
        with pytest.raises(TypeError, match="tcgen05"):
            descriptors.mma_op_to_idesc(op)
        mma = cute.make_tiled_mma(op)
        acc = cute.make_rmem_tensor(mma.partition_shape_C((64, 128)), cutlass.Float32)
        for case in chosen:
            a = mma.make_fragment_A(dsl_tile(case.tile("a"), op.a_dtype, A_START, warpgroup))
            b = mma.make_fragment_B(dsl_tile(case.tile("b"), op.b_dtype, B_START, warpgroup))
            for j in range(SLICES):
                cute.gemm(mma, acc, a[None, None, j], b[None, None, j], acc)

    found = [
        tuple(operands)
        for _, operands in emitted(compile_ptx(trace, "sm_90a", tmp_path), r"wgmma\.mma_async")
    ]
    tiles = [(case.tile("a", "sm90"), case.tile("b", "sm90")) for case in chosen]
    assert found == [
        pair for a, b in tiles for pair in zip(words(a, A_START), words(b, B_START), strict=True)
    ]


def test_dsl_values_inside_jit():
    seen = {}

    def refused(tensor, major):
        with pytest.raises((ValueError, TypeError)) as caught:
            descriptors.smem_desc_base_from_tensor(tensor, major)
        return getattr(caught.value, "rule", "type")

    def tensor(dtype, shape, stride, swizzle=None):
        pointer = cute.make_ptr(dtype, 0, cutlass.AddressSpace.smem, assumed_align=1024)
        pointer = cute.recast_ptr(pointer, swizzle, dtype) if swizzle else pointer
        return cute.make_tensor(pointer, cute.make_layout((shape, 1), stride=(stride, 0)))

    @cute.jit
    def build(address: cutlass.Int32):
        swizzle, half = cute.make_swizzle(3, 4, 3), cutlass.Float16
        start = descriptors.make_smem_desc_start_addr(cute.make_ptr(half, address, cutlass.AddressSpace.smem))
        seen.update(
            base=descriptors.make_smem_desc_base(cute.make_layout((128, 2), stride=(8, 1)), swizzle, Major.K),
            plain=descriptors.smem_desc_base_from_tensor(tensor(half, (64, (8, 2)), (8, (1, 512))), Major.K),
            start=type(start),
            split_unit=refused(tensor(half, ((8, 2), 16), ((64, 516), 1), swizzle), Major.K),
            tf32=refused(tensor(cutlass.TFloat32, (32, 8), (1, 32), swizzle), Major.MN),
            dynamic=refused(tensor(half, (address, 16), (64, 1), swizzle), Major.K),
        )

    cute.compile(build, cutlass.Int32(0), options="--gpu-arch sm_100a")
    words = {"base": 0x4000404000010000, "plain": 0x0000400800400000, "start": cutlass.Int32}
    assert seen == {**words, "split_unit": "layout", "tf32": "swizzle", "dynamic": "type"}


def test_start_field_is_computed_at_run_time():
    @cute.jit
    def start_field(address: cutlass.Int32, out: cute.Tensor):
        pointer = cute.make_ptr(cutlass.Float16, address, cutlass.AddressSpace.smem, assumed_align=16)
        out[0] = descriptors.make_smem_desc_start_addr(pointer)
        out[1] = descriptors.make_smem_desc_start_addr(address)

    result = np.full(2, -1, np.int32)
    out = cute.runtime.from_dlpack(result)
    on_the_host = cute.compile(start_field, cutlass.Int32(0), out, options="--gpu-arch sm_100a")
    for address, field in ((0x400, 0x40), (0x103FFF0, 0x3FFF)):
        on_the_host(cutlass.Int32(address), out)
        assert result.tolist() == [field, field]
