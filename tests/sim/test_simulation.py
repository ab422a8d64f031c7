"""The `simulate` context: its schedules, its counts, its arguments and its host code."""

import pytest
import torch

from cute_lowbit import bitlinear_fused_int8xint2, pack_int2, sim, simulate
from cute_lowbit.sim import SimulationError, host
from tests.sim import programs
from tests.support import bitnet
from tests.support.compare import assert_same_bits


def order_of_warps(schedule, seed=0):
    counter, order = torch.zeros(1, dtype=torch.int32), torch.full((8,), -1, dtype=torch.int32)
    body = """
        setp.ne.u32 p0, lane, 0; @p0 ret;
        atom.global.add.u32 r0, [g0], 1;
        mad.wide.u32 d0, r0, 4, g1; mad.lo.u32 r1, block, 4, warp; st.global.u32 [d0], r1;
    """
    programs.run(body, counter, order, threads=128, blocks=2, schedule=schedule, seed=seed)
    return order.tolist()


def has_landed_when_first_polled(schedule, seed=0):
    landed = torch.full((4,), -1, dtype=torch.int32)
    body = f"""
        mbarrier.init.shared.b64 [base+16], 1; fence.mbarrier_init.release.cluster;
        mbarrier.arrive.expect_tx.shared.b64 _, [base+16], 16;
        cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [base], [g0], 16, [base+16];
        bra poll;
    poll:
        mbarrier.test_wait.parity.shared.b64 p0, [base+16], 0;
        {programs.wait("base+16")}
        selp.u32 r0, 1, 0, p0; st.global.u32 [g0], r0;
    """
    programs.run(body, landed, threads=1, schedule=schedule, seed=seed)
    return landed[0].item()


def test_eager_and_late_are_opposite_extremes():
    assert order_of_warps("eager") == list(range(8))
    assert order_of_warps("late") == list(range(8))[::-1]
    assert (has_landed_when_first_polled("eager"), has_landed_when_first_polled("late")) == (1, 0)


def test_a_random_schedule_depends_on_its_seed_alone():
    orders = [order_of_warps("random", seed) for seed in range(6)]
    assert orders == [order_of_warps("random", seed) for seed in range(6)]
    assert len(set(map(tuple, orders))) == 6
    assert {has_landed_when_first_polled("random", seed) for seed in range(100)} == {0, 1}


def test_instructions_are_counted_once_for_each_warp_that_executes_them():
    body = "@leader neg.s32 r0, tid; bra past; not.b32 r0, tid; past: bar.sync 0;"
    counts = programs.run(body, threads=96, blocks=2).instructions
    assert (counts["neg.s32"], counts["not.b32"], counts["bar.sync"]) == (2, 0, 6)


@pytest.mark.parametrize(
    "launch",
    [
        {"threads": 1056},
        {"blocks": 0},
        {"blocks": 3, "cluster": 2},
        {"blocks": 2, "cluster": 2, "target": "sm_80"},
    ],
)
def test_a_launch_that_cuda_would_refuse(launch):
    with pytest.raises(SimulationError, match="CUDA would refuse"):
        programs.run("", **launch)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sm_100"], "target is 'sm_100'"),
        (["sm_80", "lazy"], "schedule is 'lazy'"),
        (["sm_80", "late", 0.5], "seed is 0.5"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        simulate(*arguments)


def test_simulations_nest_and_end_with_their_block():
    with simulate("sm_80") as outer:
        with pytest.raises(KeyError), simulate("sm_90a") as inner:
            assert sim.active() is inner
            raise KeyError
        assert sim.active() is outer
    assert sim.active() is None


def check_product():
    a, w, s, ws = bitnet.problem(1, 16, 128)
    with simulate("sm_80") as run:
        got = bitlinear_fused_int8xint2(a, pack_int2(w), s, ws, backend="mma")
    assert_same_bits(got, bitnet.expected(a, w, s, ws))
    assert run.launches


def test_a_missing_c_compiler_is_named(monkeypatch, tmp_path):
    check_product()
    with monkeypatch.context() as patch:
        patch.setattr(host, "_worker", None)
        patch.setenv("PATH", str(tmp_path))
        with pytest.raises(SimulationError, match=r"needs a C compiler.*gcc, cc or clang on PATH"):
            check_product()
    check_product()


def test_a_worker_that_has_died_is_replaced():
    check_product()
    host._worker._process.kill()
    host._worker._process.wait()
    check_product()
