"""`read`: a file, a folder or a glob as one `Source`."""

import glob
import re
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mra_torch.core.errors import InputError
from mra_torch.core.limits import check_range
from mra_torch.core.tensors import as_tensor
from mra_torch.data.columns import columns_to_skip
from mra_torch.data.formats.compression import unpacked
from mra_torch.data.formats.opening import (
    EXTENSIONS,
    PARTICLE_TABLES,
    is_readable,
    open_array,
    reading,
)
from mra_torch.data.formats.stored import Omitted, Stored
from mra_torch.data.source import Source, share

MARKS = {None: None, "point": ".", "comma": ","}


class FilePart:
    """The observations of one file: its rows, or its columns, less the ``skipped`` columns."""

    def __init__(self, path: Path, stored: Stored, skipped: Sequence[int], by_column: bool) -> None:
        self.path, self.by_column = path, by_column
        self.skipped = np.array(skipped, dtype=np.int64)
        self.stored = stored.transposed() if by_column else stored
        shape = list(self.stored.shape)
        shape[0 if by_column else 1] -= len(skipped)
        self.shape = tuple(shape)

    def rows(self, start: int, stop: int) -> Tensor:
        if not len(self.skipped):
            values = self.stored.read((slice(start, stop),))
        elif not self.by_column:
            values = np.asarray(self.stored.read((slice(start, stop),)))
            values = np.delete(values, self.skipped, 1)
        else:
            wanted = np.arange(start, stop)
            gaps = self.skipped - np.arange(len(self.skipped))
            wanted += np.searchsorted(gaps, wanted, "right")
            values = self.stored.read((slice(wanted[0], wanted[-1] + 1),))[wanted - wanted[0]]
        return as_tensor(values, str(self.path))


class FileSource(Source):
    """Files of observations, end to end."""

    def __init__(self, name: str, parts: list[FilePart], notes: Sequence[str]) -> None:
        self.name, self.parts, self.notes = name, parts, tuple(notes)
        for part in parts:
            if part.shape[1:] != parts[0].shape[1:] or 0 in part.shape:
                raise InputError(
                    f"{part.path} holds observations of shape {part.shape[1:]}"
                    + (
                        f", but {parts[0].path} holds {parts[0].shape[1:]}."
                        if 0 not in part.shape
                        else ", which is empty."
                    )
                )
        self.starts = np.cumsum([0] + [part.shape[0] for part in parts])
        self.shape = (int(self.starts[-1]), *parts[0].shape[1:])
        self.dtype = reduce(torch.promote_types, [part.rows(0, 1).dtype for part in parts])
        self.pixel_size = parts[0].stored.pixel_size

    def chunks(self, size: int, part: int = 0, parts: int = 1) -> Iterator[Tensor]:
        rows = share(len(self), part, parts)
        for start in rows[::size]:
            stop, pieces = min(start + size, rows.stop), []
            for i in range(
                np.searchsorted(self.starts, start, "right") - 1, np.searchsorted(self.starts, stop)
            ):
                first, last = self.starts[i : i + 2].tolist()
                low, high = max(start, first) - first, min(stop, last) - first
                pieces.append(self.parts[i].rows(low, high))
            yield (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).to(self.dtype)

    def origins(self, start: int, stop: int) -> list[str] | None:
        owners = np.searchsorted(self.starts, np.arange(start, stop), "right") - 1
        return [self.parts[i].path.name for i in owners] if len(self.parts) > 1 else None


def find_files(path: Path, omitted: Omitted) -> list[Path]:
    """The file itself, or the readable files of a folder or a glob, with part2 before part10."""
    if path.is_file():
        return [path]
    if not path.is_dir() and not glob.has_magic(str(path)):
        raise InputError(f"Cannot read {path}: there is no such file or folder.")
    with reading(path):
        found = path.iterdir() if path.is_dir() else glob.glob(str(path), recursive=True)  # noqa: PTH207
        listed = [Path(x) for x in found]
    listed.sort(
        key=lambda x: [int(s) if i % 2 else s for i, s in enumerate(re.split(r"(\d+)", str(x)))]
    )
    files, present = [], set(listed)
    for file in listed:
        if file.is_dir():
            omitted.add("Folders", file.name)
        elif not is_readable(file) or file.name.startswith("."):
            omitted.add("Hidden files and files of other formats", file.name)
        elif file != unpacked(file) in present:
            omitted.add("Compressed copies of files that were read", file.name)
        else:
            files.append(file)
    if not files:
        raise InputError(f"Cannot read {path}: there is no file there that ends in {EXTENSIONS}.")
    return files


def _check_headers(arrays: dict[Path, Stored]) -> None:
    seen: dict[frozenset[str], Path] = {}
    for file, stored in arrays.items():
        if arrays[first := seen.setdefault(frozenset(stored.header), file)].header != stored.header:
            raise InputError(f"{first} and {file} have the same columns in different orders.")


def read(
    path: str | Path,
    key: str | None = None,
    layout: str | None = None,
    exclude: Sequence[int | str] | None = None,
    pixel_size: float | None = None,
    decimal: str | None = None,
) -> Source:
    """Open a file, a folder or a glob of files as one data set. Its ``notes`` name what is not used.

    Parameters
    ----------
    key
        Which array to use, if a file holds several matrices.
    layout
        Whether observations are the ``"rows"`` or the ``"columns"``. A matrix that is wider than it
        is tall needs it.
    exclude
        Columns to leave out, by heading or by number from 0. Those that are plainly an index, a
        time or a label are always left out.
    pixel_size
        Of images, in Å, in place of the file's.
    decimal
        ``"point"`` or ``"comma"``, for text in which ``5,800`` could be either of two numbers.
    """
    path = Path(path).expanduser()
    if layout not in (None, "rows", "columns"):
        raise InputError(f"data.layout must be rows or columns, got {layout!r}.")
    if decimal not in MARKS:
        raise InputError(f"data.decimal must be point or comma, got {decimal!r}.")
    pixel_size = None if pixel_size is None else check_range("pixel_size", pixel_size, 1e-6)
    if path.suffix.lower() in PARTICLE_TABLES:
        from mra_torch.data.particles import Particles  # needs an optional package

        return Particles(path, pixel_size)
    exclude = [exclude] if isinstance(exclude, int | str) else exclude
    omitted = Omitted()
    arrays = {file: open_array(file, key, MARKS[decimal]) for file in find_files(path, omitted)}
    _check_headers(arrays)
    parts, notes = [], dict[str, None]()
    for file, stored in arrays.items():
        skipped = columns_to_skip(stored, str(file), exclude) if len(stored.shape) == 2 else {}
        notes |= dict.fromkeys(f"Column {i} is left out: {why}." for i, why in skipped.items())
        omitted.include(stored.omitted, f" of {file.name}" * (len(arrays) > 1))
        parts.append(FilePart(file, stored, list(skipped), layout == "columns"))
    shapes = [part.shape for part in parts]
    is_stack = len(shapes[0]) == 3 and (shapes[0][1] == shapes[0][2] or shapes[0][1] > 16)
    if layout is None and not is_stack and all(1 < x[0] == shapes[0][0] < x[-1] for x in shapes):
        raise InputError(
            f"{parts[0].path} holds {shapes[0][0]} rows of {shapes[0][-1]} samples. If each column is an "
            "observation, add data.layout=columns; otherwise add data.layout=rows."
        )
    source = FileSource(str(path), parts, [*omitted.notes(), *notes])
    source.pixel_size = pixel_size or source.pixel_size
    return source


def read_signals(
    path: str | Path,
    shape: tuple[int, ...],
    key: str | None,
    layout: str | None,
    decimal: str | None,
) -> Tensor:
    """Known signals ``(K, *shape)`` from a file that holds them as rows, as columns or singly."""
    path = Path(path).expanduser()
    stored = open_array(path, key, MARKS[decimal], vectors=True)
    has_header = len(stored.shape) == 2 and stored.header
    skipped = columns_to_skip(stored, str(path), ()) if has_header else {}
    values: Any = np.asarray(stored.read((slice(None),)))
    values = np.delete(values, list(skipped), 1) if skipped else values
    for candidate in (values.T, values) if layout == "columns" else (values, values.T):
        if candidate.shape in (shape, (len(candidate), *shape)) and np.isfinite(candidate).all():
            return as_tensor(candidate, str(path)).reshape(-1, *shape)
    raise InputError(
        f"Expected {path} to hold finite signals of shape {shape}, got shape {values.shape}."
    )
