"""How the number of observations needed grows as the SNR falls.

An error ε from n rows means that ``n (ε / ε₀)²`` rows would give ε₀. So the slope of the squared
error against the SNR is the exponent of the sample complexity.
"""

import math
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import SubFigure
from torch import Tensor
from tqdm import tqdm

from mra_torch.api.checks import METHODS
from mra_torch.app.console import table
from mra_torch.app.figures import canvas
from mra_torch.app.studies.tools import Bench, Findings, guide, rms, slope
from mra_torch.core.shifts import shift
from mra_torch.metrics.signals import match
from mra_torch.uncertainty.bound import cramer_rao

FITTED_POINTS = 3  # the fewest that can show a bend
SLOW = ("em", "synchronize")
SATURATED = 0.25  # An error cannot pass √2, so above this it stops following a power law.
EM_PASSES = 400  # Too few for it to converge at the lowest SNRs.
# The prior and the choice of model would bend the curves, which are about the textbook's limit.
PLAIN = {"prior": "none", "shifts": "whole", "spare_classes": "keep"}


def exponents(sigmas: list[float], errors: list[float]) -> dict[str, float]:
    """``p`` in ``n ∝ 1 / SNRᵖ``, at the highest and at the lowest SNR that is not saturated."""
    points = [(x**2, y**2) for x, y in zip(sigmas, errors, strict=True) if y < SATURATED]
    ends = {"high_snr": points[:FITTED_POINTS], "low_snr": points[-FITTED_POINTS:]}
    return {name: slope([x for x, _ in part], [y for _, y in part]) for name, part in ends.items()}


Errors = dict[str, list[float]]  # by method, for each noise level


def _report(sigmas: list[float], errors: Errors, fitted: dict[str, dict[str, float]]) -> str:
    rows = [[sigma**-2, *values] for sigma, *values in zip(sigmas, *errors.values(), strict=True)]
    slopes = [[name, f"{x['high_snr']:.2f}", f"{x['low_snr']:.2f}"] for name, x in fitted.items()]
    return (
        f"Relative error\n{table(['SNR', *errors], rows)}\n\nFitted p in n ∝ 1/SNR^p\n"
        f"{table(['', 'high SNR', 'low SNR'], slopes)}"
    )


@dataclass
class SampleComplexity:
    d: int
    n: float
    sigmas: list[float]
    trials: int
    slow_trials: int

    def _errors(self, bench: Bench, signal: Tensor, sigma: float) -> dict[str, float]:
        found: Errors = {name: [] for name in (*METHODS, "uneven_shifts", "known_shifts")}
        for number, seed in enumerate(bench.trials(self.trials)):
            trial = bench.draw(signal, self.n, sigma, seed)
            for method in METHODS:
                if number < self.slow_trials or method not in SLOW:
                    passes = EM_PASSES if method == "em" else None
                    found[method].append(trial.error(method=method, max_passes=passes, **PLAIN))
            aligned = shift(trial.sample.observations, -trial.sample.shifts)
            found["known_shifts"].append(match(aligned.mean(0), signal).error)
            uneven = bench.draw(signal, self.n, sigma, seed, uneven=True)
            found["uneven_shifts"].append(uneven.error(**PLAIN))
        found["cramer_rao"] = [cramer_rao(signal, None, sigma, self.n)]
        return {name: rms(values) for name, values in found.items()}

    def run(self, bench: Bench) -> Findings:
        signal, sigmas, rows = bench.generic_signals(1, self.d), sorted(self.sigmas), []
        for step, sigma in enumerate(tqdm(sigmas, desc="noise levels")):
            rows.append(self._errors(bench, signal, sigma))
            bench.log("error", rows[-1], step)
        snr, errors = [x**-2 for x in sigmas], {name: [x[name] for x in rows] for name in rows[0]}
        fitted = {name: exponents(sigmas, x) for name, x in errors.items() if name not in SLOW}
        lost = [snr[i] for i, x in enumerate(rows) if x["synchronize"] > 3 * x["cramer_rao"]]
        breakdown, bound = max(lost, default=math.nan), errors["cramer_rao"]

        figure, styles = canvas(8, 5.2), {"known_shifts": "k--", "cramer_rao": "k-"}
        axes = figure.subplots()
        for name, values in errors.items():
            label = name.replace("cramer_rao", "Cramér–Rao bound").replace(
                "uneven", "likelihood, uneven"
            )
            label = label.replace("_", " ")
            axes.loglog(snr, values, styles.get(name, "o-"), ms=4, lw=1.2, label=label)
        guide(axes, snr[:3], bound[0] / 2, -0.5, "n ∝ 1/SNR")
        guide(axes, snr[-3:], bound[-3:][0] * 2.4, -1.5, "n ∝ 1/SNR³")
        guide(axes, snr[-3:], errors["uneven_shifts"][-3:][0] / 1.5, -1, "n ∝ 1/SNR²")
        axes.axvline(breakdown, color="C5", lw=0.8, ls="-.", label="synchronize breaks down")
        title = f"One class, d = {self.d}, n = {self.n:,.0f}"
        axes.set(xlabel="SNR", ylabel="relative error", title=title)
        axes.legend(frameon=False, fontsize=9)
        text = _report(sigmas, errors, fitted)
        text += f"\n\nSynchronization is over 3 times the bound from SNR {breakdown:.3g} down."
        numbers = {"snr": snr, "errors": errors, "exponents": fitted}
        return Findings(figure, numbers | {"synchronize_breaks_down_at_snr": breakdown}, text)


@dataclass
class Heterogeneous:
    classes: list[int]
    d: int
    n: float
    sigmas: list[float]
    trials: int

    def _mixtures(self, bench: Bench, figure: SubFigure) -> dict[int, dict[str, Any]]:
        grid, mixtures = figure.add_gridspec(max(self.classes), len(self.classes)), {}
        d, n = 2 * self.d, self.n / 10
        for column, count in enumerate(self.classes):
            signals, weights = bench.generic_signals(count, d), range(count + 1, 1, -1)
            result = bench.draw(signals, n, 1.5, bench.seed, list(weights)).solve()
            paired, true = match(result.signals, signals), [w / sum(weights) for w in weights]
            found = result.weights[paired.order].tolist()
            mixtures[count] = {"error": paired.error, "weights": found, "true_weights": true}
            for k in range(count):
                axes = figure.add_subplot(grid[k, column], xticks=[], yticks=[])
                axes.plot(signals[k].cpu(), color="0.75", lw=4)
                axes.plot(paired.aligned[k].cpu(), lw=1.2)
                axes.set_title(f"K = {count}: weight {found[k]:.3f} (true {true[k]:.3f})", size=9)
        figure.suptitle(f"Recovered over the truth: d = {d}, n = {n:,.0f}, σ = 1.5")
        return mixtures

    def run(self, bench: Bench) -> Findings:
        figure = canvas(13, 6)
        halves = figure.add_gridspec(1, 2, width_ratios=(3, 2))
        left, right = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
        mixtures = self._mixtures(bench, left)
        signals, sigmas = bench.generic_signals(2, self.d), sorted(self.sigmas)
        errors: Errors = {"jennrich": [], "likelihood": []}
        for step, sigma in enumerate(tqdm(sigmas, desc="noise levels")):
            for method, values in errors.items():
                # Once a method has failed, more noise only costs time.
                seeds = bench.trials(self.trials) if not values or values[-1] < SATURATED else ()
                trials = (bench.draw(signals, self.n, sigma, seed) for seed in seeds)
                values.append(rms([trial.error(method=method, **PLAIN) for trial in trials]))
            bench.log("error", {name: values[-1] for name, values in errors.items()}, step)
        snr, axes = [sigma**-2 for sigma in sigmas], right.subplots()
        fitted = {name: exponents(sigmas, values) for name, values in errors.items()}
        for (name, values), order, offset in zip(errors.items(), (5, 3), (3, 0.5), strict=True):
            label = f"{name}: fitted p = {fitted[name]['low_snr']:.1f}"
            axes.loglog(snr, values, "o-", ms=4, label=label)
            if last := [i for i, y in enumerate(values) if y < SATURATED][-FITTED_POINTS:]:
                start = values[last[0]] * offset
                guide(axes, [snr[i] for i in last], start, -order / 2, f"p = {order}")
        title = f"n ∝ 1/SNRᵖ: K = 2, d = {self.d}, n = {self.n:,.0f}"
        axes.set(xlabel="SNR", ylabel="relative error", title=title)
        axes.legend(frameon=False)
        rows = [
            [count, error, *(" ".join(f"{w:.3f}" for w in x) for x in weights)]
            for count, (error, *weights) in ((k, x.values()) for k, x in mixtures.items())
        ]
        text = table(["K", "error", "weights", "true weights"], rows)
        numbers = {"mixtures": mixtures, "snr": snr, "errors": errors, "exponents": fitted}
        return Findings(figure, numbers, f"{text}\n\n{_report(sigmas, errors, fitted)}")
