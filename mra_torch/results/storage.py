"""The saved form of a result: one ``.npz`` file without pickle.

It maps flat names to values. Tensors are arrays of the file, and the rest is in the JSON text
``header``. The names are those of the schemas here, in each basis and in each part of the model,
so the code's own may change. A part that a file does not name is the textbook's.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mra_torch.assumptions.registry import ASSUMPTIONS
from mra_torch.basis.disc import DiscBasis
from mra_torch.basis.pixels import PixelBasis
from mra_torch.basis.samples import SampleBasis
from mra_torch.core.errors import InputError
from mra_torch.core.files import atomic
from mra_torch.model import TEXTBOOK, Model, Noise, Shifts
from mra_torch.results import format_1

FORMAT_VERSION = 2
# A result's own fields are public, and are saved under their names.
RESULT = (  # noqa: SIM905
    "signals weights sigma stderr converged verdict predicted_error rows_needed undetermined snr "
    "spare decisions set_aside criteria notes count log_likelihood method stage finished misfit "
    "residual_variance resolution counts"
).split()
# What older files lack.
ABSENT = {"basis/gaps": False} | dict.fromkeys(
    ("misfit", "residual_variance", "resolution", "counts")
)
# Each saved name, and the field that holds it.
MODEL = {"coefficients": "signals", "weights": "weights", "empty_classes": "empty_classes"}
BASES = {basis.kind: basis for basis in (SampleBasis, DiscBasis, PixelBasis)}
_PARTS: list[Any] = [
    Shifts,
    Noise,
    *map(type, TEXTBOOK.values()),
    *(x for a in ASSUMPTIONS for x in a.parts),
]
PARTS = {(part.role, part.kind): part for part in _PARTS}


def _saved(owner: Any, schema: dict[str, str], prefix: str) -> dict[str, Any]:
    return {prefix + name: getattr(owner, field) for name, field in schema.items()}


def _fields(saved: dict[str, Any], schema: dict[str, str], prefix: str) -> dict[str, Any]:
    values = {field: (ABSENT | saved)[prefix + name] for name, field in schema.items()}
    return {field: tuple(x) if isinstance(x, list) else x for field, x in values.items()}


def write(result: Any, path: Path) -> None:
    saved = {name: getattr(result, name) for name in RESULT} | _saved(result.model, MODEL, "model/")
    owners = {f"parts/{role}": part for role, part in result.model.parts.items()}
    for name, owner in (owners | {"basis": result.basis}).items():
        saved |= {name: owner.kind} | _saved(owner, owner.schema, f"{name}/")
    arrays: Any = {name: x.numpy(force=True) for name, x in saved.items() if isinstance(x, Tensor)}
    text = json.dumps({name: value for name, value in saved.items() if name not in arrays})
    with atomic(path) as partial, partial.open("wb") as file:
        np.savez(
            file, format_version=FORMAT_VERSION, finished=result.finished, header=text, **arrays
        )


def read(path: Path) -> dict[str, Any]:
    """The fields of the result in ``path``."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            if (version := int(arrays["format_version"])) > FORMAT_VERSION:
                raise _too_new(path, f"format version {version}")
            header = json.loads(str(arrays["header"]))
            names = set(arrays) - {"format_version", "finished", "header"}
            tensors = {name: torch.from_numpy(arrays[name]) for name in names}
        saved = format_1.migrated(header, tensors) if version == 1 else header | tensors
        return _restored(saved, path)
    except InputError, MemoryError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise InputError(f"{path} is damaged, or is not a saved result: {error}") from None


def _too_new(path: Path, what: str) -> InputError:
    return InputError(f"{path} has {what}, which this mra-torch does not know. Upgrade mra-torch.")


def _restored(saved: dict[str, Any], path: Path) -> dict[str, Any]:
    model = _fields(saved, MODEL, "model/")
    for name in saved:
        if name.startswith("parts/") and "/" not in (role := name.removeprefix("parts/")):
            if (part := PARTS.get((role, saved[name]))) is None:
                raise _too_new(path, f"a model with {role}={saved[name]}")
            model[role] = part(**_fields(saved, part.schema, f"{name}/"))
    basis = BASES[saved["basis"]]
    return _fields(saved, {name: name for name in RESULT}, "") | {
        "criteria": {int(count): value for count, value in saved["criteria"].items()},
        "model": Model(**model),
        "basis": basis(**_fields(saved, basis.schema, "basis/")),
    }
