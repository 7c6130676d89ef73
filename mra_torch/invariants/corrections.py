"""Moments of ``y`` turned into moments of ``y`` plus a constant, or minus its noise.

Both are sums of terms of one form: strike some factors out of an invariant, and multiply the
lower moment that is left by a number for each thing struck. An offset strikes factors of frequency
0. Gaussian noise strikes pairs of opposite frequency, each for minus its variance (Isserlis).
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mra_torch.invariants.products import Planes, products
from mra_torch.invariants.tables import Table


class Terms(NamedTuple):
    """One row per term."""

    target: Tensor  # the entry that it is added to
    source: Tensor  # the lower entry that is left
    sign: Tensor  # -1 where that entry is stored conjugated
    struck: Tensor  # one coefficient for each group struck, padded with the constant


def _disjoint_groups(places: tuple[int, ...], size: int) -> Iterator[tuple[tuple[int, ...], ...]]:
    """Every non-empty set of disjoint groups of ``size`` places."""
    for group in combinations(places, size):
        yield (group,)
        later = tuple(p for p in places if p > group[0] and p not in group)
        yield from ((group, *rest) for rest in _disjoint_groups(later, size))


@lru_cache(maxsize=16)
@torch.inference_mode(False)  # A later caller may need gradients.
def terms(table: Table, group_size: int, device: torch.device) -> Terms:
    """The terms that strike groups of one factor (an offset) or two (noise)."""
    empty = np.zeros(0, dtype=np.int64)
    found = [(empty, empty, empty, empty.reshape(0, table.order))]
    for order, index in enumerate(table.by_order):
        for groups in _disjoint_groups(tuple(range(order)), group_size):
            if group_size == 1:
                fits = [index[:, a] < table.channels for (a,) in groups]
            else:
                fits = [index[:, a] == table.negated[index[:, b]] for a, b in groups]
            rows = np.flatnonzero(np.all(fits, 0))
            source, sign = table.locate(np.delete(index[rows], sum(groups, ()), 1))
            struck = np.full((len(rows), table.order), table.size)
            struck[:, : len(groups)] = index[rows][:, [group[0] for group in groups]]
            found.append((rows + table.span(order).start, source, sign, struck))
    columns = zip(*found, strict=True)
    return Terms(*(torch.as_tensor(np.concatenate(column), device=device) for column in columns))


def correct(moments: Planes | Tensor, terms: Terms, numbers: Tensor) -> Planes:
    """Add ``terms`` to ``moments (entries, ...)``; ``numbers (d C, ...)`` has one per coefficient."""
    factor = products(torch.cat([numbers, torch.ones_like(numbers[:1])]), terms.struck)
    sign = terms.sign.reshape(-1, *[1] * (factor.ndim - 1))
    real, imag = moments.real, moments.imag
    return Planes(
        real.index_add(0, terms.target, factor * real.index_select(0, terms.source)),
        imag.index_add(0, terms.target, factor * sign * imag.index_select(0, terms.source)),
    )


def debias(moments: Tensor, table: Table, noise: Tensor) -> Tensor:
    """The moments without Gaussian noise of variance ``noise (d C, ...)`` in each coefficient."""
    return correct(moments, terms(table, 2, moments.device), -noise).complex()


def add_constant(moments: Tensor, table: Table, constant: Tensor) -> Tensor:
    """The moments after ``constant (C,)`` is added to every sample of each channel."""
    numbers = torch.nn.functional.pad(constant * table.d**0.5, (0, table.size - table.channels))
    return correct(moments, terms(table, 1, moments.device), numbers).complex()


def rescale(moments: Tensor, table: Table, factor: Tensor) -> Tensor:
    """The moments after each channel is multiplied by its ``factor (C,)``."""
    numbers = torch.cat([factor.repeat(table.d), factor.new_ones(1)])
    return moments * products(numbers, torch.as_tensor(table.index, device=moments.device))
