"""What all stages of one run share."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from mra_torch.estimation.model import Model, Report, silent
from mra_torch.estimation.options import Options


class Listener(Protocol):
    def stage(self, name: str) -> Report:
        """Begin a stage, and return what to tell of each of its steps."""
        ...

    def finish(self, model: Model) -> None:
        """End the stage with ``model``."""
        ...


class Deaf:
    def stage(self, name: str) -> Report:
        return silent

    def finish(self, model: Model) -> None:
        pass


@dataclass(frozen=True)
class Job:
    options: Options
    seed: int
    noise: Tensor | None = None  # (C,): the white noise's variance, if it is given
    start: Model | None = None
    listener: Listener = field(default_factory=Deaf)
