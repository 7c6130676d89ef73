"""What a reader finds in a file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Stored:
    """An array in a file, of which only the parts asked for are read."""

    shape: tuple[int, ...]
    read: Callable[[tuple[slice, ...]], Any]
    header: tuple[str, ...] = ()  # a table's column names, if it has any
    not_numbers: tuple[int, ...] = ()  # a table's columns of text, which read as NaN
    pixel_size: float | None = None  # in Å

    @classmethod
    def of(cls, array: Any, **details: Any) -> "Stored":
        return cls(tuple(array.shape), array.__getitem__, **details)

    def transposed(self) -> "Stored":
        """With all axes reversed."""

        def read(where: tuple[slice, ...]) -> Any:
            where += (slice(None),) * (len(self.shape) - len(where))
            return np.asarray(self.read(where[::-1])).T

        return Stored(self.shape[::-1], read)
