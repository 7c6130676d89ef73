"""The pieces of a Newton step: its direction, its length, and when its curvature is stale."""

from dataclasses import replace

import torch
from torch import Tensor

from mra_torch.core.tensors import power
from mra_torch.likelihood import parameters
from mra_torch.likelihood.e_step import Likelihood
from mra_torch.likelihood.em import improvement
from mra_torch.likelihood.fit import Fit
from mra_torch.likelihood.information import Covariance
from mra_torch.model import Model, Part

# Tuned: the information is estimated afresh once a signal has moved by this share of its norm.
STALE = 0.12
# Tuned: parts that move by EM crawl on long after the signals have settled, so only this share
# of their improvement counts as still to be had.
EM_PATIENCE = 0.05

Pairs = list[tuple[Tensor, Tensor]]  # steps taken, each with the fall of the gradient along it


def direction(gradient: Tensor, covariance: Covariance, pairs: Pairs) -> Tensor:
    """The Newton step, with the covariance corrected by the curvature met so far (L-BFGS)."""
    factors = []
    for step, change in reversed(pairs):
        factors.append(step @ gradient / (step @ change))
        gradient = gradient - factors[-1] * change
    found = covariance @ gradient
    for (step, change), factor in zip(pairs, reversed(factors), strict=True):
        found = found + step * (factor - change @ found / (step @ change))
    return found


def other_parts_updated(fit: Fit) -> tuple[Model, float]:
    """The M step of the parts that are not in the parameter vector, and the nats it counts for."""
    kept: dict[str, Part] = {"noise": fit.model.noise}
    if parameters.shift_probabilities(fit.model).numel():
        kept["shift_distribution"] = fit.model.shift_distribution
    model = fit.model.with_parts(lambda part: part.updated(fit.stats), **kept)
    return model, EM_PATIENCE * improvement(fit.model, model, fit.stats)


def trusted_share(model: Model, step: Tensor) -> float:
    """The share of ``step`` that is safe, and moves no signal by more than a third of its norm."""
    moved = (parameters.by_coefficient(step.square(), model) * model.noise.precision)[..., 1:]
    room = model.row_snr + model.row_snr.mean() / 4 + 1e-6  # A faint class must be able to grow.
    share = float((room / moved.sum((1, 2)).clamp_min(1e-30)).min().sqrt()) / 3
    return min(share, parameters.safe_share(model, step))


def realised_gain(fit: Fit, trial: Fit, step: Tensor) -> float:
    """The rise of the objective; from the gradients if it is lost in the objective's rounding."""
    model, gain = trial.model, trial.objective - fit.objective
    size = 0.2 + float(model.row_snr.max()) + model.scales_rows * model.dimension
    if abs(gain) < torch.finfo(Likelihood(model).dtype).eps * fit.count * size:
        return float(step @ (fit.gradient + trial.gradient)) / 2
    return gain


def is_stale(fit: Fit) -> bool:
    """Whether the model has moved far from where its information was estimated."""
    old, new = fit.information.model, fit.model
    moved = (power(new.signals - old.signals) * new.noise.precision)[..., 1:].sum((1, 2))
    ratios = new.weights / old.weights, new.noise.variance / old.noise.variance
    changes = sum(x.log().abs().max() for x in ratios)
    shifts = parameters.shift_probabilities(new) - parameters.shift_probabilities(old)
    changes += shifts.abs().sum(1).max()
    return bool((moved > STALE**2 * old.row_snr).any() | (changes > 3 * STALE))


def with_prior(fit: Fit, estimate: Tensor, variance: Tensor) -> Fit:
    """With the prior for signals that the data alone put at ``estimate``, with this ``variance``."""
    model, count = fit.model, fit.model.num_classes
    prior = model.prior.learned(estimate[:count], variance[:count], model.noise)
    prior = prior.select(torch.arange(len(model), device=model.device).clamp_max(count - 1))
    return replace(fit, model=replace(model, prior=prior))
