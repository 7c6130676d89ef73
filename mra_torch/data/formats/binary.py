"""NumPy, PyTorch, HDF5, MATLAB and MRC files. Each reader gives the file's arrays by name.

Memory maps are opened for each read, so that a long pass keeps no pages and a folder no handles.
"""

import math
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from mra_torch.data.formats.stored import Stored
from mra_torch.data.formats.temporary import spilled

NUMERIC = "biufc"
# A larger member of an .npz archive is unpacked to a temporary file, not into memory.
ARCHIVE_MEMORY_BYTES = 1 << 26
# With it, bytes are unsigned unless the lowest bit of the next word is set.
IMOD_STAMP = 1146047817


class Header(NamedTuple):
    """Of an .npy stream."""

    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype[Any]
    offset: int

    @classmethod
    def of(cls, file: Any) -> Header:
        version = np.lib.format.read_magic(file)
        first, later = np.lib.format.read_array_header_1_0, np.lib.format.read_array_header_2_0
        return cls(*(first if version == (1, 0) else later)(file), file.tell())

    @property
    def size(self) -> int:
        """The stream's least, in bytes."""
        return self.offset + math.prod(self.shape) * self.dtype.itemsize


def npy(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        shape, by_column, dtype, offset = header = Header.of(file)
    if dtype.kind not in NUMERIC:
        pickled = "pickled Python objects, which are never loaded"
        what = pickled if dtype.hasobject else f"values of type {dtype}"
        raise ValueError(f"it holds {what}. Save a rectangular array of numbers")
    if path.stat().st_size < (size := header.size):
        raise ValueError(
            f"it is truncated: shape {shape} needs {size:,} bytes, and it has {path.stat().st_size:,}"
        )

    def read(where: tuple[slice, ...]) -> Any:
        """Mapped afresh, since a map that stayed would fill the memory."""
        return np.memmap(path, dtype, "r", offset, shape, "F" if by_column else "C")[where]

    return {"": Stored(shape, read)}


def _member(path: Path, name: str, shape: tuple[int, ...]) -> Stored:
    @cache
    def unpacked() -> Stored:
        with zipfile.ZipFile(path) as archive, archive.open(name) as member:
            if archive.getinfo(name).file_size <= ARCHIVE_MEMORY_BYTES:
                return Stored.of(np.lib.format.read_array(member, allow_pickle=False))
            return spilled(iter(partial(member.read, 1 << 22), b""), lambda copy: npy(copy)[""])

    return Stored(shape, lambda where: unpacked().read(where))


def npz(path: Path) -> dict[str, Stored]:
    found = {}
    with zipfile.ZipFile(path) as archive:
        if {"format.npy", "shape.npy", "data.npy"} <= set(archive.namelist()):
            from scipy.sparse import load_npz

            return {"": _sparse(load_npz(path))}
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as member:
                    shape, _, dtype, _ = Header.of(member)
                if dtype.kind in NUMERIC:
                    found[name.removesuffix(".npy")] = _member(path, name, shape)
    return found


def _sparse(matrix: Any) -> Stored:
    rows = cache(matrix.tocsr)
    return Stored(matrix.shape, lambda where: rows()[where].toarray())


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Stored]]:
    """The numeric arrays inside dictionaries, lists, and MATLAB's structs and cells."""
    if isinstance(value, np.ndarray) and value.dtype.names:
        value = {x: value[x].item() if value.size == 1 else value[x] for x in value.dtype.names}
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = list(value.ravel("F"))
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{name}/{key}".lstrip("/"))
    elif isinstance(value, torch.Tensor):
        value = value.detach().to_dense()
        dtype = torch.promote_types(value.dtype, torch.float32)
        yield name, Stored(tuple(value.shape), lambda where: value[where].to(dtype))
    elif isinstance(value, np.ndarray) and value.dtype.kind in NUMERIC:
        yield name, Stored.of(value)
    elif hasattr(value, "tocsr"):
        yield name, _sparse(value)


def pytorch(path: Path) -> dict[str, Stored]:
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ValueError(
            "it holds more than tensors, and such files are never loaded. Save tensors only"
        ) from None
    return dict(_leaves(content))


@contextmanager
def _hdf5_file(path: Path) -> Iterator[Any]:
    """A file that is being written can look damaged. Its lock tells the two apart."""
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except Exception:
        try:
            h5py.File(path, "r", locking=True).close()
        except OSError as locked:
            error = locked
        if isinstance(error, BlockingIOError) or re.search("already open|locking flag", str(error)):
            raise ValueError(
                "it is open in another program. Close it there, and try again"
            ) from None
        raise


def hdf5(path: Path) -> dict[str, Stored]:
    import h5py

    def read(name: str, where: tuple[slice, ...]) -> Any:
        with _hdf5_file(path) as file:
            values = file[name][where]
        return values["real"] + 1j * values["imag"] if values.dtype.names else values

    found = {}

    def visit(name: str, item: Any) -> None:
        if "MATLAB_sparse" in item.attrs and "data" in item:
            from scipy.sparse import csc_array

            shape = int(item.attrs["MATLAB_sparse"]), len(item["jc"]) - 1
            found[name] = _sparse(csc_array(tuple(item[x][:] for x in ("data", "ir", "jc")), shape))
        if "MATLAB_sparse" in item.parent.attrs:
            return
        if not isinstance(item, h5py.Dataset) or name.startswith("#") or item.shape is None:
            return
        kind = item.attrs.get("MATLAB_class")
        numeric = item.dtype.kind in NUMERIC or item.dtype.names == ("real", "imag")
        if numeric and kind not in (b"char", "char"):
            stored = Stored(item.shape, partial(read, name))
            # MATLAB writes its arrays with the axes reversed.
            from_matlab = kind is not None or path.suffix.lower() == ".mat"
            found[name] = stored.transposed() if from_matlab else stored

    with _hdf5_file(path) as file:
        file.visititems(visit)
    return found


def matlab(path: Path) -> dict[str, Stored]:
    import h5py
    from scipy.io import loadmat

    if h5py.is_hdf5(path):
        return hdf5(path)
    variables = loadmat(path, spmatrix=False)
    return dict(_leaves({k: v for k, v in variables.items() if not k.startswith("__")}))


def mrc(path: Path) -> dict[str, Stored]:
    import mrcfile

    # Published stacks often break the standard in ways that do not touch the pixels.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with mrcfile.open(path, permissive=True, header_only=True) as file:
            header = file.header
    shape, offset = (int(header.nz), int(header.ny), int(header.nx)), 1024 + int(header.nsymbt)
    dtype = mrcfile.utils.data_dtype_from_header(header)
    stamp, flags = np.frombuffer(header.tobytes(), header.nx.dtype, 2, 152)
    if dtype == np.int8 and stamp == IMOD_STAMP and not flags & 1:
        dtype = np.dtype(np.uint8)
    size = offset + math.prod(shape) * dtype.itemsize
    if min(*shape, offset) < 0 or path.stat().st_size < size:
        raise ValueError(f"it is truncated, or no MRC file: its header gives the shape {shape}")
    pixel = float(header.cella.x) / int(header.mx) if header.mx else 0.0
    known = math.isfinite(pixel) and pixel > 0
    stored = Stored(shape, lambda where: np.memmap(path, dtype, "r", offset, shape)[where])
    return {"": replace(stored, pixel_size=pixel) if known else stored}
