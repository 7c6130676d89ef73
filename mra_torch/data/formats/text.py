"""Tables in text, which pandas parses a block at a time. Lines are looked at only if a block is odd."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.io.common import get_handle

from mra_torch.data.formats.stored import Omitted, Stored
from mra_torch.data.formats.temporary import stacked
from mra_torch.data.formats.text_form import COMMENT, TOTALS, Form

HEAD_LINES, HEAD_CHARACTERS = 400, 1 << 18  # Titles and headers end well within them.
BLOCK_CHARACTERS, BLOCK_LINES = 1 << 23, 500  # at least; pandas pays for each column of each block
# Written with digits and signs alone, so meant as a number, unless it is a date, a time or a tag.
NUMBER_LIKE = re.compile(r"(?i)(?!#|%|//|.*(:|\d[-/.]\d+[-/.]\d))[\W\d]*\d([\W\de]|d[-+])*$")
OPEN_QUOTE = re.compile(r'(?:^|[,;\t| ])"[^"]*$')


class Table:
    """One file, while it is read."""

    def __init__(self, file: Any, decimal: str | None) -> None:
        self.file, self.line, self.omitted = file, 0, Omitted()
        self.head, size, plain = [], 0, 0
        for number, line in self._numbered(file):
            if "\0" in line:
                raise ValueError("it is not UTF-8 text. Save it as CSV UTF-8")
            self.head.append((number, line))
            if line.strip("\t ,;|") and not COMMENT.match(line):
                size, plain = size + len(line), plain + 1
            if plain >= (12 if size > HEAD_CHARACTERS else HEAD_LINES) or number > 100 * HEAD_LINES:
                break
        self.form = Form.of([line for _, line in self.head] or [""], decimal)
        self.texts: set[int] = set()
        self.filled = np.zeros(self.form.width, bool)  # the columns that have had a number

    def _numbered(self, lines: Iterable[str]) -> Iterator[tuple[int, str]]:
        """Without their ends. A line break in quotes goes on, if need be beyond ``lines``."""
        for line in (lines := iter(lines)):
            self.line = first = self.line + 1
            for _ in range(100):
                if not line.count('"') % 2 or COMMENT.match(line) or not OPEN_QUOTE.search(line):
                    break
                line, self.line = (
                    f"{line.rstrip()} {next(chain(lines, self.file), '')}",
                    self.line + 1,
                )
            yield first, line.rstrip("\r\n").lstrip("\ufeff")

    def _parsed(self, text: str) -> Any:
        form = self.form
        return pd.read_csv(
            io.BytesIO(text.encode()),
            sep=form.delimiter.replace(" ", r"\s+"),
            header=None,
            decimal=form.decimal,
            thousands=form.thousands,
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
        )

    def _values(self, frame: Any) -> np.ndarray:
        frame[sorted(self.texts)] = np.nan
        values = frame.to_numpy(float)
        self.filled[~self.filled] = ~np.isnan(values[:, ~self.filled]).all(0)
        return values

    def _plain(self, text: str) -> np.ndarray | None:
        """The rows of a block, if every line of it is plainly a row."""
        form = self.form
        try:
            frame = self._parsed(text)
        except ValueError:
            return None
        if frame.shape[1] != form.width or not self.texts.issuperset(_not_numbers(frame)):
            return None
        if (form.named and frame[0].isin(TOTALS).any()) or any(x in text for x in form.axes):
            return None
        short = frame[form.width - 1].isna().to_numpy()  # pandas pads a short row with NaN
        if short.any() and text.count(form.delimiter) != frame.size - len(frame):
            return None
        values = self._values(frame)
        if np.isnan(values[short]).all(1).any():
            return None
        self.line += text.count("\n") if '"' in text else len(values)
        return values

    def _screened(self, lines: Iterable[tuple[int, str]]) -> np.ndarray:
        kept = {}
        for number, line in lines:
            if kind := self.form.other_than_a_row(number, line):
                self.omitted.add(kind, f"line {number}")
            else:
                kept[number] = line
        if not kept:
            return np.empty((0, self.form.width))
        frame = self._parsed("\n".join(kept.values())).set_axis(list(kept))
        for column in sorted(set(_not_numbers(frame)) - self.texts):
            cells = frame[column].dropna().astype(str).str.strip()
            cells = cells[cells != ""]
            if self.filled[column] or 2 * sum(map(bool, map(NUMBER_LIKE.match, cells))) > len(
                cells
            ):
                frame[column] = self._numbers(cells, column)
            else:
                self.texts.add(column)
        return self._values(frame)

    def _numbers(self, cells: Any, column: int) -> Any:
        """Of a column that pandas left as text: it knows neither Fortran's exponents nor a true minus."""
        marks = {",": "?", ".": "?", self.form.thousands or "?": "", self.form.decimal: "."}
        plain = cells.str.translate(str.maketrans(marks | {"?": "?", "D": "e", "d": "e", "−": "-"}))
        values = pd.to_numeric(plain, errors="coerce")
        if len(bad := cells[values.isna()]):
            raise ValueError(
                f"line {bad.index[0]}, column {column + 1} holds {bad.iloc[0][:40]!r}, "
                "which is not a plain number"
            )
        return values

    def blocks(self) -> Iterator[np.ndarray]:
        yield self._screened(self.head)
        size = max(BLOCK_CHARACTERS, BLOCK_LINES * len(self.head[-1][1]))
        while text := self.file.read(size) + self.file.readline():
            values = self._plain(text)
            yield (
                self._screened(self._numbered(io.StringIO(text, None)))
                if values is None
                else values
            )


def _not_numbers(frame: Any) -> list[int]:
    return [column for column, dtype in enumerate(frame.dtypes) if dtype.kind not in "iuf"]


def table(path: Path, decimal: str | None) -> dict[str, Stored]:
    with get_handle(
        path, "r", encoding="utf-8-sig", errors="replace", compression="infer"
    ) as opened:
        found = Table(opened.handle, decimal)
        rows = stacked(found.blocks())
    # Separators at the ends of the lines leave columns with nothing in them.
    width = 1 + max(found.form.last_cell, *found.texts, *np.flatnonzero(found.filled).tolist())
    for column in range(width, found.form.width):
        found.omitted.add("Empty columns at the end", f"column {column}")

    def read(where: tuple[slice, ...]) -> np.ndarray:
        return rows.read(where[:1])[:, :width][(slice(None), *where[1:])]

    details = tuple(found.form.header[:width]), tuple(sorted(found.texts))
    return {"": Stored((rows.shape[0], width), read, *details, omitted=found.omitted)}
