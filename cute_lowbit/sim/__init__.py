"""A PTX simulator that runs real kernels, launched by their real host code, on CPU tensors.

It knows nothing about this library's kernels. docs/simulator.md says what it models and checks.
"""

from .errors import SimulationError
from .simulation import Simulation, active, simulate

__all__ = ["Simulation", "SimulationError", "active", "simulate"]
