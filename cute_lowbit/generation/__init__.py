"""The loop behind `model.generate`: a fused step over a static cache, replayed as a CUDA graph."""
