"""Is the noise white?"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from mra_torch.assumptions import autoregression
from mra_torch.assumptions.autoregression import AutoregressiveNoise
from mra_torch.assumptions.base import TEST_ROWS, TEST_VALUES, Assumption, Revision
from mra_torch.assumptions.shapes import takes_shapes
from mra_torch.core.shifts import degrees_of_freedom
from mra_torch.likelihood import parameters
from mra_torch.likelihood.e_step import statistics
from mra_torch.likelihood.fit import Fit
from mra_torch.likelihood.patterns import explains
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import NOISE_FLOOR, Batch, Model, Noise, RowNoise, Shifts, Statistics

SURVEY_ROWS = 8192  # enough to show each frequency's power to 1%
# With fewer rows than this for each class, a search could make a variance vanish. Tuned.
FEWEST_ROWS_FOR_COLOUR = 30
LEAST_EFFECT = 0.002  # nats per value, under a mask: a correlation of 6% between neighbours


@dataclass(frozen=True, eq=False)
class ColouredNoise(Noise):
    """Each frequency has a variance of its own."""

    kind, memory = "coloured", autoregression.ORDER

    def nearest(self, variance: Tensor) -> Self:
        return replace(self, variance=variance)

    def free(self) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(self.fitted[:, 0]), self.fitted


@dataclass(frozen=True, eq=False)
class GivenNoise(Noise):
    """White, and of the level that the user gave."""

    kind = "given"

    @property
    def fitted(self) -> Tensor:
        return torch.zeros_like(self.dof, dtype=torch.bool)

    def updated(self, stats: Statistics) -> Self:
        return self


def with_given_noise(model: Model, variance: Tensor | None) -> Model:
    """``model`` with the given ``variance (C,)``, unless its noise is coloured, shared or varies by row."""
    noise = model.noise
    if type(noise) not in (Noise, GivenNoise):
        return model
    if variance is None or type(model.row_noise) is not RowNoise or model.is_rotated:
        return replace(model, noise=Noise(noise.variance, noise.dof))
    given = torch.where(noise.dof > 0, variance[:, None], noise.variance)
    return replace(model, noise=GivenNoise(given, noise.dof))


def noise_only(d: int, spectrum: Tensor, means: Tensor) -> Model:
    """The null model, in which rows with this power ``spectrum`` hold nothing but their ``means``.

    Coefficients that never vary, such as those of a dead channel, are left out.
    """
    dof = degrees_of_freedom(d, spectrum.device) * (spectrum > NOISE_FLOOR)
    signals = torch.zeros_like(spectrum, dtype=torch.complex128)[None]
    signals[0, :, 0] = means
    noise = ColouredNoise(spectrum.clamp_min(NOISE_FLOOR), dof)
    return Model(signals, spectrum.new_ones(1), Shifts(d), noise)


def null_model(sample: Batch, d: int) -> Model:
    """`noise_only` for the rows of ``sample``."""
    rows = sample.coefficients[:SURVEY_ROWS]
    spectrum = torch.view_as_real(rows).square().mean(0).sum(-1).double()
    spectrum[:, 0], means = torch.var_mean(rows[:, :, 0].real.double(), 0, correction=0)
    return noise_only(d, spectrum, means)


def apparent_snr(model: Model) -> float:
    """A row's signal to noise, if all that stands above the floor of the noise's spectrum is signal."""
    spectrum = model.noise.variance[:, 1:]
    excess = (spectrum / spectrum.quantile(0.1, 1, True) - 1).clamp_min(0)
    return float((excess * model.noise.dof[:, 1:]).sum())


def varies_in_shape(model: Model, null: Model, rows: Batch) -> bool:
    """Whether a ``model`` that `takes_shapes` leaves a pattern that coloured noise would not explain."""
    if not takes_shapes(model, null):
        return False
    rows, plain = rows[:TEST_ROWS], replace(model, row_noise=RowNoise())
    if model.masks(rows):
        noise: Noise = autoregression.estimated(Residuals.of(plain, rows, seed=0), seed=0)
    else:
        noise = ColouredNoise.like(model.noise).updated(statistics([rows], plain))
    return not explains(replace(model, noise=noise), rows)


def price(variances: int) -> float:
    """The nats that so many more variances must gain. By chance they gain half a nat each."""
    return 1.2 * variances + 10


def score_test(fit: Fit, against: slice, freed: slice) -> float:
    """For white noise, the nats gained if the ``freed`` frequencies had variances of their own.

    Those in ``against`` have them either way.
    """
    white = replace(fit.model, noise=Noise.like(fit.model.noise))
    sets = []
    for frequencies in (freed, against):
        sets.append(parameters.free(white))
        _, _, levels, spectrum, _ = parameters.split(sets[-1], white)
        spectrum[:, frequencies] = white.noise.fitted[:, frequencies]
        levels &= (white.noise.fitted & ~spectrum).any(1)
    return fit.score_test(*sets)


def _colour_nats(noise: Noise, count: int) -> float:
    """At most the nats that ``count`` rows owe to the colour of their noise."""
    ratios = Noise.like(noise).variance / noise.variance
    return count * float((noise.dof * ratios.log()).sum()) / 2


class WhiteNoise(Assumption):
    option, parts = "noise", (ColouredNoise, GivenNoise, AutoregressiveNoise)
    words: ClassVar = {"white": "white noise", "coloured": "coloured noise"}

    @staticmethod
    def decision(model: Model) -> str:
        return "coloured" if model.noise.memory else "white"

    def imposed(self, model: Model, value: str) -> Model:
        kind: type[Noise] = AutoregressiveNoise if model.masks(self.rows.sample) else ColouredNoise
        return replace(model, noise=(Noise if value == "white" else kind).like(model.noise))

    def reconciled(self, model: Model) -> Model:
        return self.imposed(model, "coloured") if model.noise.memory else model

    @property
    def is_open(self) -> bool:
        """Under a mask the spectrum is tested even if the user has said that there is one."""
        return self.choice != "white"

    def _under_a_mask(self, model: Model, rows: Batch) -> tuple[Model, float] | None:
        """With the noise that ``rows`` show, if that is another; and the nats per value."""
        rows = rows[: max(2 * TEST_VALUES // model.row_length // model.channels, 8 * len(model))]
        residuals, old = Residuals.of(model, rows, self.seed), model.noise
        rivals = Noise.like(old), autoregression.estimated(residuals, self.seed), old
        white, coloured, now = (autoregression.nats_per_value(residuals, x) for x in rivals)
        by_chance = price(autoregression.ORDER * model.channels) / float(
            residuals.regular.sum() + 1
        )
        least = LEAST_EFFECT + by_chance
        if self.choice == "auto" and coloured - white < least / (1 + bool(old.memory)):
            return (replace(model, noise=rivals[0]), 0.0) if old.memory else None
        return (replace(model, noise=rivals[1]), coloured - now) if coloured - now > least else None

    def tested(self, fit: Fit) -> Revision | None:
        noise = fit.estimate.noise
        if self.choice == "auto" and varies_in_shape(fit.estimate, self.null, self.rows.sample):
            return None
        if fit.model.masks(self.rows.sample):
            return Revision.by_value(fit, self._under_a_mask(fit.estimate, self.rows.sample))
        if self.choice != "auto":
            return None
        if noise.memory:
            # A little under the price of adopting it, so that the two tests cannot take turns.
            value, nats = "white", 0.8 * price(noise.dof.numel()) - _colour_nats(noise, fit.count)
        else:  # The means have a test of their own, for baselines.
            added = int((noise.dof > 0).sum()) - len(noise.dof)
            value, nats = "coloured", score_test(fit, slice(1), slice(None)) - price(added)
        return Revision(self.imposed(fit.estimate, value), nats) if nats > 0 else None

    def _stays_white(self, model: Model) -> bool:
        return self.choice == "auto" and takes_shapes(model, self.null)

    def loosened(self, model: Model, pilot: Batch, num_classes: int) -> Model:
        enough = len(pilot) > FEWEST_ROWS_FOR_COLOUR * num_classes and self.is_open
        if self._stays_white(model):
            return model
        if enough and model.masks(pilot):  # Its spectrum is left to `retuned`.
            return self.reconciled(model)
        return self.imposed(model, "coloured" if enough else "white")

    def retuned(self, model: Model, pilot: Batch) -> Model:
        learns = model.masks(pilot) and not self._stays_white(model)
        revised = self._under_a_mask(model, pilot) if learns else None
        return model if revised is None else revised[0]

    def tightened(self, model: Model, pilot: Batch) -> Model:
        # Twice the price, since a rough fit leaves signal in the noise. The fit tests again.
        weak = _colour_nats(model.noise, len(pilot)) < 2 * price(model.noise.dof.numel())
        return self.imposed(model, "white") if weak and self.choice == "auto" else model
