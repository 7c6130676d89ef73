"""What a pass over the rows leaves behind."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from mra_torch.core.tensors import map_tensors, power


@dataclass(frozen=True)
class Statistics:
    """Sufficient statistics about a model's signals: sums over rows, or one entry for each row.

    Chunks, mini-batches and ranks add them. Each row counts with its responsibility, times its
    noise precision if that varies. Whatever the group and the operator, moving the signals by a
    step leaves at most the squared residual of `moved`, so an M step need not know them.
    """

    count: Tensor
    log_likelihood: Tensor
    responsibilities: Tensor  # (K, G): of each class and group element
    variants: Tensor  # (K, M): the same of each reflection of a class; M is 0 if there are none
    gain_moments: Tensor  # (3,): the noise precision times the gain to the power 0, 1 and 2
    residual: Tensor  # (K, C, F): taken back to each signal's own frame
    curvature: Tensor  # (K, C, F): by how much the residual falls as a coefficient rises
    residual_power: Tensor  # (C, F)
    observed: Tensor  # (C, 1): the rows, less what is masked

    def __add__(self, other: Statistics) -> Statistics:
        return Statistics(*map(Tensor.add, vars(self).values(), vars(other).values(), strict=True))

    def __mul__(self, factor: float) -> Self:
        return map_tensors(lambda x: x * factor, self)

    def selected(self, classes: Tensor, shares: Tensor) -> Self:
        """For a model of these ``classes``, each of which gets a share of its sums."""
        names = "responsibilities", "variants", "residual", "curvature"
        sums = {name: getattr(self, name)[classes].transpose(0, -1) * shares for name in names}
        return replace(self, **{name: x.transpose(0, -1) for name, x in sums.items()})

    def moved(self, step: Tensor) -> Self:
        """The same sums about signals that are ``step (K, C, F)`` further on."""
        gained = 2 * (self.residual * step.conj()).real - self.curvature * power(step)
        residual = self.residual - self.curvature * step
        return replace(self, residual=residual, residual_power=self.residual_power - gained.sum(0))

    @property
    def variance(self) -> Tensor:
        """``(C, F)``: the residual variance of each coefficient."""
        # Dividing by the precisions, not the count, keeps the fixed point and speeds up Student's t.
        return self.residual_power / (self.observed * self.gain_moments[0] / self.count + 1e-300)
