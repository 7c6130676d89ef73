"""Is the noise white?"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from mra_torch.assumptions.base import Assumption, Revision
from mra_torch.core.shifts import degrees_of_freedom
from mra_torch.likelihood import parameters
from mra_torch.likelihood.fit import Fit
from mra_torch.model import NOISE_FLOOR, Batch, Mask, Model, Noise, RowNoise, Shifts, Statistics

SURVEY_ROWS = 8192  # enough to show each frequency's power to 1%
# With fewer rows than this for each class, a search could make a variance vanish. Tuned.
FEWEST_ROWS_FOR_COLOUR = 30


@dataclass(frozen=True, eq=False)
class ColouredNoise(Noise):
    """Each frequency has a variance of its own."""

    kind = "coloured"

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
    """``model`` with the given ``variance (C,)``, unless its noise is coloured or varies by row."""
    noise = model.noise
    if type(noise) not in (Noise, GivenNoise):
        return model
    if variance is None or type(model.row_noise) is not RowNoise:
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
        _, _, levels, spectrum = parameters.split(sets[-1], white)
        spectrum[:, frequencies] = white.noise.fitted[:, frequencies]
        levels &= (white.noise.fitted & ~spectrum).any(1)
    return fit.score_test(*sets)


def _colour_nats(noise: Noise, count: int) -> float:
    """At most the nats that ``count`` rows owe to the colour of their noise."""
    ratios = Noise.like(noise).variance / noise.variance
    return count * float((noise.dof * ratios.log()).sum()) / 2


class WhiteNoise(Assumption):
    option, parts = "noise", (ColouredNoise, GivenNoise)
    words: ClassVar = {"white": "white noise", "coloured": "coloured noise"}

    @staticmethod
    def decision(model: Model) -> str:
        return "coloured" if isinstance(model.noise, ColouredNoise) else "white"

    def imposed(self, model: Model, value: str) -> Model:
        kind = Noise if value == "white" else ColouredNoise
        return replace(model, noise=kind.like(model.noise))

    def tested(self, fit: Fit) -> Revision | None:
        noise = fit.estimate.noise
        if isinstance(noise, ColouredNoise):
            # A little under the price of adopting it, so that the two tests cannot take turns.
            value, nats = "white", 0.8 * price(noise.dof.numel()) - _colour_nats(noise, fit.count)
        else:  # The means have a test of their own, for baselines.
            added = int((noise.dof > 0).sum()) - len(noise.dof)
            value, nats = "coloured", score_test(fit, slice(1), slice(None)) - price(added)
        return Revision(self.imposed(fit.estimate, value), nats) if nats > 0 else None

    def loosened(self, model: Model, rows_per_class: float) -> Model:
        enough = rows_per_class > FEWEST_ROWS_FOR_COLOUR and self.choice != "white"
        shows = not isinstance(self.rows.sample.operator, Mask)
        return self.imposed(model, "coloured" if enough and shows else "white")

    def tightened(self, model: Model, pilot: Batch) -> Model:
        # Twice the price, since a rough fit leaves signal in the noise. The fit tests again.
        weak = _colour_nats(model.noise, len(pilot)) < 2 * price(model.noise.dof.numel())
        return self.imposed(model, "white") if weak and self.choice == "auto" else model
