"""Writing each observation's class and shift, for data of any size."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mra_torch.core.devices import CPU
from mra_torch.core.files import atomic
from mra_torch.core.tensors import moved
from mra_torch.data.source import Source
from mra_torch.results.assignment import Assignment
from mra_torch.results.result import Result


def as_text(value: str) -> str:
    """A CSV cell that a spreadsheet will not take for a formula."""
    guard = "'" * (value.lstrip()[:1] in "=+-@" or value[:1] in "\t\r")
    return '"' + guard + value.replace('"', '""') + '"'


def _cells(names: list[str]) -> np.ndarray:
    encoded = {name: as_text(name).encode(errors="replace") for name in set(names)}
    return np.array([encoded[name] for name in names])


def _characters(decimals: int, values: np.ndarray) -> np.ndarray:
    """``(width, n)`` bytes, with zeros for padding. Python's formatting would take longer than the fit."""
    if values.dtype.kind == "S":
        return values.view(np.uint8).reshape(len(values), -1).T
    rest = np.rint(np.abs(values.astype(float)) * 10**decimals).astype(np.int64)
    sign, digits = ord("-") * (values < 0), list[np.ndarray]()
    while len(digits) <= decimals or rest.any():
        shown, higher = (rest > 0) | (len(digits) <= decimals), rest // 10
        digits.append((rest - 10 * higher + ord("0")) * shown)
        rest = higher
    digits[decimals:decimals] = [np.full(len(values), ord("."))] * bool(decimals)
    return np.array([sign, *digits[::-1]], np.uint8)


def _lines(columns: Iterable[tuple[int, np.ndarray]]) -> bytes:
    cells = [_characters(*column) for column in columns]
    comma = np.full_like(cells[0][:1], ord(","))
    table = np.concatenate([x for cell in cells for x in (cell, comma)])
    table[-1] = ord("\n")
    return table.T.tobytes().replace(b"\0", b"")


def _columns(
    found: Assignment, start: int, origins: list[str] | None, decisions: dict[str, str]
) -> dict[str, tuple[int, Any]]:
    """By heading: the decimals and the values."""
    rows = np.arange(start, start + len(found.labels))
    columns: dict[str, tuple[int, Any]] = {
        "row": (0, rows),
        "label": (0, found.labels.numpy()),
    }
    shifts = (4 if found.shifts.is_floating_point() else 0, found.shifts.numpy())
    if found.offsets is None:
        columns["shift"] = shifts
    else:
        y, x = found.offsets.T.numpy()
        columns |= {"angle": shifts, "offset_y": (2, y), "offset_x": (2, x)}
    columns["probability"] = (4, (found.probabilities.amax(1) * (found.labels >= 0)).numpy())
    if origins is not None:
        columns["source"] = (0, _cells(origins))
    if decisions.get("gain", "equal") != "equal":
        columns["gain"] = (4, found.gains.numpy())
    if decisions.get("mirror") == "together":
        columns["mirrored"] = (0, found.mirrored.numpy())
    return columns


def write_assignments(
    folder: Path,
    result: Result,
    source: Source,
    device: torch.device,
    most: int,
    on_read: Callable[[float], None],
) -> list[int]:
    """Label the first ``most`` observations. Returns how many are set aside, then each class's."""
    counts, done, kept = torch.zeros(result.num_classes + 1, dtype=torch.int64, device=CPU), 0, []
    classified = getattr(source, "classified", None)
    with (
        atomic(folder / "assignments.csv") as path,
        path.open("wb") as file,
    ):
        for found in result.assignments(source, device):
            found = moved(found, CPU)
            origins = source.origins(done, done + len(found.labels))
            columns = _columns(found, done, origins, result.decisions)
            file.write(b"" if done else ",".join(columns).encode() + b"\n")
            file.write(_lines(columns.values()))
            counts += torch.bincount(found.labels + 1, minlength=len(counts))
            kept += [found] if classified else []
            done += len(found.labels)
            on_read(min(1.0, done / most))
            if done >= most:
                break
    if classified:
        from mra_torch.data.formats.star import write_blocks  # which reading the table has loaded

        found = Assignment.joined(kept)
        used, aside = classified(found.labels, found.shifts, found.probabilities, found.offsets)
        write_blocks(used, folder / "assignments.star")
        if counts[0]:
            write_blocks(aside, folder / "set_aside.star")
    return counts.tolist()
