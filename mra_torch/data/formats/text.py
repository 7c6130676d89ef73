"""Tables in text. CleverCSV finds the dialect and pandas parses; this finds where the numbers are."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mra_torch.core.devices import CPU
from mra_torch.core.limits import check_memory
from mra_torch.data.formats.stored import Stored

# Titles and headers end well within the first; CleverCSV is slow, so it sees only the second.
HEAD_LINES, SNIFFED_LINES = 400, 6
# Blank lines, bare separators, comments and code fences; a spreadsheet's #N/A is not a comment.
NO_DATA = re.compile(r"[\s,;|]*$|\s*(#(?!N/A|[A-Z/0]+[!?])|%|//|```)")
NUMBER = re.compile(
    r"\s*[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)\s*$", re.IGNORECASE
)
# Written with digits and signs alone, so meant as a number, unless it is a date or a time of day.
NUMBER_LIKE = re.compile(r"(?!.*(:|\d[-/.]\d+[-/.]\d))[\W\d]*\d[\W\de]*$", re.IGNORECASE)
THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}$")

Split = Callable[[str], list[str]]


def _dialect(lines: list[str]) -> tuple[str, Split]:
    """The delimiter, from the last of ``lines``, which are past any title."""
    import clevercsv

    sample = "\n".join(lines[-SNIFFED_LINES:]) + "\n"
    found = clevercsv.Sniffer().sniff(sample, delimiters=list(",;\t| "))
    delimiter = found.delimiter if found is not None and found.delimiter else " "

    def split(line: str) -> list[str]:
        line = line.replace("\t", " ").strip() if delimiter == " " else line
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))

    return delimiter, split


def _is_data(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell.strip()]
    return 2 * sum(bool(NUMBER.match(cell)) for cell in filled) > len(filled)


def _is_axis(cells: list[str]) -> bool:
    """Whether a row of numbers is a header all the same: column numbers, or sampling times."""
    numbers = [float(cell.replace(",", ".")) for cell in cells if NUMBER.match(cell)]
    steps = np.diff(numbers)
    if len(steps) < 3:
        counting = [str(i) for i in range(len(numbers))]
        return len(steps) > 0 and list(filter(NUMBER.match, cells)) == counting
    return bool(steps.min() > 0 and steps.max() < 1.1 * steps.min())


def _find_start(rows: list[list[str]]) -> tuple[int, int, list[str]]:
    """The first row of data, the table's width, and its header."""
    widths = [len(cells) for cells in rows if _is_data(cells)]
    if not widths:
        raise ValueError(
            f"it has no rows of numbers, only lines such as {' '.join(rows[-1])[:60]!r}"
        )
    width = Counter(widths).most_common(1)[0][0]
    start = next(i for i, cells in enumerate(rows) if _is_data(cells) and 2 * len(cells) > width)
    if _is_axis(rows[start]) and start + 1 < len(rows) and not _is_axis(rows[start + 1]):
        start += 1
    # R writes no name above its row names.
    headers = [x for x in rows[:start] if max(width - 1, 2) <= len(x) <= width]
    headers = [[""] * (width - len(cells)) + cells for cells in headers]
    return start, width, max(headers, key=lambda cells: len(set(cells)), default=[])


def _decimal(rows: list[list[str]]) -> str:
    cells = [cell.strip() for row in rows for cell in row[1:] if NUMBER.match(cell)]
    commas = [cell for cell in cells if "," in cell]
    if len(commas) <= sum("." in cell for cell in cells):
        return "."
    if len(commas) < 0.9 * len(cells) and all(THOUSANDS.match(cell) for cell in commas):
        raise ValueError(
            f"the comma in {commas[0]!r} may mark decimals or thousands. Save it without thousands separators"
        )
    return ","


def _numbers(column: Any, lines: list[int], decimal: str) -> np.ndarray | None:
    """A column that pandas left as text, as numbers; ``None`` if it really is text."""
    import pandas as pd

    # pandas parses in blocks, and has already made numbers of those that were clean.
    text = column.dropna()
    text = text.map(lambda x: x.strip() if isinstance(x, str) else str(x).replace(".", decimal))
    text = text.astype(str)
    text = text[text != ""]
    if 2 * sum(bool(NUMBER_LIKE.match(cell)) for cell in text[:HEAD_LINES]) <= len(
        text[:HEAD_LINES]
    ):
        return None
    plain = text.str.replace(".", "?").str.replace(",", ".") if decimal == "," else text
    values = pd.to_numeric(plain, errors="coerce")
    if len(bad := text[values.isna()]):
        raise ValueError(
            f"line {lines[bad.index[0]]}, column {column.name + 1} holds "
            f"{bad.iloc[0][:40]!r}, which is not a plain number"
        )
    return values.reindex(column.index).to_numpy(float)


def table(path: Path) -> dict[str, Stored]:
    import pandas as pd

    advice = "Save it as .npy or HDF5, which stream."
    check_memory(f"Reading {path}", 5 * path.stat().st_size, CPU, advice)
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise ValueError("it is not UTF-8 text. Save it as CSV UTF-8")
    kept = [(i, line) for i, line in enumerate(text.split("\n"), 1) if not NO_DATA.match(line)]
    del text
    if not kept:
        raise ValueError("it has only comments and blank lines")
    head = [line for _, line in kept[:HEAD_LINES]]
    delimiter, split = _dialect([line for line in head if re.search(r"\d", line)] or head)
    rows = [split(line) for line in head]
    start, width, header = _find_start(rows)
    numbers, lines = map(list, zip(*kept[start:], strict=True))
    decimal = _decimal(rows[start:])

    def check_widths(suspects: Any) -> None:
        for i in suspects:
            if (count := len(split(lines[i]))) != width:
                raise ValueError(
                    f"it is ragged or truncated: line {numbers[i]} has {count} values, and "
                    f"others have {width}"
                )

    check_widths([0])
    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            data, sep = io.BytesIO("\n".join(lines).encode()), delimiter.replace(" ", r"\s+")
            frame = pd.read_csv(data, sep=sep, header=None, decimal=decimal, skipinitialspace=True)
    except pd.errors.ParserError:
        check_widths(range(len(lines)))
        raise
    check_widths(np.flatnonzero(frame.iloc[:, -1].isna()))  # pandas pads a short row with NaN
    while (
        frame.shape[1] > 1
        and frame.iloc[:, -1].isna().all()
        and not "".join(header[frame.shape[1] - 1 :]).strip()
        and not split(lines[0])[frame.shape[1] - 1].strip()
    ):
        frame = frame.iloc[:, :-1]  # left by a separator at the end of each line
    not_numbers = []
    for name in frame.columns[[dtype.kind not in "iuf" for dtype in frame.dtypes]]:
        values = _numbers(frame[name], numbers, decimal)
        frame[name] = np.nan if values is None else values
        not_numbers += [name] * (values is None)
    names = tuple(cell.strip() for cell in header[: frame.shape[1]])
    return {"": Stored.of(frame.to_numpy(float), header=names, not_numbers=tuple(not_numbers))}
