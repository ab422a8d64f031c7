"""The tensor maps that the DSL's host code writes for known tensors decode to those tensors."""

import pytest
import torch

from cute_lowbit.sim import SimulationError, tensor_map
from cute_lowbit.sim.memory import GlobalMemory
from tests.sim import calibration

pytestmark = pytest.mark.calibration


def raw_maps(name):
    launch = calibration.run(name, "late")[2].launches[0]
    return [raw for raw in launch.parameters if len(raw) == tensor_map.SIZE], launch.tensors


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # Element type, shape, strides, box and swizzle, for A and then B. Two blocks share each tile of B.
        (
            "nvidia-int8-ragged",
            [("u8", (1328, 264), (1328,), (128, 128), 128), ("u8", (1328, 136), (1328,), (128, 48), 128)],
        ),
        (
            "nvidia-bf16-pair",
            [("bf16", (128, 264), (256,), (64, 128), 128), ("bf16", (128, 72), (256,), (64, 32), 128)],
        ),
        (
            "nvidia-wgmma",
            [("f16", (80, 264), (160,), (64, 128), 128), ("f16", (80, 72), (160,), (64, 32), 128)],
        ),
        ("nvidia-mixed-int4", [("u4", (256, 128), (128,), (128, 128), 64)]),
    ],
)
def test_known_tensors(name, expected):
    maps, tensors = raw_maps(name)
    wanted = [
        tensor_map.TensorMap(t.data_ptr(), *fields) for t, fields in zip(tensors, expected, strict=False)
    ]
    assert [tensor_map.decode(raw) for raw in maps[: len(expected)]] == wanted


def test_an_unknown_control_bit_is_refused():
    raw = bytearray(raw_maps("nvidia-wgmma")[0][0])
    raw[9] |= 1 << 3
    with pytest.raises(SimulationError, match="control word"):
        tensor_map.decode(bytes(raw))


@pytest.mark.parametrize("corner", [(0, 0), (32, 3), (-16, -2), (48, 0), (0, -4)])
def test_a_tile_is_clipped_to_its_tensor(corner):
    rows = torch.randint(1, 256, (5, 64), dtype=torch.uint8)
    layout = tensor_map.TensorMap(rows.data_ptr(), "u8", (48, 5), (64,), (32, 4), 16)
    tile = torch.zeros(layout.tile_shape, dtype=torch.uint8)
    if inside := layout.clip(GlobalMemory([(rows.data_ptr(), rows.data_ptr() + rows.numel())]), corner):
        tile.numpy()[inside[0]] = inside[1]
    padded = torch.nn.functional.pad(rows[:, :48], (32, 32, 4, 4))
    assert torch.equal(tile, padded[4 + corner[1] :, 32 + corner[0] :][:4, :32])


def test_a_box_that_does_not_suit_its_swizzle():
    raw = bytearray(raw_maps("nvidia-wgmma")[0][0])
    raw[55] = 31
    with pytest.raises(SimulationError, match=r"\[tensor-map\] a box row of 64 bytes"):
        tensor_map.decode(bytes(raw))


@pytest.mark.parametrize(
    ("corner", "rule"), [((0, 0, 0), "tensor-map"), ((8, 0), "alignment"), ((0, 0), "bounds")]
)
def test_a_bad_tile(corner, rule):
    layout = tensor_map.TensorMap(4096, "u8", (48, 5), (64,), (32, 4), 16)
    with pytest.raises(SimulationError, match=rf"\[{rule}\]"):
        layout.clip(GlobalMemory([(4096, 4096 + 3 * 64)]), corner)
