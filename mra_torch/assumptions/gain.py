"""Does every row hold its signal at the same strength?"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from mra_torch.assumptions.base import SIGNIFICANT, TEST_ROWS, Assumption, Revision
from mra_torch.likelihood.e_step import Likelihood
from mra_torch.likelihood.fit import Fit
from mra_torch.model.gain import Gain, Terms
from mra_torch.model.mixture import Model
from mra_torch.model.operator import Batch
from mra_torch.model.statistics import Statistics

# Gains that move a row along its signal by less than this share of the noise's variance there
# change no estimate, and their own variance is learnt very slowly.
LEAST_EFFECT = 0.2


@dataclass(frozen=True, eq=False)
class NormalGain(Gain):
    """Gains are normal about 1. Where rows differ in noise level, their spread follows it."""

    kind, scales_rows = "varying", True
    schema: ClassVar = {"variance": "variance"}

    variance: float

    def marginalised(self, terms: Terms) -> tuple[Terms, tuple[Tensor, Tensor]]:
        stretch = 1 + self.variance * terms.energy
        variance = (self.variance / stretch).to(terms.cross.dtype)
        excess = terms.cross - terms.energy.to(terms.cross.dtype)
        shift = excess * variance
        cross, log_prior = (
            terms.cross.addcmul(shift, excess, value=0.5),
            terms.log_prior - stretch.log() / 2,
        )
        return terms._replace(cross=cross, log_prior=log_prior), (1 + shift, variance)

    def draw(self, levels: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return random.normal(1, levels * self.variance**0.5)

    def updated(self, stats: Statistics) -> Self:
        precision, first, second = stats.gain_moments.tolist()
        return type(self)(max((second - 2 * first + precision) / precision, 1e-12))

    def improvement(self, old: Self, stats: Statistics) -> Tensor:
        return stats.count * np.log(self.variance / old.variance) ** 2 / 4


class EqualGain(Assumption):
    option, parts = "gain", (NormalGain,)
    words: ClassVar = {"equal": "equal gains", "varying": "gain varies by row"}

    @staticmethod
    def decision(model: Model) -> str:
        return model.gain.kind

    def imposed(self, model: Model, value: str) -> Model:
        if value == self.decision(model):
            return model
        return replace(
            model, gain=NormalGain(self._score(model)[0]) if value == "varying" else Gain()
        )

    def _score(self, model: Model) -> tuple[float, float]:
        """At equal gains: a first estimate of their variance, and its score in deviations."""
        likelihood, scores, information = Likelihood(model), [], 0.0
        for terms in map(likelihood.terms, likelihood.chunks([self.rows.sample[:TEST_ROWS]])):
            energy = terms.energy.to(terms.cross)
            excess, posterior = (terms.cross - energy).square_(), likelihood.e_step(terms)
            expected = (posterior.responsibilities * energy).sum((1, 2))
            scores.append((posterior.first * excess).sum((1, 2)) - expected)
            information += float(expected.double().square().sum())
        score = torch.cat(scores).double()
        variance = max(float(score.sum()) / (information + 1e-300), LEAST_EFFECT / _energy(model))
        return variance, float(score.sum() / (score.norm() + 1e-300))

    def tested(self, fit: Fit) -> Revision | None:
        model = fit.estimate
        if isinstance(model.gain, NormalGain):
            idle = model.gain.variance * _energy(model) < LEAST_EFFECT / 2
            return Revision(self.imposed(model, "equal"), 0.0) if idle else None
        variance, deviations = self._score(model)
        effect = variance * _energy(model)
        if deviations < SIGNIFICANT or effect <= LEAST_EFFECT:
            return None
        nats = fit.count * (effect - np.log1p(effect)) / 2
        return Revision(replace(model, gain=NormalGain(variance)), nats)

    def finished(self, model: Model) -> Model:
        """Scale each signal to the plain average of its rows, at which their mean gain is 1.

        Weighting rows by their noise biases the scale if quiet rows are faint too.
        """
        if isinstance(model.gain, NormalGain):
            excess, energy, _ = self.rows.total(_excess, model)
        elif model.scales_rows:
            excess, energy, squares = _excess([self.rows.sample[: 4 * TEST_ROWS]], model)
            excess = excess * (excess.abs() > SIGNIFICANT * squares.sqrt())
        else:
            return model
        factor = 1 + (excess / energy.clamp_min(1e-300))[:, None, None] * model.noise.dof.sign()
        return replace(model, signals=model.signals * factor)


def _excess(batches: Iterable[Batch], model: Model) -> Tensor:
    """``(3, K)``: the sums over rows of ``cross − energy``, of the energy, and of the first squared."""
    likelihood, total = Likelihood(model), model.weights.new_zeros((3, len(model)))
    for terms in map(likelihood.terms, likelihood.chunks(batches)):
        energy = terms.energy.to(terms.cross)
        excess, gain = terms.cross - energy, model.gain.marginalised(terms)[1]
        p, _, precision, _, _ = likelihood.e_step(terms)
        if gain is not None:  # Real gains are positive, or faint rows would be matched upside down.
            p *= torch.special.ndtr(gain[0] * (precision[:, None, None] / gain[1]).sqrt()) + 1e-9
            p /= p.sum((1, 2), True)
        excess, energy = (p * excess).sum(2), (p * energy).sum(2)
        total += torch.stack([excess, energy, excess.square()]).sum(1)
    return total


def _energy(model: Model) -> float:
    return float(model.weights @ model.row_snr) + 1e-30
