"""Programmatic dependent launch: starting while the previous kernel in the stream still runs.

Such a kernel may read only what was final before its predecessor began, and write nothing,
until it has called `wait`. Before sm_90 these functions do nothing.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Int32
from cutlass.cutlass_dsl import BaseDSL


def supported() -> bool:
    return BaseDSL._get_dsl().get_arch_enum().major >= 9


def launch_options(requested: Int32) -> dict[str, Any]:
    """Kernels can share an SM only if they agree on how its L1 is divided, so all ask for the same."""
    return {"use_pdl": requested if supported() else False, "preferred_smem_carveout": 100}


def launch(
    kernel: Any, requested: Int32, stream: Any, grid: list, threads: int, smem: int = 0, **options: Any
) -> None:
    """Launch a kernel that has been given its arguments. `options` overrule the usual ones."""
    kernel.launch(grid=grid, block=[threads], smem=smem, stream=stream, **launch_options(requested) | options)


def wait() -> None:
    if supported():
        cute.arch.griddepcontrol_wait()


def launch_dependents() -> None:
    if supported():
        cute.arch.griddepcontrol_launch_dependents()
