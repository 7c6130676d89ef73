"""How far a single sample may stray."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from mra_torch.model.frame import Frame


@dataclass(frozen=True, eq=False)
class Outliers(Frame):
    """No further than Gaussian noise takes it."""

    role, kind = "outliers", "none"
    rounds: ClassVar[int] = 0  # in which the pass weights each sample by its residual

    def weighted(self, squares: Tensor) -> tuple[Tensor, Tensor]:
        """The precision w of samples with these squared residuals, and the log of their density
        over that of a Gaussian kernel ``exp(−w · square / 2) / √2π``.
        """
        return torch.ones_like(squares), torch.zeros_like(squares)

    def draw(self, noise: Tensor, d: int, random: np.random.Generator) -> Tensor:
        """Noise of this kind, from Gaussian: the parts ``(n, C, F, 2)`` of its coefficients."""
        return noise
