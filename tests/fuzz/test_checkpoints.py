"""A damaged checkpoint gives its old logits, or an error that names a file."""

import json
import random
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from cute_lowbit import from_pretrained
from tests.checkpoints import made
from tests.checkpoints.made_floats import float_model
from tests.fuzz import mutations

MAKERS = {
    **{folder.name: partial(shutil.copytree, folder) for folder in sorted(made.DATA.iterdir())},
    "bitnet": made.bitnet_model,
    "qtip": made.qtip_model,
    "act-order": partial(made.grouped_model, act_order=True, version=1),
    "ct-zeros": partial(made.grouped_model, method="compressed-tensors"),
    "modelopt": partial(float_model, container="modelopt", kind="nvfp4"),
    "fp8": partial(float_model, container="fp8", kind="block"),
}
SETTINGS = ("quantization_config", "quip_params")
# Another value of these, a layer without its mark or with one scale, is another model and as valid.
FREE_SETTINGS, FREE_PARTS = ("rotation", "L"), {"mul1": None, "mcg": None, "weight_scale": 1}
ROUNDS, IDS = 4, made.IDS % 32


class Folder:
    def __init__(self, path):
        self.path, self.want, self.faults = path, made.logits(from_pretrained(path), IDS), []
        self.refused = 0

    def load_with(self, name, content, damage, may_differ=False):
        file = self.path / name
        original = file.read_bytes()
        save_file(content, file) if isinstance(content, dict) else file.write_bytes(content)
        try:
            model = from_pretrained(self.path)
            if not may_differ and not made.error(made.logits(model, IDS), self.want) < 1e-2:
                self.faults.append(f"{damage}: other logits")
        except Exception as error:
            self.refused += 1
            if not isinstance(error, ValueError | FileNotFoundError) or str(self.path) not in str(error):
                self.faults.append(f"{damage}: {error!r}"[:300])
        file.write_bytes(original)


@pytest.fixture
def folder(request, tmp_path):
    MAKERS[request.param](tmp_path / "model")
    return Folder(tmp_path / "model")


@mutations.seeds
@pytest.mark.parametrize("folder", MAKERS, indirect=True)
def test_mutations(folder, seed):
    choose = random.Random(f"{seed}{sorted(made.tensors_in(folder.path))}")
    for _ in range(ROUNDS):
        for damage in (
            damage_settings,
            damage_settings,
            damage_architecture,
            damage_a_tensor,
            damage_the_header,
        ):
            damage(folder, choose)
    assert not folder.faults, "\n".join(folder.faults)
    assert folder.refused


def damage_settings(folder, choose):
    files = {file.name: json.loads(file.read_bytes()) for file in sorted(folder.path.glob("*config.json"))}
    places = [(name, path) for name in files for path in mutations.places(files[name])]
    name, path = choose.choice(
        [(name, path) for name, path in places if "quant" in name or path[0] in SETTINGS]
    )
    value = choose.choice(mutations.ODD_VALUES)
    content = json.dumps(mutations.replaced(files[name], path, value)).encode()
    folder.load_with(name, content, f"{name} {path} = {value!r}", may_differ=path[-1] in FREE_SETTINGS)


def damage_architecture(folder, choose):
    """Most such values describe another model, as valid."""
    config = json.loads((folder.path / "config.json").read_bytes())
    path = choose.choice([path for path in mutations.places(config) if path[0] not in SETTINGS])
    value = choose.choice(mutations.ODD_VALUES)
    content = json.dumps(mutations.replaced(config, path, value)).encode()
    folder.load_with("config.json", content, f"{path} = {value!r}", may_differ=True)


def damage_a_tensor(folder, choose):
    tensors = made.tensors_in(folder.path)
    part = choose.choice(sorted({name.rpartition(".")[2] for name in tensors}))
    name = choose.choice([name for name in sorted(tensors) if name.endswith(part)])
    new = choose.choice([mutations.reshaped, mutations.retyped])(old := tensors.pop(name), choose)
    if new is not None:
        tensors[name] = new.clone(memory_format=torch.contiguous_format)
    became = "nothing" if new is None else f"{new.dtype} {list(new.shape)}"
    is_valid = part in FREE_PARTS and FREE_PARTS[part] == (None if new is None else new.numel())
    damage = f"{name}, {old.dtype} {list(old.shape)}, became {became}"
    folder.load_with("model.safetensors", tensors, damage, may_differ=is_valid)


def damage_the_header(folder, choose):
    content = (folder.path / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = mutations.text(content[8:end].decode(), choose).encode()
    damaged = len(header).to_bytes(8, "little") + header + content[end:]
    folder.load_with("model.safetensors", damaged, "the header")


@pytest.mark.parametrize(
    ("folder", "path", "value"),
    [
        ("ct-w3a16", ("architectures",), 3),
        ("vl-w4a16", ("vision_config", "model_type"), []),
        ("mixtral-gptq", ("intermediate_size",), 0),
        ("qtip", ("quip_params", "L"), True),
    ],
    indirect=["folder"],
)
def test_mutations_that_few_seeds_reach(folder, path, value):
    config = json.loads((folder.path / "config.json").read_bytes())
    folder.load_with("config.json", json.dumps(mutations.replaced(config, path, value)).encode(), path)
    assert (folder.refused, folder.faults) == (1, [])
