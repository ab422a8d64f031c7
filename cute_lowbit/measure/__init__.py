"""Verifying and timing kernels, for `cute-lowbit bench`, `check` and `tune`."""
