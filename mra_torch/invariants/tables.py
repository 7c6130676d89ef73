"""Which products of Fourier coefficients are invariant under shifts, each listed once.

Coefficients are numbered ``frequency * channels + channel``. A product is invariant when its
frequencies sum to 0 modulo d. Reordering its factors changes nothing and negating its frequencies
conjugates it, so one sorted tuple stands for all of those.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import numpy as np

from mra_torch.core.errors import InputError
from mra_torch.core.limits import MAX_CHANNELS, MAX_INVARIANTS, MAX_LENGTH, MAX_ORDER, check_count


def count_invariants(d: int, channels: int, order: int) -> int:
    """About how many entries of one order a table has, without building it."""
    return math.comb(d * channels + order - 1, order) // (2 * d) + 1


def runs(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All the ranges ``starts[i]:stops[i]`` end to end, as ``(i, value)``."""
    lengths = np.maximum(stops - starts, 0)
    owner = np.repeat(np.arange(len(starts)), lengths)
    return owner, np.arange(len(owner)) - (np.cumsum(lengths) - lengths - starts)[owner]


def multisets(size: int, length: int) -> np.ndarray:
    """Every ascending tuple of ``length`` numbers below ``size``, in lexicographic order."""
    tuples = np.zeros((1, 0), dtype=np.int64)
    for _ in range(length):
        owner, value = runs(tuples.max(1, initial=0), np.full(len(tuples), size))
        tuples = np.column_stack([tuples[owner], value])
    return tuples


def orderings(tuples: np.ndarray) -> np.ndarray:
    """How many distinct permutations each ascending tuple has."""
    count = np.full(len(tuples), math.factorial(tuples.shape[1]))
    for j in range(tuples.shape[1]):
        count //= (tuples[:, : j + 1] == tuples[:, j : j + 1]).sum(1)
    return count


@dataclass(frozen=True)
class Table:
    """The invariants of orders 0 to ``order``, lowest first. Get one from `table`."""

    d: int
    channels: int
    order: int

    @property
    def size(self) -> int:
        """The number of coefficients. As an index, it stands for the constant 1."""
        return self.d * self.channels

    @cached_property
    def negated(self) -> np.ndarray:
        """For each coefficient, the one at minus its frequency: its conjugate."""
        frequency, channel = np.divmod(np.arange(self.size), self.channels)
        return np.append(-frequency % self.d * self.channels + channel, self.size)

    def keys(self, tuples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A number for each multiset, and one for its negation."""
        radix = self.size ** np.arange(tuples.shape[-1] - 1, -1, -1)
        return np.sort(tuples, -1) @ radix, np.sort(self.negated[tuples], -1) @ radix

    @cached_property
    def by_order(self) -> list[np.ndarray]:
        """The factors of each invariant: item ``r`` has shape ``(entries, r)``."""
        found = [np.zeros((1, 0), dtype=np.int64)]
        for order in range(1, self.order + 1):
            heads = multisets(self.size, order - 1)
            first = -(heads // self.channels).sum(1) % self.d * self.channels
            owner, last = runs(np.maximum(first, heads.max(1, initial=0)), first + self.channels)
            tuples = np.column_stack([heads[owner], last])
            found.append(tuples[np.less_equal(*self.keys(tuples))])
        return found

    @cached_property
    def index(self) -> np.ndarray:
        """The factors of all invariants, padded with the constant; ``(entries, order)``."""
        pad = partial(np.pad, constant_values=self.size)
        padded = [pad(x, ((0, 0), (0, self.order - r))) for r, x in enumerate(self.by_order)]
        return np.concatenate(padded)

    def span(self, order: int) -> slice:
        """Where the entries of one order lie."""
        start = sum(len(tuples) for tuples in self.by_order[:order])
        return slice(start, start + len(self.by_order[order]))

    @cached_property
    def orders(self) -> np.ndarray:
        return (self.index < self.size).sum(1)

    @cached_property
    def _own_keys(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [self.keys(tuples) for tuples in self.by_order]

    @cached_property
    def is_real(self) -> np.ndarray:
        """Entries that are their own negation, and so have no imaginary part."""
        return np.concatenate([own == negated for own, negated in self._own_keys])

    @cached_property
    def multiplicity(self) -> np.ndarray:
        """How many entries of the dense tensor each entry stands for."""
        return np.concatenate([orderings(tuples) for tuples in self.by_order]) * (2 - self.is_real)

    @cached_property
    def survival(self) -> np.ndarray:
        return self.survival_of(self.index)

    def survival_of(self, index: np.ndarray) -> np.ndarray:
        """The share of each entry that is left when shifts are uniform over the real numbers.

        It is 1 if the signed frequencies sum to 0 and 0 if they wrap around to ±d. Frequency d/2
        counts with either sign, half the time each.
        """
        frequency = index // self.channels % self.d
        last = 2 * frequency == self.d
        total = np.where(last, 0, frequency - self.d * (2 * frequency > self.d)).sum(1)
        count = last.sum(1)
        positive = np.where(count > 0, (count - 2 * total // self.d) // 2, np.where(total, -1, 0))
        size = range(index.shape[1] + 1)
        binomial = np.array([[math.comb(n, k) for k in size] + [0] for n in size])
        return binomial[count, np.clip(positive, -1, len(size))] / 2.0**count

    def locate(self, tuples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The entry of each invariant tuple ``(..., r)``, and -1 where it is stored conjugated."""
        order = tuples.shape[-1]
        own, negated = self.keys(tuples)
        position = np.searchsorted(self._own_keys[order][0], np.minimum(own, negated))
        return position + self.span(order).start, np.where(own <= negated, 1, -1)


@lru_cache(maxsize=16)
def table(d: int, channels: int, order: int) -> Table:
    """The shared table for rows of ``channels × d`` samples, if it is within the limits."""
    d = check_count("d", d, 2, MAX_LENGTH)
    channels = check_count("channels", channels, 1, MAX_CHANNELS)
    order = check_count("order", order, 1, MAX_ORDER)
    if (count := count_invariants(d, channels, order)) > MAX_INVARIANTS:
        raise InputError(
            f"Rows of {d * channels} samples have {count:,} invariants of order {order}, too many "
            f"to hold in memory; the limit is {MAX_INVARIANTS:,}. Use shorter rows or a lower order."
        )
    return Table(d, channels, order)
