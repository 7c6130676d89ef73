"""Tables in text, which pandas parses a block at a time. Lines are looked at only if a block is odd."""

import io
import os
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mra_torch.data.formats.compression import decompressed
from mra_torch.data.formats.stored import Omitted, Stored
from mra_torch.data.formats.temporary import stacked
from mra_torch.data.formats.text_form import LONGEST_CELL, TEXT, TOTALS, Form, numbered

BLOCK_BYTES, BLOCK_LINES = 1 << 22, 400  # at least; pandas pays for each column of each block
THREADS = min(os.cpu_count() or 1, 4)
# Written with digits and signs alone, so meant as a number, unless it is a date, a time or a tag.
NUMBER_LIKE = re.compile(
    r"(?i)#[a-z/0]+[!?]|(?!#|.*(:|\d[-/.]\d+[-/.]\d))[\W\d]*\d([\W\de]|d[-+])*$"
)


def _count(block: bytes, character: str) -> int:
    """Ten times as quick as ``bytes.count``."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(character)))


def _lines(block: bytes) -> int:
    return _count(block, "\n") or _count(block, "\r")


def _block(file: Any, size: int) -> bytes:
    """Up to the end of a line that is not in quotes."""
    block = file.read(size) + file.readline()
    if b'"' in block and _count(block, '"') % 2:
        for line in islice(file, LONGEST_CELL):
            block += line
            if line.count(b'"') % 2:
                break
    return block


def _not_numbers(frame: Any) -> set[int]:
    return {column for column, dtype in enumerate(frame.dtypes) if dtype.kind not in "iuf"}


def _has_odd_names(column: Any) -> bool:
    """Whether a row may be a total or a comment."""
    names = np.ascontiguousarray(column.to_numpy("S8"))
    totals, marks = np.array(TOTALS, "S8"), [b"#", b"%", b"/"]
    return bool(np.isin(names, totals).any() or np.isin(names.view("S1")[::8], marks).any())


def _has_axis(rows: np.ndarray) -> bool:
    """Whether any of them rises or falls evenly. The first few steps rule most out."""
    for width in (4, rows.shape[1]):
        steps = np.diff(rows[:, :width])
        rows = rows[
            np.abs(steps - steps[:, :1]).max(1, initial=0) < 0.01 * np.abs(steps[:, :1]).sum(1)
        ]
    return len(rows) > 0 and rows.shape[1] > 6


def _values(frame: Any, texts: frozenset[int]) -> np.ndarray:
    values = np.empty(frame.shape)
    for column, cells in frame.items():
        values[:, column] = np.nan if column in texts else cells.to_numpy(float)
    return values


class Table:
    """One file, while it is read."""

    def __init__(self, file: Any, decimal: str | None) -> None:
        self.file, self.first, self.omitted = file, _block(file, BLOCK_BYTES), Omitted()
        self.size = max(BLOCK_BYTES, BLOCK_LINES * len(self.first) // (_lines(self.first) or 1))
        self.first += _block(file, max(self.size - len(self.first), 0))
        self.form = Form.of(self.first, decimal)
        self.texts: frozenset[int] = frozenset()
        self.filled = np.zeros(self.form.width, bool)  # the columns that have had a number

    def _parsed(self, block: bytes, texts: frozenset[int], padded: bool) -> Any:
        options = {"decimal": self.form.decimal, "skipinitialspace": padded, "low_memory": False}
        options |= {"skip_blank_lines": False, "encoding_errors": "replace"}
        unread = dict.fromkeys(texts, "S8")  # enough to know a total by, and no Python objects
        sep = self.form.delimiter.replace(" ", r"\s+")
        return pd.read_csv(io.BytesIO(block), sep=sep, header=None, dtype=unread or None, **options)

    def _plain(self, block: bytes) -> np.ndarray | None:
        """The rows of a block, if every line of it is plainly a row. Threads call this."""
        form, texts = self.form, self.texts
        try:
            frame = self._parsed(block, texts, f"{form.delimiter} ".encode() in block[:1000])
        except ValueError:
            return None
        if frame.shape[1] != form.width or not texts >= _not_numbers(frame):
            return None
        if any(x in block for x in form.axes) or (0 in texts and _has_odd_names(frame[0])):
            return None
        last, values = frame[form.width - 1], _values(frame, texts)
        # pandas pads a short row.
        short = last.to_numpy("S8") == b"" if form.width - 1 in texts else np.isnan(values[:, -1])
        if short.any():
            separators = frame.size - len(frame)
            whole = form.delimiter != " " and _count(block, form.delimiter) == separators
            return values if whole and not np.isnan(values[short]).all(1).any() else None
        return values

    def _screened(self, block: bytes, before: int) -> np.ndarray:
        kept, kind = {}, None
        for number, line in numbered(block, before):
            if kind := self.form.other_than_a_row(number, line, kind):
                self.omitted.add(kind, f"line {number}")
            else:
                kept[number] = line
        if not kept:
            return np.empty((0, self.form.width))
        rows = "\n".join(kept.values()).encode()
        frame = self._parsed(rows, self.texts, True).set_axis(list(kept))
        for column in sorted(_not_numbers(frame) - self.texts):
            cells = frame[column].dropna().astype(str).str.strip()
            cells = cells[cells != ""]
            if self.filled[column] or 2 * sum(map(bool, map(NUMBER_LIKE.match, cells))) > len(
                cells
            ):
                frame[column] = self._numbers(cells, column)
            else:
                self.texts |= {column}
        return _values(frame, self.texts)

    def _numbers(self, cells: Any, column: int) -> Any:
        """Of a column that pandas left as text: it knows neither Fortran's exponents nor a true minus."""
        if self.form.thousands:
            between = re.compile(rf"(?<=\d)[{self.form.thousands}](?=\d{{3}}\b)")
            cells = cells.map(lambda cell: between.sub("", cell))
        marks = {".": "?", self.form.decimal: ".", "D": "e", "d": "e", "−": "-"}
        plain = cells.str.translate(str.maketrans(marks))
        values = pd.to_numeric(plain, errors="coerce")
        if len(bad := cells[values.isna()]):
            raise ValueError(
                f"line {bad.index[0]}, column {column + 1} (counting from 1) holds {bad.iloc[0][:40]!r}, "
                "which is not a plain number"
            )
        return values

    def _tried(self) -> Iterator[tuple[bytes, np.ndarray | None]]:
        """Each block with what `_plain` makes of it, which threads work out a little ahead."""
        head = b"".join(self.first.splitlines(True)[: self.form.opening])
        yield head, None
        rest = iter(lambda: _block(self.file, self.size), b"")
        blocks = filter(None, chain([self.first[len(head) :]], rest))
        with ThreadPoolExecutor(THREADS) as pool:
            jobs = ((block, pool.submit(self._plain, block)) for block in blocks)
            ahead = deque(islice(jobs, THREADS))
            while ahead:
                ahead.extend(islice(jobs, 1))
                block, job = ahead.popleft()
                yield block, job.result()

    def blocks(self) -> Iterator[np.ndarray]:
        lines = 0
        for block, plain in self._tried():
            values = self._screened(block, lines) if plain is None else plain
            lines += _lines(block) if plain is None or b'"' in block else len(plain)
            self.filled[~self.filled] = ~np.isnan(values[:, ~self.filled]).all(0)
            if self.form.axes and _has_axis(values[:, len(self.texts) + 1 :]):
                raise ValueError(
                    "it has a second header of numbers, unlike the first. Split it there"
                )
            yield values


def table(path: Path, decimal: str | None) -> dict[str, Stored]:
    with decompressed(path) as file:
        found = Table(file, decimal)
        rows = stacked(found.blocks())
    if (lines := found.omitted.counts[TEXT]) > rows.shape[0]:
        raise ValueError(
            f"it has {rows.shape[0]} rows, and {lines} lines of another form. Keep one table"
        )
    # Separators at the ends of the lines leave columns with nothing in them.
    width = 1 + max(found.form.last_cell, *found.texts, *np.flatnonzero(found.filled).tolist(), 0)
    for column in range(width, found.form.width):
        found.omitted.add("Empty columns at the end", f"column {column}")

    def read(where: tuple[slice, ...]) -> np.ndarray:
        return rows.read(where[:1])[:, :width][(slice(None), *where[1:])]

    details = tuple(found.form.header[:width]), tuple(sorted(found.texts))
    return {"": Stored((rows.shape[0], width), read, *details, omitted=found.omitted)}
