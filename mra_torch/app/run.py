"""One run: read the settings, fit, and fill the run folder."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from mra_torch.api.images import recover_images
from mra_torch.api.rows import recover
from mra_torch.app import folder as files
from mra_torch.app import gallery, torchrun
from mra_torch.app.assignments import write_assignments
from mra_torch.app.board import Board, hyperparameters
from mra_torch.app.claim import claimed
from mra_torch.app.console import Bars, summary_text, table, where_to_look
from mra_torch.app.figures import diagnostics_figure, signals_figure
from mra_torch.app.problem import Problem, load_problem
from mra_torch.app.schema import Config, SimulatedData, parse
from mra_torch.core.errors import InputError
from mra_torch.results.progress import Callback, Progress
from mra_torch.results.result import Result, load

# Simulated rows can be drawn again, so a huge simulation does not fill the disk with their labels.
SIMULATED_ASSIGNMENTS = 1_000_000


def run(composed: DictConfig, folder: Path, sweep: Path | None = None) -> None:
    config = parse(composed)
    device = torchrun.local_device(config.device)
    with torchrun.process_group(device, config.rank_timeout) as group:
        if torchrun.rank() == 0:
            with claimed(folder, composed, config.overwrite) as take_over:
                _lead(config, composed, folder, device, group, take_over)
            print(where_to_look(folder, sweep, board=config.assign is None))
        elif config.study is None and config.assign is None:
            solve(config, load_problem(config, device), device, group, None)


def _lead(
    config: Config,
    composed: DictConfig,
    folder: Path,
    device: torch.device,
    group: Any,
    take_over: Callable[[], None],
) -> None:
    if config.study is not None:
        from mra_torch.app.studies import run_study

        return run_study(config, folder, device)
    problem = load_problem(config, device)
    if config.assign is not None:
        return _label_only(load(config.assign), problem, folder, device)
    with closing(Board(folder)) as board:
        metrics = Training(config, problem, folder, device, board, take_over).run(group)
        board.hyperparameters(hyperparameters(composed, HydraConfig.get().overrides.task), metrics)


def solve(
    config: Config, problem: Problem, device: torch.device, group: Any, callback: Callback | None
) -> Result:
    start = None if config.start is None else load(config.start)
    shared: dict[str, Any] = asdict(config.model) | {"seed": config.seed, "start": start}
    shared |= {"device": device, "callback": callback, "group": group}
    if not problem.is_images:
        return recover(problem.source, problem.num_classes, config.sigma, config.method, **shared)
    if config.method != "likelihood" or config.sigma is not None:
        raise InputError(
            "Images are fitted by method=likelihood, which estimates the noise. Leave out method and sigma."
        )
    return recover_images(problem.source, problem.num_classes, **shared, **asdict(config.images))


def _label(
    result: Result, problem: Problem, folder: Path, device: torch.device, most: int
) -> list[int]:
    with closing(Bars()) as bars:

        def on_read(share: float) -> None:
            bars(Progress("labelling", 0, read=share))

        return write_assignments(folder, result, problem.source, device, most, on_read)


def _table_of(problem: Problem) -> dict[str, str]:
    """Where a particle table is, from which `select_particles` finds its stacks."""
    path = getattr(problem.source, "path", None)
    return {} if path is None else {"data_path": str(path.absolute())}


def _label_only(result: Result, problem: Problem, folder: Path, device: torch.device) -> None:
    aside, *counts = _label(result, problem, folder, device, len(problem.source))
    content = {"finished": True, "counts": counts, "set_aside": aside}
    files.write_summary(folder, content | {"notes": problem.source.notes} | _table_of(problem))
    rows: list[list[Any]] = [*map(list, enumerate(counts)), ["set aside", aside]]
    print(table(["class", "observations"], rows), *problem.source.notes, sep="\n")


class Training:
    """A fit, with everything that watches it and all that it writes."""

    def __init__(
        self,
        config: Config,
        problem: Problem,
        folder: Path,
        device: torch.device,
        board: Board,
        take_over: Callable[[], None],
    ) -> None:
        self.config, self.problem, self.folder = config, problem, folder
        self.device, self.board, self.take_over = device, board, take_over
        self.bars, self.watching = Bars(), 0.0

    def _watch(self, event: Progress) -> None:
        start = time.perf_counter()
        self.bars(event)
        if (
            event.stage_finished
            and event.result is not None
            and event.result.signals.isfinite().all()
        ):
            files.write_summary(self.folder, files.describe(event.result, None))
            files.write_result(self.folder, event.result)
            if self.problem.is_images:
                files.write_figure(self.folder / "classes.png", signals_figure(event.result, None))
            self.take_over()
        self.board.progress(event, self.problem)
        self.watching += time.perf_counter() - start

    def run(self, group: Any) -> dict[str, float]:
        """Returns the figures by which runs are compared."""
        problem, folder, start = self.problem, self.folder, time.perf_counter()
        try:
            result = solve(self.config, problem, self.device, group, self._watch)
        except BaseException:
            self.bars.close(finished=False)
            if (folder / "result.npz").exists():
                saved = folder / "result.npz"
                print(f"The last finished stage is in {saved}; start=<that file> goes on from it.")
            raise
        self.bars.close()
        seconds, comparison = time.perf_counter() - start - self.watching, problem.compare(result)
        files.write_result(folder, result)
        figures = {"signals": signals_figure(result, comparison)}
        figures["diagnostics"] = diagnostics_figure(result)
        for name, figure in figures.items():
            files.write_figure(folder / f"{name}.png", figure)
        if problem.is_images:
            gallery.write_classes(folder, result)
            files.write_figure(folder / "classes.png", figures["signals"])

        notes, most = [*problem.source.notes, *result.notes], len(problem.source)
        if isinstance(self.config.data, SimulatedData) and most > SIMULATED_ASSIGNMENTS:
            most = SIMULATED_ASSIGNMENTS
            notes.append("assignments.csv stops after about a million simulated rows.")
        _label(result, problem, folder, self.device, most)
        text = summary_text(result, comparison, notes, seconds)
        self.board.finish(result, comparison, figures)
        self.board.text("summary", f"Data: {problem.source.name}\n\n{text}")
        extra = {"data": problem.source.name, "device": str(self.device), "seconds": seconds}
        extra |= _table_of(problem)
        files.write_summary(folder, files.describe(result, comparison) | extra | {"notes": notes})
        print(f"\n{text}")
        error = comparison.error if comparison else math.nan
        final = {
            "relative_error": error,
            "predicted_error": result.predicted_error,
            "seconds": seconds,
        }
        return {f"final/{name}": value for name, value in final.items()}
