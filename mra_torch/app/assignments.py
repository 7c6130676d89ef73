"""Writing each observation's class and shift, for data of any size."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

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


def _columns(
    found: Assignment, start: int, origins: list[str] | None, decisions: dict[str, str]
) -> dict[str, tuple[str, Any]]:
    """By heading: the format and the values."""
    rows = range(start, start + len(found.labels))
    columns: dict[str, tuple[str, Any]] = {
        "row": ("%d", rows),
        "label": ("%d", found.labels.tolist()),
    }
    shifts = ("%.4f" if found.shifts.is_floating_point() else "%d", found.shifts.tolist())
    if found.offsets is None:
        columns["shift"] = shifts
    else:
        y, x = found.offsets.T.tolist()
        columns |= {"angle": shifts, "offset_y": ("%.2f", y), "offset_x": ("%.2f", x)}
    columns["probability"] = ("%.4f", (found.probabilities.amax(1) * (found.labels >= 0)).tolist())
    if origins is not None:
        columns["source"] = ("%s", map(as_text, origins))
    if decisions.get("gain", "equal") != "equal":
        columns["gain"] = ("%.4f", found.gains.tolist())
    if decisions.get("mirror") == "together":
        columns["mirrored"] = ("%d", found.mirrored.tolist())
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
        path.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        for found in result.assignments(source, device):
            found = moved(found, CPU)
            origins = source.origins(done, done + len(found.labels))
            columns = _columns(found, done, origins, result.decisions)
            formats, values = zip(*columns.values(), strict=True)
            file.write("" if done else ",".join(columns) + "\n")
            file.write("".join(map((",".join(formats) + "\n").__mod__, zip(*values, strict=True))))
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
