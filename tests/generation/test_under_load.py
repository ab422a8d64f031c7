"""Many calls of mixed lengths and batches repeat their answers, and leave no more behind than the first."""

import gc
import itertools
import random

import pytest
import torch

from cute_lowbit import from_pretrained
from tests.checkpoints import made
from tests.generation.common import ours
from tests.support.machines import GPU_DEVICE, gpu_only

ORDERS = 10
SAMPLING = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2}


def held_after_each_round(model, rounds, measure):
    """Every round has the same 25 calls, and ends with the same four, whose caches the model keeps.

    The order decides which caches coexist, and so the peak. Rounds therefore take turns at ten orders.
    """
    choose, answers, held = random.Random(0), {}, []
    calls = [
        (torch.randint(2, 128, (choose.randint(1, 6), round(400 ** choose.random()))), choose.randint(1, 6))
        for _ in range(25)
    ]
    calls[-4:] = [(torch.randint(2, 128, (batch, 5)), 6) for batch in range(7, 11)]
    orders = [[*choose.sample(range(21), 21), *range(21, 25)] for _ in range(ORDERS)]
    for order in itertools.islice(itertools.cycle(orders), rounds):
        for index in order:
            ids, count = calls[index]
            torch.manual_seed(index)
            options = {"max_new_tokens": count, "eos_token_id": None} | (SAMPLING if index % 2 else {})
            tokens = ours(model, ids.to(model.device), **options).tolist()
            assert answers.setdefault(index, tokens) == tokens
        gc.collect()
        held.append(measure())
    return held


def bytes_of_all_tensors():
    storages = [each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor]
    return sum({each.data_ptr(): each.nbytes() for each in storages if each.device.type == "cpu"}.values())


@pytest.mark.parametrize("rounds", [3, pytest.param(40, marks=pytest.mark.exhaustive)])
def test_with_emulated_graphs(quick_collections, tmp_path, captures, rounds):
    made.grouped_model(tmp_path, act_order=True)
    model = from_pretrained(tmp_path)
    _, *held = held_after_each_round(model, rounds, lambda: captures.clear() or bytes_of_all_tensors())
    assert max(held) == held[0] > 0


@gpu_only
def test_a_thousand_calls_on_a_gpu(tmp_path, back_to_back):
    made.grouped_model(tmp_path, act_order=True)
    model = from_pretrained(tmp_path, device_map=GPU_DEVICE)
    held = held_after_each_round(
        model, 40, lambda: (torch.cuda.memory_allocated(), torch.cuda.memory_reserved())
    )
    allocated, reserved = zip(*held, strict=True)
    assert max(allocated) == allocated[0]
    assert max(reserved) == max(reserved[:ORDERS])
