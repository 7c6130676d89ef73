"""What every basis offers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from mra_torch.model import Batch, Model

# Why a row is set aside, in the order of the codes 1, 2, 3. Code 0 is a usable row.
FAULTS = ("not_finite", "dead", "junk")

# For each row of coefficients, the log of how much likelier the model makes it than noise does.
Score = Callable[[Batch], Tensor]


class Reading(NamedTuple):
    """A chunk of observations in a basis."""

    batch: Batch
    faults: Tensor  # (n,): a code for each row
    offsets: Tensor | None = None  # (n, 2): where in its box each image's particle lies


@dataclass(frozen=True)
class Basis(ABC):
    """Plain arrays and numbers, so that a result can be saved with its basis."""

    kind: ClassVar[str]  # its name in a saved result
    reads_picks: ClassVar[bool] = False  # its chunks are `Picks`, not tensors
    schema: ClassVar = {"shape": "shape", "complex": "is_complex", "junk_energy": "junk_energy"}

    shape: tuple[int, ...]  # of one observation
    is_complex: bool
    junk_energy: float  # rows with more than this are junk

    @abstractmethod
    def reader(self, model: Model, score: Score) -> Callable[[Any], Reading]:
        """From chunks to their coefficients. Where there are several readings, ``model`` chooses."""

    @abstractmethod
    def flat(self, signals: Tensor) -> Tensor:
        """What a class with nothing in it looks like beside ``signals``."""

    @property
    def decisions(self) -> dict[str, str]:
        """What was decided about reading the observations, as the options would force it."""
        return {}

    def shift_values(self, shifts: Tensor, d: int) -> Tensor:
        """A model's shifts, of which ``d`` make a turn, as users are told them."""
        return shifts

    def faults(self, energy: Tensor, rounding: Tensor | float) -> Tensor:
        """The code of each row, from its energy about its own mean."""
        codes = torch.where(energy > self.junk_energy, 3, 2 * (energy <= rounding))
        return torch.where(energy < math.inf, codes, 1)


@dataclass(frozen=True)
class ImageBasis(Basis):
    """For square images, whose rotations are the model's shifts."""

    schema: ClassVar = Basis.schema | {"scale": "scale"}

    scale: float  # by which they are divided

    def flat(self, signals: Tensor) -> Tensor:
        return signals[0, 0, 0]

    def shift_values(self, shifts: Tensor, d: int) -> Tensor:
        return shifts * (360 / d)


# Noise levels that vary fivefold stay below this multiple of the 90th percentile of the rows'
# energy, and so does any class that holds a tenth of the rows.
JUNK_FACTOR = 25


def junk_threshold(energy: Tensor) -> Tensor:
    return JUNK_FACTOR * energy.quantile(0.9, interpolation="lower")
