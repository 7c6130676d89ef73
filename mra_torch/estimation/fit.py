"""A fitted model with what is known about its neighbourhood."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mra_torch.estimation import parameters
from mra_torch.estimation.em import CLASS_PSEUDOCOUNT
from mra_torch.estimation.information import Information, Inverse
from mra_torch.estimation.likelihood import Statistics
from mra_torch.estimation.model import Model


@dataclass(frozen=True)
class Fit:
    """A model, with the quadratic approximation of the log posterior around it."""

    model: Model
    stats: Statistics
    information: Information
    prior: Tensor | None = None  # (K, C, F): the variance of each coefficient
    converged: bool = False
    last_step: Tensor | None = None  # from ``model`` to the summit; too small to need a pass

    @property
    def estimate(self) -> Model:
        step = self.last_step
        return self.model if step is None else parameters.stepped(self.model, step)

    @property
    def count(self) -> int:
        return round(float(self.stats.count))

    @cached_property
    def precision(self) -> Tensor:
        """Of the priors, on each parameter."""
        model = self.model
        signals = 0 * model.noise if self.prior is None else model.degrees / self.prior
        precision = parameters.of_signals(model, signals[..., None])
        parameters.split(precision, model)[1].copy_(CLASS_PSEUDOCOUNT * len(model) * model.weights)
        return precision

    @cached_property
    def _pull(self) -> Tensor:
        """The Gaussian prior's pull towards zero."""
        signals = parameters.of_signals(self.model, torch.view_as_real(self.model.signals))
        return self.precision * signals

    @cached_property
    def objective(self) -> float:
        model = self.model
        signals = parameters.split(self._pull, model)[0] * torch.view_as_real(model.signals)
        penalty = signals.sum() / 2 - CLASS_PSEUDOCOUNT * model.weights.log().sum()
        return float(self.stats.log_likelihood - penalty)

    @cached_property
    def gradient(self) -> Tensor:
        model = self.model
        gradient = parameters.gradient(model, self.stats) - self._pull
        parameters.split(gradient, model)[1].add_(
            CLASS_PSEUDOCOUNT * (1 - len(model) * model.weights)
        )
        return gradient

    @cached_property
    def covariance(self) -> Inverse:
        return self.information.inverse(self.count, self.precision, parameters.free(self.model))

    @cached_property
    def variance(self) -> Tensor:
        """``(K, C, F)``: of each coefficient."""
        return parameters.split(self.covariance.variances(), self.model)[0].sum(-1)

    @cached_property
    def effective_parameters(self) -> float:
        """The parameters that the data, not the prior, decide."""
        model = self.model
        count = parameters.free(model).sum() - self.covariance.variances() @ self.precision
        shifts = 0 if model.shift_prior is None else int((model.shift_prior > 0.1 / model.d).sum())
        return float(count) + shifts

    def gain(self, free: Tensor) -> float:
        """The nats that a Newton step would gain if these parameters were the free ones."""
        inverse = self.information.inverse(self.count, self.precision, free)
        return float(self.gradient @ (inverse @ self.gradient)) / 2
