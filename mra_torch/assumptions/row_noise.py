"""Do all rows have one noise level?"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from mra_torch.assumptions.base import TEST_ROWS, Assumption, Revision
from mra_torch.core.fourier import half_spectrum
from mra_torch.likelihood.e_step import Likelihood
from mra_torch.likelihood.fit import Fit
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import NOISE_FLOOR, Batch, Mask, Model, RowNoise, Terms

# Variance of the rows' log noise power below which weighting them would gain under 2%.
LEAST_SPREAD = 0.04
FEWEST_ROWS = 20  # per class; with fewer, the residuals show which rows were fitted best. Tuned.
SURELY = 3.0  # Chance seldom makes a squared difference this many times its expectation.
SETTLED = 0.3  # Weights hardly depend on ν, so a change by a smaller share is not worth a refit.


@dataclass(frozen=True, eq=False)
class StudentNoise(RowNoise):
    """Each row's noise precision is drawn from a gamma distribution, so rows follow Student's t."""

    kind, scales_rows = "varying", True
    schema: ClassVar = {"degrees_of_freedom": "nu"}

    nu: float

    def log_joint(self, terms: Terms) -> tuple[Tensor, Tensor, Tensor]:
        dtype, size = terms.cross.dtype, terms.dimension
        nu = size.new_zeros(()) + self.nu  # A layer's is a tensor.
        rate = (terms.cross * (-2 / nu).to(dtype)).add_((1 + terms.energy / nu).to(dtype))
        rate = rate.add_(terms.norm[:, None, None] / nu).clamp_min_(1)
        shape = ((nu + size) / 2).to(dtype)[:, None, None]
        logits = (rate.log2() * (shape * -math.log(2))).add_(terms.log_prior.to(dtype))
        constant = ((nu + size) / 2).lgamma() - size * ((nu * math.pi).log() / 2)
        return logits, constant - (nu / 2).lgamma(), shape * (2 / nu) / rate

    @property
    def variance_ratio(self) -> float:
        return 1 + 4 / self.nu  # Tuned: near ν / (ν − 2), but finite for every ν.

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        return (self.nu / random.chisquare(self.nu, count)) ** 0.5


def _dispersion(model: Model) -> float:
    """One over ν."""
    return 1 / model.row_noise.nu if isinstance(model.row_noise, StudentNoise) else 0.0


def _estimated(model: Model, rows: Batch, forced: bool = False) -> Model:
    """With ν from the spread of the rows' residuals, or one noise level if they are all alike."""
    equal = replace(model, row_noise=RowNoise())
    distances = Likelihood(equal).distances(rows[:TEST_ROWS])[0]
    distances = distances[distances != 0] if distances.any() else distances  # rows with no sample
    logs = distances.clamp_min(1e-3 * distances.median() + 1e-30).log()
    size = model.dimension * model.row_length / model.d
    if isinstance(rows.operator, Mask):
        size *= float(rows.operator.present[:TEST_ROWS].float().mean())
    by_chance = float(torch.special.polygamma(1, logs.new_tensor(size / 2)))
    spread = float(logs.var(correction=0)) - by_chance
    least = LEAST_SPREAD + 10 * by_chance / math.sqrt(len(logs))
    noiseless = float(model.noise.variance[:, 1:].max()) <= 2 * NOISE_FLOOR
    if not forced and (len(rows) < FEWEST_ROWS * len(model) or spread < least or noiseless):
        return equal
    # The first inverts trigamma(ν / 2). Below the second, each class would gain without bound by
    # fitting one row exactly.
    nu = max(2 / max(spread, 1e-3) + 1, 3 * len(model) * model.dimension / len(rows))
    return replace(model, row_noise=StudentNoise(nu))


class EqualRowNoise(Assumption):
    option, parts = "row_noise", (StudentNoise,)
    words: ClassVar = {"equal": "one noise level", "varying": "noise level varies by row"}

    @staticmethod
    def decision(model: Model) -> str:
        return "varying" if _dispersion(model) else "equal"

    def imposed(self, model: Model, value: str) -> Model:
        if value == "equal":
            return replace(model, row_noise=RowNoise())
        return _estimated(model, self.rows.sample, forced=True)

    @property
    def is_open(self) -> bool:
        """ν is tested even if the user has said that the levels vary."""
        return self.choice != "equal"

    def screened(self, model: Model) -> Model:
        """A start's ν may be that of rows cut to a narrow band."""
        return _estimated(model, self.rows.sample) if _dispersion(model) else model

    def tested(self, fit: Fit) -> Revision | None:
        model = _estimated(fit.estimate, self.rows.sample, self.choice == "varying")
        old, new = _dispersion(fit.model), _dispersion(model)
        nats = fit.count * model.dimension * abs(new - old) / 2
        return Revision(model, nats) if abs(new - old) > SETTLED * max(new, old) else None

    def finished(self, model: Model) -> Model:
        """Move each signal to the plain average of its rows, where that is surely another.

        Weighting is for precision alone, but a row that differs in shape is taken for a loud one.
        """
        if not isinstance(model.row_noise, StudentNoise):
            return model
        residuals = Residuals.of(model, self.rows.sample[: 2 * TEST_ROWS], self.seed)
        values = residuals.centred()[0] * residuals.levels * residuals.signs
        sums, squares = residuals.by_position(values), residuals.by_position(values.square())
        counts = residuals.by_position(residuals.regular).clamp_min(FEWEST_ROWS)
        seen = (sums.square() / counts + 1e-300).sum((1, 2), True)
        chance = (squares / counts).sum((1, 2), True) / seen
        step = half_spectrum(sums / counts * (1 - SURELY * chance).clamp_min(0))
        step[model.num_classes :] = 0
        return replace(model, signals=model.signals + step * (model.noise.dof > 0))

    def retuned(self, model: Model, pilot: Batch) -> Model:
        return _estimated(model, pilot)
