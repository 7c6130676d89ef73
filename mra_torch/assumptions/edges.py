"""Are the rows cyclic, or windows on longer signals?"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor
from torch.fft import irfft, rfft
from torch.nn.functional import pad

from mra_torch.assumptions.base import DECISIVE, SIGNIFICANT, TEST_ROWS, Assumption, Revision
from mra_torch.assumptions.reflections import SIGN, reflects
from mra_torch.assumptions.shift_distribution import (
    LearnedDistribution,
    UniformShifts,
    counts_by_sample,
)
from mra_torch.core.fourier import half_spectrum, is_fast, resampled_spectrum, samples_of
from mra_torch.likelihood.e_step import statistics
from mra_torch.likelihood.em import pilot_em
from mra_torch.likelihood.fit import Fit
from mra_torch.likelihood.patterns import explains
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import Batch, Edges, Mask, Model, Noise

# Signals are this many rows long, which holds a jitter of a quarter of a row either way, and more
# if all but this share of the rows need it.
LEAST_LENGTH, STRAY_SHARE = 1.5, 0.005
# If the middle 80% of the shifts span more of a row than this, they go round it. A jitter of a
# quarter of a row either way spans 0.4.
WIDEST_SPAN = 0.55
LOCKED_SPAN = 0.1  # A cyclic fit whose shifts span less may have aligned the rows' own ends.
MARGIN = 4  # samples, so that the signals' two ends do not meet where rows show them


def _signed(shifts: Tensor, d: int) -> Tensor:
    return shifts - d * (shifts > d / 2)


@dataclass(frozen=True, eq=False)
class OpenEdges(Edges):
    """A row is the first ``length`` samples of its shifted signal. The signals' length is odd."""

    kind = "open"
    schema: ClassVar = {"length": "length"}

    length: int

    def row_length(self, d: int) -> int:
        return self.length

    def read(self, batch: Batch, d: int) -> Batch:
        samples, operator = samples_of(batch.coefficients, self.length), batch.operator
        whole = torch.ones_like(samples[:1], dtype=torch.bool)
        present = operator.present if isinstance(operator, Mask) else whole
        means, extra = samples.mean(2, True), (0, d - self.length)
        return Batch(half_spectrum(pad(samples - means, extra) + means), Mask(pad(present, extra)))

    def shown(self, signals: Tensor, d: int) -> Tensor:
        return half_spectrum(samples_of(signals, d)[..., : self.length])

    def shown_variance(self, variance: Tensor, d: int) -> Tensor:
        return resampled_spectrum(variance, d, self.length)

    def reported(self, shifts: Tensor, d: int) -> Tensor:
        return _signed(shifts, d)

    def coverage(self, shifts: Tensor, d: int) -> Tensor:
        shares = counts_by_sample(shifts, d) / (shifts.sum(1, True) + 1e-300)
        window = rfft(shares.new_ones(self.length), n=d)
        return irfft(window * rfft(shares).conj(), n=d)


def centred(model: Model) -> Model:
    """With each signal at its rows' mean shift."""
    return model.shifted(model.canonical_shift())


def closed(model: Model) -> Model:
    """``model`` with cyclic edges."""
    if not isinstance(model.edges, OpenEdges):
        return model
    model, old, new = centred(model), model.d, model.row_length
    signals = model.edges.shown(model.signals, old)
    return model.with_parts(lambda x: x.resized(old, new), signals=signals, edges=Edges())


def _with_shifts(model: Model, rows: Batch) -> Model:
    """With the distribution of the shifts of ``rows``, about their mean."""
    shares = counts_by_sample(statistics([rows], model).responsibilities, model.d) + 1e-3
    distribution = LearnedDistribution(shares / shares.sum(1, True))
    return centred(replace(model, shift_distribution=distribution))


def _span(model: Model, outside: float) -> int:
    """The samples between the shifts that leave this share of the rows on either side."""
    shares = (model.weights[:, None] * model.shift_distribution.by_sample(model.d)).sum(0)
    below = shares.roll(model.d // 2).cumsum(0)
    return int(((below > outside) & (below < 1 - outside)).sum())


def _wrapping_misfits(model: Model, rows: Batch, seed: int) -> bool:
    """Whether the samples that a centred ``model`` takes round the rows' ends are off on average."""
    residuals = Residuals.of(model, rows, seed)
    shifts = _signed(residuals.elements * (model.d / model.group.size), model.d)
    points = torch.arange(model.d, device=model.device) - shifts[:, None, None]
    wrapped = residuals.regular & ((points < 0) | (points > model.d - 1))
    values = residuals.centred()[0] * residuals.signs * wrapped
    sums, squares = residuals.by_position(values), residuals.by_position(values.square())
    shown = squares > 0
    excess = (sums.square() / squares)[shown].sub(1).sum()  # a χ², less its degrees of freedom
    return bool(excess > SIGNIFICANT / 2 * (2 * shown.sum()).sqrt())


def _whitened(model: Model) -> Model:
    return replace(model, noise=Noise.like(model.noise))


def _opened(model: Model) -> Model:
    """A first guess at the longer signals: each end goes on level, until they meet."""
    d, jitter = model.d, _span(model, STRAY_SHARE)
    length = (max(round(LEAST_LENGTH * d), d + jitter) + MARGIN) | 1
    while not is_fast(length):
        length += 2
    samples = samples_of(model.signals, d)
    after = samples[..., -1:].expand(-1, -1, (length - d) // 2)
    before = samples[..., :1].expand(-1, -1, (length - d + 1) // 2)
    signals, edges = half_spectrum(torch.cat([samples, after, before], 2)), OpenEdges(d)
    return model.with_parts(lambda x: x.resized(d, length), signals=signals, edges=edges)


class CyclicEdges(Assumption):
    option, parts = "edges", (OpenEdges,)
    words: ClassVar = {"cyclic": "cyclic rows", "open": "open edges"}
    has_rivals = needs_rows = True

    @staticmethod
    def decision(model: Model) -> str:
        return model.edges.kind

    def imposed(self, model: Model, value: str) -> Model:
        if value == self.decision(model):
            return model
        if value == "cyclic":
            return closed(model)
        return _opened(_with_shifts(model, self.rows.sample[:TEST_ROWS]))

    @cached_property
    def _uneven(self) -> bool:
        return UniformShifts(self.choices, self.rows, self.null, self.seed).uneven

    def _clustered(self, model: Model, rows: Batch) -> Model | None:
        """A cyclic ``model`` with its rows' shifts, if those stay near one place as a window's do."""
        # Unless signs cancel it, the signal then shows in the mean row.
        hinted = self._uneven or reflects(model, SIGN)
        uniform = self.choices["shift_distribution"] == "uniform"
        if isinstance(model.edges, OpenEdges) or uniform or not hinted:
            return None
        cyclic = _with_shifts(model, rows[:TEST_ROWS])
        return cyclic if _span(cyclic, 0.1) <= WIDEST_SPAN * model.d else None

    def _opened_if_better(self, cyclic: Model, rows: Batch) -> tuple[Model, float] | None:
        """With open edges, and the nats per value beyond chance that those gain on ``rows``."""
        if not _wrapping_misfits(cyclic, rows, self.seed):
            return None
        # In white noise, since only there are the two likelihoods exact.
        cyclic, to_beat = pilot_em(_whitened(cyclic), rows, range(1, 3))
        opened, value = pilot_em(_opened(cyclic), rows, range(2, 8))
        nats = value - to_beat - (opened.d - cyclic.d) * cyclic.channels * len(cyclic) - DECISIVE
        return (opened, nats / (len(rows) * cyclic.dimension)) if nats > 0 else None

    def rivals(self, model: Model, pilot: Batch) -> list[Model]:
        if (cyclic := self._clustered(model, pilot)) is None:
            return []
        if _span(cyclic, 0.1) <= LOCKED_SPAN * model.d and not explains(model, pilot):
            near = _signed(torch.arange(model.d, device=model.device), model.d).abs() <= model.d / 4
            shares = (near.double() + 1e-3).expand(len(model), -1)
            spread = LearnedDistribution(shares / shares.sum(1, True))
            return [_opened(replace(_whitened(cyclic), shift_distribution=spread))]
        found = self._opened_if_better(cyclic, pilot)
        return [] if found is None else [found[0]]

    def tested(self, fit: Fit) -> Revision | None:
        rows = self.rows.sample[: 4 * TEST_ROWS]
        if (cyclic := self._clustered(fit.estimate, rows)) is None:
            return None
        return Revision.by_value(fit, self._opened_if_better(cyclic, rows))
