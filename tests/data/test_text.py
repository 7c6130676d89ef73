"""Every line of a text file is used, or counted and named; near its start and far into it."""

import gc
import tempfile
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mra_torch as mra

ROWS = np.random.default_rng(0).normal(size=(60, 8)).round(3)
LINES = [",".join(map(str, row)) for row in ROWS]
HEADERS = {
    "words": ",".join(f"s{i}" for i in range(8)),
    "falling": ",".join(str(650 - 5 * i) for i in range(8)),
    "octaves": ",".join(str(125 * 2**i) for i in range(8)),
}
ODD = {
    "": "Blank lines",
    ",,,,,,,": "Lines of nothing but separators",
    ",,": "Lines of nothing but separators",
    '# a 5" probe, "moved': "Comments",
    f"#{LINES[0]}": "Comments",
    "Second run": "Lines of text",
}


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mra_torch.data.formats.text_form.HEAD_LINES", 20)
        patch.setattr("mra_torch.data.formats.text.BLOCK_BYTES", 900)
        patch.setattr("mra_torch.data.formats.text.BLOCK_LINES", 0)
        yield


def read(folder, lines, **options):
    (folder / "a.csv").write_text("\n".join(lines) + "\n", "utf-8")
    return mra.read(folder / "a.csv", **options)


@given(st.lists(st.tuples(st.integers(1, 60), st.sampled_from(list(ODD))), max_size=6))
def test_odd_lines_anywhere_are_counted_and_named(tmp_path_factory, odd):
    lines = list(LINES)
    for place, line in odd:
        lines.insert(place, line)
    source = read(tmp_path_factory.mktemp("text"), lines)
    assert np.allclose(source.tensor(), ROWS)
    places = {
        x: [f"line {i}" for i, y in enumerate(lines, 1) if ODD.get(y) == x] for x in ODD.values()
    }
    expected = {f"{kind} left out: {len(x)} ({', '.join(x)})." for kind, x in places.items() if x}
    assert set(source.notes) == expected


@pytest.mark.parametrize("header", HEADERS.values(), ids=HEADERS)
@pytest.mark.parametrize("cut", [5, 40])
def test_exports_that_were_joined(tmp_path, header, cut):
    source = read(tmp_path, [header, *LINES[:cut], f"\ufeff{header}", *LINES[cut:]])
    assert np.allclose(source.tensor(), ROWS)
    assert source.notes == (f"Titles and headers left out: 2 (line 1, line {cut + 2}).",)


def test_a_row_that_happens_to_rise_is_a_row(tmp_path):
    rows = np.vstack([np.sort(ROWS[0]), ROWS[1:]])
    assert np.allclose(read(tmp_path, [",".join(map(str, x)) for x in rows]).tensor(), rows)
    saw = [np.roll(np.arange(8.0), i) for i in range(30)]
    assert np.array_equal(read(tmp_path, [",".join(map(str, x)) for x in saw]).tensor(), saw)


@pytest.mark.parametrize("name", ["#well{}", "#{}", '"well\n{}"'])
@pytest.mark.parametrize("every", [1, 4])
def test_names_may_look_like_comments_or_span_lines(tmp_path, name, every):
    lines = [f"{'a' if i % every else name.format(i)},{line}" for i, line in enumerate(LINES)]
    source = read(tmp_path, ["# exported, by hand", *lines, f"Mean,{LINES[0]}"])
    assert np.allclose(source.tensor(), ROWS)
    assert [note.split()[0] for note in source.notes] == ["Comments", "Totals", "Column"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,2,3", "line 46 has 3 values"),
        (LINES[0] + ",9", "line 46 has 9 values"),
        ("1,2,x,4,5,6,7,8", "line 46, column 3"),
        ("h,g,f,e,d,c,b,a", "line 46, column 1"),
    ],
)
def test_a_bad_line_far_in_is_refused_by_number(tmp_path, line, message):
    with pytest.raises(mra.InputError, match=message):
        read(tmp_path, [*LINES[:45], line, *LINES[45:]])


@pytest.mark.parametrize("form", ["{},a", "a,{}", "{} "])
def test_short_and_blank_lines_are_seen_whatever_the_columns(tmp_path, form):
    lines = [form.format(x).replace(",", " " if " " in form else ",") for x in LINES]
    assert np.allclose(read(tmp_path, [*lines[:45], "", *lines[45:]]).tensor(), ROWS)
    with pytest.raises(mra.InputError, match="line 60 has"):
        read(tmp_path, [*lines[:59], lines[59][:-9]])


def test_a_spreadsheets_summaries_and_rows_that_were_struck_out(tmp_path):
    lines = [f"{'Max' if i == 9 else i * 'a'}x,{x},{i % 7 / 3}" for i, x in enumerate(LINES)]
    lines[40:40] = [f"#2024-01-01,{LINES[0]},1"]
    footer = [f"{name},{LINES[0]},1" for name in ("Grand Total", "SD", "Max")]
    source = read(tmp_path, [f"name,{HEADERS['words']},Mean", *lines, *footer])
    assert np.allclose(source.tensor(), ROWS)


def test_doubts_far_into_a_file_stop_it(tmp_path):
    with pytest.raises(mra.InputError, match="second header"):
        read(tmp_path, [HEADERS["falling"], *LINES[:40], "1,2,3,4,5,6,7,8", *LINES[40:]])
    with pytest.raises(mra.InputError, match=r"line 51.*812\.25"):
        read(tmp_path, [*["1.234,56;2.345,67"] * 50, "812.25;1,5"])
    with pytest.raises(mra.InputError, match="#REF!"):
        read(tmp_path, [f"{x},#REF!,{x}" for x in LINES])


def test_a_zip_as_a_desktop_makes_it(tmp_path):
    with zipfile.ZipFile(tmp_path / "Archive.zip", "w") as archive:
        archive.writestr("day/a.csv", "\n".join(LINES))
        archive.writestr("__MACOSX/day/._a.csv", "\0")
    assert np.allclose(mra.read(tmp_path / "Archive.zip").tensor(), ROWS)


def test_notes_that_begin_late_are_a_column_of_text(tmp_path):
    source = read(tmp_path, [x + (",noisy" if i > 50 else ",") for i, x in enumerate(LINES)])
    assert np.allclose(source.tensor(), ROWS)


def test_fortran_exponents(tmp_path):
    lines = [" ".join(f"{x:14.5E}".replace("E", "D") for x in row) for row in ROWS]
    assert np.allclose(read(tmp_path, lines).tensor(), ROWS)


@pytest.mark.parametrize("mean", [1000, 9000])
def test_thousands_are_never_taken_for_decimals(tmp_path, mean):
    counts = (mean + 300 * ROWS).round().astype(int)
    lines = [",".join(f'"{x:,}"' for x in row) for row in counts]
    with pytest.raises(mra.InputError, match=r"decimals or thousands.*data\.decimal"):
        read(tmp_path, lines)
    assert np.array_equal(read(tmp_path, lines, decimal="point").tensor(), counts)
    commas = np.where(counts < 1000, counts, counts / 1000)
    assert np.allclose(read(tmp_path, lines, decimal="comma").tensor(), commas)


@pytest.mark.parametrize("marks", [",.", ".,"])
def test_both_marks_leave_no_doubt(tmp_path, marks):
    lines = [";".join(f"{x:,.1f}" for x in row) for row in 1000 * ROWS]
    lines = [line.translate(str.maketrans(",.", marks)) for line in lines]
    assert np.allclose(read(tmp_path, lines).tensor(), 1000 * ROWS)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_compressed_text_streams_through_a_file_that_is_then_removed(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("mra_torch.data.formats.temporary.MEMORY_BYTES", 2000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    pd.DataFrame(ROWS).to_csv(tmp_path / f"a.csv.{suffix}")
    source = mra.read(tmp_path / f"a.csv.{suffix}")
    gc.collect()
    assert np.allclose(source.tensor(), ROWS)
    assert list(tmp_path.glob("mra-*"))
    del source
    gc.collect()
    assert not list(tmp_path.glob("mra-*"))
