"""Whether this process is getting on with its share of a pass, for a watchdog to look at."""

from collections.abc import Iterator
from contextlib import contextmanager


class Pulse:
    def __init__(self) -> None:
        self.beats, self.in_pass = 0, False
        self.joined = False  # It has sent or awaited a request.

    def beat(self) -> None:
        self.beats += 1

    @contextmanager
    def passing(self) -> Iterator[None]:
        """Meanwhile other ranks wait, and each chunk must give a beat."""
        self.beats, self.in_pass = self.beats + 1, True
        try:
            yield
        finally:
            self.in_pass = False


PULSE = Pulse()
