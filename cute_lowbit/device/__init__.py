"""The instructions and idioms that kernels are written in. Only the compiler imports these."""
