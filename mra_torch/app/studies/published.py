"""Our errors beside two published tables.

Two classes: Boumal, Bendory, Lederman and Singer, "Heterogeneous multireference alignment: a single
pass approach" (2018); medians of 6, in the spectral norm. Window: Bendory, Boumal, Ma, Zhao and
Singer, "Bispectrum inversion with application to multireference alignment" (2018); means of 20.
"""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from mra_torch.app.console import table
from mra_torch.app.figures import canvas
from mra_torch.app.studies.tools import Bench, Findings
from mra_torch.metrics.signals import match
from mra_torch.simulation.rows import make_signals

TWO_CLASSES = {
    "sigma": [0.1, 1, 2.51, 3.98, 6.31, 10],
    "published invariants": [0.00013, 0.0018, 0.0104, 0.039, 0.134, 1.0],
    "published EM": [0.00014, 0.0014, 0.0056, 0.021, 0.106, 0.86],
}
WINDOW = {
    "sigma": [0.1, 0.56, 1, 1.78, 3.16, 5.62, 10],
    "published invariants": [0.0016, 0.030, 0.114, 0.30, 0.43, 0.56, 0.90],
    "published EM": [0.0014, 0.0099, 0.034, 0.21, 0.43, 0.79, 1.31],
}


def _spectral_error(estimate: Tensor, truth: Tensor) -> float:
    """For one class this is the usual relative error."""
    difference = match(estimate, truth).aligned - truth
    return float(torch.linalg.matrix_norm(difference, 2) / torch.linalg.matrix_norm(truth, 2))


def _ours(
    bench: Bench,
    name: str,
    sigmas: list[float],
    signals: Callable[[int], Tensor],
    n: float,
    trials: int,
    middle: Callable[[list[float]], float],
) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {"moments": [], "likelihood": []}
    for step, sigma in enumerate(tqdm(sigmas, desc=name)):
        errors: dict[str, list[float]] = {method: [] for method in found}
        for seed in bench.trials(trials):
            truth = signals(seed).to(bench.device)
            sample = bench.draw(truth, n, sigma, seed)
            for method, values in errors.items():
                values.append(
                    _spectral_error(
                        bench.solve(sample, truth, sigma, seed, method=method)[0].signals, truth
                    )
                )
        for method, values in errors.items():
            found[method].append(middle(values))
        bench.log(name, {method: values[-1] for method, values in found.items()}, step)
    return {f"our {method}": values for method, values in found.items()}


@dataclass
class Published:
    two_class_n: float
    two_class_trials: int
    window_n: float
    window_trials: int

    def run(self, bench: Bench) -> Findings:
        window = make_signals("window", 1, 41)
        numbers = {
            "two_classes": TWO_CLASSES
            | _ours(
                bench,
                "two_classes",
                TWO_CLASSES["sigma"],
                lambda seed: make_signals("gaussian", 2, 50, seed=seed),
                self.two_class_n,
                self.two_class_trials,
                statistics.median,
            ),
            "window": WINDOW
            | _ours(
                bench,
                "window",
                WINDOW["sigma"],
                lambda seed: window,
                self.window_n,
                self.window_trials,
                statistics.mean,
            ),
        }
        titles = [
            f"Boumal et al.: K = 2, d = 50, n = {self.two_class_n:,.0f}",
            f"Bendory et al.: window, d = 41, n = {self.window_n:,.0f}",
        ]
        figure, texts = canvas(10, 4.2), []
        for axes, title, columns in zip(
            figure.subplots(1, 2), titles, numbers.values(), strict=True
        ):
            for name, style in zip(
                list(columns)[1:], ("C0s:", "C1s:", "C0o-", "C1o-"), strict=True
            ):
                axes.loglog(columns["sigma"], columns[name], style, ms=4, label=name)
            axes.set(title=title, xlabel="σ", ylabel="relative error")
            axes.legend(frameon=False)
            texts.append(
                f"{title}\n{table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])}"
            )
        return Findings(figure, numbers, "\n\n".join(texts))
