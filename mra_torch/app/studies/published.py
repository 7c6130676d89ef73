"""Our errors beside two published tables.

Two classes: Boumal, Bendory, Lederman and Singer, "Heterogeneous multireference alignment: a single
pass approach" (2018); medians of 6, in the spectral norm. Window: Bendory, Boumal, Ma, Zhao and
Singer, "Bispectrum inversion with application to multireference alignment" (2018); means of 20.
"""

from dataclasses import dataclass
from statistics import mean, median

import torch
from torch import Tensor
from tqdm import tqdm

from mra_torch.app.console import table
from mra_torch.app.figures import canvas
from mra_torch.app.studies.tools import Bench, Findings
from mra_torch.metrics.signals import match
from mra_torch.simulation.rows import make_signals

STYLES = ("C0s:", "C1s:", "C0o-", "C1o-")
TWO_CLASSES: dict[str, list[float]] = {
    "sigma": [0.1, 1, 2.51, 3.98, 6.31, 10],
    "published invariants": [0.00013, 0.0018, 0.0104, 0.039, 0.134, 1.0],
    "published EM": [0.00014, 0.0014, 0.0056, 0.021, 0.106, 0.86],
}
WINDOW: dict[str, list[float]] = {
    "sigma": [0.1, 0.56, 1, 1.78, 3.16, 5.62, 10],
    "published invariants": [0.0016, 0.030, 0.114, 0.30, 0.43, 0.56, 0.90],
    "published EM": [0.0014, 0.0099, 0.034, 0.21, 0.43, 0.79, 1.31],
}


def _spectral_error(estimate: Tensor, truth: Tensor) -> float:
    """For one class this is the usual relative error."""
    difference = match(estimate, truth).aligned - truth
    return float(torch.linalg.matrix_norm(difference, 2) / torch.linalg.matrix_norm(truth, 2))


@dataclass
class Published:
    two_class_n: float
    two_class_trials: int
    window_n: float
    window_trials: int

    def _errors(self, bench: Bench, name: str, sigma: float) -> dict[str, float]:
        window = name == "window"
        errors: dict[str, list[float]] = {"moments": [], "likelihood": []}
        for seed in bench.trials(self.window_trials if window else self.two_class_trials):
            truth = make_signals(*(("window", 1, 41) if window else ("gaussian", 2, 50)), seed=seed)
            trial = bench.draw(truth, self.window_n if window else self.two_class_n, sigma, seed)
            for method, values in errors.items():
                values.append(_spectral_error(trial.solve(method=method).signals, trial.signals))
        return {method: (mean if window else median)(values) for method, values in errors.items()}

    def run(self, bench: Bench) -> Findings:
        numbers = {"two_classes": dict(TWO_CLASSES), "window": dict(WINDOW)}
        titles = {
            "two_classes": f"Boumal et al.: K = 2, d = 50, n = {self.two_class_n:,.0f}",
            "window": f"Bendory et al.: window, d = 41, n = {self.window_n:,.0f}",
        }
        figure, texts = canvas(10, 4.2), []
        for axes, (name, columns) in zip(figure.subplots(1, 2), numbers.items(), strict=True):
            for step, sigma in enumerate(tqdm(columns["sigma"], desc=name)):
                bench.log(name, errors := self._errors(bench, name, sigma), step)
                for method, error in errors.items():
                    columns.setdefault(f"our {method}", []).append(error)
            for label, style in zip(list(columns)[1:], STYLES, strict=True):
                axes.loglog(columns["sigma"], columns[label], style, ms=4, label=label)
            axes.set(title=titles[name], xlabel="σ", ylabel="relative error")
            axes.legend(frameon=False)
            rows = [list(row) for row in zip(*columns.values(), strict=True)]
            texts.append(f"{titles[name]}\n{table(list(columns), rows)}")
        return Findings(figure, numbers, "\n\n".join(texts))
