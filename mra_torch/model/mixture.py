"""The value that every stage takes and returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from mra_torch.core.shifts import phases
from mra_torch.core.tensors import power
from mra_torch.model.gain import Gain
from mra_torch.model.group import ShiftDistribution, Shifts
from mra_torch.model.noise import Noise, RowNoise
from mra_torch.model.part import Part
from mra_torch.model.prior import Prior


@dataclass(frozen=True, eq=False)
class Model:
    """A mixture of K signals with C channels, in terms of ``rfft(row, norm="ortho")``.

    Each part's own class is the textbook's assumption, and ``assumptions/`` has the alternatives.
    The operator travels with the rows.
    """

    signals: Tensor  # (K, C, F), complex
    weights: Tensor  # (K,)
    group: Shifts
    noise: Noise
    shift_distribution: ShiftDistribution = ShiftDistribution()
    gain: Gain = Gain()
    row_noise: RowNoise = RowNoise()
    prior: Prior = Prior()
    empty_classes: int = 0  # this many, at the end, are held at zero for rows that have no signal

    def __len__(self) -> int:
        return len(self.signals)

    @property
    def num_classes(self) -> int:
        return len(self) - self.empty_classes

    @property
    def d(self) -> int:
        return self.group.d

    @property
    def channels(self) -> int:
        return self.signals.shape[1]

    @property
    def device(self) -> torch.device:
        return self.signals.device

    @property
    def parts(self) -> dict[str, Part]:
        values = {x.name: getattr(self, x.name) for x in fields(self)}
        return {role: part for role, part in values.items() if isinstance(part, Part)}

    @property
    def scales_rows(self) -> bool:
        """Whether it can pass off the rows of a class that it lacks as loud or faint ones."""
        return any(part.scales_rows for part in self.parts.values())

    @cached_property
    def dimension(self) -> float:
        """The degrees of freedom of a row."""
        return float(self.noise.dof.sum())

    @cached_property
    def row_snr(self) -> Tensor:
        """``‖θ‖² / σ²`` per class, without the mean."""
        return (self.noise.precision * power(self.signals))[..., 1:].sum((1, 2))

    @cached_property
    def derivative(self) -> Tensor:
        """Of each signal along the row: the direction in which a small shift moves it."""
        frequency = torch.arange(self.d // 2 + 1, device=self.device, dtype=self.weights.dtype)
        return self.signals * frequency * (2j * math.pi / self.d)

    def with_parts(self, change: Callable[[Part], Part], **others: Any) -> Self:
        """With ``change`` applied to every part, and ``others`` in place of those fields."""
        parts: dict[str, Any] = {role: change(part) for role, part in self.parts.items()}
        return replace(self, **parts | others)

    def select(self, classes: Any) -> Self:
        """Some classes, or the same in another order, with their weights summing to one."""
        signals, weights = self.signals[classes], self.weights[classes]
        weights = weights / weights.sum()
        return self.with_parts(lambda x: x.select(classes), signals=signals, weights=weights)

    def shifted(self, shifts: Tensor) -> Self:
        """Each signal rolled by its own shift ``(K,)``, and the rows' shifts rolled back."""
        signals = self.signals * phases(shifts, self.d)[:, None]
        return self.with_parts(lambda x: x.shifted(shifts), signals=signals).with_group(self.group)

    def with_group(self, group: Shifts) -> Self:
        """Under ``group``, less what rows could then not show of the signals."""
        parts = torch.view_as_real(self.signals) * group.visible(self.device)
        return replace(self, signals=torch.view_as_complex(parts), group=group)

    def regridded(self, coarse: bool = False) -> Self:
        """The model itself, unless its group has too few or too many elements for its signals."""
        group = self.group.adapted(self.signals, self.noise.precision, coarse)
        return self if group is self.group else replace(self, group=group)

    def with_means(self, used: Tensor | bool) -> Self:
        return replace(self, noise=self.noise.with_means(used))


# Told of each step of a stage: the model, and the objective per row, or None as the stage ends.
Report = Callable[[Model, float | None], None]


def silent(model: Model, objective: float | None) -> None:
    """The `Report` for steps that nobody watches."""
