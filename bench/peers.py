"""Which peers meet which problem."""

from functools import partial

from bench import humming_experts, humming_peer, torch_peers, vllm_peers
from cute_lowbit.measure import bitnet, exl3, experts, fp4, gptq, qtip
from cute_lowbit.measure.cases import Builder, Problem
from cute_lowbit.measure.worker import Plan, Rivals

_TORCH_PEERS: dict[type[Problem], dict] = {
    bitnet.Ternary: {"cublas": torch_peers.bf16_matmul, "int_mm": torch_peers.int_mm},
    bitnet.Forward: {"cublas": torch_peers.bf16_forward},
    bitnet.Eager: {"cublas": torch_peers.bf16_matmul},
    gptq.Int4: {"cublas": torch_peers.fp16_matmul, "int4pack": torch_peers.int4pack},
    gptq.ZeroPoints: {"cublas": torch_peers.fp16_matmul, "int4pack": torch_peers.int4pack},
    gptq.ActOrder: {"cublas": torch_peers.fp16_matmul},
    gptq.OtherWidth: {"cublas": torch_peers.fp16_matmul},
    qtip.Trellis: {"cublas": torch_peers.fp16_matmul},
    exl3.Layer: {"cublas": torch_peers.fp16_matmul},
    qtip.Layer: {"cublas": torch_peers.fp16_matmul},
    **{each: {"cublas": torch_peers.bf16_dense} for each in (fp4.Nvfp4, fp4.Mxfp4, fp4.Fp8, fp4.BlockFp8)},
}


class Peers(Rivals):
    packages = ("humming-kernels", "triton", "vllm")

    def prepare(self, plan: Plan) -> None:
        if not all(map(plan.skips, humming_peer.USES_PDL)):
            humming_peer.precompile(plan.cells, plan.device)
        modes = [mode for name, mode in humming_experts.MODES.items() if not plan.skips(name)]
        humming_experts.precompile(plan.cells, modes, plan.device)

    def builders(self, problem: Problem) -> dict[str, Builder]:
        builders = vllm_peers.builders(problem)
        if type(problem) in humming_peer.PROBLEMS:
            builders |= {
                name: partial(humming_peer.contender, problem, pdl)
                for name, pdl in humming_peer.USES_PDL.items()
            }
        if isinstance(problem, experts.Mixture):
            builders |= {
                name: partial(humming_experts.contender, problem, mode)
                for name, mode in humming_experts.MODES.items()
            }
        return builders | {
            name: partial(peer, problem) for name, peer in _TORCH_PEERS.get(type(problem), {}).items()
        }

    def floor(self, problem: Problem, m: int) -> float | None:
        from bench import floors  # It needs Triton.

        return floors.floor_us(problem, m)
