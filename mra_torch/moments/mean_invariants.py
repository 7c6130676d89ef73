"""The invariants of a data set, as the moment methods read them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mra_torch.assumptions.noise import noise_only
from mra_torch.data.rows import Rows
from mra_torch.invariants.corrections import add_constant
from mra_torch.invariants.sums import repays_compiling, sum_invariants
from mra_torch.invariants.tables import Table, table
from mra_torch.model import Batch, Model


def moment_sums(batches: Iterable[Batch], null: Model, order: int, compile: bool) -> Tensor:
    """The invariants of rows shaped like ``null``'s, summed; higher frequencies are dropped."""
    entries = table(null.d, null.channels, order)
    total = null.signals.new_zeros(len(entries.index))
    large = bool(null.noise.variance[:, 0].max() > 1e8)  # a fifth power would overflow float32
    for batch in batches:
        block = batch.coefficients[..., : null.d // 2 + 1]
        total += sum_invariants(block.to(torch.complex128) if large else block, entries, compile)
    return total


@dataclass(frozen=True)
class MeanInvariants:
    """The mean of every invariant of ``count`` rows."""

    table: Table
    values: Tensor
    count: float

    @classmethod
    def of(cls, rows: Rows, null: Model, order: int) -> MeanInvariants:
        """One pass over ``rows``, which are cut to the length of ``null``."""
        entries = table(null.d, null.channels, order)
        sums = rows.total(moment_sums, null, order, repays_compiling(entries, rows.count))
        return cls(entries, sums / sums[0], float(sums[0].real) / rows.copies)

    def up_to(self, order: int) -> MeanInvariants:
        lower = table(self.table.d, self.table.channels, order)
        return MeanInvariants(lower, self.values[: len(lower.index)], self.count)

    @cached_property
    def means(self) -> Tensor:
        """``(C,)``: the mean coefficient at frequency 0."""
        return self.values[self.table.span(1)].real

    @cached_property
    def centred(self) -> Tensor:
        return add_constant(self.values, self.table, -self.means / self.table.d**0.5)

    @cached_property
    def power(self) -> Tensor:
        """``(D,)``: the variance of each coefficient."""
        own = np.arange(self.table.size)
        position = self.table.locate(np.column_stack([own, self.table.negated[own]]))[0]
        return self.centred[torch.as_tensor(position, device=self.values.device)].real

    def half(self, full: Tensor) -> Tensor:
        """``(..., D)`` as ``(..., C, F)``."""
        return full.unflatten(-1, (self.table.d, -1))[..., : self.table.d // 2 + 1, :].mT

    def full(self, half: Tensor) -> Tensor:
        """The inverse of `half`."""
        mirror = half[..., 1 : (self.table.d + 1) // 2].flip(-1).conj()
        return torch.cat([half, mirror], -1).mT.flatten(-2)

    @cached_property
    def null(self) -> Model:
        return noise_only(self.table.d, self.half(self.power), self.means)
