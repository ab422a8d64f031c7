"""What the bits mean: packing, repacking and reference arithmetic, in plain PyTorch."""
