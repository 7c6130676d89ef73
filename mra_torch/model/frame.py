"""Linear maps from the rows' own coordinates to those in which the model holds its signals."""

from dataclasses import dataclass

from torch import Tensor

from mra_torch.model.operator import Batch
from mra_torch.model.part import Part

# Optimisers treat a sample that fewer rows show as if this share did. Tuned.
LEAST_COVERAGE = 0.05


class Frame(Part):
    """The identity. ``d`` is the length of the model's signals."""

    def read(self, batch: Batch, d: int) -> Batch:
        """Rows in the model's coordinates."""
        return batch

    def shown(self, signals: Tensor, d: int) -> Tensor:
        """``signals (..., C, F)`` in the rows' coordinates."""
        return signals

    def shown_variance(self, variance: Tensor, d: int) -> Tensor:
        """The same for the ``variance`` of independent coefficients."""
        return variance


@dataclass(frozen=True, eq=False)
class Channels(Frame):
    """Each channel's noise is independent of the others'."""

    role, kind = "channel_noise", "independent"


@dataclass(frozen=True, eq=False)
class Edges(Frame):
    """What leaves a row at one end enters it at the other."""

    role, kind = "edges", "cyclic"

    def row_length(self, d: int) -> int:
        return d

    def reported(self, shifts: Tensor, d: int) -> Tensor:
        """Shifts from 0 to d as users are told them."""
        return shifts

    def coverage(self, shifts: Tensor, d: int) -> Tensor | None:
        """``(K, d)``: the share of rows with these ``shifts (K, G)`` that show each sample, if not all."""
        return None
