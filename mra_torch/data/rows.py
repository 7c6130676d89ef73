"""The usable rows of a data set as batches on the device, for any number of passes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from mra_torch.basis.samples import SampleBasis
from mra_torch.data.ranks import Ranks
from mra_torch.data.shard import Shard, usable
from mra_torch.data.source import Source
from mra_torch.model import Batch, Mask
from mra_torch.model.mask import by_completeness, with_mask

T = TypeVar("T")

# Starts and decisions use a random sample of at most this size: 32 MB, and enough rows to see a
# change of 1% in a variance.
SAMPLE_ROWS, SAMPLE_VALUES = 50_000, 1 << 23
# If a smaller share of the rows has gaps, the sample leaves them out: masks are slower, and hide
# the fine colour of the noise. So few rows can hardly be a class that the tests must see.
FEW_GAPS = 0.005
FEWEST_DISTINCT = 200  # With fewer different rows, copies may be chance.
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

    def total(self, function: Callable[..., T], *arguments: Any) -> T:
        """``function(batches, *arguments)``, added up over all who hold rows."""
        return function([self.sample], *arguments)

    @cached_property
    def copies(self) -> float:
        """How many times the average row occurs, if noisy rows were repeated: from the sample's pairs."""
        rows = torch.view_as_real(self.sample.coefficients).flatten(1)
        first = rows[:, :64].double()
        keys = (first * torch.arange(1, first.shape[1] + 1, device=rows.device).sqrt()).sum(1)
        counts = keys.unique(return_counts=True)[1].double()
        # Where rows take few values, they recur by chance; and so do the sums of their samples.
        sums = rows[:, 0].round(decimals=3).unique()
        if len(counts) < FEWEST_DISTINCT or len(sums) < FEWEST_DISTINCT:
            return 1.0
        return 1 + float(counts @ (counts - 1)) * (self.count - 1) / (len(rows) * (len(rows) - 1))

    def thinned(self) -> "Rows | None":
        """About one in ``THINNING``, if those are no fewer than the sample."""
        return None


def _pass(shard: Shard, reading: tuple[Any, ...], function: Callable[..., T], *rest: Any) -> T:
    return function(shard.batches(*reading), *rest)


@dataclass(frozen=True)
class SourceRows(Rows):
    """The rows of a source, of which each of the ``ranks`` reads its own shard."""

    sampled: list[Batch]  # all usable rows that were sampled
    sample_census: Tensor
    ranks: Ranks
    reading: tuple[SampleBasis, torch.dtype, bool]  # the arguments of `Shard.batches`
    every: int = 1  # It stands for one in so many of the rows.

    @classmethod
    def of(
        cls, ranks: Ranks, basis: SampleBasis, sample: Tensor, dtype: torch.dtype, many_passes: bool
    ) -> "SourceRows":
        found = (usable(basis, chunk, dtype) for chunk in sample.split(ranks.shard.chunk_size))
        batches, counts = zip(*found, strict=True)
        if any(isinstance(x.operator, Mask) for x in batches):
            batches = tuple(with_mask(x, sample.shape[-1]) for x in batches)
        joined = Batch.joined(batches)
        parts = by_completeness(joined) or [joined]
        chosen = parts[0] if len(parts[0]) > (1 - FEW_GAPS) * len(joined) else joined
        return cls(chosen, parts, torch.stack(counts).sum(0), ranks, (basis, dtype, many_passes))

    @property
    def _sampled(self) -> float:
        return int(self.sample_census.sum()) / len(self.ranks.shard.source)

    @property
    def count(self) -> int:
        return round(int(self.sample_census[0]) / self._sampled / self.every)

    def total(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._sampled == self.ranks.size == 1:
            return function(self.sampled, *arguments)
        return self.ranks.total(_pass, (*self.reading, self.every), function, *arguments)

    def thinned(self) -> "Rows | None":
        enough = self.count >= THINNING * int(self.sample_census[0])
        return replace(self, every=self.every * THINNING) if enough else None

    def census(self) -> Tensor:
        """How many rows have each fault code."""
        if self._sampled == 1:
            return self.sample_census
        return self.ranks.total(Shard.census, *self.reading)
