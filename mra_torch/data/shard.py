"""One rank's share of a source, as batches on its device."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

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

T = TypeVar("T", Tensor, Picks)

# Rows whose coefficients take more than this on a CPU are read again for each pass, which keeps a
# process of any size of data well under 1 GB.
CPU_CACHE_BYTES = 1 << 28
GPU_CACHE_SHARE = 0.6  # of the free memory; the rest is for a pass's temporaries


def usable(basis: SampleBasis, chunk: Tensor, dtype: torch.dtype) -> tuple[Batch, Tensor]:
    """The rows without a fault, and how many rows have each code."""
    batch, faults, _ = basis.read(chunk)
    counts = torch.bincount(faults, minlength=1 + len(FAULTS))
    batch = batch if int(counts[0]) == len(chunk) else batch[faults == 0]
    return replace(batch, coefficients=batch.coefficients.to(dtype)), counts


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
        self._cache: list[Batch] | None = None
        self._counts: Tensor | None = None

    def chunks(self) -> Iterator[Tensor]:
        """The observations, on the device."""
        return self._fed(self.source.chunks(self.chunk_size, self.part, self.parts))

    def picks(self, size: int) -> Iterator[Picks]:
        return self._fed(self.source.picks(size, self.part, self.parts))

    def _fed(self, chunks: Iterator[T]) -> Iterator[T]:
        done = 0
        for chunk in feed(chunks, self.device):
            yield chunk
            done += len(chunk)
            PULSE.beat()
            self.on_read(min(1.0, done * self.parts / len(self.source)))

    def batches(self, basis: SampleBasis, dtype: torch.dtype, keep: bool) -> Iterator[Batch]:
        """The usable rows; ``keep`` caches them if they fit."""
        if self._cache is not None:
            for batch in self._cache:
                yield batch
                PULSE.beat()
            return
        device = self.device
        room = GPU_CACHE_SHARE * free_memory(device) if device.type == "cuda" else CPU_CACHE_BYTES
        values = math.prod(self.source.shape) * (1 + self.source.is_complex) / self.parts
        keep = keep and values * dtype.itemsize / 2 <= room
        kept, counts = [], torch.zeros(1 + len(FAULTS), dtype=torch.int64, device=device)
        for chunk in self.chunks():
            batch, found = usable(basis, chunk, dtype)
            counts += found
            kept += (parts := by_completeness(batch)) * keep
            yield from parts
        self._cache, self._counts = kept if keep else None, counts

    def census(self, basis: SampleBasis, dtype: torch.dtype, keep: bool) -> Tensor:
        """How many rows have each fault code. It reads them only if no pass has."""
        for _ in self.batches(basis, dtype, keep) if self._counts is None else ():
            pass
        assert self._counts is not None
        return self._counts
