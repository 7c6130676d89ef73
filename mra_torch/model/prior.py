"""The prior on the signals."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from mra_torch.model.noise import Noise
from mra_torch.model.part import Part


@dataclass(frozen=True, eq=False)
class Prior(Part):
    """Flat: the fit is maximum likelihood."""

    role, kind = "prior", "flat"

    @property
    def precision(self) -> Tensor | float:
        """One over the prior variance of each coefficient; broadcasts to ``(K, C, F)``."""
        return 0.0

    def learned(self, estimate: Tensor, variance: Tensor, noise: Noise) -> Self:
        """For signals that the data alone put at ``estimate (K, C, F)``, with this ``variance``."""
        return self
