"""Argument checks and `torch.library` operators: a file per format."""
