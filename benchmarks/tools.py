"""Timing and printing."""

import signal
import time
from contextlib import contextmanager

import torch


def timed(work, repeats=1):
    """The least seconds that ``work()`` takes, and its result."""
    best = float("inf")
    for _ in range(repeats):
        wait()
        start = time.perf_counter()
        result = work()
        wait()
        best = min(best, time.perf_counter() - start)
    return best, result


def wait():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@contextmanager
def time_limit(seconds):
    def stop(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, stop)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def markdown(rows):
    """Print dictionaries with the same keys as a table, each as it comes."""
    for number, row in enumerate(rows):
        if number == 0:
            print("| " + " | ".join(row) + " |\n" + "|---" * len(row) + "|")
        cells = (
            f"{x:.3g}"
            if isinstance(x, float) and x < 1000
            else f"{x:,.0f}"
            if isinstance(x, float | int)
            else x
            for x in row.values()
        )
        print("| " + " | ".join(cells) + " |", flush=True)
