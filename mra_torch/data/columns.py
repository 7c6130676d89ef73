"""Finding the columns of a matrix that are not part of the signal: indices, times and labels."""

import re
from collections.abc import Sequence

import numpy as np

from mra_torch.core.errors import InputError
from mra_torch.core.tensors import as_tensor
from mra_torch.data.formats.stored import Stored

# A corner of the matrix is enough to judge by. Under ten rows, a column may only rise by chance.
LOOKED_AT_ROWS, LOOKED_AT_COLUMNS, FEWEST_ROWS = 2000, 64, 10
# Such columns stand at the edges of a table; each edge is peeled until a real sample is met.
EDGE = 8
NAMES = re.compile(
    r"(|unnamed: \d+|index|idx|row|(\w+[_ ])?(id|label|class)|target|category|group|subject|trial|"
    r"mean|average|total|sum|sd|std|sem|shift|t|time|timestamp|date|"
    r"(t|time)[_ ]?[(\[]?(s|ms|us|sec|seconds)[)\]]?)",
    re.IGNORECASE,
)


def _is_monotone(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool((steps > 0).all() or (steps < 0).all())


def _counting(values: np.ndarray) -> float:
    """The share of the steps that stay, go up by the usual step, or go back to the beginning."""
    steps = np.diff(values)
    usual = np.median(steps[steps > 0]) if (steps > 0).any() else 0
    return float(((steps == 0) | np.isclose(steps, usual) | (values[1:] == values.min())).mean())


def _kind(values: np.ndarray, others: np.ndarray) -> tuple[str, bool] | None:
    """What a column seems to be beside ordinary ones, and whether that is plain."""
    if np.isnan(values).all() and not np.isnan(others).all():
        return "it has no values", False
    rows = np.isfinite(values) & np.isfinite(others).all(1)
    values, others = values[rows], others[rows]
    if len(values) < 4 or not others.size:
        return None
    steps = np.diff(values)
    if _is_monotone(values) and not _is_monotone(others[:, others.shape[1] // 2]):
        if np.ptp(steps) <= 0.1 * np.abs(steps).min():
            return "it counts the rows, as an index or a time does", True
        if len(values) >= FEWEST_ROWS:
            wider = np.ptp(values) > 2 * np.ptp(others)
            outside = wider or np.abs(values).min() > np.abs(others).max()
            return "it only rises or only falls, as a time does", bool(outside)
    if len(values) < FEWEST_ROWS:
        return None
    distinct, usual = len(np.unique(values)), np.median([len(np.unique(x)) for x in others.T])
    if distinct == 1:
        others_vary = min(np.ptp(others, axis=0)) > 0 and usual > FEWEST_ROWS / 2
        return ("it is constant", False) if others_vary else None
    if (values % 1 == 0).all() and (others % 1 == 0).mean() < 0.5:
        return "it holds only whole numbers, as labels do", True
    if distinct <= 20 and usual > 5 * distinct:
        return f"it takes only {distinct} values, as labels do", False
    if (counting := _counting(values)) > 0.7 and np.median([*map(_counting, others.T)]) < 0.4:
        return "it counts up and starts again, as a trial number does", counting == 1
    return None


def _named(stored: Stored, name: str, exclude: Sequence[int | str]) -> list[int]:
    width, found = stored.shape[1], []
    for item in exclude:
        if isinstance(item, str) and item in stored.header:
            found.append(stored.header.index(item))
        elif isinstance(item, int) and -width <= item < width:
            found.append(item % width)
        else:
            names = f" named {', '.join(map(repr, stored.header[:5]))}, …" if stored.header else ""
            raise InputError(
                f"data.exclude lists {item!r}, but {name} has {width} columns{names} and they count from 0."
            )
    return found


def columns_to_skip(
    stored: Stored, name: str, exclude: Sequence[int | str] | None
) -> dict[int, str]:
    """Each column to leave out, with the reason. Giving ``exclude`` settles all doubtful ones."""
    width, header = stored.shape[1], stored.header
    skipped = dict.fromkeys(stored.not_numbers, "it holds text")
    skipped |= dict.fromkeys(_named(stored, name, exclude or ()), "it is in data.exclude")

    def block(start: int, stop: int) -> np.ndarray:
        values = stored.read((slice(LOOKED_AT_ROWS), slice(max(start, 0), stop)))
        return as_tensor(values, name).real.double().numpy()

    margin = max(min(EDGE, width // 3), (width - LOOKED_AT_COLUMNS) // 2)
    inner = [c - margin for c in skipped if margin <= c < width - margin]
    others = np.delete(block(margin, width - margin), inner, 1)
    named = sum(bool(NAMES.fullmatch(cell)) for cell in header) <= width / 2
    for edge in (range(min(EDGE, width)), range(width - 1, max(width - 1 - EDGE, -1), -1)):
        for column in edge:
            if column in skipped:
                continue
            values = block(column, column + 1)[:, 0]
            kind = _kind(values, others)
            if header and named and NAMES.fullmatch(header[column]):
                title, unnamed = header[column], "it has no heading, as an index has none"
                kind = f"it is headed {title!r}" if title else unnamed, True
            if kind is None or (not kind[1] and exclude is not None):
                break
            if not kind[1]:
                raise InputError(
                    f"Column {column} of {name} (counting from 0) may not be part of the signal: {kind[0]}. "
                    f"Add 'data.exclude=[{column}]' to leave it out, or 'data.exclude=[]' to keep it."
                )
            skipped[column] = kind[0]
    return dict(sorted(skipped.items()))
