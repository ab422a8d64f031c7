"""What the simulator raises."""


class SimulationError(RuntimeError):
    """A kernel broke a rule of the machine, or could not be simulated. `rule` names which."""

    def __init__(self, rule: str, message: str) -> None:
        super().__init__(rule, message)
        self.rule = rule
        self.message = message

    def __str__(self) -> str:
        return f"[{self.rule}] {self.message}"

    def locate(self, place: str) -> None:
        """Add where it happened, which the code that found the fault seldom knows."""
        self.message += f"\n  in {place}"
        self.args = (self.rule, self.message)


def unsupported(what: str) -> SimulationError:
    return SimulationError("unsupported", f"the simulator does not know {what}")
