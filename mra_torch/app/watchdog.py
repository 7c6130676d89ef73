"""Ending a job that has a dead or stuck rank, without a limit on how long a step may take.

A thread of each rank counts the seconds in the job's store, and watches the next rank's count.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from mra_torch.data.pulse import PULSE

DONE = -(2**60)  # added to the count of a rank that has finished
STARTUP = 10  # times the patience, for a rank that may still be importing


class Stillness:
    """For how many looks a value has not changed. A pause of the whole machine costs only one."""

    def __init__(self) -> None:
        self.value, self.looks = 0, 0

    def __call__(self, value: int) -> int:
        self.value, self.looks = value, (self.looks + 1) * (value == self.value)
        return self.looks


def _end(cause: str) -> NoReturn:
    """The main thread may be in a call that never returns."""
    advice = "If that can be normal here, raise rank_timeout."
    print(f"\nError: {cause}, so the job ends. {advice}", file=sys.stderr, flush=True)
    os._exit(1)


def _watch(store: Any, rank: int, size: int, patience: int, stop: threading.Event) -> None:
    other, theirs, ours = (rank + 1) % size, Stillness(), Stillness()
    looks, loading = 0, 0
    while not stop.wait(1):
        if ours(PULSE.beats if PULSE.in_pass else ours.value - 1) >= patience:
            _end(f"Rank {rank} has read none of its data for {patience} s")
        try:
            store.add(str(rank), 1)
            count = store.add(str(other), 0)
            waited = store.add("waited", int(PULSE.joined and rank == 0))
        except RuntimeError:
            _end(f"Rank {rank} has lost touch with the first machine")
        # The data may take as long again to open as they took on the first rank.
        looks, loading = looks + 1, loading + (not waited)
        if rank and not PULSE.joined and looks - loading >= patience + loading:
            _end(f"Rank {rank} has not opened its data after {looks} s")
        if count >= 0 and theirs(count) >= patience * (1 if count else STARTUP):
            _end(f"Rank {other} has not answered for {theirs.looks} s")


@contextmanager
def watched(store: Any, rank: int, size: int, patience: int) -> Iterator[None]:
    """``store`` is a connection of its own, and ``patience`` is in seconds."""
    store.add(str(rank), 1)
    stop = threading.Event()
    thread = threading.Thread(target=_watch, args=(store, rank, size, patience, stop), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(2)
    with suppress(RuntimeError):
        store.add(str(rank), DONE)
