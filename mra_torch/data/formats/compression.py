"""Files that are compressed, as streams of bytes."""

import bz2
import gzip
import lzma
import zipfile
from pathlib import Path
from typing import Any


def _only_member(path: Path, mode: str) -> Any:
    with zipfile.ZipFile(path) as archive:  # The member keeps the file open.
        names = [x for x in archive.namelist() if x[-1] != "/" and Path(x).name[0] != "."]
        if len(names) != 1:
            raise ValueError(f"it holds {len(names)} files. Unpack it, and give the folder")
        return archive.open(names[0])


OPENERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
}


def decompressed(path: Path) -> Any:
    return OPENERS.get(path.suffix.lower(), open)(path, "rb")


def unpacked(path: Path) -> Path:
    """The name without that of its compression."""
    return path.with_suffix("") if path.suffix.lower() in OPENERS else path
