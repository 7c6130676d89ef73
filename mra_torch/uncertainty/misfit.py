"""Goodness of fit: what the residuals show that noise would not, and how large it is.

Real rows always misfit a little, so each finding is judged by its size beside the signals. Rows
that vary about their class in a pattern have no one true signal: a missing class, a warp or a poor
maximum leaves the estimate off by up to the size of that pattern.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mra_torch.assumptions.base import TEST_VALUES
from mra_torch.core.shifts import degrees_of_freedom
from mra_torch.core.tensors import power
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import Batch, Model
from mra_torch.uncertainty.checks import bursts, empty, hum, rhythm, saturation, variation

CHECKS = (variation, saturation, empty, hum, bursts, rhythm)
# A pattern of relative size s is taken as an error of this many s. The true error can reach s, which
# is then two thirds of the three deviations that the verdict promises.
ERROR_PER_SIZE = 0.5
POOR = 0.2  # the size from which the signals are a poor summary of their rows
NOTABLE = 0.6 * POOR  # and from which a finding gets a note
# The rows looked at, which hold at most this many values: all of a few, and a share of many.
FEWEST_ROWS, SHARE_OF_ROWS, MOST_VALUES = 2000, 1 / 64, 1 << 19


@dataclass(frozen=True)
class Misfit:
    sizes: dict[str, float]  # by each check's note: relative to the signals less their means
    by_sample: Tensor  # (K, d): the variance of the aligned residuals, over the noise's
    modes: Tensor  # (K, M, C, F): the errors that the sizes stand for

    @property
    def size(self) -> float:
        return math.hypot(*self.sizes.values())

    def notes(self, advice: str) -> list[str]:
        """On the findings that are large, and on the largest in a poor fit."""
        least = min(NOTABLE, max(self.sizes.values()) if self.size > POOR else NOTABLE)
        large = {note: size for note, size in self.sizes.items() if size >= least}
        return [note.format(size=size, advice=advice) for note, size in large.items()]


def misfit_of(model: Model, sample: Batch, count: int, seed: int) -> Misfit:
    """``sample`` is from ``count`` rows."""
    wanted = min(max(FEWEST_ROWS, SHARE_OF_ROWS * count), max(MOST_VALUES / model.dimension, 64))
    rows = sample[: int(wanted)]
    residuals = Residuals.of(model, rows, seed)
    found = {check.NOTE: check.errors(residuals, rows, count) for check in CHECKS}
    whole = _energy(model, model.signals[:, None]) + 1e-12
    sizes = {note: (_energy(model, x) / whole) ** 0.5 for note, x in found.items()}
    residuals = residuals.first(max(TEST_VALUES // int(model.dimension), 100 * len(model)))
    squares = residuals.by_position(residuals.whitened.square() * residuals.weights).sum(1)
    by_sample = squares / residuals.by_position(residuals.weights > 0).sum(1)
    modes = torch.cat(list(found.values()), 1) * ERROR_PER_SIZE
    return Misfit(sizes, by_sample[:, : model.row_length], modes)


def _energy(model: Model, modes: Tensor) -> float:
    """Of ``modes (K, M, C, F)`` as rows show them, without their means."""
    shown = power(model.shown(modes)) * degrees_of_freedom(model.row_length, model.device)
    return float(shown[..., 1:].sum())
