"""A call of `generate`, as transformers has prepared it for its own loop."""

from typing import Any, NamedTuple

import torch
import transformers

from cute_lowbit.generation import positions

CACHE_NAMES = ("cache", "past_key_values")  # The second is the older.
_HARMLESS = {"attention_mask", "position_ids", "logits_to_keep", "use_cache", "tokenizer", *CACHE_NAMES}
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
# The others round the cache, or keep it off the GPU.
_EXACT_CACHES = (None, "dynamic", "static", "sliding_window", "hybrid", "hybrid_chunked")


class Request(NamedTuple):
    ids: torch.Tensor
    starts: torch.Tensor | None
    """Each row's count of left padding, unless none has any."""
    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    caches: dict[str, Any]
    """The empty one that the result has to hold, if it holds one, under this release's name for it."""
    has_token_types: bool
    """They are all 0, which in a vision-language model marks text."""
    backend: str = "auto"
    """Of the operations that are no products."""

    @property
    def max_length(self) -> int:
        """For sizing. Only the criteria end the loop."""
        return self.criteria.max_length or self.config.max_length

    def keeps(self, what: str) -> bool:
        return bool(self.config.return_dict_in_generate and getattr(self.config, f"output_{what}"))


def request_of(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> Request | None:
    """From the arguments of transformers' sampling loop. None if they ask for anything that we don't do."""
    ids, config = input_ids, generation_config
    inputs = {name: value for name, value in inputs.items() if not _is_absent(value)}
    types = [inputs.pop(name) for name in _TOKEN_TYPES if name in inputs]
    caches = {name: inputs[name] for name in CACHE_NAMES if name in inputs}
    if (
        synced_gpus
        or not _is_plain(config)
        # In a checkpoint that is left over from training, and changes no answer.
        or (not config.use_cache and model.generation_config.use_cache is not False)
        or inputs.keys() - _HARMLESS
        or any(each.any() for each in types)
        or any(getattr(cache, "_is_user_defined", False) for cache in caches.values())
        or ids.dim() != 2
        or not ids.numel()
        or torch._C._is_any_autocast_enabled()
    ):
        return None
    if not config.return_dict_in_generate:
        caches = {}
    elif [type(cache) for cache in caches.values()] != [transformers.DynamicCache]:
        return None
    starts = _left_padding(ids, inputs.get("attention_mask"), inputs.get("position_ids"))
    if starts is None:
        return None
    padding = starts if starts.any() else None
    request = Request(
        ids, padding, logits_processor, stopping_criteria, config, streamer, caches, bool(types)
    )
    return None if positions.goes_stale(model.config, ids.shape[1], request.max_length) else request


def _is_absent(value: Any) -> bool:
    """A model with a tower gets an empty dictionary of its features."""
    return value is None or (type(value) is dict and not value)


def _is_plain(config: Any) -> bool:
    return (
        config.cache_implementation in _EXACT_CACHES
        and not (config.output_attentions or config.output_hidden_states)
        and not (config.is_assistant or config.prefill_chunk_size)
    )


def _left_padding(ids: torch.Tensor, mask: torch.Tensor | None, places: torch.Tensor | None) -> Any:
    """Its length in each row, or None unless every row is padding and then tokens that count from 0."""
    mask = torch.ones_like(ids) if mask is None else mask.to(ids.device)
    if mask.shape != ids.shape:
        return None
    starts = (mask == 0).sum(dim=1, keepdim=True)
    counted = torch.arange(ids.shape[1], device=ids.device) - starts
    is_right = (mask == (counted >= 0)) & (starts < ids.shape[1])
    if places is not None:
        if places.shape not in (ids.shape, (1, ids.shape[1])):
            return None
        is_right &= (places.to(ids.device) == counted) | (counted < 0)
    return starts.flatten().int() if is_right.all() else None
