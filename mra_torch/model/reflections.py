"""The finite factor of the group: mirror images and signs."""

from dataclasses import dataclass

from torch import Tensor

from mra_torch.model.part import Part
from mra_torch.model.statistics import Statistics


@dataclass(frozen=True, eq=False)
class Reflections(Part):
    """Every row holds its signal as it is.

    The pass takes each of a class's M variants as a class of its own, and folds their statistics.
    """

    role, kind = "reflections", "none"

    @property
    def elements(self) -> list[tuple[bool, bool]]:
        """Whether each variant is mirrored, and whether it is negated."""
        return [(False, False)]

    @property
    def signs(self) -> list[int]:
        return [1 - 2 * negated for _, negated in self.elements]

    def variants(self, signals: Tensor, d: int, row_length: int) -> Tensor:
        """``(K M, C, F)``."""
        return signals

    def log_prior(self, of_classes: Tensor) -> Tensor:
        """``(K M, G)``, from that of each class and shift."""
        return of_classes

    def folded(self, stats: Statistics, d: int, row_length: int) -> Statistics:
        """The statistics of the classes, from those of the variants on a second axis."""
        return stats
