"""Random GPTQ checkpoints, and their weights worked out in NumPy without any of our code."""

from typing import NamedTuple

import numpy as np
import torch

from cute_lowbit import GPTQLinear


def packed(fields, bits):
    """int32 words that hold the fields of each column as one bit string."""
    columns = np.ascontiguousarray(fields.astype(np.uint8).T)
    string = np.stack([columns >> bit & 1 for bit in range(bits)], axis=-1).reshape(len(columns), -1)
    words = np.ascontiguousarray(np.packbits(string, axis=1, bitorder="little")).view("<i4")
    return torch.from_numpy(words.T.copy())


class Checkpoint(NamedTuple):
    """`codes` is [K, N]; `zeros`, which are the true ones, and `scales` are [groups, N]."""

    codes: np.ndarray
    zeros: np.ndarray
    scales: torch.Tensor
    g_idx: torch.Tensor
    bias: torch.Tensor | None
    config: dict

    def tensors(self):
        """qweight, qzeros, scales and g_idx."""
        bits, less = self.config["bits"], self.config["checkpoint_format"] == "gptq"
        qzeros = packed((self.zeros.T - less) % 2**bits, bits).T.contiguous()
        return packed(self.codes, bits), qzeros, self.scales, self.g_idx

    def layer(self, backend="auto"):
        return GPTQLinear(*self.tensors(), config=self.config, bias=self.bias, backend=backend)

    def weights(self, dtype):
        """[K, N]: the fp32 product, rounded to `dtype`."""
        groups = self.g_idx.numpy()
        differences = (self.codes - self.zeros[groups]).astype(np.float32)
        return torch.from_numpy(differences * self.scales.float().numpy()[groups]).to(dtype)

    def answer(self, x):
        """The float64 product with weights of x's dtype."""
        sums = x.cpu().double() @ self.weights(x.dtype).double()
        return sums if self.bias is None else sums + self.bias.double()

    def inputs(self, chosen):
        """The row shard that holds these inputs. It keeps every group."""
        return self._replace(codes=self.codes[chosen], g_idx=self.g_idx[chosen])


def checkpoint(
    n, k, group_size=128, *, bits=4, sym=False, act_order=False, bias=False, dtype=torch.float16, version=2
):
    size = k if group_size == -1 else group_size
    shape, middle = (-(-k // size), n), 2 ** (bits - 1)
    zeros = torch.full(shape, middle) if sym else torch.randint(int(version == 1), 2**bits, shape)
    return Checkpoint(
        codes=torch.randint(2**bits, (k, n)).numpy(),
        zeros=zeros.numpy(),
        scales=((torch.rand(shape) + 0.25) / (8 * middle)).to(dtype),
        g_idx=((torch.randperm(k) if act_order else torch.arange(k)) // size).int(),
        bias=torch.randn(n).to(dtype) if bias else None,
        config={
            "bits": bits,
            "group_size": group_size,
            "sym": sym,
            "desc_act": act_order,
            "checkpoint_format": "gptq" if version == 1 else "gptq_v2",
        },
    )


def random_layer(n, k, backend="auto", **options):
    """A layer on the CPU, and a function from its input to the float64 answer. Options are `checkpoint`'s."""
    made = checkpoint(n, k, **options)
    return made.layer(backend), made.answer


def assert_as_accurate_as_torch(got, x, weights, bias=None):
    """`got` errs by at most twice what PyTorch's dense product with these [K, N] weights does."""
    got, x = got.to(weights.device), x.to(weights.device)
    exact = x.double() @ weights.double() + (0 if bias is None else bias.double())
    dense = torch.nn.functional.linear(x, weights.T, None if bias is None else bias.to(x.dtype))
    assert (got.dtype, got.shape) == (dense.dtype, dense.shape)
    ours, theirs = ((result.double() - exact).abs().max().item() for result in (got, dense))
    assert ours <= 2 * theirs, f"erred by {ours}, and PyTorch by {theirs}"
