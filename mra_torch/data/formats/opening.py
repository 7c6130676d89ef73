"""Opening one array in a file of any format, with one message for whatever goes wrong."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from mra_torch.core.errors import InputError, MRAError
from mra_torch.data.formats import binary
from mra_torch.data.formats.compression import OPENERS, unpacked
from mra_torch.data.formats.stored import Stored

READERS: dict[str, Callable[[Path], dict[str, Stored]]] = {
    ".npy": binary.npy,
    ".npz": binary.npz,
    ".mat": binary.matlab,
    **dict.fromkeys((".pt", ".pth"), binary.pytorch),
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".he5"), binary.hdf5),
    **dict.fromkeys((".mrc", ".mrcs"), binary.mrc),
}
TEXT = (".csv", ".tsv", ".txt", ".dat")
PARTICLE_TABLES = (".star", ".cs")
EXTENSIONS = f"{', '.join([*READERS, *TEXT])} (text also with {', '.join(OPENERS)})"


def is_readable(path: Path) -> bool:
    return path.suffix.lower() in READERS or unpacked(path).suffix.lower() in TEXT


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a format's library raises into one message that names the file."""
    try:
        yield
    except MRAError, MemoryError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        cause = cause.splitlines()[0].rstrip(".")
        if not (
            cause.startswith(("it ", "line ", "the "))
            or isinstance(error, FileNotFoundError | PermissionError)
        ):
            cause = f"it is truncated, damaged or not a {path.suffix} file ({cause[:200]})"
        raise InputError(f"Cannot read {path}: {cause}.") from None


def check_file(path: Path) -> None:
    with reading(path), path.open("rb") as file:
        start = file.read(40)
        if not start:
            raise ValueError("it is empty")
        if start.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer, not the data. Run `git lfs pull`")


def open_array(
    path: Path, key: str | None = None, decimal: str | None = None, vectors: bool = False
) -> Stored:
    """The array named ``key``, or the only matrix (or, with ``vectors``, vector) in the file."""
    check_file(path)
    if not (is_readable(path) or path.suffix.lower() == ".zip"):
        tables = ", ".join(PARTICLE_TABLES)
        raise InputError(f"Cannot read {path}: its extension is none of {EXTENSIONS}, {tables}.")
    with reading(path):
        if reader := READERS.get(path.suffix.lower()):
            arrays = reader(path)
        else:
            from mra_torch.data.formats.text import table  # pandas is slow to import

            arrays = table(path, decimal)
    name = _chosen(path, arrays, key, vectors)
    stored = arrays.pop(name)
    for other, array in arrays.items() if key is None else ():
        if math.prod(array.shape) > 1:
            stored.omitted.add("Other arrays", repr(other))

    def read(where: tuple[slice, ...]) -> Any:
        with reading(path):
            return stored.read(where)

    return replace(stored, read=read)


def _chosen(path: Path, arrays: dict[str, Stored], key: str | None, vectors: bool) -> str:
    listed = ", ".join(
        f"{name!r} {x.shape}" if name else f"an array of shape {x.shape}"
        for name, x in list(arrays.items())[:30]
    )
    if key is not None and "" not in arrays:
        if (name := str(key).lstrip("/")) not in arrays:
            raise InputError(
                f"{path} has no array named {key!r}. It holds {listed or 'no arrays of numbers'}."
            )
        arrays = {name: arrays[name]}
    for least in (2, 1) if vectors or key is not None or "" in arrays else (2,):
        wide = {k: x for k, x in arrays.items() if sum(size != 1 for size in x.shape) >= least}
        matrices = {k: x for k, x in wide.items() if vectors or len(x.shape) > 1}
        if len(matrices) > 1:
            names = ", ".join(f"{name!r} {x.shape}" for name, x in list(matrices.items())[:30])
            raise InputError(f"{path} holds several matrices: {names}. Choose one with data.key.")
        if matrices and 0 in (shape := next(iter(matrices.values())).shape):
            raise InputError(f"Cannot read {path}: it is empty, with shape {shape}.")
        if matrices:
            return matrices.popitem()[0]
    raise InputError(
        f"Expected a matrix of observations in {path}, but it holds {listed or 'no arrays of numbers'}."
    )
