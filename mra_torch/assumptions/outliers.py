"""Are single samples far off: spikes, or noise with heavy tails?"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from mra_torch.assumptions.base import TEST_VALUES, Assumption, Revision
from mra_torch.assumptions.shapes import is_noiseless
from mra_torch.core.fourier import half_spectrum, samples_of
from mra_torch.core.shifts import degrees_of_freedom
from mra_torch.likelihood.fit import Fit
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import Batch, Model, Noise, Outliers, RowNoise
from mra_torch.model.mask import with_mask

# The rows that weighting samples is worth, as a factor. Below this it is not worth fivefold passes.
LEAST_GAIN = 1.25
# The Gaussian core keeps half the samples, or its level would mean nothing. From a width of √2 no
# sample's precision is above the core's.
MOST_SHARE, LEAST_WIDTH = 0.5, 1.5
SPIKE_SHARE = 0.7  # of a class's power. Tuned.
SETTLED = 0.01  # nats per sample: a new share and width that gain less change no weight by much


@dataclass(frozen=True, eq=False)
class SampleOutliers(Outliers):
    """A ``share`` of the samples has Cauchy noise, ``width`` times the level of the others."""

    kind, rounds = "samples", 2
    schema: ClassVar = {"share": "share", "width": "width"}

    share: float
    width: float

    def read(self, batch: Batch, d: int) -> Batch:
        return with_mask(batch, d)

    def densities(self, squares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of the core and the tail, times √2π; and the precision of a sample in the tail."""
        precision = 2 / (self.width**2 + squares)
        core = (1 - self.share) * (squares.clamp_max(120) / -2).exp()
        return core, precision * (self.share * self.width / math.sqrt(2 * math.pi)), precision

    def weighted(self, squares: Tensor) -> tuple[Tensor, Tensor]:
        core, tail, precision = self.densities(squares)
        total = core + tail
        weights = torch.addcmul(core, tail, precision) / total
        return weights, torch.addcmul(total.log(), weights, squares, value=0.5)

    def draw(self, noise: Tensor, d: int, random: np.random.Generator) -> Tensor:
        root = degrees_of_freedom(d, noise.device).sqrt().to(noise.dtype)
        samples = samples_of(torch.view_as_complex(noise) / root, d)
        # Cauchy noise is Gaussian noise over another. None is so large as to cost digits.
        factors = np.minimum(self.width / np.abs(random.normal(size=samples.shape)), 1e4)
        factors = np.where(random.random(samples.shape) < self.share, factors, 1)
        return torch.view_as_real(half_spectrum(samples * samples.new_tensor(factors)) * root)

    @property
    def num_parameters(self) -> int:
        return 2


FIRST_GUESS = SampleOutliers(0.05, 4.0)


def _fitted(squares: Tensor) -> tuple[SampleOutliers, float]:
    """The outliers that these squared residuals show, and the variance of their core, by EM."""
    variance, part = float(squares.median()) / 0.455 + 1e-30, FIRST_GUESS
    for _ in range(20):
        core, tail, precision = part.densities(squares / variance)
        outlying = tail / (core + tail)
        sums = torch.stack([outlying, outlying * precision, (1 - outlying) * squares]).mean(1)
        share, weight, spread = sums.tolist()
        width = (variance * share / max(weight, 1e-30)) ** 0.5
        variance = spread / max(1 - share, 1e-6) + 1e-30
        width = max(width / variance**0.5, LEAST_WIDTH)
        part = SampleOutliers(min(max(share, 1e-4), MOST_SHARE), width)
    return part, variance


def _kurtosis(residuals: Residuals) -> float:
    """Over that of Gaussian noise. It is taken within rows, so loud rows do not raise it."""
    squares, counts = residuals.whitened.flatten(1).square(), (residuals.weights > 0).sum((1, 2))
    shares = squares / squares.sum(1, True).clamp_min(1e-30)
    return float((shares.square().sum(1) * (counts + 2)).mean()) / 3


def _evened(residuals: Residuals) -> Residuals:
    """Scaled down at the points of the signals where they are large in most rows.

    There the signal itself varies, and to discount those samples would bias it.
    """
    present = residuals.weights > 0
    logs = (residuals.whitened.square() + 1e-30).log() * present
    counts = residuals.by_position(present) + 1e-9
    excess = residuals.by_position(logs) / counts
    # The log of a squared normal has a deviation of 2.2.
    excess -= excess[counts > counts.mean() / 2].median() + 2.2 / counts.sqrt()
    excess = excess * (excess * counts.sqrt() > 2 * 2.2)
    scale = (excess / -2).exp().flatten().to(logs)[residuals.positions]
    return replace(residuals, whitened=residuals.whitened * scale)


def _is_heavy(residuals: Residuals) -> bool:
    """Whitening sharpens any kink in a smooth row, so the plain residuals must be heavy too."""
    if _kurtosis(residuals) < LEAST_GAIN:
        return False
    plain = replace(residuals, whitened=residuals.centred()[0])
    return all(_kurtosis(_evened(x)) > LEAST_GAIN for x in (plain, residuals))


def has_a_spike(model: Model) -> bool:
    """Whether one sample holds most of some class, which has then taken in the outliers."""
    samples = samples_of(model.signals, model.d)
    squares = (samples - samples.median(2, True).values).square().flatten(1)
    return bool((squares.amax(1) > SPIKE_SHARE * squares.sum(1)).any())


def _log_density(part: Outliers, squares: Tensor, variance: float) -> float:
    weights, offsets = part.weighted(squares / variance)
    return float((offsets - weights * squares / (2 * variance)).mean()) - math.log(variance) / 2


class NoOutliers(Assumption):
    option, parts = "outliers", (SampleOutliers,)
    words: ClassVar = {"none": "no outlying samples", "samples": "outlying samples discounted"}
    has_rivals = needs_rows = True

    @staticmethod
    def decision(model: Model) -> str:
        return model.outliers.kind

    @property
    def is_open(self) -> bool:
        """Their share is tested even if the user has said that there are some. Smooth rows have none."""
        return self.choice == "samples" or (self.choice == "auto" and not is_noiseless(self.null))

    def _residuals(self, model: Model, rows: Batch) -> Residuals:
        count = max(TEST_VALUES // int(model.dimension), 4 * len(model))
        return Residuals.of(model, rows[:count], self.seed)

    def _revised(self, model: Model, rows: Batch, forced: bool) -> tuple[Model, float] | None:
        """With the outliers that ``rows`` show, if those are others; and the nats per sample."""
        residuals, robust = self._residuals(model, rows), model.outliers.rounds > 0
        if not (forced or robust) and not _is_heavy(residuals):
            return None
        squares = _evened(residuals).whitened[residuals.weights > 0].square()
        part: Outliers
        (part, variance), plain = _fitted(squares), float(squares.mean()) + 1e-30
        weights = part.weighted(squares / variance)[0]
        gain = plain * float((weights.square() * squares).mean()) / variance**2
        if gain < (LEAST_GAIN**0.5 if robust else LEAST_GAIN) and not forced:
            part, variance = Outliers(), plain
        nats = _log_density(part, squares, variance)
        nats -= _log_density(model.outliers, squares, 1.0 if robust else plain)
        if part.kind == model.outliers.kind and (nats < SETTLED or not robust):
            return None
        noise = model.noise
        noise = noise.nearest(noise.variance * variance) if noise.fitted.any() else noise
        return replace(model, outliers=part, noise=noise), max(nats, 0)

    def imposed(self, model: Model, value: str) -> Model:
        if value == self.decision(model):
            return model
        if value == "none":
            return replace(model, outliers=Outliers())
        revised = self._revised(model, self.rows.sample, forced=True)
        return model if revised is None else revised[0]

    def rivals(self, model: Model, pilot: Batch) -> list[Model]:
        if model.outliers.rounds:
            return []
        if not (has_a_spike(model) or _is_heavy(self._residuals(model, pilot))):
            return []
        # From nothing, since spikes pass for loud rows and make classes of their own.
        empty = replace(model.select([0]), row_noise=RowNoise(), noise=Noise.like(model.noise))
        empty = replace(empty, signals=0 * empty.signals, outliers=FIRST_GUESS)
        return [self.retuned(empty.regridded(coarse=True), pilot)]

    def retuned(self, model: Model, pilot: Batch) -> Model:
        revised = self._revised(model, pilot, forced=True) if model.outliers.rounds else None
        return model if revised is None else revised[0]

    def tested(self, fit: Fit) -> Revision | None:
        revised = self._revised(fit.estimate, self.rows.sample, self.choice == "samples")
        return Revision.by_value(fit, revised)
