"""Two and four gloo processes against one. Each checks its own results."""

import multiprocessing
import os
import socket

import pytest
import torch
import torch.distributed as dist

from cute_lowbit import BitLinear, from_pretrained, pack_int2, quantize_activations
from tests.checkpoints import made
from tests.checkpoints.made import error, logits
from tests.checkpoints.made_floats import float_model
from tests.generation.common import stepwise
from tests.support import bitnet, gptq
from tests.support.compare import assert_same_bits

TOLERANCES = {
    "gptq": 5e-3,
    "uneven": 5e-3,
    "qtip": 5e-3,
    "floats": 5e-3,
    "bitnet": 1e-6,
    "bitnet with norms": 1e-6,
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    tied = made.dense_model("qwen2", tie_word_embeddings=True, intermediate_size=512)
    made.grouped_model(root / "gptq", model=tied, act_order=True)
    uneven = made.dense_model(
        "qwen3", num_attention_heads=9, num_key_value_heads=3, head_dim=16, vocab_size=131
    )
    made.grouped_model(root / "uneven", model=uneven, special={"model.layers.0.mlp.down_proj": None})
    float_model(root / "floats", "modelopt", "nvfp4", "tensor", made.dense_model(dtype="float16"))
    made.qtip_model(root / "qtip", split_for_tp=True)
    made.bitnet_model(root / "bitnet", dtype=torch.bfloat16, linear_class="autobitlinear")
    made.bitnet_model(root / "bitnet with norms", made.dense_model(mlp_bias=True), use_rms_norm=True)
    made.qtip_model(root / "whole qtip")
    made.grouped_model(root / "gpt2", model=made.dense_model("gpt2"))
    return root


def held_bytes(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def check_models(folders, size):
    for name, tolerance in TOLERANCES.items():
        whole = from_pretrained(folders / name, tensor_parallel=False)
        part = from_pretrained(folders / name, device_map="cpu")
        assert error(logits(part), logits(whole)) < tolerance, name
        assert held_bytes(part) < (1 / size + 0.2) * held_bytes(whole), name
        if name == "bitnet":
            assert part.generate(made.IDS, max_new_tokens=4).equal(whole.generate(made.IDS, max_new_tokens=4))
        with pytest.raises(RuntimeError, match="split over processes has no backward"):
            part.model.layers[0].mlp(
                torch.ones(1, 128, dtype=part.dtype, requires_grad=True)
            ).sum().backward()
        assert error(stepwise(part), stepwise(whole)) < tolerance, name
    with pytest.raises(ValueError, match="tensor_parallel=False"):
        from_pretrained(folders / "gptq", device_map="cpu").save_pretrained(folders / "saved")
    with pytest.raises(ValueError, match=r"q_proj can't be split.*Hadamard"):
        from_pretrained(folders / "whole qtip", device_map="cpu")
    with pytest.raises(ValueError, match="Llama's blocks"):
        from_pretrained(folders / "gpt2", device_map="cpu")


def check_mixtures(rank, size):
    for name in ("qwen3moe-nvfp4", "deepseek-w4a16", "gptoss-mxfp4"):
        whole = from_pretrained(made.DATA / name, dtype="float32", tensor_parallel=False)
        part = from_pretrained(made.DATA / name, dtype="float32", device_map="cpu")
        assert error(logits(part), logits(whole)) < 1e-5, name
        mine, every = (model.model.layers[1].mlp.experts.dequantize()[0] for model in (part, whole))
        assert mine.equal(every.chunk(size)[rank]), name


def check_layers(rank, size):
    def mine(x):
        return x.chunk(size, dim=-1)[rank]

    torch.manual_seed(1)
    _, w, _, ws = bitnet.problem(1, 48, 160, scales=2)
    bias, x = torch.randn(48), torch.randn(2, 3, 160).bfloat16()
    x[0, 0, 0], x[0, 1, -1], x[0, 2] = 50, torch.nan, 0
    layer = BitLinear(pack_int2(w), ws, segments=[32, 16], bias=bias)
    part = layer.shard("row", rank, size, group=dist.group.WORLD)
    a, s = quantize_activations(x)
    want = bitnet.expected(a, w, s, ws, [32, 16], bias)
    assert_same_bits(part(mine(x)), want)
    assert_same_bits(part.matmul(mine(a), s), want)
    assert part(mine(x[:0])).shape == (0, 3, 48)
    with pytest.raises(ValueError, match="the size of group"):
        layer.shard("row", 0, 1, group=dist.group.WORLD)

    checkpoint, x = gptq.checkpoint(32, 256, 32, act_order=True, bias=True), torch.randn(3, 256).half()
    part = checkpoint.layer().shard("row", rank, size, group=dist.group.WORLD)
    assert error(part(mine(x)), checkpoint.answer(x)) < 1e-3
    assert part.dequantize().equal(mine(checkpoint.weights(torch.float16).T))


def process(rank, size, port, folders):
    """Has the environment that torchrun gives."""
    settings = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in settings.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    check_models(folders, size)
    check_mixtures(rank, size)
    check_layers(rank, size)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("size", [2, 4])
def test_several_processes_answer_as_one_does(folders, size):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    # Importing takes longer than all the rest, so the processes share one import.
    models = [f"transformers.models.{name}.modeling_{name}" for name in ("llama", "bitnet", "qwen2", "qwen3")]
    multiprocessing.set_forkserver_preload([__name__, "cute_lowbit.checkpoints.loading", *models])
    torch.multiprocessing.start_processes(process, (size, port, folders), size, start_method="forkserver")
