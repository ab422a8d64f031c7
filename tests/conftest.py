import os

import pytest
import torch


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    config.addinivalue_line("markers", "oldest_dsl: the sample that CI repeats on the oldest DSL")
    config.addinivalue_line("markers", "exhaustive: left out by default; run it when a kernel changes")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # Idle threads spin, on cores that the other workers need.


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
