"""The factor on each row's signal."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mra_torch.model.part import Part


class Terms(NamedTuple):
    """All that the likelihood sees of n rows, with P the noise's precision.

    The squared distance of a row from ``A g θ`` is ``norm − 2 cross + energy``. Terms keep the
    smallest shape that broadcasts, so the general form costs the textbook nothing.
    """

    cross: Tensor  # (n, K, G): <y, A g θ>_P
    energy: Tensor  # up to (n, K, G): ‖A g θ‖²_P
    norm: Tensor  # (n,): ‖y‖²_P
    log_prior: Tensor  # up to (n, K, G): of the class and the element
    dimension: Tensor  # up to (n,): the degrees of freedom of a row
    log_determinant: Tensor  # up to (n,): half that of P


@dataclass(frozen=True, eq=False)
class Gain(Part):
    """Every row has gain 1."""

    role, kind = "gain", "equal"

    def marginalised(self, terms: Terms) -> tuple[Terms, tuple[Tensor, Tensor] | None]:
        """The terms with the gain integrated out, and its posterior mean and variance if it varies."""
        return terms, None

    def draw(self, levels: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """The gains of rows whose noise has these ``levels``."""
        return np.ones_like(levels)
