"""BitNet b1.58: ternary weights against int8 activations."""
