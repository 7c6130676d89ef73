"""What happens to a signal on its way into a row, and the batches of rows that carry it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from mra_torch.core.fourier import samples_of
from mra_torch.core.tensors import map_tensors, power
from mra_torch.model.group import Shifts
from mra_torch.model.noise import Noise


@dataclass(frozen=True, eq=False)
class Operator:
    """The identity. Other operators hold tensors with one entry for each row, or one for all."""

    is_identity: ClassVar[bool] = True

    def bound(self, group: Shifts, noise: Noise, dtype: torch.dtype) -> Operator:
        """Ready for one pass. Every method below but `forward` is called on what this returns."""
        return self

    def forward(self, signals: Tensor) -> Tensor:
        """``A θ``, for one signal ``(C, F)`` per row."""
        return signals

    def project(self, rows: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        """``Aᵀ y``, and the squares ``(n, C, F, 2)`` that add up to the rows' norms."""
        return self.forward(rows), torch.view_as_real(rows).square()

    def whitened(self, rows: Tensor, group: Shifts, noise: Noise) -> Tensor:
        """Samples ``(n, C, d)`` in which the noise is independent and of unit variance."""
        return samples_of(rows * noise.whitening.to(rows.real.dtype), group.d)

    def energy(self, signals: Tensor, group: Shifts, noise: Noise) -> Tensor:
        """``‖A g θ‖²`` in units of the noise; broadcasts to ``(n, K, G)``."""
        return group.energy(signals, noise.precision)

    def normal(
        self, signals: Tensor, weights: Tensor, group: Shifts, noise: Noise, per_row: bool
    ) -> tuple[Tensor, Tensor]:
        """``Σ weight · g⁻¹ AᵀA g θ``, ``(n, K, C, F)`` or n summed to 1, and a diagonal bound.

        Only the identity is given ``weights`` that have been summed already.
        """
        return group.normal(signals, weights)

    def by_frequency(self, power: Tensor, noise: Noise) -> Tensor:
        """What can be said of each coefficient's share in a residual ``power (n, C, F)``."""
        return power

    def observed(self, noise: Noise) -> Tensor:
        """The share of each channel's degrees of freedom that a row has; broadcasts to ``(n, C)``."""
        return noise.dof.new_ones((1, len(noise.dof)))

    def log_determinant(self) -> Tensor | None:
        """Half that of each row's precision, if it is not the noise's own."""
        return None


@dataclass(frozen=True, eq=False)
class CTF(Operator):
    """A real transfer function for each row. It acts on the signal, and not on the noise."""

    is_identity = False
    values: Tensor  # (n, C, F)

    def forward(self, signals: Tensor) -> Tensor:
        return signals * self.values.to(signals.real.dtype)

    def energy(self, signals: Tensor, group: Shifts, noise: Noise) -> Tensor:
        gram = self.values.square()
        if not group.is_unitary:
            return group.energy(signals, noise.precision * gram)
        return (gram.flatten(1) @ (noise.precision * power(signals)).flatten(1).T.to(gram))[
            ..., None
        ]

    def normal(
        self, signals: Tensor, weights: Tensor, group: Shifts, noise: Noise, per_row: bool
    ) -> tuple[Tensor, Tensor]:
        gram = self.values[:, None].square()
        if group.is_unitary and not per_row:
            mass = torch.tensordot(weights.sum(2).T, gram[:, 0].to(weights), 1)[None]
            return mass * signals, mass
        predicted, bound = (x * gram for x in group.normal(signals, weights))
        return (predicted, bound) if per_row else (predicted.sum(0, True), bound.sum(0, True))


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows as Fourier coefficients ``(n, C, F)``, with the operator that made them."""

    coefficients: Tensor
    operator: Operator = Operator()

    def __len__(self) -> int:
        return len(self.coefficients)

    def __getitem__(self, rows: Any) -> Self:
        return map_tensors(lambda x: x[rows], self)

    def split(self, most: int) -> Iterator[Self]:
        """Nearly equal runs of at most this many rows."""
        parts = -(-len(self) // most)
        for i in range(parts):
            start, stop = len(self) * i // parts, len(self) * (i + 1) // parts
            yield self if parts == 1 else self[start:stop]

    @staticmethod
    def joined(batches: Sequence[Batch]) -> Batch:
        """Of batches with one kind of operator."""
        columns = zip(*(vars(batch.operator).values() for batch in batches), strict=True)
        operator = type(batches[0].operator)(*map(torch.cat, columns))
        return Batch(torch.cat([batch.coefficients for batch in batches]), operator)
