"""Climbing the likelihood of all rows: by EM while that is fast, then by Newton steps."""

import math
from dataclasses import replace

from torch import Tensor

from mra_torch.data.rows import Rows
from mra_torch.estimation import parameters, prior
from mra_torch.estimation.em import maximise, promised_gain, with_shifts_seen
from mra_torch.estimation.fit import Fit
from mra_torch.estimation.grid import regridded
from mra_torch.estimation.information import CERTAIN_SNR, Inverse, budget_for, fisher
from mra_torch.estimation.likelihood import Likelihood, Statistics, statistics
from mra_torch.estimation.model import Model, Report, power

# EM goes on while each step promises less than this share of the last one's gain.
FAST_RATE = 0.2
# The information is estimated afresh once the signals have moved by this share of their norm.
STALE = 0.12
# This many passes that together gain under a nat are a plateau, where nothing more is to be learnt.
PLATEAU_PASSES = 8
# The shift distribution moves by EM, whose long tail sharpens it and leaves the signals alone.
SHIFT_PATIENCE = 0.05


def tolerance(model: Model) -> float:
    """Nats left on the table. The statistical error itself costs half a nat per parameter."""
    return 0.05 + 0.002 * model.size * len(model)


def _direction(inverse: Inverse, gradient: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    """The Newton step, with the information corrected by the curvature met so far (L-BFGS)."""
    factors = []
    for step, change in reversed(pairs):
        factors.append(step @ gradient / (step @ change))
        gradient = gradient - factors[-1] * change
    direction = inverse @ gradient
    for (step, change), factor in zip(pairs, reversed(factors), strict=True):
        direction = direction + step * (factor - change @ direction / (step @ change))
    return direction


class Climb:
    """One ascent, of at most ``max_passes`` passes over ``rows``."""

    def __init__(self, rows: Rows, report: Report, max_passes: int, seed: int) -> None:
        self.rows, self.report, self.max_passes, self.seed = rows, report, max_passes, seed
        self.passes = 0
        self.realised: list[float] = []  # the gain of each Newton pass

    @property
    def exhausted(self) -> bool:
        return self.passes >= self.max_passes

    def measure(self, model: Model, hard: bool = False) -> Statistics:
        self.passes += 1
        return self.rows.total(statistics, model, hard)

    def tell(self, model: Model, stats: Statistics) -> None:
        self.report(model, float(stats.log_likelihood / stats.count))

    def around(self, model: Model, stats: Statistics) -> Fit:
        return Fit(model, stats, fisher(model, budget_for(model, self.rows.count), self.seed))

    def by_em(self, model: Model, hard: bool = False) -> Fit:
        """Plain EM, until the signals move by less than 1e-5 each."""
        while True:
            stats = self.measure(model, hard)
            self.tell(model, stats)
            new = maximise(model, stats)
            moved = (power(new.signals - model.signals) * model.degrees).sum() / model.size
            settled = promised_gain(model, new, stats) < tolerance(model)
            converged = settled and bool(moved.sqrt() < 1e-5 * len(model) ** 0.5)
            if converged or self.exhausted:
                return replace(self.around(model, stats), converged=converged)
            model = regridded(new)

    def by_newton(self, model: Model, learn_prior: bool) -> Fit:
        model = regridded(model)
        stats, last = self.measure(model), math.inf
        self.tell(model, stats)
        while float(model.row_snr[: model.num_classes].min()) > CERTAIN_SNR and not self.exhausted:
            new = maximise(model, stats)
            gain = promised_gain(model, new, stats)
            if not tolerance(model) < gain < max(FAST_RATE * last, 0) and not self._far(
                gain, stats
            ):
                break
            model, last = regridded(new), gain
            stats = self.measure(model)
            self.tell(model, stats)
        fit = self.around(model, stats)
        if learn_prior:
            information = parameters.split(fit.information.diagonal, model)[0].amax(-1)
            variance = model.degrees.clamp_min(1) / (fit.count * information + 1e-30)
            fit = replace(fit, prior=prior.learn(model, model.signals, variance.clamp_max(1e6)))
        while True:
            passes = self.passes
            fit, step = self._steps(fit)
            stale = self._is_stale(fit)
            matters = fit.prior is not None and float((fit.variance / fit.prior).median()) > 0.01
            settled = step is not None and not stale and (passes == self.passes or not matters)
            if settled or self.exhausted or self._on_plateau():
                return replace(fit, converged=settled or not self.exhausted, last_step=step)
            learned = (
                None if fit.prior is None else prior.relearn(fit.model, fit.prior, fit.variance)
            )
            if stale:
                model = regridded(fit.model)
                fit = self.around(model, fit.stats if model is fit.model else self.measure(model))
            fit = replace(fit, prior=learned)

    @staticmethod
    def _far(gain: float, stats: Statistics) -> bool:
        """Whether an EM step gains so much per row that no quadratic could describe it."""
        return gain > 0.5 * float(stats.count)

    def _on_plateau(self) -> bool:
        return len(self.realised) >= PLATEAU_PASSES and sum(self.realised[-PLATEAU_PASSES:]) < 1

    @staticmethod
    def _is_stale(fit: Fit) -> bool:
        old, new = fit.information.model, fit.model
        moved = (power(new.signals - old.signals) * new.precision)[..., 1:].sum((1, 2))
        changes = (new.weights / old.weights).log().abs().max() + (
            new.noise / old.noise
        ).log().abs().max()
        return bool((moved > STALE**2 * old.row_snr).any() | (changes > 3 * STALE))

    def _steps(self, fit: Fit) -> tuple[Fit, Tensor | None]:
        """Step until the information is stale, or until only the returned small step is left."""
        inverse, radius = fit.covariance, 1.0
        pairs: list[tuple[Tensor, Tensor]] = []
        while not (self.exhausted or self._on_plateau()):
            direction = _direction(inverse, fit.gradient, pairs)
            slope, model = float(fit.gradient @ direction), fit.model
            left = slope / 2
            if model.shift_prior is not None:
                model = with_shifts_seen(model, fit.stats)
                left += SHIFT_PATIENCE * promised_gain(fit.model, model, fit.stats)
            if not left > tolerance(model):
                return fit, direction * parameters.reach(model, direction)
            length = min(radius, parameters.reach(model, direction), self._reach(model, direction))
            model = parameters.stepped(model, length * direction)
            trial = replace(fit, model=model, stats=self.measure(model))
            step, change = length * direction, fit.gradient - trial.gradient
            gain = trial.objective - fit.objective
            if abs(gain) < Likelihood(model).rounding(fit.count):
                gain = float(step @ (fit.gradient + trial.gradient)) / 2  # gradients are finer
            self.realised.append(max(gain, 0.0))
            if float(step @ change) > 0.05 * length**2 * slope:
                pairs.append((step, change))
            if not gain > 0:
                radius = length / 2
                continue
            fit, radius = trial, min(1.0, 2 * radius)
            self.tell(model, fit.stats)
            if len(pairs) >= 3 and self._is_stale(fit):
                break
        return fit, None

    @staticmethod
    def _reach(model: Model, direction: Tensor) -> float:
        """The share of ``direction`` that moves no signal by more than a third of its norm."""
        moved = (parameters.split(direction, model)[0].square().sum(-1) * model.precision)[..., 1:]
        room = model.row_snr + model.row_snr.mean() / 4 + 1e-6
        return float((room / moved.sum((1, 2)).clamp_min(1e-30)).min().sqrt()) / 3
