"""The migration from format 1, which held each dataclass's fields under their names of the time."""

import math
from typing import Any

from torch import Tensor

BASIS_NAMES = {"is_complex": "complex", "d": "length", "spread": "offset_spread"}


def _unpacked(value: Any, tensors: dict[str, Tensor]) -> Any:
    match value:
        case {"array": name}:
            return tensors[name]
        case {"fields": fields}:
            return {name: _unpacked(field, tensors) for name, field in fields.items()}
        case {"items": items}:
            return dict(items)
    return value


def migrated(header: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """The same result under the names of format 2."""
    old = _unpacked(header, tensors)
    model, basis = old.pop("model"), old.pop("basis")
    noise = "coloured" if model["coloured"] else "given" if model["known_noise"] else "white"
    return {
        **old,
        "basis": "pixels" if "functions" in basis else "samples",
        **{f"basis/{BASIS_NAMES.get(name, name)}": value for name, value in basis.items()},
        "model/coefficients": model["signals"],
        "model/weights": model["weights"],
        "model/empty_classes": int(model["blank"]),
        "parts/group": "whole" if model["points"] is None else "fractional",
        "parts/group/length": model["d"],
        "parts/group/grid_points": model["points"],
        "parts/noise": noise,
        "parts/noise/variance": model["noise"],
        "parts/noise/degrees_of_freedom": model["degrees"],
        "parts/shift_distribution": "uniform" if model["shift_prior"] is None else "learned",
        "parts/shift_distribution/probabilities": model["shift_prior"],
        "parts/row_noise": "equal" if model["tail"] == math.inf else "varying",
        "parts/row_noise/degrees_of_freedom": model["tail"],
    }
