from pathlib import Path

import numpy as np
import pytest
import torch

import mra_torch as mra
from mra_torch.core.files import atomic

SAVED = Path(__file__).parent / "data"


def test_a_result_comes_back_whole(tmp_path):
    rows = mra.simulate(
        torch.randn(2, 24), 3000, 0.6, fractional=True, shift_spread=2.0, dead=0.01
    ).observations
    result = mra.recover(rows, "auto")
    result.save(tmp_path / "a.npz")
    loaded = mra.load(tmp_path / "a.npz")
    for name, value in vars(result).items():
        if name not in ("model", "basis"):
            assert (
                torch.equal(value, getattr(loaded, name))
                if torch.is_tensor(value)
                else value == getattr(loaded, name)
            )
    assert torch.equal(loaded.assign(rows).shifts, result.assign(rows).shifts)
    assert np.array_equal(
        np.load(tmp_path / "a.npz", allow_pickle=False)["signals"], result.signals
    )


def test_format_1_still_opens_labels_and_resumes():
    result = mra.load(SAVED / "rows-format-1.npz")
    sample = mra.simulate(result.signals, 600, 0.2, result.weights)
    assert result.weights.tolist() == pytest.approx([0.7, 0.3], abs=0.03)
    assert torch.equal(result.assign(sample.observations).labels, sample.labels)
    assert (
        mra.match(mra.recover(sample.observations, 2, start=result).signals, result.signals).error
        < 0.03
    )


def test_format_1_still_opens_and_labels_images():
    result = mra.load(SAVED / "images-format-1.npz")
    assert result.assign(result.signals.rot90(1, (1, 2))).labels.tolist() == [0, 1]


def test_other_files_are_refused(tmp_path):
    np.savez(tmp_path / "newer.npz", format_version=99)
    np.savez(tmp_path / "other.npz", y=[1])
    for name, message in (
        ("newer", "Upgrade"),
        ("other", "not a saved result"),
        ("missing", "No such file"),
    ):
        with pytest.raises(mra.InputError, match=message):
            mra.load(tmp_path / f"{name}.npz")


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(mra.OutputError, match="No space"), atomic(tmp_path / "a") as path:
        path.write_text("half")
        raise OSError(28, "No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
