"""Whether this process is getting on with its work, for a watchdog and a progress bar to look at."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LISTENER = ContextVar[Callable[[], None]]("listener", default=lambda: None)


class Pulse:
    def __init__(self) -> None:
        self.beats, self.in_pass = 0, False
        self.joined = False  # It has sent or awaited a request.

    def beat(self) -> None:
        self.beats += 1
        _LISTENER.get()()

    @contextmanager
    def heard_by(self, listener: Callable[[], None]) -> Iterator[None]:
        """Meanwhile each beat of this thread calls ``listener``."""
        token = _LISTENER.set(listener)
        try:
            yield
        finally:
            _LISTENER.reset(token)

    @contextmanager
    def passing(self) -> Iterator[None]:
        """Meanwhile other ranks wait, and each chunk must give a beat."""
        self.beats, self.in_pass = self.beats + 1, True
        try:
            yield
        finally:
            self.in_pass = False


PULSE = Pulse()
