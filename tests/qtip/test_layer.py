"""`TrellisLinear` as a whole: accuracy, range, views, memory and bad input."""

import pytest
import torch

from cute_lowbit import TrellisLinear, simulate
from cute_lowbit.layers.fused import Projection
from cute_lowbit.runtime.devices import Device, Unavailable
from cute_lowbit.runtime.plan import Choice
from tests.support import machines, qtip
from tests.support.compare import assert_same_bits
from tests.support.machines import GPU, ONE_OF_EACH, gpu_only, on
from tests.support.qtip import config

FP16, BF16 = torch.float16, torch.bfloat16
# The shape of a golden case, whose kernels these tests share.
N, K = 64, 128


def forward(machine, problem, x):
    with machine.running():
        return problem.layer(machine.backend).to(machine.device)(machine.put(x)).cpu()


def assert_accurate(got, problem, x):
    """Errs by at most twice what a dense layer of x's dtype does."""
    want, x = problem.expected(x), x.cpu()
    bias = None if problem.bias is None else problem.bias.to(x.dtype)
    dense = torch.nn.functional.linear(x, problem.dense().to(x.dtype), bias)
    assert (got.dtype, got.shape) == (dense.dtype, dense.shape)
    assert (got.cpu() - want).norm() <= 2 * (dense - want).norm()


@on(ONE_OF_EACH)
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_as_accurate_as_a_dense_layer(machine, dtype):
    problem, x = qtip.problem(N, K, bias=dtype is BF16), torch.randn(2, 3, K).to(dtype)
    assert_accurate(forward(machine, problem, x), problem, x)


SIBLINGS = {"qkv": ((2 * N, N, N), {}), "in blocks": ((N, N), {"rcp": 2, "tp_rank": 2, "bias": True})}


@pytest.mark.parametrize(
    ("machine", "name", "launches"),
    machines.crossed(ONE_OF_EACH, [("qkv", 6), ("in blocks", 4)], keep=[("sm_90a", "qkv", 6)]),
)
def test_layers_of_one_input_share_their_transforms_launches(machine, name, launches):
    (widths, options), x = SIBLINGS[name], torch.randn(3, K).half()
    problems = [qtip.problem(n, K, **options) for n in widths]
    layers = [problem.layer(machine.backend).to(machine.device) for problem in problems]
    with machine.running() as run:
        got = Projection(layers)(machine.put(x))
    assert run is None or len(run.launches) == launches
    for part, problem in zip(got.split(widths, 1), problems, strict=True):
        assert_accurate(part, problem, x)


@on(GPU)
@pytest.mark.parametrize(("dtype", "rcp"), [(FP16, 0), (BF16, 1), (FP16, 2)])
def test_larger_layers_at_every_batch_size(machine, dtype, rcp):
    problem = qtip.problem(896, 1280, config(bits=2 + rcp), bias=True, rcp=rcp)
    for m in (1, 9, 65, 300):
        x = torch.randn(m, 1280).to(dtype)
        assert_accurate(forward(machine, problem, x), problem, x)


@on(ONE_OF_EACH)
@pytest.mark.parametrize(
    ("x_size", "su_size"), [(2e4, 1.0), (1e-2, 1.0), (1e-2, 2.0**-12), (1e3, 2.0**12)], ids=str
)
def test_fp16_has_room_wherever_the_scale_is_kept(machine, x_size, su_size):
    """Unscaled, the first case's sums would pass 65504, and the last two's inputs would leave fp16."""
    problem, x = qtip.problem(N, K), (x_size * torch.randn(4, K).clamp(-3, 3)).half()
    problem = problem._replace(SU=problem.SU * su_size, SV=problem.SV / su_size)
    assert_accurate(forward(machine, problem, x), problem, x)


@on(ONE_OF_EACH)
def test_bf16_keeps_its_range(machine):
    problem, x = qtip.problem(N, K, bias=True), torch.randn(4, K).bfloat16()
    problem = problem._replace(bias=0 * problem.bias)
    ordinary = forward(machine, problem, x)
    for size in (2.0**-80, 2.0**100):
        assert_same_bits(forward(machine, problem, x * size), ordinary * size)


def test_the_constructor_takes_views_and_any_float_dtype_and_keeps_its_own_copies():
    problem, x = qtip.problem(N, K, bias=True), torch.randn(3, K).half()
    given = problem._replace(
        trellis=problem.trellis.T.contiguous().T,
        tlut=problem.tlut.T.contiguous().T,
        SU=torch.nn.Parameter(problem.SU.double()),
        SV=problem.SV.repeat_interleave(2)[::2],
        bias=problem.bias.clone(),
        config=problem.config | {"codebook": "bitshift", "skip_list": None},
    )
    layer = given.layer()
    for tensor in (*given[:4], given.bias):
        tensor.data.zero_()
    assert_same_bits(layer(x), problem.layer()(x))


@pytest.mark.parametrize(
    ("params", "dtype", "reason"),
    [
        (config(td_x=4, td_y=32), FP16, "tiles are 4 x 32"),
        (config("1mad", 9), FP16, "9 bits per weight"),
        (config(), torch.float32, "x is float32"),
    ],
)
def test_what_no_kernel_multiplies_is_right_but_warns(params, dtype, reason):
    problem, x = qtip.problem(N, K, params), torch.randn(3, K).to(dtype)
    assert_same_bits(problem.layer().state_dict()["trellis"], problem.trellis)
    with simulate("sm_90a"):
        with pytest.warns(RuntimeWarning, match=reason):
            assert_accurate(problem.layer()(x), problem, x)
        with pytest.raises(Unavailable, match=reason):
            problem.layer("mma")(x)


def test_a_matrix_is_the_same_when_it_is_decoded_in_bands(monkeypatch):
    monkeypatch.setattr("cute_lowbit.formats.trellises._WEIGHTS_AT_ONCE", 1000)
    problem, x = qtip.problem(96, 160, config(bits=3), rcp=1, tp_rank=4), torch.randn(3, 160).half()
    torch.testing.assert_close(problem.layer().dequantize(), problem.dense().float())
    assert_accurate(problem.layer()(x), problem, x)


@pytest.mark.parametrize("params", [config(bits=2), config(bits=3), config("3inst"), config("quantlut")])
@pytest.mark.parametrize(("n", "k"), [(256, 256), (192, 576), (688 * 2, 172 * 8)])
def test_a_layer_holds_little_more_than_its_checkpoint(params, n, k):
    problem = qtip.problem(n, k, params)
    layer = problem.layer()
    layer(torch.randn(1, k).half())
    tensors = [*layer.buffers(), *filter(torch.is_tensor, vars(layer).values())]
    held = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    assert held <= 1.05 * sum(tensor.nbytes for tensor in problem[:4] if tensor is not None)


@gpu_only
def test_a_call_makes_no_dense_copy():
    layer = qtip.problem(2048, 2048).layer().to(machines.GPU_DEVICE)
    x = torch.randn(100, 2048).half().to(machines.GPU_DEVICE)
    layer(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    layer(x)
    assert torch.cuda.max_memory_allocated() - before <= 3 * x.nbytes


def test_a_layers_plans_cover_every_batch_size():
    weights, choice = qtip.problem(32, 4096).layer()._packed, Choice(Device("sm_90a", 132))
    listed = {recipe for plan in weights.plans(choice, FP16) for recipe in plan.recipes}
    assert {recipe for m in range(1, 1100, 7) for recipe in weights.plan(choice, m, FP16).recipes} <= listed
    assert sum(recipe.kernel.endswith("Hadamard") for recipe in listed) == 3


def zeros(*shape, dtype=FP16, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"config": None}, TypeError, "config is a NoneType"),
        ({"config": config("hyb")}, ValueError, "decode_mode'] is 'hyb'"),
        ({"config": {"decode_mode": "lut"}}, ValueError, "config has no 'L'"),
        ({"config": config(bits="2")}, TypeError, "'K'.* is '2'; wanted an integer"),
        ({"config": config(V=1)}, ValueError, "'V'.* is 1; wanted 2"),
        ({"config": config("lut")}, ValueError, "'tlut_bits'.* is 9; wanted 16"),
        ({"config": config("quantlut", V=3)}, ValueError, "wanted a multiple of V = 3"),
        ({"config": config(bits=3)}, ValueError, r"trellis has shape \[32, 32\]; wanted \[32, 48\]"),
        ({"config": config("3inst")}, ValueError, "tlut was given"),
        ({"trellis": zeros(32, 32)}, TypeError, "trellis has dtype float16"),
        ({"tlut": None}, TypeError, "tlut is a NoneType"),
        ({"tlut": zeros(2, 512)}, ValueError, r"tlut has shape \[2, 512\]; wanted \[512, 2\]"),
        ({"SU": zeros(512), "SV": zeros(16)}, ValueError, "SV has shape .* multiple of 32"),
        ({"SU": zeros(K, dtype=torch.int8)}, TypeError, "SU has dtype int8"),
        ({"SV": zeros(N, device="meta")}, ValueError, "SV is on meta"),
        ({"bias": zeros(K)}, ValueError, r"bias has shape \[128\]; wanted \[64\]"),
        ({"rcp": 3}, ValueError, "rcp is 3; wanted 0 to 2"),
        ({"rcp": 1, "tp_rank": 0}, ValueError, "tp_rank is 0"),
        ({"rcp": 2, "tp_rank": 3}, ValueError, "SV has 64 values; wanted a multiple of tp_rank = 3"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        TrellisLinear(**qtip.problem(N, K)._asdict() | changes)


@pytest.mark.parametrize(("k", "rcp", "width"), [(352, 0, 352), (48, 1, 6), (10944, 0, 10944)])
def test_a_width_without_a_transform_is_refused(k, rcp, width):
    with pytest.raises(ValueError, match=f"SU has {k} values.* no Hadamard transform of width {width}"):
        qtip.problem(16, k, config("3inst"), rcp=rcp).layer()
