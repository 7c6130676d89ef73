"""What TensorBoard shows. All stages share one step axis."""

import math
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from matplotlib.figure import Figure
from omegaconf import DictConfig, OmegaConf
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from mra_torch.app.figures import pixels, signals_figure
from mra_torch.app.folder import EVENTS_SUFFIX
from mra_torch.app.overview import Curves, history_card, signals_card
from mra_torch.app.problem import Comparison, Problem
from mra_torch.results.progress import Progress
from mra_torch.results.result import Result

# Between the ends of stages, pictures may take this many seconds plus this share of the run,
# so that watching never costs much.
FREE_SECONDS, FREE_SHARE = 0.4, 0.1
MAIN_SETTINGS = ("data.d", "data.n", "data.sigma", "method", "num_classes", "seed", "sigma")
# TensorBoard opens on the group that sorts first, and draws only one tag in each chart.
OVERVIEW, OVERVIEW_SECONDS = "0 overview", 5
HISTORIES = {"weights": "Weights", "rho": "Error ρ"}


def hyperparameters(settings: DictConfig, overrides: Iterable[str]) -> dict[str, Any]:
    """The main settings and the overridden ones, which are the same for all runs of a sweep."""
    names = {*MAIN_SETTINGS, *(override.lstrip("+~").partition("=")[0] for override in overrides)}
    values = {name: OmegaConf.select(settings, name) for name in sorted(names)}
    # TensorBoard needs one type in each column, so only these are numbers.
    numeric = ("data.d", "data.n", "data.sigma", "data.snr", "seed")
    return {
        name: float(value) if name in numeric and value is not None else str(value)
        for name, value in values.items()
        if not isinstance(value, DictConfig) and not (value is None and name in numeric)
    }


def _unless_disk_error(failure: Any) -> None:
    """The writer's thread raises a full disk again in the main one, where it gets its message."""
    if not isinstance(failure.exc_value, OSError):
        threading.__excepthook__(failure)


class Board:
    def __init__(self, folder: Path) -> None:
        threading.excepthook = _unless_disk_error
        self.writer = SummaryWriter(str(folder), filename_suffix=EVENTS_SUFFIX)
        self.began, self.spent, self.step = time.perf_counter(), 0.0, 0
        self.overview_due = self.began + OVERVIEW_SECONDS / 2
        self.stages: list[tuple[str, int]] = []
        self.history: dict[str, Curves] = {}

    def scalars(self, values: dict[str, float], step: int) -> None:
        for tag, value in values.items():
            if math.isfinite(value):
                self.writer.add_scalar(tag, value, step)

    def figure(self, tag: str, figure: Figure) -> None:
        self.writer.add_image(tag, pixels(figure), self.step, dataformats="HWC")

    def _overview(self, result: Result, comparison: Comparison | None) -> None:
        self.figure(f"{OVERVIEW}/1 signals", signals_card(result, comparison))
        for place, (group, curves) in enumerate(self.history.items(), 2):
            figure = history_card(HISTORIES[group], curves, log=group == "rho")
            self.figure(f"{OVERVIEW}/{place} {group}", figure)

    def text(self, tag: str, text: str) -> None:
        """Indented, so that Markdown takes all of it, file names included, as plain text."""
        self.writer.add_text(tag, "\n".join(f"    {line}" for line in text.splitlines()), self.step)

    def hyperparameters(self, settings: dict[str, Any], metrics: dict[str, float]) -> None:
        """As ``add_hparams`` would, but in this run's own file."""
        for summary in hparams(settings, metrics):
            cast(Any, self.writer.file_writer).add_summary(summary)
        for tag, value in metrics.items():
            self.writer.add_scalar(tag, value)

    def _estimate(self, result: Result, comparison: Comparison | None) -> None:
        values = {f"weights/class_{k}": weight for k, weight in enumerate(result.weights.tolist())}
        if comparison is not None:
            values |= {f"rho/class_{k}": rho for k, rho in enumerate(comparison.distances)}
            values["rho/relative"] = comparison.error
        if not self.history:
            charts = {name: ["Multiline", [f"{x}/class_"]] for x, name in HISTORIES.items()}
            self.writer.add_custom_scalars({"Classes": charts})
        self.scalars(values, self.step)
        for tag, value in values.items():
            group, _, k = tag.partition("/class_")
            if k:
                self.history.setdefault(group, {}).setdefault(int(k), {})[self.step] = value

    def progress(self, event: Progress, problem: Problem) -> None:
        if event.result is None:
            return
        self.step, start = event.step, time.perf_counter()
        if not self.stages or self.stages[-1][0] != event.stage:
            self.stages.append((event.stage, event.step))
        objective = math.nan if event.objective is None else event.objective
        self.scalars({f"objective/{event.stage}": objective, "stage": len(self.stages)}, self.step)
        # The first time that a stage ends is always pictured; choosing K ends them many times.
        first_end = event.stage_finished and [x for x, _ in self.stages].count(event.stage) == 1
        picture = first_end or self.spent < FREE_SECONDS + FREE_SHARE * (start - self.began)
        comparison = problem.compare(event.result) if picture or not problem.is_images else None
        self._estimate(event.result, comparison)
        if picture:
            self.figure("signals", signals_figure(event.result, comparison))
            if start > self.overview_due:
                self._overview(event.result, comparison)
                self.overview_due = start + OVERVIEW_SECONDS
            self.spent += (time.perf_counter() - start) * (not first_end)
        if event.stage_finished:
            self.writer.flush()

    def finish(
        self, result: Result, comparison: Comparison | None, figures: dict[str, Figure]
    ) -> None:
        self.step += 1
        self._estimate(result, comparison)
        self._overview(result, comparison)
        self.scalars({"predicted_error": result.predicted_error}, self.step)
        for count, value in result.criteria.items():
            self.scalars({"criterion/bic_by_classes": value}, count)
        for tag, figure in figures.items():
            self.figure(tag, figure)
        lines = (f"{i}: {name}, from step {step}" for i, (name, step) in enumerate(self.stages, 1))
        self.text("stages", "\n".join(lines))

    def close(self) -> None:
        self.writer.close()
