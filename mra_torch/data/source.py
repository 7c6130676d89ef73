"""Observations as a stream of chunks, wherever they are kept."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mra_torch.core.errors import InputError
from mra_torch.core.tensors import as_tensor
from mra_torch.images.ctf import Picks

# Values per chunk when a source is read for its own sake: 4 MB in float32.
CHUNK_VALUES = 1 << 20


class Source(ABC):
    """A data set of ``shape[0]`` rows that can be read any number of times."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype  # of the chunks
    device: torch.device = torch.device("cpu")
    notes: tuple[str, ...] = ()  # what was decided in reading it
    pixel_size: float | None = None  # of images, in Å

    @property
    def is_complex(self) -> bool:
        return self.dtype.is_complex

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return self.chunks(max(1, CHUNK_VALUES // max(1, int(np.prod(self.shape[1:])))))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, shape={self.shape})"

    @abstractmethod
    def chunks(self, size: int, part: int = 0, parts: int = 1) -> Iterator[Tensor]:
        """The rows in order, at most ``size`` at a time, as `as_tensor` returns them.

        With ``parts`` above one, only share number ``part``; together the shares hold each row once.
        """

    def picks(self, size: int, part: int = 0, parts: int = 1) -> Iterator[Picks]:
        """`chunks` of images as they are stored, with any origins and CTFs beside them."""
        return map(Picks, self.chunks(size, part, parts))

    def take(self, indices: np.ndarray) -> Tensor:
        """The rows with these numbers."""
        order = np.argsort(indices)
        ascending, start = indices[order], 0
        found = torch.empty((len(indices), *self.shape[1:]), dtype=self.dtype, device=self.device)
        for chunk in self:
            low, high = np.searchsorted(ascending, [start, start + len(chunk)])
            found[order[low:high]] = chunk[ascending[low:high] - start]
            start += len(chunk)
        return found

    def sample(self, count: int, seed: int) -> Tensor:
        """At most ``count`` distinct random rows, in random order."""
        random = np.random.default_rng(seed % 2**64)
        return self.take(random.choice(len(self), min(count, len(self)), replace=False))

    def origins(self, start: int, stop: int) -> list[str] | None:
        """Where these rows came from, if that is not the same for all."""
        return None

    def tensor(self) -> Tensor:
        """All rows in memory."""
        return torch.cat(list(self))


def share(count: int, part: int, parts: int) -> range:
    """The ``part``-th of ``parts`` nearly equal runs of ``range(count)``."""
    return range(count * part // parts, count * (part + 1) // parts)


class ArraySource(Source):
    """Anything with a ``shape`` whose first axis can be sliced: tensors, memory maps, HDF5."""

    def __init__(self, array: Any, name: str = "the observations") -> None:
        self.array, self.name, self.shape = array, name, tuple(array.shape)
        if not self.shape:
            raise InputError(f"{name} must be an array of rows, got a single number.")
        first = as_tensor(array[:1], name)
        self.dtype, self.device = first.dtype, first.device

    def chunks(self, size: int, part: int = 0, parts: int = 1) -> Iterator[Tensor]:
        rows = share(len(self), part, parts)
        for start in rows[::size]:
            yield as_tensor(self.array[start : min(start + size, rows.stop)], self.name)

    def take(self, indices: np.ndarray) -> Tensor:
        if isinstance(self.array, Tensor | np.ndarray):
            return as_tensor(self.array[indices], self.name)
        return super().take(indices)


class BatchSource(Source):
    """A re-iterable of batches, such as a ``DataLoader``; of a tuple, the first item is used."""

    def __init__(self, batches: Iterable[Any]) -> None:
        if isinstance(batches, Iterator):
            raise InputError(
                "The observations are read several times, but an iterator or generator can be "
                "read only once. Pass a list, a DataLoader or another re-iterable of batches."
            )
        self.batches, self.name = batches, "the batches"
        shapes = []
        for batch in self._read():
            shapes.append(tuple(batch.shape))
            self.dtype, self.device = batch.dtype, batch.device
        rows = {shape[1:] for shape in shapes}
        if len(rows) != 1 or () in rows:
            raise InputError(
                "Expected batches of rows that all have one shape, got "
                + (f"rows of shapes {sorted(rows)}." if rows else "no batches.")
            )
        self.shape = (sum(shape[0] for shape in shapes), *rows.pop())

    def _read(self) -> Iterator[Tensor]:
        for batch in self.batches:
            labelled = isinstance(batch, tuple | list) and batch and np.ndim(batch[0]) > 1
            yield as_tensor(batch[0] if labelled else batch, self.name)

    def chunks(self, size: int, part: int = 0, parts: int = 1) -> Iterator[Tensor]:
        waiting: list[Tensor] = []
        count = 0
        for number, batch in enumerate(self._read()):
            if number % parts == part:
                waiting.append(batch)
                count += len(batch)
            if count >= size:
                yield from torch.cat(waiting).split(size)
                waiting, count = [], 0
        if count:
            yield torch.cat(waiting)


def as_source(observations: Any) -> Source:
    """Wrap a tensor, an array, nested lists or a re-iterable of batches; pass a `Source` through."""
    if isinstance(observations, Source):
        return observations
    if isinstance(observations, str) or hasattr(observations, "__fspath__"):
        raise InputError(f"Expected observations, got a path. Pass mra.read({observations!r}).")
    if isinstance(observations, Tensor):
        observations = observations.to_dense()
    elif dense := getattr(observations, "to_numpy", None) or getattr(observations, "toarray", None):
        observations = dense()
    if hasattr(observations, "shape"):
        return ArraySource(observations)
    if isinstance(observations, Sequence) and (not observations or _is_row(observations[0])):
        return ArraySource(as_tensor(observations))
    if isinstance(observations, Iterable):
        return BatchSource(observations)
    raise InputError(f"Expected an array of observations, got {type(observations).__name__}.")


def _is_row(item: Any) -> bool:
    """Whether the first item of a list is a row or a number, and so not a batch."""
    if isinstance(item, tuple | list) and item:
        return np.ndim(item[0]) == 0
    return np.ndim(item) < 2
