import os
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import mra_torch as mra

ROWS = np.random.default_rng(0).normal(size=(40, 7)).round(3)
FRAME = pd.DataFrame(ROWS, columns=[f"s{i}" for i in range(7)])
CSV = FRAME.to_csv(index=False)


def hdf5(path, matlab=False, **arrays):
    with h5py.File(path, "w", userblock_size=512 * matlab) as file:
        for name, values in arrays.items():
            file[name] = np.transpose(values) if matlab else values
            if matlab:
                file[name].attrs["MATLAB_class"] = np.bytes_("double")


def saved(path, values):
    with path.open("wb") as file:
        np.save(file, values)


SAME = {
    "plain.npy": lambda p: saved(p, ROWS),
    "big-endian.NPY": lambda p: saved(p, np.asfortranarray(ROWS.astype(">f8"))),
    "time-first.npy": lambda p: saved(p, np.column_stack([np.arange(40) * 0.1, ROWS])),
    "archive.npz": lambda p: np.savez_compressed(p, y=ROWS, sigma=1.0, labels=np.arange(40)),
    "tensor.pt": lambda p: torch.save({"y": torch.tensor(ROWS), "n": 40}, p),
    "groups.h5": lambda p: hdf5(p, **{"run/y": ROWS, "t": np.arange(7)}),
    "classic.mat": lambda p: scipy.io.savemat(
        p, {"s": {"y": ROWS}, "sigma": 1.0, "t": np.arange(7), "who": "me"}
    ),
    "v73.mat": lambda p: hdf5(p, matlab=True, y=ROWS, sigma=[[1.0]]),
    "numpy.txt": lambda p: np.savetxt(p, ROWS, header="made by a script"),
    "aligned.txt": lambda p: np.savetxt(p, ROWS, "%10.3f"),
    "tabs.tsv": lambda p: FRAME.to_csv(p, sep="\t", index=False),
    "pandas.csv": lambda p: pd.DataFrame(ROWS).to_csv(p),
    "numbered.csv": lambda p: pd.DataFrame(ROWS).to_csv(p, index=False),
    "shuffled-index.csv": lambda p: FRAME.set_index(np.arange(40) * 7 % 40).to_csv(p),
    "german.CSV": lambda p: FRAME.to_csv(
        p, sep=";", decimal=",", index=False, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "titled.csv": lambda p: p.write_text(
        "Run 7, with notes\n\n# comment\n" + CSV.replace("\n", "\n\n", 3) + ",,,\n"
    ),
    "trailing.csv": lambda p: p.write_text(CSV.replace("\n", ",\n")),
    "labelled.csv": lambda p: FRAME.assign(kind=["a", "=b"] * 20, when="2020-01-02").to_csv(
        p, index=False
    ),
    "ucr.tsv": lambda p: np.savetxt(p, np.column_stack([np.arange(40) % 3, ROWS]), "%g", "\t"),
}


@pytest.mark.parametrize("name", SAME)
def test_every_form_reads_as_the_clean_array(tmp_path, name):
    SAME[name](tmp_path / name)
    assert np.allclose(mra.read(tmp_path / name).tensor(), ROWS, atol=1e-12)


@given(
    st.sampled_from([",", ";", "\t", " ", ", "]),
    st.sampled_from(["%g", "%.6e", "%.3f"]),
    st.integers(2, 7),
    st.booleans(),
)
def test_any_dialect(tmp_path_factory, delimiter, form, width, comma):
    path = tmp_path_factory.mktemp("text") / "a.csv"
    np.savetxt(path, ROWS[:, :width], form, delimiter)
    if comma and delimiter in ";\t":
        path.write_text(path.read_text().replace(".", ","))
    assert np.allclose(mra.read(path).tensor(), ROWS[:, :width])


@pytest.mark.parametrize("dtype", ["f2", "i1", ">i2", "u2", "i8"])
def test_narrow_types_keep_their_values(tmp_path, dtype):
    values = (np.abs(ROWS) * 30).astype(dtype)
    np.save(tmp_path / "a.npy", values)
    assert np.array_equal(mra.read(tmp_path / "a.npy").tensor(), values)


def test_a_large_archive_member_is_unpacked_to_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("mra_torch.data.formats.binary.ARCHIVE_MEMORY_BYTES", 0)
    np.savez_compressed(tmp_path / "a.npz", y=ROWS)
    assert np.array_equal(mra.read(tmp_path / "a.npz").tensor(), ROWS)


def test_a_folder_or_a_glob_is_one_data_set(tmp_path):
    for number, part in zip((1, 2, 10), np.split(ROWS, [20, 37]), strict=True):
        np.save(tmp_path / f"part{number}.npy", part)
    for source in (mra.read(tmp_path), mra.read(tmp_path / "part*.npy")):
        shares = [chunk for part in range(3) for chunk in source.chunks(9, part, 3)]
        assert np.array_equal(torch.cat(shares), ROWS)


@pytest.mark.parametrize(
    "write", [lambda p, x: scipy.io.savemat(p, {"y": x}), lambda p, x: hdf5(p, True, y=x)]
)
def test_a_wide_matrix_needs_its_layout(tmp_path, write):
    write(tmp_path / "a.mat", ROWS.T)
    with pytest.raises(mra.InputError, match=r"data\.layout=columns"):
        mra.read(tmp_path / "a.mat")
    assert np.array_equal(mra.read(tmp_path / "a.mat", layout="columns").tensor(), ROWS)
    assert np.array_equal(mra.read(tmp_path / "a.mat", layout="rows").tensor(), ROWS.T)


def test_a_time_column_beside_observations_in_columns(tmp_path):
    pd.DataFrame(ROWS.T, index=pd.Index(np.arange(7) / 100, name="Time (s)")).add_prefix(
        "trial "
    ).to_csv(tmp_path / "a.csv")
    assert np.allclose(mra.read(tmp_path / "a.csv", layout="columns").tensor(), ROWS)


def test_several_matrices_need_a_key(tmp_path):
    np.savez(tmp_path / "a.npz", y=ROWS, clean=ROWS[:2])
    with pytest.raises(mra.InputError, match=r"'y'.*'clean'.*data\.key"):
        mra.read(tmp_path / "a.npz")
    assert mra.read(tmp_path / "a.npz", key="y").shape == (40, 7)


def test_a_doubtful_column_is_asked_about(tmp_path):
    FRAME.assign(batch=1.5).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(mra.InputError, match=r"data\.exclude=\[7\]"):
        mra.read(tmp_path / "a.csv")
    assert mra.read(tmp_path / "a.csv", exclude=[]).shape == (40, 8)
    assert np.allclose(mra.read(tmp_path / "a.csv", exclude=["batch", 0]).tensor(), ROWS[:, 1:])


class Payload:
    def __reduce__(self):
        return pytest.fail, ("a file was unpickled",)


def truncated(name):
    def write(path):
        SAME[name](path)
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])

    return write


BAD = {
    "missing.npy": (lambda p: None, "no such file"),
    "empty.csv": (lambda p: p.touch(), "empty"),
    "none.npy": (lambda p: saved(p, ROWS[:0]), "empty"),
    "header.csv": (lambda p: p.write_text("a,b,c\n"), "no rows of numbers"),
    "lfs.npy": (lambda p: p.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
    "short.csv": (lambda p: p.write_text(CSV + "1,2,3\n"), "ragged.*line 42"),
    "long.csv": (lambda p: p.write_text(CSV + "1,2,3,4,5,6,7,8\n"), "ragged.*line 42"),
    "word.csv": (lambda p: p.write_text(CSV + "1,2,oops,4,5,6,7\n"), "line 42, column 3.*oops"),
    "nan.npy": (lambda p: saved(p, ROWS * np.nan), "NaN"),
    "objects.npy": (lambda p: saved(p, np.array([Payload()])), "pickled"),
    "code.pt": (lambda p: torch.save(Payload(), p), "never loaded"),
    "sheet.xlsx": (lambda p: p.write_text("x"), "extension"),
    **{
        f"cut-{name}": (truncated(name), "truncated")
        for name in ("plain.npy", "archive.npz", "tensor.pt", "groups.h5", "classic.mat")
    },
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name):
    write, cause = BAD[name]
    write(tmp_path / name)
    with pytest.raises(mra.InputError, match=cause) as raised:
        mra.recover(mra.read(tmp_path / name), 1)
    assert name in str(raised.value)


def test_a_damaged_archive_is_named_however_late_that_shows(tmp_path):
    np.savez(tmp_path / "a.npz", y=np.tile(ROWS, (20, 1)))
    content = bytearray((tmp_path / "a.npz").read_bytes())
    content[30_000] ^= 0xFF
    (tmp_path / "a.npz").write_bytes(content)
    with pytest.raises(mra.InputError, match=r"a\.npz.*damaged"):
        mra.read(tmp_path / "a.npz")


def test_a_folder_reads_compressed_files_and_names_all_that_it_skips(tmp_path):
    for name, part in {"a.csv": FRAME[:10], "b.csv.gz": FRAME[10:], "a.csv.gz": FRAME[:10]}.items():
        part.to_csv(tmp_path / name, index=False)
    (tmp_path / "c.xlsx").touch()
    (tmp_path / "older").mkdir()
    source = mra.read(tmp_path)
    assert np.allclose(source.tensor(), ROWS)
    for name in ("a.csv.gz", "c.xlsx", "older", "line 1 of b.csv.gz"):
        assert name in " ".join(source.notes)
    FRAME.iloc[:, ::-1].to_csv(tmp_path / "d.csv", index=False)
    with pytest.raises(mra.InputError, match="different orders"):
        mra.read(tmp_path)


def sparse_v73(path, traces, settings):
    hdf5(path, True, settings=settings)
    with h5py.File(path, "a") as file:
        group = file.create_group("traces")
        group.attrs["MATLAB_sparse"] = traces.shape[0]
        group["data"], group["ir"], group["jc"] = traces.data, traces.indices, traces.indptr


@pytest.mark.parametrize("write", [lambda p, **x: scipy.io.savemat(p, x), sparse_v73])
def test_a_sparse_matrix_is_a_matrix(tmp_path, write):
    write(tmp_path / "a.mat", traces=scipy.sparse.csc_matrix(ROWS), settings=ROWS[:9, :3])
    with pytest.raises(mra.InputError, match=r"'traces' \(40, 7\).*data\.key"):
        mra.read(tmp_path / "a.mat")
    assert np.array_equal(mra.read(tmp_path / "a.mat", key="traces").tensor(), ROWS)


def test_arrays_that_are_passed_over_are_named(tmp_path):
    cells = np.empty(2, object)
    cells[:] = [np.arange(3.0), np.arange(4.0)]
    scipy.io.savemat(tmp_path / "a.mat", {"y": ROWS, "trials": cells, "sigma": 1.0})
    assert mra.read(tmp_path / "a.mat").notes == (
        "Other arrays left out: 2 ('trials/0', 'trials/1').",
    )


@pytest.mark.parametrize(
    "counter", [np.arange(40) % 15 + 1, np.arange(40) // 3, np.arange(40) % 24 * 5]
)
def test_a_counter_that_starts_again_is_not_a_sample(tmp_path, counter):
    counts = (ROWS * 10).round()
    np.savetxt(tmp_path / "a.csv", np.column_stack([counter, counts]), "%d", ",")
    source = mra.read(tmp_path / "a.csv")
    assert np.array_equal(source.tensor(), counts)
    assert "Column 0" in source.notes[0]


def test_an_hdf5_file_that_is_being_written_is_not_called_damaged(tmp_path):
    code = "import h5py, sys; f = h5py.File(sys.argv[1], 'w', libver='latest'); print(flush=True); input()"
    command = [sys.executable, "-c", code, tmp_path / "a.h5"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with pytest.raises(mra.InputError, match="open in another program"):
            mra.read(tmp_path / "a.h5")
        writer.communicate(b"\n")


@pytest.mark.parametrize("name", ["archive.npz", "numpy.txt"])
def test_a_full_temporary_folder_is_not_blamed_on_the_input(tmp_path, monkeypatch, name):
    SAME[name](tmp_path / name)
    (tmp_path / "full").symlink_to("/dev/full")
    opened = lambda prefix: (os.open("/dev/full", os.O_WRONLY), tmp_path / "full")  # noqa: E731
    monkeypatch.setattr("tempfile.mkstemp", opened)
    monkeypatch.setattr("mra_torch.data.formats.binary.ARCHIVE_MEMORY_BYTES", 0)
    monkeypatch.setattr("mra_torch.data.formats.temporary.MEMORY_BYTES", 0)
    with pytest.raises(mra.OutputError, match=r"temporary folder.*No space.*TMPDIR"):
        mra.read(tmp_path / name)
