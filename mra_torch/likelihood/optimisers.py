"""Maximising the likelihood of all rows, in at most so many passes."""

import math
from dataclasses import replace
from itertools import islice

from mra_torch.core.tensors import power
from mra_torch.data.rows import Rows
from mra_torch.likelihood import newton, parameters
from mra_torch.likelihood.e_step import pass_over
from mra_torch.likelihood.em import PILOT_ITERATIONS, em_steps, improvement
from mra_torch.likelihood.fit import Fit
from mra_torch.likelihood.information import CERTAIN_SNR
from mra_torch.model import Model, Report

FAST_RATE = 0.2  # EM beats Newton while each step gains under this share of the last one. Tuned.
FEW_ROWS = 200  # per class. Tuned.
FAR = 0.5  # nats per row: no quadratic describes a step that gains more
PLATEAU_PASSES = 8  # If so many gain under a nat in all, nothing more is to be learnt. Tuned.
MOST_PRIORS = 6  # Two priors that are as good as each other can take turns for ever.
# Of the variance. A correction of this size, halved, leaves the error within 5% of the maximum's.
LEFT_OVER = 0.4
PRIOR_MATTERS = 0.01  # the median shrinkage above which learning the prior again can move the fit


def tolerance(model: Model) -> float:
    """Nats left on the table. The statistical error itself costs half a nat per parameter."""
    return 0.05 + 0.002 * model.dimension * len(model)


def by_em(start: Model, rows: Rows, passes: int, seed: int, report: Report, hard: bool) -> Fit:
    """Plain EM, until the signals move by less than 1e-5 each."""
    for model, stats, new in islice(em_steps(start, rows, report, hard), passes):
        moved = (power(new.signals - model.signals) * model.noise.dof).sum() / model.dimension
        still = bool(moved.sqrt() < 1e-5 * len(model) ** 0.5)
        if converged := still and improvement(model, new, stats) < tolerance(model):
            break
    return replace(Fit.around(model, stats, rows.sample, seed), converged=converged, hard=hard)


def by_newton(start: Model, rows: Rows, passes: int, seed: int, report: Report) -> Fit:
    """EM while that is fast, and then Newton steps in a trust region."""
    fit, used = _by_fast_em(start, rows, passes, seed, report)
    anchor, radius = fit, 1.0  # The anchor is where the covariance and the prior were last set.
    priors = 0
    pairs: newton.Pairs = []
    gains: list[float] = []
    while used + len(gains) < passes and math.isfinite(fit.objective):
        if len(gains) >= PLATEAU_PASSES and sum(gains[-PLATEAU_PASSES:]) < 1:
            return replace(fit, converged=True)
        step = newton.direction(fit.gradient, anchor.covariance, pairs)
        model, nats = newton.other_parts_updated(fit)
        slope, stale = float(fit.gradient @ step), newton.is_stale(fit)
        arrived = slope / 2 + nats <= tolerance(model)
        settled = fit is anchor or priors >= MOST_PRIORS
        if arrived and not stale and (settled or fit.shrinkage.median() <= PRIOR_MATTERS):
            return replace(fit, converged=True, last_step=step * parameters.safe_share(model, step))
        if arrived or (stale and len(pairs) >= 3):
            fit = anchor = _refreshed(fit, stale, rows, seed)
            pairs, radius, priors = [], 1.0, priors + (not stale)
            continue

        share = min(radius, newton.trusted_share(model, step))
        model = parameters.stepped(model, share * step)
        trial = replace(fit, model=model, stats=pass_over(rows, model))
        gains.append(max(0.0, newton.realised_gain(fit, trial, share * step)))
        change = fit.gradient - trial.gradient
        if float(step @ change) > 0.05 * share * slope:  # L-BFGS needs clearly positive curvature.
            pairs.append((share * step, change))
        if gains[-1] > 0:
            fit, radius = trial, min(1.0, 2 * radius)
            report(model, float(fit.stats.log_likelihood) / fit.count)
        else:
            radius = share / 2
    return fit


def by_one_pass(rough: Fit, some: Rows, rows: Rows, seed: int, report: Report) -> Fit:
    """One Newton step on all rows, from the ``rough`` fit to ``some`` of them.

    Those check the step: it has converged if their gradient changes along it as foreseen.
    """
    model = rough.model
    fit = Fit.around(model, pass_over(rows, model), rows.sample, seed)
    report(model, float(fit.stats.log_likelihood) / fit.count)
    fit = _refreshed(replace(fit, last_step=fit.covariance @ fit.gradient), False, rows, seed)
    step = fit.covariance @ fit.gradient
    if newton.trusted_share(model, step) < 1:
        return replace(fit, last_step=None)
    moved = parameters.stepped(model, step)
    change = parameters.gradient(moved, pass_over(some, moved))
    change -= parameters.gradient(model, rough.stats)
    left = fit.gradient + change * (fit.count / rough.count) - fit.precision * step
    correction = fit.covariance @ left
    converged = float(left @ correction) < LEFT_OVER * (fit.effective_parameters + 10)
    # Both the information and the check are sampled, and about equally well.
    return replace(fit, converged=converged, last_step=step + correction / 2)


def _by_fast_em(
    start: Model, rows: Rows, passes: int, seed: int, report: Report
) -> tuple[Fit, int]:
    """The fit at which Newton's method takes over, with a first prior, and the passes made."""
    gains = [math.inf]
    for model, stats, new in islice(em_steps(start, rows, report), passes):
        gains.append(improvement(model, new, stats))
        # Of a few rows each moves a class as it changes sides, which no quadratic foresees.
        few = float(stats.count) < FEW_ROWS * len(model) and len(gains) < PILOT_ITERATIONS
        fast = tolerance(model) < gains[-1] < (math.inf if few else FAST_RATE * gains[-2])
        certain = float(model.row_snr[: model.num_classes].min()) > CERTAIN_SNR
        if not (certain and (fast or gains[-1] > FAR * float(stats.count))):
            break
    fit = Fit.around(model, stats, rows.sample, seed)
    information = fit.count * parameters.split(fit.information.diagonal, model)[0].amax(-1)
    variance = (model.noise.dof.clamp_min(1) / (information + 1e-30)).clamp_max(1e6)
    return newton.with_prior(fit, model.signals, variance), len(gains) - 1


def _refreshed(fit: Fit, stale: bool, rows: Rows, seed: int) -> Fit:
    """With its prior learnt again, and its grid and information too if they are ``stale``."""
    share = (1 - fit.shrinkage).clamp_min(1e-6)  # of the posterior precision, from the data
    # Where the prior is all there is, the estimate has been shrunk beyond recall.
    estimate, variance = fit.estimate.signals / share.clamp_min(0.02), fit.variance / share
    if stale:
        model = fit.model.regridded()
        stats = fit.stats if model is fit.model else pass_over(rows, model)
        fit = Fit.around(model, stats, rows.sample, seed)
    return newton.with_prior(fit, estimate, variance.clamp_min(1e-30))
