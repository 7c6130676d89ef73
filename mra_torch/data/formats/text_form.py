"""What the first lines of a text file say about its table, and which lines are not rows of it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

COMMENT = re.compile(r"\s*(#(?!N/A|[A-Z/0]+[!?])|%|//|```)")  # A spreadsheet's #N/A is a cell.
NUMBER = re.compile(r"(?i)\s*[-+−]?([.,]?\d([\d.,]*[\d.])?([ed][-+]?\d+)?|nan|inf(inity)?)\s*$")
GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}(([.,])\d{3})+$")
MISSING = {"", "na", "n/a", "#n/a", "null", "none"}
TAG = re.compile(r"#\w[\w ]*$")  # a row's name, where rows have names
# The names of rows that sum up the others. Those that follow may have names that people have too.
TOTALS = [
    case(name) + end
    for name in ("total", "totals", "grand total", "sum", "mean", "average")
    for case in (str, str.capitalize, str.title, str.upper)
    for end in ("", ":")
]
STATISTIC = re.compile(r"(?i)(sd|std|stdev|se|sem|median|min|max|var|count|n):?$")
TEXT = "Lines of text"
OPEN_QUOTE, LONGEST_CELL = re.compile(r'(?:^|[,;\t| ])"[^"]*$'), 100  # lines
HEAD_LINES, HEAD_CHARACTERS = 400, 1 << 20  # The form is judged by so much, comments aside.


def numbered(block: bytes, before: int) -> Iterator[tuple[int, str]]:
    """Its lines, without their ends. A line break in quotes does not end a line."""
    lines = enumerate(io.TextIOWrapper(io.BytesIO(block), "utf-8", "replace"), before + 1)
    for first, line in lines:
        for _ in range(LONGEST_CELL):
            if not line.count('"') % 2 or COMMENT.match(line) or not OPEN_QUOTE.search(line):
                break
            line = f"{line.rstrip()} {next(lines, (0, ''))[1]}"
        yield first, line.rstrip("\n").lstrip("\ufeff")


def _head(block: bytes) -> dict[int, str]:
    head, plain, size = {}, 0, 0
    for number, line in numbered(block, 0):
        if "\0" in line:
            raise ValueError("it is not UTF-8 text. Save it as CSV UTF-8")
        head[number] = line
        if line.strip("\t ,;|") and not COMMENT.match(line):
            plain, size = plain + 1, size + len(line)
        if plain >= HEAD_LINES or (size > HEAD_CHARACTERS and plain > 12):
            break
    return head


def split(line: str, delimiter: str) -> list[str]:
    line = line.replace("\t", " ").strip() if delimiter == " " else line
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _words(cells: list[str]) -> tuple[int, bool]:
    """How many cells are not numbers, and whether most are."""
    filled = [cell for cell in cells if cell.strip().lower() not in MISSING]
    words = sum(not NUMBER.match(cell) for cell in filled)
    return words, 2 * words < len(filled)


def _delimiter(lines: list[str]) -> str:
    """The one that makes rows of numbers of most of ``lines``, with the fewest words left."""

    def score(delimiter: str) -> tuple[int, int]:
        ends = (split(x, delimiter) for line in lines for x in {line[:1000], line[-1000:]})
        rows = [_words(x) for x in ends if len(x) > 1]
        return sum(is_row for _, is_row in rows), -sum(words for words, _ in rows)

    return max("\t;|, ", key=score)


def _is_axis(rows: list[list[str]]) -> bool:
    """Whether the first row of numbers is a header all the same: of times, say, or wavelengths."""
    plain = (
        [x.replace(",", ".") for x in row[:200]]
        for row in (rows[0], *filter(rows[0].__ne__, rows[:30]))
    )
    first, *others = (
        [float(x) for x in row if re.fullmatch(r"-?\d+\.?\d*(?i:e.?\d+)?", x)] for row in plain
    )
    if len(first) < 4:
        return len(first) > 1 and [x for x in rows[0] if NUMBER.match(x)] == [*"012"][: len(first)]
    # The corner of a table may hold anything.
    steps = [np.diff(x[len(x) > 6 :]) for x in (first, *others[:1])]
    even = [len(x) > 0 and np.ptp(x) < 0.1 * np.abs(x).min() for x in steps]
    if even[0] or not ((steps[0] > 0).all() or (steps[0] < 0).all()):
        return even == [True, False] and sorted(first) != sorted(others[0])
    # An uneven axis shows by its values, which are not those of a row in any order.
    values = np.array([np.quantile(x, [0.1, 0.5, 0.9]) for x in (first, *others) if x])
    distances = np.abs(values - np.median(values, 0)).sum(1)
    return len(values) > 8 and bool(distances[0] > 2 * distances[1:].max())


def _marks(rows: list[list[str]], delimiter: str, given: str | None) -> tuple[str, str | None]:
    """The decimal mark, and any between thousands."""
    columns = [
        [*map(str.strip, filter(NUMBER.match, x))]
        for x in zip(*(x[1:65] for x in rows), strict=True)
    ]
    marked = [x for column in columns for x in column if "," in x or "." in x]
    last = Counter(max(",.", key=x.rfind) for x in marked)
    decimal = given or max(".,", key=last.__getitem__)
    if marked and not given and all(map(GROUPED.match, marked)):
        mixed = any(
            0 < sum(x.lstrip("-").isdigit() for x in column) < len(column) for column in columns
        )
        if (decimal == "," and delimiter != ";") or (mixed and delimiter == ";"):
            raise ValueError(
                f"the {decimal!r} in {marked[0]!r} may mark decimals or thousands. Add "
                "data.decimal=comma or data.decimal=point to say which marks decimals"
            )
    other = ",."[decimal == ","]
    wholes = [x.partition(decimal)[0] for x in marked if other in x]
    return decimal, other if wholes and all(map(GROUPED.match, wholes)) else None


@dataclass(frozen=True)
class Form:
    delimiter: str
    width: int
    decimal: str
    thousands: str | None
    header: list[str]
    above: list[str]  # the lines before the first row
    opening: int  # the lines to look at one by one: those, and any rows that show columns of text
    last_cell: int  # that has anything in it, in the header or the first row
    named: bool  # Rows begin with a name, which may begin like a comment.

    @classmethod
    def of(cls, block: bytes, decimal: str | None) -> Form:
        head = _head(block) or {1: ""}
        lines = list(head.values())
        numeric = [x for x in lines if re.search(r"\d", x)]
        plain = [x for x in numeric if not COMMENT.match(x)]
        delimiter = _delimiter((plain or numeric)[-8:])
        rows = [split(line, delimiter) for line in lines]
        found = [i for i, cells in enumerate(rows) if _words(cells[:: len(cells) // 12 + 1])[1]]
        if not (sure := [i for i in found if not COMMENT.match(lines[i])] or found):
            raise ValueError(f"it has no rows of numbers, only lines such as {lines[-1][:60]!r}")
        width = Counter(len(rows[i]) for i in sure).most_common(1)[0][0]
        named = 2 * sum(_words(rows[i][:1])[0] for i in sure) > len(sure)
        found = sorted(
            {
                *sure,
                *(i for i in found if named and len(rows[i]) == width and TAG.match(rows[i][0])),
            }
        )
        found = [i for i in found if 2 * len(rows[i]) > width]
        found = found[_is_axis([rows[i] for i in found]) and len(found) > 1 :]
        # R writes no name above its row names.
        above = zip(lines[: found[0]], rows, strict=False)
        headers = [
            x
            for line, x in above
            if max(width - 1, 2) <= len(x) <= width and not COMMENT.match(line)
        ]
        header = max(headers, key=lambda cells: len(set(cells)), default=None)
        header = [] if header is None else [""] * (width - len(header)) + [*map(str.strip, header)]
        marks = _marks([rows[i] for i in found if len(rows[i]) == width][:100], delimiter, decimal)
        last = max(i for x in (header, rows[found[0]]) for i, cell in enumerate(x) if cell.strip())
        opening = list(head)[-1 if _words(rows[found[0]])[0] else found[0]] - 1
        return cls(delimiter, width, *marks, header, lines[: found[0]], opening, last, named)

    @cached_property
    def axes(self) -> list[bytes]:
        """The headers that would pass for rows where another export is joined on."""
        return [x.encode() for x in self.above if _words(split(x, self.delimiter))[1]]

    def other_than_a_row(self, number: int, line: str, previous: str | None) -> str | None:
        """What such lines are called, unless this one is a row. ``previous`` is that of the last."""
        if not (cells := split(line, self.delimiter)) or not line.strip():
            return "Blank lines"
        if not line.strip('\t ,;|"'):
            return "Lines of nothing but separators"
        fits = len(cells) == self.width
        if COMMENT.match(line) and not (
            self.named and fits and TAG.match(cells[0]) and _words(cells)[1]
        ):
            return "Comments"
        if line in self.above:
            return "Titles and headers"
        if cells[0] in TOTALS or (previous == "Totals" and STATISTIC.match(cells[0])):
            return "Totals"
        if not any(map(NUMBER.match, cells)) and (not fits or not any(cells[1:])):
            return TEXT
        if not fits:
            raise ValueError(
                f"it is ragged or truncated: line {number} has {len(cells)} values, "
                f"and others have {self.width}"
            )
        return None
