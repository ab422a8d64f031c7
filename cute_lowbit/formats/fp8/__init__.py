"""8-bit floats, with a scale for the layer, for each output or for each block."""
