"""What a reader finds in a file."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

MOST_NAMED = 8


class Omitted:
    """What was not used, counted by kind. The first few of each kind are named."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.names: dict[str, list[str]] = {}

    def add(self, kind: str, name: str) -> None:
        self.counts[kind] += 1
        if len(names := self.names.setdefault(kind, [])) < MOST_NAMED:
            names.append(name)

    def include(self, other: Omitted, suffix: str) -> None:
        for kind, names in other.names.items():
            for name in names:
                self.add(kind, name + suffix)
            self.counts[kind] += other.counts[kind] - len(names)

    def notes(self) -> list[str]:
        return [
            f"{kind} left out: {count:,} ({', '.join(self.names[kind])}{', …' * (count > MOST_NAMED)})."
            for kind, count in self.counts.items()
        ]


@dataclass(frozen=True)
class Stored:
    """An array in a file, of which only the parts asked for are read."""

    shape: tuple[int, ...]
    read: Callable[[tuple[slice, ...]], Any]
    header: tuple[str, ...] = ()  # a table's column names, if it has any
    not_numbers: tuple[int, ...] = ()  # a table's columns of text, which read as NaN
    pixel_size: float | None = None  # in Å
    omitted: Omitted = field(default_factory=Omitted)

    @classmethod
    def of(cls, array: Any, **details: Any) -> Stored:
        return cls(tuple(array.shape), array.__getitem__, **details)

    def transposed(self) -> Stored:
        """With all axes reversed."""

        def read(where: tuple[slice, ...]) -> Any:
            where += (slice(None),) * (len(self.shape) - len(where))
            return np.asarray(self.read(where[::-1])).T

        return Stored(self.shape[::-1], read)
