"""The product of activations and packed weights: choosing a mainloop and a tile, and their kernels."""
