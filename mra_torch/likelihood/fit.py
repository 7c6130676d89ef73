"""A fitted model with what is known about its neighbourhood."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from mra_torch.likelihood import parameters
from mra_torch.likelihood.em import CLASS_PSEUDOCOUNT
from mra_torch.likelihood.information import Covariance, Information, budget_for, fisher, width_for
from mra_torch.model import Batch, Model, Statistics


@dataclass(frozen=True)
class Fit:
    """A model, with the quadratic approximation of the log posterior around it."""

    model: Model
    stats: Statistics
    information: Information
    converged: bool = False
    last_step: Tensor | None = None  # from ``model`` to the maximum; too small to need a pass
    hard: bool = False  # each row went to its best shift alone, which biases every score test

    @classmethod
    def around(cls, model: Model, stats: Statistics, sample: Batch, seed: int) -> Self:
        count = float(stats.count)
        information = fisher(model, budget_for(model, count), width_for(model, count), seed, sample)
        return cls(model, stats, information)

    @cached_property
    def estimate(self) -> Model:
        step = self.last_step
        return self.model if step is None else parameters.stepped(self.model, step)

    @cached_property
    def count(self) -> int:
        return round(float(self.stats.count))

    @cached_property
    def precision(self) -> Tensor:
        """Of the priors, on each parameter."""
        model, precision = self.model, torch.zeros_like(self.information.diagonal)
        signals, logits, _, _, shifts = parameters.split(precision, model)
        signals += (model.noise.dof * model.prior.precision)[..., None]
        logits += CLASS_PSEUDOCOUNT * len(model) * model.weights
        shifts += CLASS_PSEUDOCOUNT
        return precision

    @cached_property
    def _log_prior(self) -> tuple[Tensor, Tensor]:
        """Its value and its gradient."""
        model, gradient = self.model, -self.precision
        signals, logits, _, _, shifts = parameters.split(gradient, model)
        signals *= torch.view_as_real(model.signals)
        logits += CLASS_PSEUDOCOUNT
        value = (signals * torch.view_as_real(model.signals)).sum() / 2
        shares = parameters.shift_probabilities(model)
        shifts.copy_(CLASS_PSEUDOCOUNT * (1 - shares.shape[1] * shares))
        logs = model.weights.log().sum() + shares.log().sum()
        return value + CLASS_PSEUDOCOUNT * logs, gradient

    @cached_property
    def objective(self) -> float:
        return float(self.stats.log_likelihood + self._log_prior[0])

    @cached_property
    def gradient(self) -> Tensor:
        return parameters.gradient(self.model, self.stats) + self._log_prior[1]

    @cached_property
    def covariance(self) -> Covariance:
        return self.information.inverse(self.count, self.precision, parameters.free(self.model))

    @cached_property
    def variance(self) -> Tensor:
        """``(K, C, F)``: of each coefficient."""
        return parameters.by_coefficient(self.covariance.variances, self.model)

    @cached_property
    def shrinkage(self) -> Tensor:
        """``(K, C, F)``: the share of each coefficient's precision that comes from the prior."""
        return self.variance * self.model.prior.precision

    @cached_property
    def effective_parameters(self) -> float:
        """The parameters that the data, not the prior, decide."""
        count = parameters.free(self.model).sum() - self.covariance.variances @ self.precision
        return float(count) + sum(part.num_parameters for part in self.model.parts.values())

    def score_test(self, free: Tensor, against: Tensor) -> float:
        """The nats more that a Newton step would gain with these ``free`` parameters than those."""
        if self.hard:
            return 0.0
        inverse, gradient = (
            partial(self.information.inverse, self.count, self.precision),
            self.gradient,
        )
        return float(gradient @ (inverse(free) @ gradient - inverse(against) @ gradient)) / 2
