"""What a callback is told while a run goes on."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from mra_torch.model import Model, Report, silent
from mra_torch.results.result import Result

QUIET_SECONDS = 1.0  # after which a step that is still at work repeats its last share read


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


class Monitor:
    """Turns the stages' models into `Progress` events. It keeps the stage and the step."""

    def __init__(self, callback: Callback | None, num_classes: int | None) -> None:
        self.most = num_classes  # A search tries more classes than it keeps.
        self.callback, self.stage, self._step = callback, "reading", 0
        self._read, self._told = 0.0, time.monotonic()

    def begin(self, stage: str, describe: Callable[[Model], Result] | None = None) -> Report:
        """Start a stage, whose models ``describe`` turns into results."""
        self.stage = stage
        if self.callback is None or describe is None:
            return silent

        def report(model: Model, objective: float | None) -> None:
            if self.most is not None and model.num_classes > self.most:
                model = model.select(model.by_weight(count=self.most))
            self._step += 1
            self._tell(Progress(stage, self._step, describe(model), objective, objective is None))

        return report

    def _tell(self, event: Progress) -> None:
        if self.callback is not None:
            self._told = math.inf  # The callback may do work of its own.
            self.callback(event)
            self._told = time.monotonic()

    def on_read(self, share: float) -> None:
        self._read = share
        self._tell(Progress(self.stage, self._step, read=share))

    def on_beat(self) -> None:
        if time.monotonic() > self._told + QUIET_SECONDS:
            self.on_read(self._read)
