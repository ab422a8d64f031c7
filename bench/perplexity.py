"""`python -m bench.perplexity MODEL`: a dense model's perplexity under each choice of `quantize`."""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from cute_lowbit import from_pretrained
from cute_lowbit.checkpoints.methods.rounding import CHOICES

WINDOWS, TOKENS, BATCH = 16, 512, 4


def windows(model: str) -> torch.Tensor:
    """Evenly spaced in Python's language reference, which every installation has."""
    text = "\n".join(topics[key] for key in sorted(topics))
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(model).encode(text, verbose=False))
    return ids.unfold(0, TOKENS, len(ids) // WINDOWS)[:WINDOWS].contiguous()


@torch.no_grad()
def perplexity(model: Any, ids: torch.Tensor) -> float:
    return float(torch.stack([model(batch, labels=batch).loss for batch in ids.split(BATCH)]).mean().exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a dense checkpoint's folder or hub id")
    name = parser.parse_args().model
    ids = windows(name)
    for choice in (None, *CHOICES):
        if choice:
            model = from_pretrained(name, quantize=choice, dtype="float32")
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        print(f"{choice or 'dense'} {perplexity(model, ids):.2f}", flush=True)


if __name__ == "__main__":
    main()
