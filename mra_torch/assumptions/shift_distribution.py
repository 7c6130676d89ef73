"""Are all shifts equally likely?"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from mra_torch.assumptions.base import SIGNIFICANT, Assumption
from mra_torch.core.shifts import nearest_sample, phases, shift
from mra_torch.core.tensors import power
from mra_torch.likelihood.information import ALIGNABLE_SNR
from mra_torch.model import Batch, Model, ShiftDistribution, Statistics

# Imagined rows at each shift, so that no probability can reach zero and stay. Tuned.
PSEUDOCOUNT = 0.05
MOST_COUPLED = 600  # probabilities, all of which join the dense block of the information
UNSEEN = 1e-4  # what the shifts that only longer signals have start with, in all


def counts_by_sample(counts: Tensor, d: int) -> Tensor:
    """``counts (..., G)`` of equally spaced shifts, added up by sample."""
    bins = nearest_sample(torch.arange(counts.shape[-1], device=counts.device), counts.shape[-1], d)
    return counts.new_zeros((*counts.shape[:-1], d)).index_add_(-1, bins, counts)


@dataclass(frozen=True, eq=False)
class LearnedDistribution(ShiftDistribution):
    """Each class has a distribution of its own, to the nearest sample."""

    kind = "learned"
    schema: ClassVar = {"probabilities": "probabilities"}

    probabilities: Tensor  # (K, d)

    def log_probabilities(self, size: int) -> Tensor:
        elements = torch.arange(size, device=self.probabilities.device)
        bins = nearest_sample(elements, size, self.probabilities.shape[1])
        return (self.probabilities / torch.bincount(bins))[:, bins].log()

    def by_sample(self, d: int) -> Tensor:
        return self.probabilities

    def canonical_shift(self, peaks: Tensor) -> Tensor:
        """Where the rows have the signal: at their mean shift."""
        d = self.probabilities.shape[1]
        turns = phases(torch.arange(d, device=peaks.device), d, 2)[:, 1]
        centre = (self.probabilities * turns).sum(1)
        return centre.angle() * (-d / (2 * math.pi))

    @property
    def num_parameters(self) -> int:
        """Shifts that hardly occur cost nothing."""
        return int((self.probabilities > 0.1 / self.probabilities.shape[1]).sum())

    def updated(self, stats: Statistics) -> Self:
        counts = counts_by_sample(stats.responsibilities, self.probabilities.shape[1]) + PSEUDOCOUNT
        return type(self)(counts / counts.sum(1, True))

    def improvement(self, old: Self, stats: Statistics) -> Tensor:
        divergence = (self.probabilities * (self.probabilities / old.probabilities).log()).sum(1)
        return divergence @ stats.responsibilities.sum(1)

    def select(self, classes: Any) -> Self:
        return type(self)(self.probabilities[classes])

    def resized(self, old: int, new: int) -> Self:
        if old == new:
            return self
        shifts = torch.arange(old, device=self.probabilities.device) - old // 2
        shares = self.probabilities.new_full((len(self.probabilities), new), UNSEEN / new)
        shares.index_add_(1, shifts % new, self.probabilities[:, shifts])
        return type(self)(shares / shares.sum(1, True))

    def shifted(self, shifts: Tensor) -> Self:
        return type(self)(shift(self.probabilities, -shifts.round().long()))


@dataclass(frozen=True, eq=False)
class CoupledDistribution(LearnedDistribution):
    """The same where rows cannot be aligned, so that it and the signals must be fitted together."""

    def parameters(self, weights: Tensor) -> Tensor:
        return self.probabilities

    def score(self, stats: Statistics) -> Tensor:
        counts = counts_by_sample(stats.responsibilities, self.probabilities.shape[1])
        return counts - counts.sum(-1, True) * self.probabilities.to(counts)

    def stepped(self, changes: Tensor) -> Self:
        shares = self.probabilities * (1 + changes)
        return type(self)(shares / shares.sum(1, True))


class UniformShifts(Assumption):
    option, parts = "shift_distribution", (LearnedDistribution,)
    words: ClassVar = {"uniform": "uniform shifts", "learned": "shifts not uniform"}

    @staticmethod
    def decision(model: Model) -> str:
        return "learned" if isinstance(model.shift_distribution, LearnedDistribution) else "uniform"

    def imposed(self, model: Model, value: str) -> Model:
        if value == self.decision(model):
            return model
        flat = LearnedDistribution(model.weights.new_full((len(model), model.d), 1 / model.d))
        chosen = flat if value == "learned" else ShiftDistribution()
        return replace(model, shift_distribution=chosen)

    @cached_property
    def uneven(self) -> bool:
        """Whether the mean row is more than a constant, as it is only if shifts are not uniform."""
        if self.choice != "auto":
            return self.choice == "learned"
        sample, noise = self.rows.sample.coefficients, self.null.noise
        excess = len(sample) * float((power(sample.mean(0)) * noise.precision)[:, 1:].sum())
        dof = float(noise.dof[:, 1:].sum())
        # A χ² test, widened since the channels share their signal.
        return excess > dof + SIGNIFICANT * math.sqrt(2 * dof * sample.shape[1]) + 10

    def screened(self, model: Model) -> Model:
        uneven = self.uneven or model.row_length < model.d
        return self.imposed(model, "learned" if uneven else "uniform")

    def reconciled(self, model: Model) -> Model:
        if not isinstance(model.shift_distribution, LearnedDistribution):
            return model
        faint = model.mean_snr < ALIGNABLE_SNR
        coupled = faint and len(model) * model.d <= MOST_COUPLED
        kind = CoupledDistribution if coupled else LearnedDistribution
        return replace(model, shift_distribution=kind(model.shift_distribution.probabilities))

    def loosened(self, model: Model, pilot: Batch, num_classes: int) -> Model:
        return self.imposed(model, "learned" if model.row_length < model.d else "uniform")
