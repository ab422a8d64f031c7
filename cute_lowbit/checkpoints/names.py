"""Which tensor of a model each stored tensor is, by the renaming that transformers does while loading."""

import re
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from cute_lowbit.checkpoints.tensors import Tensors

# Old releases of transformers saved these, and the model works them out for itself.
_COMPUTED = re.compile(r"rotary_emb\.inv_freq$|(^|\.)position_ids$|(attn|attention)\.(masked_)?bias$")


class Names:
    def __init__(self, skeleton: Any, tensors: Tensors, key_mapping: dict[str, str] | None) -> None:
        transforms = get_model_conversion_mapping(skeleton, key_mapping)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._skeleton, self._tensors = skeleton, tensors
        self.expected = skeleton.state_dict()
        self._buffers = {name for name, _ in skeleton.named_buffers(remove_duplicate=False)}

    def in_model(self, stored: str) -> tuple[str, list[str]]:
        """Its name in the model. If transformers splits or merges it, also all that it goes into."""
        prefix = self._skeleton.base_model_prefix
        name, source = rename_source_key(stored, self._renamings, self._converters, prefix, self.expected)
        if name not in self.expected and stored in self.expected:
            return stored, []
        if source is None:
            return name, []
        targets = next(each for each in self._converters if source in each.source_patterns).target_patterns
        return name, [name.replace(targets[0], target) for target in targets]

    def modules(self) -> dict[str, str]:
        """The stored name of each module with a weight, whether or not the checkpoint holds it packed."""
        found: dict[str, str] = {}
        for owner in dict.fromkeys(name.rpartition(".")[0] for name in self._tensors.names()):
            name, converted = self.in_model(f"{owner}.weight")
            if name not in self.expected or not name.endswith(".weight") or converted:
                continue
            if (other := found.setdefault(name.removesuffix(".weight"), owner)) != owner:
                raise self._tensors.error(owner, f"and {other} are two names of one layer")
        return found

    def is_computed(self, stored: str) -> bool:
        prefix = self._skeleton.base_model_prefix
        return bool(_COMPUTED.search(stored) or {stored, f"{prefix}.{stored}"} & self._buffers)

    def is_unused(self, stored: str) -> bool:
        """Whether the architecture itself says that it has no use for it, as for a speculative head."""
        if stored.startswith("lm_head.") and self._skeleton.get_output_embeddings() is None:
            return True  # The caller asked for the model without its head.
        return _any_match(self._skeleton._keys_to_ignore_on_load_unexpected, stored)

    def missing(self, provided: set[str]) -> list[str]:
        tied = self._skeleton.all_tied_weights_keys
        have = provided | {source for target, source in tied.items() if target in provided}
        optional = self._skeleton._keys_to_ignore_on_load_missing
        lacking = (name for name in self.expected if name not in have and tied.get(name) not in have)
        return [name for name in lacking if not _any_match(optional, name)]


def _any_match(patterns: Any, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())
