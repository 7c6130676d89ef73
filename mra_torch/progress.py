"""What a callback is told while a run goes on."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from mra_torch.estimation.model import Model, Report, silent
from mra_torch.result import Result


@dataclass(frozen=True)
class Progress:
    """One event: a step of a stage, the end of a stage, or part of a long pass over the data."""

    stage: str
    step: int  # counts on through all stages
    result: Result | None = None  # the estimate so far; None while rows are being read
    objective: float | None = None  # per row, higher is better; each stage has its own
    stage_finished: bool = False
    read: float | None = None  # the share of the rows that the current pass has read


Callback = Callable[[Progress], object]


class Announcer:
    """The listener that turns the stages' models into `Progress` events."""

    def __init__(self, callback: Callback | None, num_classes: int | None) -> None:
        self.most = num_classes or math.inf  # A search tries more classes than it keeps.
        self.callback, self.name, self.step = callback, "reading", 0
        self.describe: Callable[[Model, str], Result] | None = None  # once the basis is known

    def stage(self, name: str) -> Report:
        self.name = name
        return silent if self.callback is None else self._announce

    def finish(self, model: Model) -> None:
        self._announce(model, None)

    def on_read(self, share: float) -> None:
        if self.callback is not None:
            self.callback(Progress(self.name, self.step, read=share))

    def _announce(self, model: Model, objective: float | None) -> None:
        if (
            self.callback is not None
            and self.describe is not None
            and model.num_classes <= self.most
        ):
            self.step += 1
            result = self.describe(model, self.name)
            self.callback(Progress(self.name, self.step, result, objective, objective is None))
