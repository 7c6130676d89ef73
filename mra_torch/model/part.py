"""What all parts of a model share."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor

from mra_torch.model.statistics import Statistics


@dataclass(frozen=True, eq=False)
class Part:
    """One factor of the model, with its parameters. The defaults suit a part that has none."""

    role: ClassVar[str]  # the field of the model that it fills
    kind: ClassVar[str]  # its name in a saved result
    schema: ClassVar[dict[str, str]] = {}  # each parameter's saved name, and its field
    scales_rows: ClassVar[bool] = False  # it gives each row a scale of its own

    @property
    def num_parameters(self) -> int:
        """Those that the BIC must count and Newton's method does not fit."""
        return 0

    def updated(self, stats: Statistics) -> Self:
        """The M step."""
        return self

    def improvement(self, old: Self, stats: Statistics) -> Tensor | float:
        """The nats that the M step from ``old`` gains."""
        return 0.0

    def select(self, classes: Any) -> Self:
        """For a model that keeps only these classes."""
        return self

    def resized(self, old: int, new: int) -> Self:
        """For a model whose signals are cut or extended at their ends, from ``old`` samples."""
        return self

    def shifted(self, shifts: Tensor) -> Self:
        """For a model whose signals have each been rolled by one of ``shifts (K,)``."""
        return self
