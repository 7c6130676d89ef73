"""What the terminal shows: a progress bar for each stage, and the summary."""

import math
import shlex
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mra_torch.app import gallery
from mra_torch.app.problem import Comparison
from mra_torch.assumptions.registry import ASSUMPTIONS
from mra_torch.results.progress import Progress
from mra_torch.results.result import Result

WORDS = {assumption.option: assumption.words for assumption in ASSUMPTIONS}
WORDS["centring"] = {"never": "particles taken as centred", "always": "particles re-centred"}
FAULT_WORDS = {"not_finite": "with NaN or Inf", "dead": "constant", "empty": "empty picks"}


class Bars:
    """One line per stage. Its length is not known ahead, so the bar fills with each pass."""

    def __init__(self) -> None:
        self.bar: Any = None
        self.stage, self.steps, self.read = "", 0, 0.0

    def __call__(self, event: Progress) -> None:
        if event.stage != self.stage:
            self.close()
            self.stage, self.steps = event.stage, 0
            form = f"{event.stage:<11}" + " |{bar:24}| {elapsed}{postfix}"
            self.bar = tqdm(total=100, bar_format=form, mininterval=0.2, miniters=0)
        if event.objective is not None:
            self.steps += 1
            self.bar.set_postfix_str(f"step {self.steps}, objective {event.objective:.6g}", False)
        share = 1 - 0.85**self.steps
        if event.read not in (None, self.read):
            share = self.read = event.read or 0.0
        share = 1 if event.stage_finished else share
        self.bar.update(round(100 * share) - self.bar.n)

    def close(self, finished: bool = True) -> None:
        if self.bar is not None:
            self.bar.n = 100 if finished else self.bar.n
            self.bar.close()
        self.bar, self.stage = None, ""


def table(header: list[str], rows: list[list[Any]]) -> str:
    def cell(value: Any) -> str:
        if value is None or value != value:
            return "-"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    cells = [header] + [[cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths, strict=True)) for row in cells)


def summary_text(
    result: Result, comparison: Comparison | None, notes: list[str], seconds: float
) -> str:
    distances = comparison.distances if comparison else [math.nan] * result.num_classes
    weights = ["spare" if k in result.spare else f"{w:.4f}" for k, w in enumerate(result.weights)]
    columns: dict[str, Any] = {"class": range(result.num_classes), "weight": weights}
    if result.resolution is not None:
        columns[f"resolution, {gallery.unit(result)}"] = result.resolution.round(
            decimals=1
        ).tolist()
    columns |= {"ρ": distances} if comparison else {}
    levels = [result.sigma] if isinstance(result.sigma, float) else result.sigma.tolist()
    aside = ", ".join(
        f"{n:,} {FAULT_WORDS.get(why, why)}" for why, n in result.set_aside.items() if n
    )
    criteria = ", ".join(f"{count}: {value:+,.0f}" for count, value in result.criteria.items())
    facts = {
        "Verdict": result.verdict,
        "Predicted error": f"{result.predicted_error:.3g}",
        "True error": f"{comparison.error:.3g} (relative ρ)" if comparison else "",
        "Noise σ": ", ".join(f"{level:.4g}" for level in levels),
        "Used": f"{result.count:,} observations, by method={result.method}, in {seconds:.2f} s",
        "Set aside": aside,
        "Model": "; ".join(WORDS[name][value] for name, value in result.decisions.items()),
        "BIC by classes": criteria,
    }
    lines = [f"{name + ':':<17}{value}" for name, value in facts.items() if value]
    classes = table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])
    return "\n".join([classes, "", *lines, *notes])


def where_to_look(folder: Path, sweep: Path | None, board: bool = True) -> str:
    logs = shlex.quote(str((sweep or folder).absolute()))
    watch = f"\nTensorBoard:     tensorboard --logdir {logs}"
    return f"\nRun folder:      {folder}" + watch * board
