"""Rows of samples, centred and scaled, as Fourier coefficients."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor
from torch.fft import irfft

from mra_torch.basis.base import JUNK_FACTOR, Basis, Reading, Score, junk_threshold
from mra_torch.core.errors import InputError
from mra_torch.core.fourier import half_spectrum
from mra_torch.core.tensors import as_channels
from mra_torch.metrics.signals import rho
from mra_torch.model import Batch, Mask, Model, Operator

# Enough rows to settle the units; the model fits whatever mean and scale are left.
CALIBRATION_ROWS, CALIBRATION_VALUES = 2048, 1 << 21
LOUDEST_CLASS = 40  # times the junk threshold: about 30 times the amplitude of the other rows


def _whole_gaps(rows: Tensor, is_complex: bool) -> Tensor:
    """NumPy leaves a zero imaginary part beside a NaN."""
    other_part = rows.isnan().roll(rows.shape[1] // 2, 1)
    return rows.masked_fill(other_part, torch.nan) if is_complex else rows


def _filled(rows: Tensor) -> Tensor:
    """With each channel's mean in its gaps. A row of nothing but gaps stays so."""
    means = rows.nanmean(2, True)
    empty = means.isnan()
    return rows.where(~rows.isnan(), means.where(~empty | empty.all(1, True), 0))


def _junk_energy(rows: Tensor) -> float:
    """The energy above which centred ``rows`` are junk: higher if the loud ones form a class."""
    energy = rows.square().sum((1, 2))
    limit = float(junk_threshold(energy))
    loud = (energy > limit) & (energy < LOUDEST_CLASS * limit)
    if int(loud.sum()) < 5:
        return limit
    # Rows of one class differ from each other by no more than the noise of ordinary rows.
    some = rows[loud][:16]
    distances = torch.stack([rho(x, some, fractional=True, channels=True) for x in some])
    alike = distances.kthvalue(2).values.square().median() < 4 * limit / JUNK_FACTOR
    return 2 * float(energy[loud].max()) if alike else limit


@dataclass(frozen=True)
class SampleBasis(Basis):
    """``rfft((row − offset) / scale, norm="ortho")``, channel by channel."""

    kind = "samples"
    schema: ClassVar = Basis.schema | {"offset": "offset", "scale": "scale", "gaps": "gaps"}

    offset: Tensor  # (C,)
    scale: Tensor  # (C,)
    gaps: bool = False  # whether a NaN is a gap in its row, or sets the row aside

    @property
    def d(self) -> int:
        return self.shape[-1]

    @classmethod
    def fit(cls, sample: Tensor, name: str, keep_junk: bool, gaps: bool) -> SampleBasis:
        """The basis in which the usable rows of a random ``sample`` have unit variance."""
        found, wanted = [], min(CALIBRATION_ROWS, max(CALIBRATION_VALUES // sample[0].numel(), 128))
        for part in sample.split(wanted):
            rows = as_channels(part).double()
            if gaps and rows.sum().isnan():
                rows = _filled(_whole_gaps(rows, sample.is_complex()))
            spread = (rows.amax(2) - rows.amin(2)).sum(1)
            found.append(rows[(spread > 0) & (spread < math.inf)])
            if sum(map(len, found)) > wanted // 2:
                break
        rows = torch.cat(found)
        if not len(rows):
            advice = (
                "" if gaps else " Only method=likelihood, em and synchronize use rows with NaN."
            )
            raise InputError(f"Every row of {name} is constant or holds NaN or Inf.{advice}")
        means, size = rows.mean(2), (rows.amax(2) - rows.amin(2)).median(0).values
        size = torch.where(size > 0, size, size.max().clamp_min(rows.abs().max() * 1e-16))
        energy = ((rows - means[..., None]) / size[:, None]).square().sum(2)
        usable = energy.sum(1) <= junk_threshold(energy.sum(1))
        variance = energy[usable].mean(0) / rows.shape[2]
        variance = torch.where(variance > 0, variance, 1)
        scaled = (rows - means[..., None]) / (size * variance.sqrt())[:, None]
        limit = math.inf if keep_junk else _junk_energy(scaled)
        shape, scale = tuple(sample.shape[1:]), size * variance.sqrt()
        # Rounded as the rows are, so that subtracting it and adding it back cancel.
        offset = means[usable].mean(0).to(sample.dtype.to_real()).double()
        return cls(shape, sample.is_complex(), limit, offset, scale, gaps)

    def reader(self, model: Model, score: Score) -> Callable[[Tensor], Reading]:
        return self.read

    def read(self, chunk: Tensor) -> Reading:
        rows = as_channels(chunk)
        if rows.dtype != torch.float64 and self.is_coarse:
            rows = rows.double()
        rows = rows - self.offset[:, None].to(rows)
        rows, operator = rows.mul_((1 / self.scale[:, None]).to(rows)), Operator()
        coefficients = half_spectrum(rows)
        if self.gaps and coefficients[:, :, 0].real.sum().isnan():
            rows = _whole_gaps(rows, self.is_complex)
            coefficients, operator = half_spectrum(_filled(rows)), Mask(~rows.isnan())
        parts = torch.view_as_real(coefficients)
        energy = 2 * torch.linalg.vector_norm(parts[:, :, 1:].flatten(2), dim=2).square().sum(1)
        # An FFT leaks a few units in the last place of a constant into the other frequencies.
        rounding = (parts[:, :, 0, 0] * (16 * torch.finfo(rows.dtype).eps)).square().sum(1)
        return Reading(Batch(coefficients, operator), self.faults(energy, rounding))

    @cached_property
    def is_coarse(self) -> bool:
        """Whether float32 would lose the offset's last digits, or overflow on the scale."""
        return bool(((self.offset.float() != self.offset) | (self.scale.log10().abs() > 30)).any())

    def samples(self, coefficients: Tensor) -> Tensor:
        """Signals ``(K, C, F)`` in the shape and units of the observations."""
        values = irfft(coefficients, n=self.d, norm="ortho") * self.scale[:, None]
        values = values + self.offset[:, None]
        if self.is_complex:
            values = torch.complex(*values.chunk(2, 1))
        return values.reshape(len(values), *self.shape)

    def deviations(self, variance: Tensor) -> Tensor:
        """The variance of each sample ``(K, C, d)`` as a deviation in the observations' units."""
        deviation = variance.sqrt() * self.scale[:, None]
        if self.is_complex:
            deviation = torch.hypot(*deviation.chunk(2, 1))
        return deviation.reshape(len(deviation), *self.shape)

    def flat(self, signals: Tensor) -> Tensor:
        return signals.mean((0, -1), True)
