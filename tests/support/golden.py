"""Expected values that were computed by the formats' original programs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch


def cases(file, prefix=""):
    """Parameters for each case whose name starts with `prefix`: a dict of tensors, with "cfg" parsed."""
    found = {}
    with np.load(Path(__file__).parents[1] / "data" / f"{file}.npz") as arrays:
        for key in arrays:
            name, field = key.split("/", 1)
            if name.startswith(prefix):
                value = json.loads(str(arrays[key])) if field == "cfg" else torch.from_numpy(arrays[key])
                found.setdefault(name, {})[field] = value
    assert found, f"{file}.npz has no case that starts with {prefix!r}"
    return [pytest.param(case, id=name) for name, case in found.items()]
