"""What happens to a signal on its way into a row, and the batches of rows that carry it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.fft import irfft, rfft

from mra_torch.core.fourier import half_spectrum, harmonics
from mra_torch.core.shifts import degrees_of_freedom
from mra_torch.core.tensors import map_tensors
from mra_torch.model.group import Shifts
from mra_torch.model.noise import Noise


@dataclass(frozen=True, eq=False)
class Operator:
    """The identity. Other operators hold tensors with one entry for each row."""

    shared: ClassVar[bool] = True  # by all rows

    def forward(self, signals: Tensor) -> Tensor:
        """``A θ``, for one signal ``(C, F)`` per row."""
        return signals

    def project(self, rows: Tensor, group: Shifts, noise: Noise) -> tuple[Tensor, Tensor]:
        """``Aᵀ y``, and the squares ``(n, C, F, 2)`` that add up to the rows' norms."""
        return self.forward(rows), torch.view_as_real(rows).square()

    def energy(self, signals: Tensor, group: Shifts, noise: Noise) -> Tensor:
        """``‖A g θ‖²`` in units of the noise; broadcasts to ``(n, K, G)``."""
        return group.energy(signals, noise.precision)

    def normal(
        self, signals: Tensor, weights: Tensor, group: Shifts, noise: Noise
    ) -> tuple[Tensor, Tensor]:
        """``Σ weight · g⁻¹ AᵀA g θ``, ``(n, K, C, F)``, and a diagonal bound on that map."""
        return group.normal(signals, weights)

    def by_frequency(self, power: Tensor, noise: Noise) -> Tensor:
        """What can be said of each coefficient's share in a residual ``power (n, C, F)``."""
        return power

    def observed(self, noise: Noise) -> Tensor:
        """The share of each channel that a row shows; broadcasts to ``(n, C)``."""
        return noise.dof.new_ones((1, len(noise.dof)))


@dataclass(frozen=True, eq=False)
class CTF(Operator):
    """A real transfer function for each row. It acts on the signal, and not on the noise."""

    shared = False
    values: Tensor  # (n, C, F)

    def forward(self, signals: Tensor) -> Tensor:
        return signals * self.values.to(signals.real.dtype)

    def energy(self, signals: Tensor, group: Shifts, noise: Noise) -> Tensor:
        return group.energy(signals, noise.precision * self.values.square())

    def normal(
        self, signals: Tensor, weights: Tensor, group: Shifts, noise: Noise
    ) -> tuple[Tensor, Tensor]:
        predicted, bound = group.normal(signals, weights)
        gram = self.values[:, None].square()
        return predicted * gram, bound * gram


@dataclass(frozen=True, eq=False)
class Mask(Operator):
    """The samples that each row shows.

    It falls on the whitened samples, which is exact for white noise with the means in use.
    Otherwise each of those draws on its neighbours, so the gaps should hold a fair guess.
    """

    shared = False
    present: Tensor  # (n, C, d): 1 or 0

    def project(self, rows: Tensor, group: Shifts, noise: Noise) -> tuple[Tensor, Tensor]:
        samples = irfft(rows * noise.whitening.to(rows.dtype), n=group.d, norm="ortho")
        masked = half_spectrum(samples * self.present.to(samples.dtype))
        masked = masked * noise.variance.sqrt().to(rows.dtype)
        return masked, torch.view_as_real(rows) * torch.view_as_real(masked)

    def _spectra(self, signals: Tensor, group: Shifts, noise: Noise) -> tuple[Tensor, Tensor]:
        """The masks' harmonics up to d, and whitened signals sampled finely enough to square."""
        size = 4 * signals.shape[-1]
        counted = degrees_of_freedom(size, signals.device)[: signals.shape[-1]]
        whitened = signals * (noise.dof / counted * (group.d * noise.variance).rsqrt())
        masks = harmonics(self.present.to(noise.dof.dtype), group.d + 1)
        return masks, irfft(whitened, n=size, norm="forward")

    def energy(self, signals: Tensor, group: Shifts, noise: Noise) -> Tensor:
        masks, fine = self._spectra(signals, group, noise)
        counted = degrees_of_freedom(fine.shape[-1], fine.device)
        squares = rfft(fine.square(), norm="forward") * counted
        return group.correlator(squares[..., : group.d + 1])(masks)

    def normal(
        self, signals: Tensor, weights: Tensor, group: Shifts, noise: Noise
    ) -> tuple[Tensor, Tensor]:
        masks, fine = self._spectra(signals, group, noise)
        # How much of the rows falls on each point of the signal.
        coverage = group.back_project(masks.to(weights.dtype.to_complex()), weights, per_row=True)
        covered = rfft(irfft(coverage, n=fine.shape[-1]) * fine)[..., : signals.shape[-1]]
        return covered * (noise.variance / group.d).sqrt(), group.normal(signals, weights)[1]

    def by_frequency(self, power: Tensor, noise: Noise) -> Tensor:
        """A mask mixes frequencies, so it shows each channel's noise level but not its colour."""
        level = (power * noise.precision).sum(2, True) / noise.dof.sum(1, True).clamp_min(1)
        return (level * noise.variance).to(power.dtype)

    def observed(self, noise: Noise) -> Tensor:
        return self.present.to(noise.dof.dtype).mean(2)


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
    def joined(batches: Sequence["Batch"]) -> "Batch":
        columns = zip(*(vars(batch.operator).values() for batch in batches), strict=True)
        operator = type(batches[0].operator)(*map(torch.cat, columns))
        return Batch(torch.cat([batch.coefficients for batch in batches]), operator)
