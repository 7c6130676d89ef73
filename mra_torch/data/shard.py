"""One rank's share of a source, as batches on its device."""

import math
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any

import torch
from torch import Tensor

from mra_torch.basis.base import FAULTS
from mra_torch.basis.samples import SampleBasis
from mra_torch.core.devices import chunk_rows
from mra_torch.core.limits import free_memory
from mra_torch.data.feed import feed
from mra_torch.data.pulse import PULSE
from mra_torch.data.source import Source
from mra_torch.images.ctf import Picks
from mra_torch.model import Batch
from mra_torch.model.mask import by_completeness

# Rows whose coefficients take more than this on a CPU are read again for each pass, so that memory
# does not grow with the data.
CPU_CACHE_BYTES = 1 << 28
RUN = 30  # rows, of which every class has as many if 2, 3, 5 or 6 take turns
GPU_CACHE_SHARE = 0.6  # of the free memory; the rest is for a pass's temporaries


def _in(batch: Batch, dtype: torch.dtype) -> Batch:
    return replace(batch, coefficients=batch.coefficients.to(dtype))


def usable(
    basis: SampleBasis, chunks: Iterable[Tensor], dtype: torch.dtype
) -> Iterator[tuple[Batch, list[int]]]:
    """Each chunk's rows without a fault, and how many rows have each code."""
    for batch, faults, _ in map(basis.read, chunks):
        counts = torch.bincount(faults, minlength=1 + len(FAULTS)).tolist()
        yield _in(batch[faults == 0] if any(counts[1:]) else batch, dtype), counts


def usable_at_once(
    basis: SampleBasis, chunks: Callable[[], Iterable[Tensor]], dtype: torch.dtype
) -> Iterable[tuple[Batch, list[int]]]:
    """`usable`, for rows that fit in memory. If none has a fault or a gap, the host asks only once."""
    readings = map(replace(basis, gaps=False).read, chunks())
    found = [(_in(batch, dtype), faults.any()) for batch, faults, _ in readings]
    if not found or torch.stack([faulty for _, faulty in found]).any():
        return usable(basis, chunks(), dtype)
    return [(batch, [len(batch)] + [0] * len(FAULTS)) for batch, _ in found]


def _thinned(chunks: Iterator[Tensor], every: int) -> Iterator[Tensor]:
    """Short runs, which keep the mix of rows that are sorted, and of those that take turns."""
    done, taken, some = 0, 0, []
    for chunk in chunks:
        periods, rest = divmod(done + len(chunk), RUN * every)
        due = periods * RUN + min(rest, RUN)
        wanted = torch.arange(taken, due, device=chunk.device)
        some.append(chunk[wanted + wanted // RUN * (RUN * (every - 1)) - done])
        done, taken = done + len(chunk), due
        if len(some) >= every and any(map(len, some)):
            yield torch.cat(some)
            some = []
    if any(map(len, some)):
        yield torch.cat(some)


class Shard:
    """Share number ``part`` of ``parts``. It is read in one basis, and remembers its first pass."""

    def __init__(
        self,
        source: Source,
        device: torch.device,
        on_read: Callable[[float], None],
        part: int,
        parts: int,
    ) -> None:
        self.source, self.device, self.on_read = source, device, on_read
        self.part, self.parts = part, parts
        self.chunk_size = chunk_rows(2 * math.prod(source.shape[1:]), device)
        self.kept: Any = None  # what one request leaves on this rank for later ones
        self._caches: dict[int, list[Batch]] = {}  # by `every`
        self._counts: Tensor | None = None

    def chunks(self, every: int = 1) -> Iterator[Tensor]:
        """The observations, or one in ``every``, on the device."""
        chunks = self.source.chunks(self.chunk_size, self.part, self.parts)
        return self._fed(chunks if every == 1 else _thinned(chunks, every), every)

    def picks(self, size: int) -> Iterator[Picks]:
        return self._fed(self.source.picks(size, self.part, self.parts))

    def _fed[T: (Tensor, Picks)](self, chunks: Iterator[T], every: int = 1) -> Iterator[T]:
        return self._told(feed(chunks, self.device), every)

    def _told[S: Sized](self, chunks: Iterable[S], every: int) -> Iterator[S]:
        """With word of the progress after each."""
        done = 0
        for chunk in chunks:
            yield chunk
            done += len(chunk) * every
            PULSE.beat()
            self.on_read(min(1.0, done * self.parts / len(self.source)))

    def batches(
        self, basis: SampleBasis, dtype: torch.dtype, keep: bool, every: int = 1
    ) -> Iterator[Batch]:
        """The usable rows; ``keep`` caches them if they fit."""
        if every in self._caches:
            yield from self._told(self._caches[every], every)
            return
        device = self.device
        room = GPU_CACHE_SHARE * free_memory(device) if device.type == "cuda" else CPU_CACHE_BYTES
        values = math.prod(self.source.shape) * (1 + self.source.is_complex) / self.parts / every
        keep = keep and values * dtype.itemsize / 2 <= room
        kept, counts = [], [0] * (1 + len(FAULTS))
        chunks = partial(self.chunks, every)
        read = usable_at_once(basis, chunks, dtype) if keep else usable(basis, chunks(), dtype)
        for batch, found in read:
            counts = list(map(add, counts, found, strict=True))
            kept += (parts := by_completeness(batch)) * keep
            yield from parts
        if keep:
            self._caches[every] = kept
        if every == 1:
            self._counts = torch.tensor(counts, device=device)

    def census(self, basis: SampleBasis, dtype: torch.dtype, keep: bool) -> Tensor:
        """How many rows have each fault code. It reads them only if no pass has."""
        for _ in self.batches(basis, dtype, keep) if self._counts is None else ():
            pass
        assert self._counts is not None
        return self._counts
