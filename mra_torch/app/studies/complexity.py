"""How the number of observations needed grows as the SNR falls.

An error ε from n rows means that ``n (ε / ε₀)²`` rows would give ε₀. So the slope of the squared
error against the SNR is the exponent of the sample complexity.
"""

import math
from dataclasses import dataclass

from tqdm import tqdm

from mra_torch.api.checks import METHODS
from mra_torch.app.console import table
from mra_torch.app.figures import canvas
from mra_torch.app.studies.tools import Bench, Findings, guide, rms, slope
from mra_torch.core.shifts import shift
from mra_torch.metrics.signals import match
from mra_torch.uncertainty.bound import cramer_rao

FITTED_POINTS = 3
SATURATED = 0.25  # An error cannot pass √2, so above this it stops following a power law.
EM_PASSES = 400  # Too few for it to converge at the lowest SNRs.
# The prior and the choice of model would bend the curves, which are about the textbook's limit.
PLAIN = {"prior": "none", "shifts": "whole", "spare_classes": "keep"}


def exponents(sigmas: list[float], errors: list[float]) -> dict[str, float]:
    """``p`` in ``n ∝ 1 / SNRᵖ``, at the highest and at the lowest SNR that is not saturated."""
    points = [
        (sigma**2, error**2)
        for sigma, error in zip(sigmas, errors, strict=True)
        if error < SATURATED
    ]
    ends = {"high_snr": points[:FITTED_POINTS], "low_snr": points[-FITTED_POINTS:]}
    return {name: slope([x for x, _ in part], [y for _, y in part]) for name, part in ends.items()}


def _report(
    sigmas: list[float], errors: dict[str, list[float]], fitted: dict[str, dict[str, float]]
) -> str:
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

    def run(self, bench: Bench) -> Findings:
        signal, sigmas = bench.generic_signals(1, self.d), sorted(self.sigmas)
        errors: dict[str, list[float]] = {
            name: [] for name in (*METHODS, "known_shifts", "cramer_rao")
        }
        for step, sigma in enumerate(tqdm(sigmas, desc="noise levels")):
            found: dict[str, list[float]] = {name: [] for name in errors}
            for number, seed in enumerate(bench.trials(self.trials)):
                sample = bench.draw(signal, self.n, sigma, seed)
                for method in METHODS:
                    if number < self.slow_trials or method not in ("em", "synchronize"):
                        passes = EM_PASSES if method == "em" else None
                        found[method].append(
                            bench.solve(
                                sample,
                                signal,
                                sigma,
                                seed,
                                method=method,
                                max_passes=passes,
                                **PLAIN,
                            )[1]
                        )
                found["known_shifts"].append(
                    match(shift(sample.observations, -sample.shifts).mean(0), signal).error
                )
            found["cramer_rao"].append(cramer_rao(signal, None, sigma, self.n))
            for name, values in found.items():
                errors[name].append(rms(values))
            bench.log("error", {name: values[-1] for name, values in errors.items()}, step)
        snr = [sigma**-2 for sigma in sigmas]
        fitted = {
            name: exponents(sigmas, values)
            for name, values in errors.items()
            if name not in ("em", "synchronize")
        }
        lost = [
            x
            for x, ours, bound in zip(snr, errors["synchronize"], errors["cramer_rao"], strict=True)
            if ours > 3 * bound
        ]
        breakdown = max(lost, default=math.nan)

        figure = canvas(8, 5.2)
        axes = figure.subplots()
        styles = {"known_shifts": "k--", "cramer_rao": "k-"}
        for name, values in errors.items():
            axes.loglog(
                snr,
                values,
                styles.get(name, "o-"),
                ms=4,
                lw=1.2,
                label=name.replace("_", " ").replace("cramer rao", "Cramér–Rao bound"),
            )
        guide(axes, snr[:3], errors["cramer_rao"][0] / 2, -0.5, "n ∝ 1/SNR")
        guide(axes, snr[-3:], errors["cramer_rao"][-min(3, len(snr))] / 2, -1.5, "n ∝ 1/SNR³")
        axes.axvline(breakdown, color="C5", lw=0.8, ls="-.", label="synchronize breaks down")
        axes.set(
            xlabel="SNR",
            ylabel="relative error",
            title=f"One class, d = {self.d}, n = {self.n:,.0f}",
        )
        axes.legend(frameon=False, fontsize=9)
        text = (
            f"{_report(sigmas, errors, fitted)}\n\nSynchronization is over 3 times the bound from "
            f"SNR {breakdown:.3g} down."
        )
        return Findings(
            figure,
            {
                "snr": snr,
                "errors": errors,
                "exponents": fitted,
                "synchronize_breaks_down_at_snr": breakdown,
            },
            text,
        )


@dataclass
class Heterogeneous:
    classes: list[int]
    d: int
    n: float
    sigmas: list[float]
    trials: int

    def run(self, bench: Bench) -> Findings:
        figure = canvas(13, 6)
        halves = figure.add_gridspec(1, 2, width_ratios=(3, 2))
        left, right = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
        grid = left.add_gridspec(max(self.classes), len(self.classes))
        mixtures, rows = {}, []
        for column, count in enumerate(self.classes):
            signals, weights = (
                bench.generic_signals(count, 2 * self.d),
                [count + 1 - k for k in range(count)],
            )
            result, error = bench.solve(
                bench.draw(signals, self.n / 10, 1.5, bench.seed, weights), signals, 1.5, bench.seed
            )
            paired, true = match(result.signals, signals), [w / sum(weights) for w in weights]
            found = result.weights[paired.order].tolist()
            mixtures[count] = {"error": error, "weights": found, "true_weights": true}
            rows.append([count, error, *(" ".join(f"{w:.3f}" for w in x) for x in (found, true))])
            for k in range(count):
                axes = left.add_subplot(grid[k, column], xticks=[], yticks=[])
                axes.plot(signals[k].cpu(), color="0.75", lw=4)
                axes.plot(paired.aligned[k].cpu(), lw=1.2)
                axes.set_title(
                    f"K = {count}: weight {found[k]:.3f} (true {true[k]:.3f})", fontsize=9
                )
        left.suptitle(
            f"Recovered over the truth: d = {2 * self.d}, n = {self.n / 10:,.0f}, σ = 1.5"
        )

        signals, sigmas = bench.generic_signals(2, self.d), sorted(self.sigmas)
        errors: dict[str, list[float]] = {"jennrich": [], "likelihood": []}
        for step, sigma in enumerate(tqdm(sigmas, desc="noise levels")):
            for method, values in errors.items():
                # Once a method has failed, more noise only costs time.
                seeds = bench.trials(self.trials) if not values or values[-1] < SATURATED else ()
                values.append(
                    rms(
                        [
                            bench.solve(
                                bench.draw(signals, self.n, sigma, x),
                                signals,
                                sigma,
                                x,
                                method=method,
                                **PLAIN,
                            )[1]
                            for x in seeds
                        ]
                    )
                )
            bench.log("error", {name: values[-1] for name, values in errors.items()}, step)
        snr, fitted = (
            [sigma**-2 for sigma in sigmas],
            {name: exponents(sigmas, x) for name, x in errors.items()},
        )
        axes = right.subplots()
        for (name, values), order in zip(errors.items(), (5, 3), strict=True):
            axes.loglog(
                snr, values, "o-", ms=4, label=f"{name}: fitted p = {fitted[name]['low_snr']:.1f}"
            )
            if last := [(x, y) for x, y in zip(snr, values, strict=True) if y < SATURATED][
                -FITTED_POINTS:
            ]:
                guide(
                    axes,
                    [x for x, _ in last],
                    last[0][1] * (3 if order == 5 else 0.5),
                    -order / 2,
                    f"p = {order}",
                )
        axes.set(
            xlabel="SNR",
            ylabel="relative error",
            title=f"n ∝ 1/SNRᵖ: K = 2, d = {self.d}, n = {self.n:,.0f}",
        )
        axes.legend(frameon=False)
        text = (
            f"{table(['K', 'error', 'weights', 'true weights'], rows)}\n\n"
            f"{_report(sigmas, errors, fitted)}"
        )
        return Findings(
            figure, {"mixtures": mixtures, "snr": snr, "errors": errors, "exponents": fitted}, text
        )
