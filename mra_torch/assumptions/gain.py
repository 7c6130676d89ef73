"""Does every row hold its signal at the same strength?"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from mra_torch.assumptions import reflections
from mra_torch.assumptions.base import SIGNIFICANT, TEST_ROWS, Assumption, Revision
from mra_torch.assumptions.reflections import SIGN
from mra_torch.assumptions.shapes import doubt
from mra_torch.likelihood.e_step import Likelihood
from mra_torch.likelihood.fit import Fit
from mra_torch.model import NOISE_FLOOR, Batch, Gain, Model, RowNoise, Statistics, Terms

# Gains that move a row along its signal by less than this share of the noise's variance there
# change no estimate, and their own variance is learnt very slowly.
LEAST_EFFECT = 0.2
# Per row. Gains that are worth less than this are not worth a class either. Tuned.
SPLITTING_NATS = 0.05
WIDEST_VARIANCE = 0.5  # Beyond it, 8% of the gains are negative, and they may stand for signs.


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
        cross = terms.cross.addcmul(shift, excess, value=0.5)
        log_prior = terms.log_prior - stretch.log() / 2
        return terms._replace(cross=cross, log_prior=log_prior), (1 + shift, variance)

    def draw(self, levels: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return random.normal(1, levels * self.variance**0.5)

    def updated(self, stats: Statistics) -> Self:
        precision, first, second = stats.gain_moments.tolist()
        return type(self)(max((second - 2 * first + precision) / precision, 1e-12))

    def improvement(self, old: Self, stats: Statistics) -> Tensor:
        ratio = self.variance / old.variance
        return stats.count * (ratio - 1 - np.log(ratio)) / 2


class EqualGain(Assumption):
    """Signs are reflections, and under them the gains' sizes may vary or not."""

    option, parts = "gain", (NormalGain,)
    words: ClassVar = {"equal": "equal gains", "varying": "gain varies by row"}
    words |= {"signed": "some rows upside down"}
    has_rivals = needs_rows = True

    @staticmethod
    def decision(model: Model) -> str:
        return "signed" if reflections.reflects(model, SIGN) else model.gain.kind

    @property
    def is_open(self) -> bool:
        return self.choice in ("auto", "signed")

    def imposed(self, model: Model, value: str) -> Model:
        model = reflections.with_reflection(model, SIGN, value == "signed")
        if value in ("signed", model.gain.kind):
            return model
        if value == "equal":
            return replace(model, gain=Gain())
        estimate = _score(model, self.rows.sample[:TEST_ROWS])[0]
        return replace(model, gain=NormalGain(min(max(estimate, LEAST_EFFECT / _energy(model)), 1)))

    def _varied(self, model: Model, rows: Batch) -> tuple[Model, float] | None:
        """With gains of varying size taken on or dropped, and the nats per row for that."""
        variance, deviations = _score(replace(model, gain=Gain()), rows)
        variance = min(variance, 1)  # Beyond that, a gain is no better than noise.
        effect = variance * _energy(model)
        if isinstance(model.gain, NormalGain):
            return (replace(model, gain=Gain()), 0.0) if deviations < SIGNIFICANT / 2 else None
        if deviations < SIGNIFICANT or effect < LEAST_EFFECT:
            return None
        return replace(model, gain=NormalGain(variance)), (effect - np.log1p(effect)) / 2

    def rivals(self, model: Model, pilot: Batch) -> list[Model]:
        wide = isinstance(model.gain, NormalGain) and model.gain.variance > WIDEST_VARIANCE
        narrowed = replace(model, gain=NormalGain(WIDEST_VARIANCE / 10)) if wide else model
        found = reflections.rivals(narrowed, SIGN, pilot, self.null)
        # Classes that differ in strength alone are what a search without gains would make.
        varied = self._varied(model, pilot[:TEST_ROWS]) if model.gain.kind == "equal" else None
        least = SPLITTING_NATS + doubt(model, self.null, 1)
        return [*found, varied[0]] if varied and varied[1] > least else found

    def tested(self, fit: Fit) -> Revision | None:
        if self.choice == "auto" and (signed := reflections.tested(fit, SIGN, self.rows.sample)):
            return signed
        # With the noise that the residuals show, or too small a given σ would read as gains.
        noise = fit.model.noise.nearest(fit.stats.variance.clamp_min(NOISE_FLOOR))
        found = self._varied(replace(fit.estimate, noise=noise), self.rows.sample[:TEST_ROWS])
        return found and Revision(replace(fit.estimate, gain=found[0].gain), fit.count * found[1])

    def finished(self, model: Model) -> Model:
        """Scale each signal to the plain average of its rows, at which their mean gain is 1.

        Weighting rows by their noise biases the scale if quiet rows are faint too.
        """
        if not model.scales_rows:
            return model
        sums = _excess([self.rows.sample[: 4 * TEST_ROWS]], model, model.gain)
        excess, energy, excess_squares, energy_squares = sums
        if not isinstance(model.gain, NormalGain):
            significant = excess.abs() > SIGNIFICANT * excess_squares.sqrt()
            return _scaled(model, excess * significant, energy)
        # That is near enough for the gains' own spread to be known, and for all rows to finish.
        bias, own = excess.sum() / energy.sum(), model.gain.variance
        model = _scaled(model, excess, energy)
        variance = (excess_squares.sum() / energy_squares.sum() - bias**2) / (1 + bias) ** 2
        gain = NormalGain(float(variance.clamp(1e-12, own)))
        return _scaled(model, *self.rows.total(_excess, model, gain)[:2])


def _score(model: Model, rows: Batch) -> tuple[float, float]:
    """At equal gains: a first estimate of their variance, and its score in deviations."""
    likelihood, found = Likelihood(model), []
    for terms in map(likelihood.terms, likelihood.chunks([rows])):
        energy = terms.energy.to(terms.cross)
        excess, posterior = terms.cross - energy, likelihood.e_step(terms)
        first = posterior.first * excess
        sums = first, first * excess, posterior.responsibilities * energy
        found.append(torch.stack([x.sum((1, 2)) for x in sums]))
    excess, squares, expected = torch.cat(found, 1).double()
    # A prior shrinks the signals, which long rows all show as the same excess.
    score = squares - expected - excess.mean() ** 2
    sizes = torch.stack([expected.square().sum(), score.norm()])
    variance, deviations = (score.sum() / (sizes + 1e-300)).tolist()
    return variance, deviations


def _scaled(model: Model, excess: Tensor, energy: Tensor) -> Model:
    factor = 1 + (excess / energy.clamp_min(1e-300))[:, None, None] * model.noise.dof.sign()
    return replace(model, signals=model.signals * factor)


def _excess(batches: Iterable[Batch], model: Model, gain: Gain) -> Tensor:
    """``(4, K)``: the sums over rows of ``cross − energy`` and the energy, and of their squares.

    Each row is taken at its own noise level, with a ``gain`` that is positive whatever that level.
    """
    own, plain = Likelihood(model), Likelihood(replace(model, row_noise=RowNoise(), gain=gain))
    total = model.weights.new_zeros((4, len(model)))
    for terms in map(own.terms, own.chunks(batches)):
        cross, energy = terms.cross.clone(), terms.energy.to(terms.cross)
        precision = own.e_step(terms).precision[:, None, None]
        terms = terms._replace(cross=cross * precision, energy=energy * precision)
        logits, _, _, moments = plain.joint(terms)
        if moments is not None:  # Otherwise faint rows would be matched upside down.
            logits += (torch.special.ndtr(moments[0] * moments[1].rsqrt()) + 1e-9).log()
        p = logits.flatten(1).softmax(1).view_as(logits)
        sums = torch.stack([(p * (cross - energy)).sum(2), (p * energy).sum(2)])
        sums = sums.unflatten(2, (len(model), -1)).sum(3)
        total += torch.cat([sums, sums.square()]).sum(1)
    return total


def _energy(model: Model) -> float:
    return model.mean_snr + 1e-30
