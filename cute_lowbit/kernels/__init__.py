"""Device code. Importing a module here imports the DSL, so only the compiler does it.

A kernel is a class: its constructor fixes the configuration, `__call__` is host code that launches,
and `kernel` runs on the device. `__call__` takes device addresses (Int64), then scalars, then the
stream; its annotations are all that the compiler needs to build it without tensors or a GPU.
"""
