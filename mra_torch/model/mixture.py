"""The value that every stage takes and returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.fft import irfft

from mra_torch.core.shifts import canonical_shift, degrees_of_freedom, phases
from mra_torch.core.tensors import power
from mra_torch.model.frame import Channels, Edges, Frame
from mra_torch.model.gain import Gain
from mra_torch.model.group import ShiftDistribution, Shifts
from mra_torch.model.mask import Mask
from mra_torch.model.noise import Noise, RowNoise
from mra_torch.model.operator import Batch
from mra_torch.model.outliers import Outliers
from mra_torch.model.part import Part
from mra_torch.model.prior import Prior
from mra_torch.model.reflections import Reflections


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
    reflections: Reflections = Reflections()
    channel_noise: Channels = Channels()
    edges: Edges = Edges()
    outliers: Outliers = Outliers()
    empty_classes: int = 0  # this many, at the end, are held at zero for rows that have no signal

    def __len__(self) -> int:
        return len(self.signals)

    @property
    def num_classes(self) -> int:
        return len(self) - self.empty_classes

    @property
    def d(self) -> int:
        """The length of the signals, which may exceed that of the rows."""
        return self.group.d

    @property
    def row_length(self) -> int:
        return self.edges.row_length(self.d)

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
    def mean_snr(self) -> float:
        """That of an average row."""
        return float(self.weights @ self.row_snr)

    @property
    def centred_signals(self) -> Tensor:
        """Without their means, or any other coefficient that is left out."""
        return self.signals * (self.noise.with_means(False).dof > 0)

    @cached_property
    def derivative(self) -> Tensor:
        """Of each signal along the row: the direction in which a small shift moves it."""
        frequency = torch.arange(self.d // 2 + 1, device=self.device, dtype=self.weights.dtype)
        return self.signals * frequency * (2j * math.pi / self.d)

    @property
    def is_rotated(self) -> bool:
        """Whether its channels are combinations of the rows'."""
        return type(self.channel_noise) is not Channels

    @property
    def frames(self) -> tuple[Frame, ...]:
        """Rows pass through these in order, on their way to the signals' coordinates."""
        return self.channel_noise, self.edges, self.outliers

    def read(self, batch: Batch) -> Batch:
        """Rows in the signals' coordinates."""
        for frame in self.frames:
            batch = frame.read(batch, self.d)
        return batch

    def masks(self, batch: Batch) -> bool:
        """Whether it sees such rows through a mask."""
        return (
            isinstance(batch.operator, Mask) or self.row_length < self.d or self.outliers.rounds > 0
        )

    def shown(self, signals: Tensor) -> Tensor:
        """The way back: ``signals (..., C, F)`` as an unshifted row shows them."""
        for frame in self.frames:
            signals = frame.shown(signals, self.d)
        return signals

    def shown_variance(self, variance: Tensor) -> Tensor:
        for frame in self.frames:
            variance = frame.shown_variance(variance, self.d)
        return variance

    def in_rows(self) -> Self:
        """The nearest model in the rows' own coordinates. Its signals are cut where they stand."""
        if self.row_length == self.d and not self.is_rotated:
            return self
        model = self.with_parts(lambda part: part.resized(self.d, self.row_length))
        dof = self.channel_noise.shown_variance(model.noise.dof, self.d) > 0
        dof = dof * degrees_of_freedom(model.group.d, self.device)
        noise = replace(model.noise, variance=self.shown_variance(self.noise.variance), dof=dof)
        frames: dict[str, Any] = {"channel_noise": Channels(), "edges": Edges()}
        return replace(model, signals=self.shown(self.signals), noise=noise, **frames)

    def canonical_shift(self) -> Tensor:
        """``(K,)``: what puts each peak mid-row or, if shifts cluster, where the rows have it."""
        peaks = canonical_shift(irfft(self.signals, n=self.d))
        shifts = self.shift_distribution.canonical_shift(peaks)
        return shifts if self.group.continuous and self.row_length < self.d else shifts.round()

    def with_parts(self, change: Callable[[Part], Part], **others: Any) -> Self:
        """With ``change`` applied to every part, and ``others`` in place of those fields."""
        parts: dict[str, Any] = {role: change(part) for role, part in self.parts.items()}
        return replace(self, **parts | others)

    def select(self, classes: Any) -> Self:
        """Some classes, or the same in another order, with their weights summing to one."""
        signals, weights = self.signals[classes], self.weights[classes]
        weights = weights / weights.sum()
        return self.with_parts(lambda x: x.select(classes), signals=signals, weights=weights)

    def by_weight(self, weights: Tensor | None = None, count: int | None = None) -> Tensor:
        """The order for `select` that puts the ``count`` heaviest classes first, and then any empty."""
        used = (self.weights if weights is None else weights)[: self.num_classes]
        empty = torch.arange(len(used), len(self), device=self.device)
        return torch.cat([used.argsort(descending=True, stable=True)[:count], empty])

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


# By role: the parts that a model has unless it is given others.
TEXTBOOK: dict[str, Any] = {x.name: x.default for x in fields(Model) if isinstance(x.default, Part)}

# Told of each step of a stage: the model, and the objective per row, or None as the stage ends.
Report = Callable[[Model, float | None], None]


def silent(model: Model, objective: float | None) -> None:
    """The `Report` for steps that nobody watches."""
