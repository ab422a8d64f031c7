"""Generating text: a decode loop over a static cache, replayed as a CUDA graph."""
