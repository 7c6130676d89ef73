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
from pandas.io.common import get_handle

from mra_torch.data.formats.stored import Omitted, Stored
from mra_torch.data.formats.temporary import stacked
from mra_torch.data.formats.text_form import LONGEST_CELL, TOTALS, Form, numbered

BLOCK_BYTES, BLOCK_LINES = 1 << 22, 400  # at least; pandas pays for each column of each block
THREADS = min(os.cpu_count() or 1, 4)
# Written with digits and signs alone, so meant as a number, unless it is a date, a time or a tag.
NUMBER_LIKE = re.compile(r"(?i)(?!#|%|//|.*(:|\d[-/.]\d+[-/.]\d))[\W\d]*\d([\W\de]|d[-+])*$")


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


class Table:
    """One file, while it is read."""

    def __init__(self, file: Any, decimal: str | None) -> None:
        self.file, self.first, self.omitted = file, _block(file, BLOCK_BYTES), Omitted()
        self.size = max(BLOCK_BYTES, BLOCK_LINES * len(self.first) // (_lines(self.first) or 1))
        self.first += _block(file, max(self.size - len(self.first), 0))
        self.form = Form.of(self.first, decimal)
        self.texts: frozenset[int] = frozenset()
        self.filled = np.zeros(self.form.width, bool)  # the columns that have had a number

    def _parsed(self, block: bytes, padded: bool) -> Any:
        form = self.form
        options = {"decimal": form.decimal, "thousands": form.thousands, "skipinitialspace": padded}
        options |= {"skip_blank_lines": False, "low_memory": False, "encoding_errors": "replace"}
        unread = dict.fromkeys(self.texts, "S8")  # enough to know a total by, and no Python objects
        sep = form.delimiter.replace(" ", r"\s+")
        return pd.read_csv(io.BytesIO(block), sep=sep, header=None, dtype=unread or None, **options)

    def _values(self, frame: Any) -> np.ndarray:
        values, texts = np.empty(frame.shape), self.texts
        for column, cells in frame.items():
            values[:, column] = np.nan if column in texts else cells.to_numpy(float)
        return values

    def _plain(self, block: bytes) -> np.ndarray | None:
        """The rows of a block, if every line of it is plainly a row. Threads call this."""
        form = self.form
        try:
            frame = self._parsed(block, f"{form.delimiter} ".encode() in block[:1000])
            totals = (
                0 in self.texts and np.isin(frame[0].to_numpy("S8"), np.array(TOTALS, "S8")).any()
            )
        except ValueError:
            return None
        if frame.shape[1] != form.width or not self.texts >= _not_numbers(frame):
            return None
        if totals or any(x in block for x in form.axes):
            return None
        short = frame[form.width - 1].isna().to_numpy()  # pandas pads a short row with NaN
        if short.any() and _count(block, form.delimiter) != frame.size - len(frame):
            return None
        values = self._values(frame)
        return None if np.isnan(values[short]).all(1).any() else values

    def _screened(self, block: bytes, before: int) -> np.ndarray:
        kept = {}
        for number, line in numbered(block, before):
            if kind := self.form.other_than_a_row(number, line):
                self.omitted.add(kind, f"line {number}")
            else:
                kept[number] = line
        if not kept:
            return np.empty((0, self.form.width))
        frame = self._parsed("\n".join(kept.values()).encode(), True).set_axis(list(kept))
        for column in sorted(_not_numbers(frame) - self.texts):
            cells = frame[column].dropna().astype(str).str.strip()
            cells = cells[cells != ""]
            if self.filled[column] or 2 * sum(map(bool, map(NUMBER_LIKE.match, cells))) > len(
                cells
            ):
                frame[column] = self._numbers(cells, column)
            else:
                self.texts |= {column}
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
            yield values


def table(path: Path, decimal: str | None) -> dict[str, Stored]:
    with get_handle(path, "rb", compression="infer", is_text=False) as opened:
        found = Table(opened.handle, decimal)
        rows = stacked(found.blocks())
    # Separators at the ends of the lines leave columns with nothing in them.
    width = 1 + max(found.form.last_cell, *found.texts, *np.flatnonzero(found.filled).tolist(), 0)
    for column in range(width, found.form.width):
        found.omitted.add("Empty columns at the end", f"column {column}")

    def read(where: tuple[slice, ...]) -> np.ndarray:
        return rows.read(where[:1])[:, :width][(slice(None), *where[1:])]

    details = tuple(found.form.header[:width]), tuple(sorted(found.texts))
    return {"": Stored((rows.shape[0], width), read, *details, omitted=found.omitted)}
