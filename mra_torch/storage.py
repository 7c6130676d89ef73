"""The saved form of a `Result`: an ``.npz`` file of arrays, and one JSON header for the rest.

Arrays are named by their path in the result, such as ``signals`` and ``model.noise``.
"""

import json
import zipfile
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mra_torch.basis.pixels import PixelBasis
from mra_torch.basis.samples import SampleBasis
from mra_torch.errors import InputError
from mra_torch.estimation.model import Model
from mra_torch.files import atomic
from mra_torch.result import Result

FORMAT_VERSION = 1
KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Result, Model, SampleBasis, PixelBasis)}


def _flatten(value: Any, name: str, arrays: dict[str, Any]) -> Any:
    if isinstance(value, Tensor):
        arrays[name] = value.detach().cpu().resolve_conj().numpy()
        return {"array": name}
    if is_dataclass(value):
        parts = {
            f.name: _flatten(getattr(value, f.name), f"{name}.{f.name}".lstrip("."), arrays)
            for f in fields(value)
        }
        return {"kind": type(value).__name__, "fields": parts}
    return {"items": list(value.items())} if isinstance(value, dict) else value


def _rebuild(value: Any, arrays: Any) -> Any:
    match value:
        case {"array": name}:
            return torch.from_numpy(arrays[name])
        case {"kind": kind, "fields": parts}:
            return KINDS[kind](**{name: _rebuild(part, arrays) for name, part in parts.items()})
        case {"items": items}:
            return dict(items)
    return tuple(value) if isinstance(value, list) else value


def save(result: Result, path: Path) -> None:
    arrays: dict[str, Any] = {"format_version": FORMAT_VERSION, "finished": result.finished}
    arrays["header"] = json.dumps(_flatten(result, "", arrays))
    with atomic(path) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)


def load(path: str | Path) -> Result:
    """Open what `Result.save` wrote, or the ``result.npz`` of a run folder. Tensors are on the CPU."""
    path = Path(path).expanduser()
    path = path / "result.npz" if path.is_dir() else path
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            version = int(arrays["format_version"])
            if version <= FORMAT_VERSION:
                return _rebuild(json.loads(str(arrays["header"])), arrays)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged, or is not a saved result: {error}") from None
    raise InputError(
        f"{path} has format version {version}, and this mra-torch reads up to {FORMAT_VERSION}. "
        "Upgrade mra-torch."
    )
