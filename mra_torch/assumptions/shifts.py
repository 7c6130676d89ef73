"""Are the shifts whole, or fractional?"""

import math
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from mra_torch.assumptions.base import (
    DECISIVE,
    SIGNIFICANT,
    TEST_ROWS,
    TEST_VALUES,
    Assumption,
    Revision,
)
from mra_torch.assumptions.shapes import doubt
from mra_torch.assumptions.shift_distribution import UniformShifts
from mra_torch.core.devices import chunk_rows
from mra_torch.core.fourier import correlator, half_spectrum, samples_of
from mra_torch.invariants.products import products
from mra_torch.likelihood.e_step import pass_over, statistics
from mra_torch.likelihood.em import pilot_em
from mra_torch.likelihood.fit import Fit
from mra_torch.model import Batch, Model, Shifts
from mra_torch.model.fractional import FIT_POINTS, TEST_POINTS, FractionalShifts, points_needed

FRACTIONAL_NATS = 8.0  # Whole shifts are kept against odds of up to 3,000 to 1.
PEAK_ROWS, REFERENCES, FINER = 52, 4, 4  # A dozen matches at whole lags of four are significant.
WRAP_TRIPLES = 8192


def fractional(model: Model, per_turn: float = FIT_POINTS) -> Model:
    group = FractionalShifts.resolving(model.d, model.signals, model.noise.precision, per_turn)
    return replace(model, group=group)


def snapped(model: Model, responsibilities: Tensor) -> Model:
    """The nearest model with whole shifts: each class slid to where its rows' shifts are whole."""
    assert isinstance(model.group, FractionalShifts)
    fractions = model.group.resultant(responsibilities).angle() / (2 * math.pi)
    return model.shifted(fractions).with_group(Shifts(model.d))


def triples_wrap_around(sample: Tensor, null: Model, seed: int) -> bool:
    """Whether triples that wrap around have a mean, which uniform fractional shifts would erase.

    Each block of rows is scored against the mean of the blocks before it, so the test holds however
    the triples are correlated, and stops as soon as it is sure.
    """
    d, (channels, frequencies), top = null.d, sample.shape[1:], (null.d - 1) // 2
    random, wanted = np.random.default_rng(seed % 2**64), min(8 * d, WRAP_TRIPLES)
    pairs = random.integers(1, top + 1, (16 * wanted, 2)) if top else np.zeros((0, 2), int)
    triples = np.column_stack([pairs, d - pairs.sum(1)])
    triples = triples[triples[:, 2] <= top]
    triples = triples + frequencies * random.integers(0, channels, triples.shape)
    triples = random.permutation(np.unique(np.sort(triples, 1), axis=0))[:wanted]
    index = torch.as_tensor(triples, device=sample.device)
    whitening = null.noise.whitening.flatten().to(sample.dtype)[:, None]
    seen, start, (total, variance) = None, 0, null.weights.new_zeros(2)
    most = chunk_rows(2 * len(index) + 1, sample.device)
    while len(index) and start < len(sample):
        block = sample[start : start + min(max(start // 2, 64), most)]
        values = products(block.flatten(1).T.contiguous() * whitening, index)
        if seen is not None:
            scores = (seen.conj() @ values).real
            total, variance = total + scores.sum(), variance + scores.square().sum()
            if total > SIGNIFICANT * variance**0.5:
                return True
        seen = values.sum(1) if seen is None else seen + values.sum(1)
        start += len(block)
    return False


def peaks_are_whole(sample: Tensor, null: Model) -> bool:
    """Whether rows that match one of a few others do so at whole lags more often than chance has it.

    Long rows show this in a few dozen, while each of their triples is too faint to be seen.
    """
    whitened = sample[:PEAK_ROWS] * null.noise.with_means(False).whitening.to(sample.real.dtype)
    whitened[..., -1] = 0
    correlate = correlator(whitened[:REFERENCES], FINER * null.d)
    found = [correlate(rows).flatten(1) for rows in whitened[REFERENCES:].split(4)]
    heights, places = torch.cat([x / x.std(1, keepdim=True) for x in found]).max(1)
    clear = heights > math.sqrt(2 * math.log(REFERENCES * FINER * null.d)) + 0.5
    excess = ((places % FINER == 0).float() - 1 / FINER) @ clear.float()
    return bool(excess > SIGNIFICANT * (clear.sum() * (FINER - 1)).sqrt() / FINER)


class WholeShifts(Assumption):
    option, parts = "shifts", (FractionalShifts,)
    words: ClassVar = {"whole": "whole shifts", "fractional": "fractional shifts"}

    @staticmethod
    def decision(model: Model) -> str:
        return "fractional" if model.group.continuous else "whole"

    def imposed(self, model: Model, value: str) -> Model:
        return model.with_group(Shifts(model.d)) if value == "whole" else fractional(model)

    @cached_property
    def _distribution(self) -> UniformShifts:
        return UniformShifts(self.choices, self.rows, self.null, self.seed)

    def _wraps_around(self, sample: Tensor) -> bool:
        if self.choice != "auto" or self._distribution.uneven:
            return self.choice == "whole"
        long = 8 * self.null.dimension > WRAP_TRIPLES and len(sample) >= PEAK_ROWS
        if long and peaks_are_whole(sample, self.null):
            return True
        return triples_wrap_around(sample, self.null, self.seed)

    @cached_property
    def _surely_whole(self) -> bool:
        return self._wraps_around(self.rows.sample.coefficients)

    @cached_property
    def _whole_once_clipped(self) -> bool:
        """Outliers drown the triples. Clipping can make some, so this is good only for a search."""
        samples = samples_of(self.rows.sample.coefficients[: 4 * TEST_ROWS], self.null.d)
        samples = samples - samples.median(2, True).values
        limit = 4 * samples[:TEST_ROWS].abs().transpose(0, 1).flatten(1).median(1, True).values
        return self._wraps_around(half_spectrum(samples.clamp(-limit, limit)))

    def screened(self, model: Model) -> Model:
        return self.imposed(model, self.decision(model))

    def tested(self, fit: Fit) -> Revision | None:
        model = fit.model
        if model.group.continuous:
            rival, handicap = snapped(model, fit.stats.responsibilities), -FRACTIONAL_NATS
        elif points_needed(model.signals, model.noise.precision, FIT_POINTS)[0] < model.d / 2:
            return None  # The samples are already twice as fine as the posterior.
        elif not model.masks(self.rows.sample) and self._surely_whole:
            return None  # Gaps and spikes would have such triples of their own.
        else:
            rival, handicap = fractional(model, TEST_POINTS), FRACTIONAL_NATS
        few = [self.rows.sample[: max(TEST_VALUES // int(model.dimension), 4 * len(model))]]
        ours, theirs = (statistics(few, x).log_likelihood for x in (model, rival))
        if ours - theirs > DECISIVE:
            return None
        gain = pass_over(self.rows, rival).log_likelihood - fit.stats.log_likelihood
        return Revision(rival.regridded(), float(gain) - handicap) if gain > handicap else None

    def loosened(self, model: Model, pilot: Batch, num_classes: int) -> Model:
        whole = self._whole_once_clipped if model.outliers.rounds else self._surely_whole
        if model.row_length == self.null.d and whole:
            return self.imposed(model, "whole")
        grid = model.group.size if model.group.continuous else 2 * model.d
        return replace(model, group=FractionalShifts(model.d, grid))

    def tightened(self, model: Model, pilot: Batch) -> Model:
        if self.choice != "auto" or not model.group.continuous:
            return model
        model = self._distribution.screened(fractional(model, TEST_POINTS))
        stats, least = (
            statistics([pilot], model),
            FRACTIONAL_NATS + doubt(model, self.null, len(pilot)),
        )
        whole, to_beat = pilot_em(snapped(model, stats.responsibilities), pilot, range(1, 4))
        # A nat a row ahead, it needs no more steps to win.
        if float(stats.log_likelihood) > to_beat + least + len(pilot):
            return model
        model, value = pilot_em(model, pilot, range(1, 4))
        return model if value > to_beat + least else whole
