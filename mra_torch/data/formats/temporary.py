"""Arrays that cannot be read in parts where they are, kept in the temporary folder meanwhile."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mra_torch.core.errors import OutputError
from mra_torch.data.formats.stored import Stored

MEMORY_BYTES = 1 << 24  # Blocks of no more than this in all stay in memory.


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot write to the temporary folder {tempfile.tempdir or ''}: {error.strerror}. "
            "Make room there, or set TMPDIR to another folder."
        ) from None


def spilled(pieces: Iterable[Any], opened: Callable[[Path], Stored]) -> Stored:
    """``opened`` on a file of these bytes, which lasts as long as its result is read from."""
    with _writing():
        handle, name = tempfile.mkstemp(prefix="mra-")
    path = Path(name)
    try:
        with os.fdopen(handle, "wb", 0) as file:
            for piece in pieces:
                view = memoryview(piece).cast("B")
                with _writing():
                    while view:
                        view = view[file.write(view) :]
        stored = opened(path)
    except BaseException:
        path.unlink()
        raise
    weakref.finalize(stored.read, path.unlink, missing_ok=True)
    return stored


def stacked(blocks: Iterator[np.ndarray]) -> Stored:
    """Blocks of float64 rows as one matrix."""
    first: list[np.ndarray] = []
    for block in blocks:
        first.append(block)
        if sum(x.nbytes for x in first) > MEMORY_BYTES:
            break
    else:
        return Stored.of(np.concatenate(first))
    width = block.shape[1]

    def opened(path: Path) -> Stored:
        shape = (path.stat().st_size // (8 * width), width)
        return Stored(shape, lambda where: np.memmap(path, float, "r", 0, shape)[where])

    return spilled((np.ascontiguousarray(x) for x in chain(first, blocks) if len(x)), opened)
