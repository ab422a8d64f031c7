import gc
import os

import pytest
import torch


def pytest_configure(config):
    # Tracing and decoding a kernel make many objects that live on, which each collection walks again.
    gc.set_threshold(20_000)
    if config.getoption("numprocesses", None):
        # For the workers, and what they start. Idle threads spin, on cores that the other workers need.
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def pytest_collection_modifyitems(items):
    """Side by side at the start, they go to one worker, and no other builds those kernels again."""
    items.sort(key=lambda item: item.get_closest_marker("calibration") is None)


@pytest.fixture(autouse=True)
def seeded_and_poisoned():
    """In its deterministic mode PyTorch fills new tensors with NaN or the largest integer."""
    torch.manual_seed(0)
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture
def back_to_back(seeded_and_poisoned):
    """No poison: the kernels that write it would keep ours from overlapping each other."""
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture
def quick_collections():
    """The collector, and `gc.get_objects`, see only what this test makes."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def may_register(monkeypatch):
    """Undoes `cute_lowbit.register()`, since other tests take transformers' own loaders for their answers."""
    from transformers import PreTrainedModel
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING as table

    from cute_lowbit.checkpoints import methods, registration

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", vars(PreTrainedModel)["from_pretrained"])
    for name in methods.NAMES:
        monkeypatch.setitem(table, name, table.get(name))
        if table[name] is None:
            del table[name]
    yield
    registration.register.cache_clear()
