"""What the low moments cannot tell apart."""

import cmath
import statistics
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fft import irfft, rfft
from tqdm import tqdm

from mra_torch.app.console import table
from mra_torch.app.figures import canvas
from mra_torch.app.studies.tools import Bench, Findings, slope
from mra_torch.metrics.signals import match, rho
from mra_torch.nn import Mixture, MomentTensor


def _log_likelihood(rows: Tensor, signal: Tensor, sigma: float) -> Tensor:
    layer = Mixture(signal.shape[-1], 1, sigma=sigma).to(signal).requires_grad_(False)
    layer.signals.copy_(signal)
    return torch.cat([layer(chunk) for chunk in rows.split(8192)])


@dataclass
class LowerBound:
    """θ has unit norm, and τ is θ with the phase of frequency 1 turned."""

    d: int
    n: float
    sigmas: list[float]
    phase: float

    def run(self, bench: Bench) -> Findings:
        theta, sigmas = bench.generic_signals(1, self.d).double() / self.d**0.5, sorted(self.sigmas)
        spectrum = rfft(theta)
        spectrum[:, 1] *= cmath.exp(1j * self.phase)
        tau = irfft(spectrum, n=self.d)
        layers = (MomentTensor(self.d, order).to(bench.device) for order in (1, 2, 3))
        gaps = [float((layer(theta) - layer(tau)).norm()) for layer in layers]
        divergences = []
        for step, sigma in enumerate(tqdm(sigmas, desc="noise levels")):
            rows = bench.draw(theta, self.n, sigma, bench.seed).sample.observations
            log_ratio = _log_likelihood(rows, tau, sigma) - _log_likelihood(rows, theta, sigma)
            # The ratio has mean 1, so adding (ratio − 1) keeps the mean and removes most variance.
            divergences.append(float((log_ratio.expm1() - log_ratio).mean()))
            bench.log("divergence", {"monte_carlo": divergences[-1]}, step)
        predicted = [gaps[2] ** 2 / (12 * sigma**6) for sigma in sigmas]
        fitted = slope(sigmas[-3:], divergences[-3:])

        figure = canvas(10, 4)
        left, right = figure.subplots(1, 2)
        left.plot(theta[0].cpu(), "o-", label="θ")
        left.plot(tau[0].cpu(), "s-", label="τ")
        distance = float(rho(theta, tau))
        left.set(title=f"Equal mean and power spectrum; ρ = {distance:.2f}", xlabel="sample")
        right.loglog(sigmas, divergences, "o-", label=f"Monte Carlo: slope {fitted:.2f}")
        right.loglog(sigmas, predicted, "k:", label="‖ΔT⁽³⁾‖² / 12σ⁶")
        right.set(title="Kullback–Leibler divergence of one observation", xlabel="σ")
        for axes in (left, right):
            axes.legend(frameon=False)
        rows_of = [list(row) for row in zip(sigmas, divergences, predicted, strict=True)]
        text = table(["σ", "divergence", "third moment"], rows_of)
        text += f"\n\nFitted slope at high noise: {fitted:.2f}"
        numbers = {"sigmas": sigmas, "divergence": divergences, "third_moment_term": predicted}
        return Findings(figure, numbers | {"slope": fitted, "moment_gaps": gaps}, text)


@dataclass
class NonGeneric:
    """d = 14 with frequencies ±1 empty; the low-pass version keeps only ±2, ±3 and ±4."""

    n: float
    sigma: float
    trials: int

    def run(self, bench: Bench) -> Findings:
        spectrum = rfft(bench.generic_signals(1, 14))
        spectrum[:, 1] = 0
        full, low = irfft(spectrum, n=14), irfft(spectrum[:, :5], n=14)
        cases: dict[str, tuple[Tensor, dict[str, object]]] = {
            "no ±1, bispectrum": (full, {"method": "moments"}),
            "low-pass, bispectrum": (low, {"method": "moments"}),
            "low-pass, order 4": (low, {"method": "moments", "order": 4}),
            "low-pass, likelihood": (low, {}),
        }
        figure, numbers = canvas(10, 5.5), {}
        panels = figure.subplots(2, 2, sharey=True).flat
        for (name, (signal, options)), axes in zip(
            tqdm(cases.items(), desc="cases"), panels, strict=True
        ):
            axes.plot(signal[0].cpu(), color="0.75", lw=5)
            errors, flagged = [], 0
            for step, seed in enumerate(bench.trials(self.trials)):
                result = bench.draw(signal, self.n, self.sigma, seed).solve(**options)
                # No invariant of a low-pass signal wraps around, so none fixes a fraction of a shift.
                paired = match(result.signals, signal, fractional=signal is low)
                axes.plot(paired.aligned[0].cpu(), color="C0", lw=0.9)
                errors.append(paired.error)
                flagged += result.undetermined
                tag = name.replace(", ", "_").replace(" ", "_").replace("±", "")
                bench.log("error", {tag: paired.error}, step)
            numbers[name] = {"median_error": statistics.median(errors), "worst_error": max(errors)}
            numbers[name]["reported_undetermined"] = flagged
            axes.set_title(f"{name}: median error {statistics.median(errors):.2g}", fontsize=11)
        title = f"{self.trials} recoveries over the truth: n = {self.n:,.0f}, σ = {self.sigma}"
        figure.suptitle(title)
        rows = [[name, *values.values()] for name, values in numbers.items()]
        text = table(["", "median error", "worst error", "reported undetermined"], rows)
        return Findings(figure, {"cases": numbers}, text)
