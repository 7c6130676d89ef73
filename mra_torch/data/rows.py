"""The usable rows of a data set as batches on the device, for any number of passes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mra_torch.basis.samples import SampleBasis
from mra_torch.data.ranks import Ranks
from mra_torch.data.shard import Shard, usable_at_once
from mra_torch.data.source import Source
from mra_torch.model import Batch, Mask
from mra_torch.model.mask import by_completeness, with_mask

# Starts and decisions use a random sample of at most this size: 32 MB, and enough rows to see a
# change of 1% in a variance.
SAMPLE_ROWS, SAMPLE_VALUES = 50_000, 1 << 23
# If a smaller share of the rows has gaps, the sample leaves them out: masks are slower, and hide
# the fine colour of the noise. So few rows can hardly be a class that the tests must see.
FEW_GAPS = 0.005
FEWEST_DISTINCT = 200  # With fewer different rows, copies may be chance.
KEY_VALUES = 32  # Noisy rows that agree in about so many values are the same.
THINNING = 8  # The fit to so small a share is one Newton step from the fit to all.


def sample_size(source: Source) -> int:
    return min(SAMPLE_ROWS, max(256, SAMPLE_VALUES // math.prod(source.shape[1:])))


@dataclass(frozen=True)
class Rows:
    """Rows that are all in memory, in random order, so that the sample is all of them."""

    sample: Batch

    @property
    def count(self) -> int:
        """About how many there are."""
        return len(self.sample)

    def total[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """``function(batches, *arguments)``, added up over all who hold rows."""
        return function([self.sample], *arguments)

    @property
    def copies(self) -> float:
        """How many times the average row occurs, if noisy rows were repeated."""
        return 1.0

    def thinned(self) -> Rows | None:
        """About one in ``THINNING``, if those are no fewer than the sample."""
        return None


def _distinct(sample: Batch) -> tuple[Batch, float]:
    """``sample`` without copies of noisy rows, and the chance that two of its rows were the same."""
    bits = torch.view_as_real(sample.coefficients).flatten(1).view(torch.int32)
    bits = bits[:, :: bits.shape[1] // KEY_VALUES | 1].long()
    factors = np.random.default_rng(0).integers(2**62, size=bits.shape[1])
    keys = (bits * bits.new_tensor(factors)).sum(1).numpy(force=True)
    if np.diff(np.sort(keys)).all():
        return sample, 0.0
    _, first, counts = np.unique(keys, return_index=True, return_counts=True)
    # Where rows take few values, they recur by chance; and so do the sums of their samples.
    sums = sample.coefficients[:, 0, 0].real.round(decimals=3).unique()
    if min(len(first), len(sums)) < FEWEST_DISTINCT:
        return sample, 0.0
    return sample[np.sort(first)], float(counts @ (counts - 1)) / (len(keys) * (len(keys) - 1))


def _pass[T](shard: Shard, reading: tuple[Any, ...], function: Callable[..., T], *rest: Any) -> T:
    return function(shard.batches(*reading), *rest)


@dataclass(frozen=True)
class SourceRows(Rows):
    """The rows of a source, of which each of the ``ranks`` reads its own shard."""

    sampled: list[Batch]  # all usable rows that were sampled
    sample_census: list[int]
    alike: float  # the chance that two rows are copies
    ranks: Ranks
    reading: tuple[SampleBasis, torch.dtype, bool]  # the arguments of `Shard.batches`
    every: int = 1  # It stands for one in so many of the rows.

    @classmethod
    def of(
        cls, ranks: Ranks, basis: SampleBasis, sample: Tensor, dtype: torch.dtype, many_passes: bool
    ) -> SourceRows:
        found = usable_at_once(basis, partial(sample.split, ranks.shard.chunk_size), dtype)
        batches, counts = zip(*found, strict=True)
        if any(isinstance(x.operator, Mask) for x in batches):
            batches = tuple(with_mask(x, sample.shape[-1]) for x in batches)
        joined = Batch.joined(batches)
        parts = by_completeness(joined) or [joined]
        chosen = parts[0] if len(parts[0]) > (1 - FEW_GAPS) * len(joined) else joined
        (chosen, alike), census = _distinct(chosen), list(map(sum, zip(*counts, strict=True)))
        return cls(chosen, parts, census, alike, ranks, (basis, dtype, many_passes))

    @property
    def _sampled(self) -> float:
        return sum(self.sample_census) / len(self.ranks.shard.source)

    @property
    def count(self) -> int:
        return round(self.sample_census[0] / self._sampled / self.every)

    @property
    def copies(self) -> float:
        return 1 + self.alike * (self.count * self.every - 1)

    def total[T](self, function: Callable[..., T], *arguments: Any) -> T:
        if self._sampled == self.ranks.size == 1:
            return function(self.sampled, *arguments)
        return self.ranks.total(_pass, (*self.reading, self.every), function, *arguments)

    def thinned(self) -> Rows | None:
        enough = self.count >= THINNING * self.sample_census[0]
        return replace(self, every=self.every * THINNING) if enough else None

    def census(self) -> list[int]:
        """How many rows have each fault code."""
        if self._sampled == 1:
            return self.sample_census
        return self.ranks.total(Shard.census, *self.reading).tolist()
