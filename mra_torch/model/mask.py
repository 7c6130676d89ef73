"""Rows that show only some of their samples.

Gaps mix frequencies, so the noise is whitened in time: each sample is predicted from the unbroken
run of samples before it, and the likelihood is that of the errors, or innovations (Vecchia, 1988).
What fills the gaps has no effect. For white noise, and for windows of autoregressive noise, this is
the exact likelihood.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.fft import irfft, rfft

from mra_torch.core.fourier import half_spectrum, harmonics, samples_of
from mra_torch.core.shifts import degrees_of_freedom, phases
from mra_torch.core.tensors import power
from mra_torch.model.group import Shifts
from mra_torch.model.noise import Noise
from mra_torch.model.operator import Batch, Operator

# Cauchy noise has this share of the curvature that its weights imply. A row with less is far from the
# centre of its `Expansion`, where that does not hold.
LEAST_CURVATURE = 0.5


def innovation_filters(noise: Noise, d: int) -> tuple[Tensor, Tensor]:
    """For runs of 0 to J − 1 samples: the filters ``(J, C, F)``, and the logs of their first taps."""
    lags = torch.arange(min(noise.memory, (d - 1) // 2) + 1, device=noise.dof.device)
    live, variance = noise.dof.any(1), noise.variance.clone()
    variance[:, 0] = torch.where(noise.dof[:, 0] > 0, variance[:, 0], variance[:, 1])
    covariance = irfft(variance, n=d)[:, (lags[:, None] - lags).abs()]
    taps = torch.linalg.inv_ex(torch.linalg.cholesky_ex(covariance)[0])[0] * live[:, None, None]
    filters = (taps[..., None] * phases(lags[:, None] - lags, d)).sum(2)
    return filters.transpose(0, 1), torch.xlogy(live, taps.diagonal(dim1=1, dim2=2).T)


@dataclass(frozen=True, eq=False)
class Mask(Operator):
    """The samples that each row shows."""

    is_identity = False
    present: Tensor  # (n, C, d), or (1, C, d) for all rows: boolean

    def bound(self, group: Shifts, noise: Noise, dtype: torch.dtype) -> Innovations:
        filters, logs = innovation_filters(noise, group.d)
        runs = [self.present & noise.dof.any(1, True)]
        for lag in range(1, len(filters)):
            runs.append(runs[-1] & self.present.roll(lag, -1))
        orders = torch.stack(runs, 1).to(dtype)
        orders[:, :-1] -= orders[:, 1:].clone()
        return Innovations(group, noise, filters, logs, orders, orders.sum(1))


def by_completeness(batch: Batch) -> list[Batch]:
    """The rows without a gap, which need no mask, and those with one; each if there are any."""
    if not isinstance(batch.operator, Mask):
        return [batch]
    complete = batch.operator.present.flatten(1).all(1)
    return [x for x in (Batch(batch.coefficients[complete]), batch[~complete]) if len(x)]


def with_mask(batch: Batch, d: int) -> Batch:
    """``batch`` with a mask that shows every sample of every row, unless it has one."""
    if isinstance(batch.operator, Mask):
        return batch
    rows = batch.coefficients
    return Batch(rows, Mask(rows.new_ones((*rows.shape[:2], d), dtype=torch.bool)))


@dataclass(frozen=True, eq=False)
class Innovations(Operator):
    """A mask under one model. Channels whose means are left out have their baselines fitted."""

    is_identity = False
    group: Shifts
    noise: Noise
    filters: Tensor  # (J, C, F)
    logs: Tensor  # (J, C)
    orders: Tensor  # (n, J, C, d): 1 where a sample is predicted from j others
    weights: Tensor  # (n, C, d): each innovation's precision, from 0 to 1
    offset: Tensor | float = 0.0  # (n,): what those weights add to the log likelihood

    def reweighted(self, weights: Tensor, offsets: Tensor) -> Innovations:
        """With these two for each sample, as `Outliers.weighted` gives them."""
        present = self.orders.sum(1)
        orders = self.orders.expand(len(weights), -1, -1, -1)
        offset = (offsets * present).sum((1, 2)).double()
        return replace(self, orders=orders, weights=weights * present, offset=offset)

    def expanded(self, centre: Tensor, squares: Tensor) -> Expansion:
        """About ``centre``, from which the samples have these squared distances."""

        # By parts, the mean curvature is the mean square of the slope. In this form it holds
        # even if the density of the outliers, or the noise level, is not the true one.
        def mean_weight(by: Tensor) -> Tensor:
            return (self.weights * by).sum((1, 2), True) / by.sum((1, 2), True)

        share = mean_weight(self.weights * squares) / mean_weight(self.orders.sum(1))
        share = share.where(share > LEAST_CURVATURE, 1).clamp_max(1)
        return Expansion(*(getattr(self, x.name) for x in fields(self)), centre=centre, share=share)

    @cached_property
    def _filters(self) -> Tensor:
        return self.filters.to(self.orders.dtype.to_complex())

    @cached_property
    def _counts(self) -> Tensor:
        return self.orders.sum(3).double()

    @cached_property
    def _baselines(self) -> Tensor:
        """``(n, C)``: whether one is fitted."""
        return (self.noise.dof[:, 0] == 0) & self._counts.any(1)

    @cached_property
    def _constant(self) -> tuple[Tensor, Tensor] | None:
        """The innovations of a baseline at unit length, and the squared length that they had."""
        if not self._baselines.any():
            return None
        values = (self.orders * self._filters[..., :1].real).sum(1)
        length = (self.weights * values.square()).sum(2, True).clamp_min(1e-30)
        return values * (self._baselines[..., None] * length.rsqrt()), length[..., 0]

    def _adjoint(self, innovations: Tensor) -> Tensor:
        spread = self.orders * (self.weights * innovations)[:, None]
        return (half_spectrum(spread) * self._filters.conj()).sum(1)

    def whitened(self, rows: Tensor, group: Shifts, noise: Noise) -> Tensor:
        # A baseline is taken out first too, so that a large one costs no digits.
        filters = self._filters * (noise.dof > 0)
        values = (samples_of(rows[:, None] * filters, group.d) * self.orders).sum(1)
        if self._constant is None:
            return values
        unit = self._constant[0]
        return values - unit * (self.weights * unit * values).sum(2, True)

    def project(self, rows: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        values = self.whitened(rows, self.group, noise)
        return self._projected(values, values.square())

    def _projected(self, values: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
        squares = self._evenly((self.weights * squares).sum(2, True) / 2)
        projected = self._adjoint(values) * self.noise.variance.to(values.dtype)
        return projected, squares[..., None].expand(-1, -1, -1, 2)

    def _evenly(self, norms: Tensor) -> Tensor:
        """A power ``(n, C, F)`` with the noise's own colour, and these ``norms (n, C, 1)``."""
        noise = self.noise
        return norms * (noise.variance / noise.dof.sum(1, True).clamp_min(1)).to(norms.dtype)

    def by_frequency(self, power: Tensor, noise: Noise) -> Tensor:
        """A mask shows each channel's noise level, but not its colour."""
        return self._evenly((power * noise.precision.to(power.dtype)).sum(2, True))

    @cached_property
    def _size(self) -> int:
        """So many points hold the square of a signal at every shift of the group."""
        return 4 * self.filters.shape[-1] if self.group.continuous else self.group.d

    @cached_property
    def _masks(self) -> Tensor:
        count = min(self._size // 2, self.group.d) + 1
        return harmonics((self.orders * self.weights[:, None]).flatten(1, 2), count)

    @cached_property
    def _baseline_rows(self) -> tuple[Tensor, ...]:
        """For each channel, ``(n, 1, F)``: a signal's inner product with it goes to the baseline."""
        return () if self._constant is None else self._adjoint(self._constant[0]).split(1, 1)

    def _fine(self, signals: Tensor) -> Tensor:
        """``(K, J C, size)``: the signals under each filter."""
        counted = degrees_of_freedom(self._size, signals.device)[: signals.shape[-1]]
        filtered = signals[:, None] * self.filters * (self.noise.dof / counted / self.group.d**0.5)
        return irfft(filtered.flatten(1, 2), n=self._size, norm="forward")

    def _to_baseline(self, signals: Tensor, group: Shifts, channel: int) -> Tensor:
        templates = (signals * self.noise.dof)[:, channel, None].to(self._filters)
        return group.correlator(templates)(self._baseline_rows[channel])

    def energy(self, signals: Tensor, group: Shifts, noise: Noise) -> Tensor:
        counted = degrees_of_freedom(self._size, signals.device)
        squares = rfft(self._fine(signals).square(), norm="forward") * counted
        masks = self._masks
        energy = group.correlator(squares[..., : masks.shape[-1]].to(masks))(masks)
        for channel in range(len(self._baseline_rows)):
            energy = energy - self._to_baseline(signals, group, channel).square()
        return energy

    def normal(
        self, signals: Tensor, weights: Tensor, group: Shifts, noise: Noise, per_row: bool
    ) -> tuple[Tensor, Tensor]:
        if len(self.orders) == 1 and not per_row:
            group, weights = group.whole, group.pooled(weights)
        # How much of the rows falls on each point of the signal.
        coverage = group.back_project(self._masks.expand(len(weights), -1, -1), weights, per_row)
        covered = rfft(irfft(coverage, n=self._size) * self._fine(signals).to(weights))
        covered = covered[..., : signals.shape[-1]].unflatten(2, self.filters.shape[:2])
        predicted = (covered * self._filters.conj()).sum(2) / group.d**0.5
        for channel, rows in enumerate(self._baseline_rows):
            lost = weights * self._to_baseline(signals, group, channel)
            lost = group.back_project(rows.expand(len(weights), -1, -1), lost, per_row)
            predicted[:, :, channel] -= lost[:, :, 0]
        # Short runs whiten less, which can add to the precision of the noise's loud frequencies.
        shares = self._counts.mean(0)[..., None] / group.d
        excess = ((shares * power(self.filters)).sum(0) * noise.variance).clamp_min(1)
        mass = (weights if per_row else weights.sum(0, True)).sum(2)[..., None, None]
        return predicted * (noise.variance * (noise.dof > 0)).to(mass), mass * excess.to(mass)

    def observed(self, noise: Noise) -> Tensor:
        return (self._counts.sum(1) - self._baselines.double()) / noise.dof.sum(1).clamp_min(1)

    def log_determinant(self) -> Tensor:
        total = (self._counts * self.logs).sum((1, 2)) + self.offset
        if self._constant is None:
            return total
        # Of a baseline of unit norm, so that it compares with leaving out frequency 0.
        lengths = self._constant[1] / self._counts.sum(1).clamp_min(1)
        return total - (lengths.log() * self._baselines).sum(1) / 2


@dataclass(frozen=True, eq=False, kw_only=True)
class Expansion(Innovations):
    """The likelihood of noise with outliers, to second order about each row's ``centre``.

    The weights give its value and its gradient there, but it has only a ``share`` of their curvature.
    All of that would count against any signal whose shift is in doubt, and shrink it.
    """

    centre: Tensor  # (n, C, F)
    share: Tensor  # (n, 1, 1)

    def project(self, rows: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        values, centre = (self.whitened(x, self.group, noise) for x in (rows, self.centre))
        excess = centre * (1 - self.share)
        return self._projected(values - excess, values.square() - excess * centre)

    def energy(self, signals: Tensor, group: Shifts, noise: Noise) -> Tensor:
        return super().energy(signals, group, noise).mul_(self.share)

    def normal(
        self, signals: Tensor, weights: Tensor, group: Shifts, noise: Noise, per_row: bool
    ) -> tuple[Tensor, Tensor]:
        return super().normal(signals, weights * self.share, group, noise, per_row)
