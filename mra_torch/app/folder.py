"""The run folder. Every file is written atomically."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mra_torch import __version__
from mra_torch.app import gallery
from mra_torch.app.problem import Comparison
from mra_torch.core.files import atomic
from mra_torch.results.result import Result

SUMMARY, EVENTS_SUFFIX = "summary.json", ".mra"


def _plain(value: Any) -> Any:
    """For strict JSON, which has neither tensors nor NaN."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_summary(folder: Path, content: dict[str, Any]) -> None:
    with atomic(folder / SUMMARY) as path:
        text = json.dumps(_plain({"version": __version__} | content), indent=2)
        path.write_text(text + "\n", "utf-8")


def write_figure(path: Path, figure: Figure) -> None:
    with atomic(path) as partial:
        figure.savefig(partial)


def describe(result: Result, comparison: Comparison | None) -> dict[str, Any]:
    """The content of ``summary.json``."""
    names = (
        "finished method stage verdict converged num_classes weights sigma predicted_error "
        "rows_needed undetermined spare count set_aside decisions criteria notes snr misfit"
    )
    content = {name: getattr(result, name) for name in names.split()}
    if result.decisions.get("shift_distribution") == "learned":
        content["shift_distribution"] = result.shift_distribution
    if result.resolution is not None:
        content |= {"counts": result.counts, "resolution": result.resolution}
        content |= {
            "resolution_unit": gallery.unit(result),
            "pixel_size": gallery.pixel_size(result),
        }
    if comparison is not None:
        content |= {"relative_error": comparison.error, "rho": comparison.distances}
    return content


def write_result(folder: Path, result: Result) -> None:
    result.save(folder / "result.npz")
    for name in ("signals", "weights"):
        with atomic(folder / f"{name}.npy") as path:
            np.save(path, getattr(result, name).cpu().numpy())
