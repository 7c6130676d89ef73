"""Are the rows cyclic, or windows on longer signals?"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor
from torch.fft import irfft, rfft
from torch.nn.functional import pad

from mra_torch.assumptions.base import DECISIVE, TEST_ROWS, Assumption, Revision
from mra_torch.assumptions.shift_distribution import (
    LearnedDistribution,
    UniformShifts,
    nearest_samples,
)
from mra_torch.core.fourier import half_spectrum, is_fast, resampled_spectrum, samples_of
from mra_torch.likelihood.e_step import statistics
from mra_torch.likelihood.em import pilot_em
from mra_torch.likelihood.fit import Fit
from mra_torch.model import Batch, Edges, Mask, Model, Noise

# Signals are this many rows long, which holds a jitter of a quarter of a row either way, and more
# if all but this share of the rows need it.
LEAST_LENGTH, STRAY_SHARE = 1.5, 0.005
MARGIN = 4  # samples, so that the signals' two ends do not meet where rows show them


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
        return shifts - d * (shifts > d / 2)

    def coverage(self, shifts: Tensor, d: int) -> Tensor:
        shares = nearest_samples(shifts, d) / (shifts.sum(1, True) + 1e-300)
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


def _opened(model: Model, rows: Batch) -> Model:
    """A first guess at the longer signals: each end goes on level, until they meet."""
    d, counts = model.d, statistics([rows], model).responsibilities
    shares = nearest_samples(counts, d) + 1e-3
    model = centred(
        replace(model, shift_distribution=LearnedDistribution(shares / shares.sum(1, True)))
    )
    spread = (model.weights @ model.shift_distribution.by_sample(d)).roll(d // 2).cumsum(0)
    jitter = int(((spread > STRAY_SHARE) & (spread < 1 - STRAY_SHARE)).sum())
    length = (max(round(LEAST_LENGTH * d), d + jitter) + MARGIN) | 1
    while not is_fast(length):
        length += 2
    samples = samples_of(model.signals, d)
    ends = (
        x.expand(-1, -1, (length - d + i) // 2)
        for i, x in enumerate([samples[..., -1:], samples[..., :1]])
    )
    signals, edges = half_spectrum(torch.cat([samples, *ends], 2)), OpenEdges(d)
    return model.with_parts(lambda x: x.resized(d, length), signals=signals, edges=edges)


class CyclicEdges(Assumption):
    option, parts = "edges", (OpenEdges,)
    words: ClassVar = {"cyclic": "cyclic rows", "open": "open edges"}
    has_rivals = True

    @staticmethod
    def decision(model: Model) -> str:
        return model.edges.kind

    def imposed(self, model: Model, value: str) -> Model:
        if value == self.decision(model):
            return model
        return closed(model) if value == "cyclic" else _opened(model, self.rows.sample[:TEST_ROWS])

    @cached_property
    def _possible(self) -> bool:
        """A window's signal stays near one place, and so shows in the mean row."""
        return UniformShifts(self.choices, self.rows, self.null, self.seed).uneven

    def _compared(self, model: Model, rows: Batch) -> tuple[Model, float]:
        """``model`` with open edges, and the nats beyond chance that those gain on ``rows``."""
        cyclic = closed(model)
        cyclic = replace(cyclic, noise=Noise.like(cyclic.noise))
        cyclic = UniformShifts(self.choices, self.rows, self.null, self.seed).imposed(
            cyclic, "learned"
        )
        cyclic, to_beat = pilot_em(cyclic, rows, range(2, 4))
        opened, value = pilot_em(_opened(cyclic, rows), rows, range(3, 8))
        added = (opened.d - cyclic.d) * model.channels * len(model)
        return opened, value - to_beat - added - DECISIVE

    def rivals(self, model: Model, pilot: Batch) -> list[Model]:
        if isinstance(model.edges, OpenEdges) or not self._possible:
            return []
        opened, nats = self._compared(model, pilot)
        return [opened] * (nats > 0)

    def tested(self, fit: Fit) -> Revision | None:
        if isinstance(fit.model.edges, OpenEdges) or not self._possible:
            return None
        rows = self.rows.sample[: 4 * TEST_ROWS]
        opened, nats = self._compared(fit.estimate, rows)
        return Revision(opened, nats * fit.count / len(rows)) if nats > 0 else None
