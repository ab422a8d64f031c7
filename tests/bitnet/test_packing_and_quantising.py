import numpy as np
import pytest
import torch

from cute_lowbit import pack_int2, quantize_activations, unpack_int2
from cute_lowbit.formats.bitnet import layout
from tests.support import golden
from tests.support.compare import assert_same_bits
from tests.support.machines import ONE_OF_EACH, on

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@pytest.mark.parametrize("case", golden.cases("bitnet", "pack"))
def test_golden_packing(case):
    assert_same_bits(pack_int2(case["w"]), case["gpu"])
    assert_same_bits(unpack_int2(case["gpu"]), case["w"])
    assert_same_bits(pack_int2(case["w"].T.contiguous().T), case["gpu"])


@pytest.mark.parametrize("fragment_layout", [False, True])
def test_any_bytes_survive_unpacking(fragment_layout):
    packed = torch.randint(-128, 128, (48, 96), dtype=torch.int8)
    assert_same_bits(layout.pack(layout.unpack(packed, fragment_layout), fragment_layout), packed)


@on(ONE_OF_EACH)
@pytest.mark.parametrize("case", golden.cases("bitnet", "quant"))
def test_golden_quantising(machine, case):
    dtype = DTYPES[case["cfg"]["dtype"]]
    with machine.running():
        a, s = quantize_activations(machine.put(case["x"].to(dtype)))
    # The original works fp16 in fp16, where a small token's scale overflows.
    in_fp32 = quantised_in_numpy(case["x"].to(dtype).float())
    want = in_fp32 if dtype == torch.float16 else (case["q"], case["s"].to(dtype)[:, None])
    assert_same_bits(a, want[0])
    assert_same_bits(s, want[1])


def quantised_in_numpy(x):
    def rounded(values):
        return torch.from_numpy(np.float32(values)).to(x.dtype).float().numpy()

    values = x.float().numpy()
    with np.errstate(all="ignore"):
        amax = np.maximum(np.abs(values).max(-1, keepdims=True), rounded([1e-5]))
        s = rounded(rounded(1 / amax) * np.float32(127))
        a = np.nan_to_num(np.clip(np.rint(rounded(values * s)), -128, 127))
    return torch.from_numpy(a.astype(np.int8)), torch.from_numpy(s).to(x.dtype)


@on(ONE_OF_EACH)
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("k", [1, 13, 2560, 8200])
def test_random_and_special_rows(machine, dtype, k):
    x = (torch.randn(2, 3, k) * torch.logspace(-7, 3, 6).view(2, 3, 1)).to(dtype)
    x[0, 1] = 0
    x[1, 0, k // 2], x[1, 1, -1] = float("nan"), -float("inf")
    strided = machine.put(x.transpose(0, 2).contiguous()).transpose(0, 2)
    with machine.running():
        got = quantize_activations(strided)
        assert [part.shape for part in quantize_activations(strided[:0])] == [(0, 3, k), (0, 3, 1)]
    for part, want in zip(got, quantised_in_numpy(x.float() if dtype == torch.float16 else x), strict=True):
        assert_same_bits(part, want)
