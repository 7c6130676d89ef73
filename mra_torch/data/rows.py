"""The usable rows of a data set as coefficients on the device, for any number of passes."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from mra_torch.basis.base import FAULTS, Basis
from mra_torch.data.feed import feed
from mra_torch.data.source import Source
from mra_torch.data.team import Team
from mra_torch.devices import chunk_rows
from mra_torch.limits import free_memory

T = TypeVar("T")

# Rows whose coefficients take more than this on a CPU are read again for each pass.
CPU_CACHE_BYTES = 1 << 28
GPU_CACHE_SHARE = 0.6
# Starts and decisions use a random sample of at most this size.
SAMPLE_ROWS, SAMPLE_VALUES = 50_000, 1 << 23


class Rows(Protocol):
    """Coefficients ``(n, C, F)`` that can be summed over."""

    sample: Tensor  # some of them, in random order

    @property
    def count(self) -> int: ...

    def total(self, job: Callable[..., T], *arguments: Any) -> T:
        """``job(blocks of rows, *arguments)``, added up over all who hold rows."""
        ...


class RowsInMemory:
    """`Rows` held in one tensor."""

    def __init__(self, coefficients: Tensor) -> None:
        self.sample, self.count = coefficients, len(coefficients)

    def total(self, job: Callable[..., T], *arguments: Any) -> T:
        return job([self.sample], *arguments)


def sample_size(source: Source) -> int:
    return min(SAMPLE_ROWS, max(256, SAMPLE_VALUES // math.prod(source.shape[1:])))


def usable(basis: Basis, chunk: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The coefficients of the rows without a fault, and how many rows have each code."""
    coefficients, faults, _ = basis.read(chunk)
    counts = torch.bincount(faults, minlength=1 + len(FAULTS))
    if int(counts[0]) < len(chunk):
        coefficients = coefficients[faults == 0]
    return coefficients.to(dtype), counts


class Shard:
    """One rank's share of a source."""

    def __init__(self, source: Source, team: Team, on_read: Callable[[float], None]) -> None:
        self.source, self.team, self.on_read = source, team, on_read
        self.cache: list[Tensor] | None = None
        self.counts: Tensor | None = None  # rows with each code, once a pass has been made

    def chunks(self) -> Iterator[Tensor]:
        """The observations, on the device."""
        team, done = self.team, 0
        size = chunk_rows(2 * math.prod(self.source.shape[1:]), team.device)
        for chunk in feed(self.source.chunks(size, team.rank, team.size), team.device):
            yield chunk
            done += len(chunk)
            self.on_read(min(1.0, done * team.size / len(self.source)))

    def blocks(self, basis: Basis, dtype: torch.dtype, keep: bool) -> Iterable[Tensor]:
        """The usable rows' coefficients; ``keep`` caches them if they fit."""
        if self.cache is not None:
            yield from self.cache
            return
        device = self.team.device
        room = GPU_CACHE_SHARE * free_memory(device) if device.type == "cuda" else CPU_CACHE_BYTES
        values = math.prod(self.source.shape) * (1 + self.source.is_complex) / self.team.size
        keep = keep and values * dtype.itemsize / 2 <= room
        kept, counts = [], torch.zeros(1 + len(FAULTS), dtype=torch.int64, device=device)
        for chunk in self.chunks():
            block, found = usable(basis, chunk, dtype)
            counts += found
            if keep:
                kept.append(block)
            yield block
        self.cache, self.counts = kept if keep else None, counts


def _pass(shard: Shard, reading: tuple[Any, ...], job: Callable[..., T], *arguments: Any) -> Any:
    return job(shard.blocks(*reading), *arguments), shard.counts


class SourceRows:
    """The `Rows` of a source, each rank of ``team`` reading its own `Shard`."""

    def __init__(
        self, team: Team, basis: Basis, sample: Tensor, dtype: torch.dtype, many_passes: bool
    ) -> None:
        self.team, self.reading = team, (basis, dtype, many_passes)
        size = chunk_rows(2 * math.prod(sample.shape[1:]), team.device)
        blocks, counts = zip(*(usable(basis, x, dtype) for x in sample.split(size)), strict=True)
        self.sample, self.counts = torch.cat(blocks), torch.stack(counts).sum(0)
        # Until a pass has counted them, the sample's share of usable rows stands for all.
        self.count = round(len(team.shard.source) * len(self.sample) / len(sample))
        self.complete = len(sample) == len(team.shard.source) and team.size == 1

    def total(self, job: Callable[..., T], *arguments: Any) -> T:
        if self.complete:
            return job([self.sample], *arguments)
        result, self.counts = self.team.total(_pass, self.reading, job, *arguments)
        self.count = int(self.counts[0])
        return result

    @property
    def set_aside(self) -> dict[str, int]:
        return dict(zip(FAULTS, self.counts[1:].tolist(), strict=True))
