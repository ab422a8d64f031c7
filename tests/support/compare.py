import torch


def assert_same_bits(got, want):
    """Equal bit for bit, so that -0 is not 0; any NaN stands for any other."""
    got, want = got.cpu(), want.cpu()
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if got.is_floating_point() and got.itemsize == 1:  # PyTorch has few operations on these.
        got, want = got.float(), want.float()
    differs = got != want
    if got.is_floating_point():
        differs = (differs | (got.signbit() != want.signbit())) & ~(got.isnan() & want.isnan())
    wrong = torch.nonzero(differs)
    assert not len(wrong), (
        f"{len(wrong)} of {got.numel()} differ; at {wrong[0].tolist()} "
        f"got {got[tuple(wrong[0])].item()}, wanted {want[tuple(wrong[0])].item()}"
    )
