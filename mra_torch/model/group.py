"""The group that acts on the signals, and the distribution of its elements."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from mra_torch.core import fourier
from mra_torch.core.shifts import degrees_of_freedom, phases
from mra_torch.core.tensors import power
from mra_torch.model.part import Part
from mra_torch.model.statistics import Statistics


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

    def average(self, signals: Tensor, weights: Tensor) -> Tensor:
        """``Σ weight · g θ`` over classes and elements, for ``weights (n, K, G)``: ``(n, C, F)``."""
        return (fourier.harmonics(weights, signals.shape[-1])[:, :, None] * signals).sum(1)

    def correlator(self, templates: Tensor) -> Callable[[Tensor], Tensor]:
        """The function from rows to ``<row, g template>``, ``(n, K, G)``."""
        return fourier.correlator(templates, self.size)

    def back_project(self, rows: Tensor, weights: Tensor, per_row: bool) -> Tensor:
        """``Σ weight · g⁻¹ row``, the adjoint of that: ``(n, K, C, F)``, or n summed to 1."""
        turns = fourier.harmonics(weights, rows.shape[-1])
        if per_row:
            return turns.conj_physical_()[:, :, None] * rows[:, None]
        if rows.shape[1] == 1:
            return turns.mul_(rows.conj()).sum(0, True).conj()[:, :, None]
        left, right = turns.permute(2, 1, 0), rows.permute(2, 0, 1).conj()
        by_frequency = left.contiguous() @ right.contiguous()
        return by_frequency.permute(1, 2, 0).conj()[None]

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

    def estimate(self, responsibilities: Tensor) -> Tensor:
        """Each row's shift in samples, from its ``responsibilities (n, G)`` within one class."""
        return responsibilities.argmax(1)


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
