"""The group that acts on the signals, and the distribution of its elements."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from mra_torch.core import fourier
from mra_torch.core.shifts import degrees_of_freedom, phases
from mra_torch.core.tensors import power
from mra_torch.model.part import Part
from mra_torch.model.statistics import Statistics

# For the elements of a grid: how well each suits each row and class ``(n, K, G)``, and its log prior.
Scores = Callable[["Shifts"], tuple[Tensor, Tensor]]


class Zoom(NamedTuple):
    """A way to the few elements that hold all of each row's posterior."""

    size: int  # the elements that it scores for a row and class
    window: Callable[[Scores], Shifts]


@dataclass(frozen=True, eq=False)
class Shifts(Part):
    """Cyclic shifts by whole samples. The likelihood sums over G of them, equally spaced.

    Rows ``(n, C, F)`` and signals ``(K, C, F)`` are Fourier coefficients.
    """

    role, kind = "group", "whole"
    schema: ClassVar = {"length": "d"}
    continuous: ClassVar[bool] = False

    d: int

    @property
    def size(self) -> int:
        """G."""
        return self.d

    @property
    def is_unitary(self) -> bool:
        """Whether a row shows all of each coefficient, under every element."""
        return True

    def act(self, signals: Tensor, elements: Tensor) -> Tensor:
        """Each of ``signals (n, C, F)`` under its own element, numbered from 0 to G − 1."""
        frequency = torch.arange(signals.shape[-1], device=signals.device)
        roots = phases(frequency.new_ones(()), self.size, self.size).to(signals.dtype)
        return signals * roots[elements[:, None, None] * frequency % self.size]

    def turns(self, weights: Tensor, frequencies: int) -> Tensor:
        """``Σ weight · g`` for ``weights (n, K, G)``, as a factor on each frequency: ``(n, K, F)``."""
        return fourier.harmonics(weights, frequencies)

    def average(self, signals: Tensor, weights: Tensor) -> Tensor:
        """``Σ weight · g θ`` over classes and elements, for ``weights (n, K, G)``: ``(n, C, F)``."""
        return (self.turns(weights, signals.shape[-1])[:, :, None] * signals).sum(1)

    def correlator(self, templates: Tensor) -> Callable[[Tensor], Tensor]:
        """The function from rows to ``<row, g template>``, ``(n, K, G)``."""
        return fourier.correlator(templates, self.size)

    def back_project(self, rows: Tensor, weights: Tensor, per_row: bool) -> Tensor:
        """``Σ weight · g⁻¹ row``, the adjoint of that: ``(n, K, C, F)``, or n summed to 1."""
        if not per_row:
            return self.aligned_sums(rows, weights)[None]
        return self.turns(weights, rows.shape[-1]).conj_physical_()[:, :, None] * rows[:, None]

    def aligned_sums(self, rows: Tensor, weights: Tensor) -> Tensor:
        return fourier.back_projection(rows, weights)

    def energy(self, signals: Tensor, precision: Tensor) -> Tensor:
        """``‖g θ‖²`` under a ``precision (..., C, F)``; broadcasts to ``(..., K, G)``."""
        return (precision[..., None, :, :] * power(signals)).sum((-2, -1))[..., None]

    def normal(self, signals: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """``Σ weight · g⁻¹ g θ`` for ``weights (n, K, G)``, and a diagonal bound on that map."""
        mass = weights.sum(-1)[..., None, None]
        return mass * signals, mass

    def visible(self, device: torch.device) -> Tensor:
        """``(F, 2)``: which real and imaginary parts of a signal can show in a row."""
        return degrees_of_freedom(self.d, device)[:, None] > torch.arange(2, device=device)

    def resized(self, old: int, new: int) -> Self:
        return replace(self, d=new)

    def adapted(self, signals: Tensor, precision: Tensor, coarse: bool = False) -> Self:
        """With as many elements as these signals need; ``coarse`` is enough for a search."""
        return self

    def canonical_fraction(self, signals: Tensor, precision: Tensor) -> Tensor:
        """``(K,)``: the shift, under a sample, at which each signal's samples show all of it."""
        return precision.new_zeros(len(signals))

    def estimate(self, responsibilities: Tensor, classes: Tensor) -> Tensor:
        """Each row's shift in samples, from its ``responsibilities (n, G)`` in one of ``classes (n,)``."""
        return responsibilities.argmax(1)

    def zoom(self, signals: Tensor, precision: Tensor) -> Zoom | None:
        """If that is much quicker for these signals than a sum over all elements."""
        return None

    # A window, or a coarser grid, holds only some of a group's elements. These four relate them.

    @property
    def whole(self) -> Shifts:
        return self

    def element(self, places: Tensor, classes: Tensor) -> Tensor:
        """The whole group's number for each row's place ``(n,)`` among the G of one of its classes."""
        return places

    def at(self, values: Tensor) -> Tensor:
        """``values (K, G)`` or ``(K, 1)`` of the whole group's elements, at these."""
        return values[..., :: max(values.shape[-1] // self.size, 1)]

    def pooled(self, weights: Tensor) -> Tensor:
        """``weights (n, K, G)``, added up for each of the whole group's elements: ``(1, K, G)``."""
        return weights.sum(0, True)


@dataclass(frozen=True, eq=False)
class ShiftDistribution(Part):
    """All shifts are equally likely."""

    role, kind = "shift_distribution", "uniform"

    def log_probabilities(self, size: int) -> Tensor | float:
        """Of each of ``size`` group elements; broadcasts to ``(K, G)``."""
        return -math.log(size)

    def by_sample(self, d: int) -> Tensor | float:
        """The probability of each shift to the nearest sample; broadcasts to ``(K, d)``."""
        return 1 / d

    def parameters(self, weights: Tensor) -> Tensor:
        """``(K, d)``: the probabilities, if Newton's method is to fit them; else ``(K, 0)``."""
        return weights[:, None][:, :0]

    def score(self, stats: Statistics) -> Tensor:
        """The gradient of the log likelihood in relative changes of those."""
        return stats.responsibilities[..., :0]

    def stepped(self, changes: Tensor) -> Self:
        return self

    def canonical_shift(self, peaks: Tensor) -> Tensor:
        """The shifts ``(K,)`` to show the signals at, given those that centre their peaks."""
        return peaks
