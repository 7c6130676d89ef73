import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import mra_torch as mra
from mra_torch.model import TEXTBOOK

FORMAT_1, FORMAT_2 = Path(__file__).parent / "format_1", Path(__file__).parent / "format_2"
ASSIGNED = np.load(FORMAT_1 / "assignments.npz")  # rows, and what the release made of them
KINDS = sorted({name.partition("/")[0] for name in ASSIGNED})


def same(a, b):
    if dataclasses.is_dataclass(a):
        names = [field.name for field in dataclasses.fields(a)]
        return type(a) is type(b) and all(same(getattr(a, x), getattr(b, x)) for x in names)
    if torch.is_tensor(a):
        return a.dtype == b.dtype and np.array_equal(a, b, equal_nan=True)
    return type(a) is type(b) and (a == b or (a != a and b != b))


def test_a_result_with_every_part_comes_back_whole(tmp_path):
    flaws = {"fractional": True, "jitter": 3, "dead": 0.01, "noise_spread": 4, "gaps": 0.02}
    rows = mra.simulate(torch.randn(1, 2, 12), 300, 0.4, **flaws).observations
    forced = {"noise": "coloured", "gain": "varying", "mirror": "together", "row_noise": "varying"}
    forced |= {"edges": "open", "outliers": "samples", "channel_noise": "correlated"}
    result = mra.recover(rows, "auto", shifts="fractional", max_classes=1, **forced)
    assert not any(type(part) is type(TEXTBOOK.get(x)) for x, part in result.model.parts.items())
    result.save(tmp_path / "a.npz")
    assert same(mra.load(tmp_path / "a.npz"), result)
    assert same(mra.load(tmp_path / "a.npz").assign(rows), result.assign(rows))
    saved = np.load(tmp_path / "a.npz", allow_pickle=False)
    assert saved["format_version"] == 2
    assert all(
        np.array_equal(saved[x], getattr(result, x)) for x in ("signals", "weights", "stderr")
    )


@pytest.mark.parametrize("name", KINDS)
def test_format_1_opens_whole_and_assigns_as_it_did(name, tmp_path):
    result, file = mra.load(FORMAT_1 / f"{name}.npz"), np.load(FORMAT_1 / f"{name}.npz")
    for field, saved in json.loads(str(file["header"]))["fields"].items():
        value = getattr(result, field)
        if torch.is_tensor(value):
            assert np.array_equal(value, file[field], equal_nan=True)
        elif field not in ("model", "basis"):
            plain = {"items": list(value.items())} if isinstance(value, dict) else value
            assert json.dumps(plain) == json.dumps(saved)
    assert np.allclose(result.shift_distribution, ASSIGNED[f"{name}/shift_distribution"])
    for field, values in vars(result.assign(ASSIGNED[f"{name}/rows"])).items():
        if f"{name}/{field}" in ASSIGNED:
            expected = ASSIGNED[f"{name}/{field}"]
            assert values.numpy().dtype == expected.dtype
            assert np.allclose(values, expected, rtol=0, atol=2e-3)
    result.save(tmp_path / "again.npz")
    assert same(mra.load(tmp_path / "again.npz"), result)


@pytest.mark.parametrize(
    "path", [FORMAT_1 / "first-rows.npz", FORMAT_1 / "auto.npz", FORMAT_2 / "rows.npz"]
)
def test_saved_results_label_and_resume(path):
    result = mra.load(path)
    sample = mra.simulate(result.signals, 600, 0.2, result.weights, shift_spread=1.0)
    assert torch.equal(result.assign(sample.observations).labels, sample.labels)
    resumed = mra.recover(sample.observations, 2, start=result)
    assert mra.match(resumed.signals, result.signals, fractional=True).error < 0.03


@pytest.mark.parametrize(
    "path", [FORMAT_1 / "first-images.npz", FORMAT_2 / "images.npz", FORMAT_2 / "particles.npz"]
)
def test_saved_classes_label_images(path):
    result = mra.load(path)
    assert result.assign(result.signals.rot90(1, (1, 2))).labels.tolist() == [0, 1]


def test_checkpoints_of_the_release_load():
    saved = torch.load(FORMAT_1 / "checkpoints.pt")
    whole = torch.load(FORMAT_1 / "layers.pt", weights_only=False)
    moments, mixture = mra.Moments(6), mra.nn.Mixture(6, 2, 2, oversample=2)
    moments.load_state_dict(saved["Moments"])
    mixture.load_state_dict(saved["Mixture"])
    for layer in (moments, whole["Moments"]):
        assert torch.allclose(layer.bispectrum(), saved["bispectrum"])
    for layer in (mixture, whole["Mixture"]):
        assert torch.allclose(layer(saved["rows"]), saved["log_likelihood"])
    images = torch.randn(2, 12, 12)
    expected = mra.nn.SteerableExpansion(12)(images)
    assert torch.allclose(whole["SteerableExpansion"](images), expected, atol=1e-3)
    assert torch.equal(
        whole["Invariants"](images[0, :, :6]), mra.nn.Invariants(6)(images[0, :, :6])
    )


def test_a_part_from_a_later_version_is_named(tmp_path):
    arrays = dict(np.load(FORMAT_2 / "rows.npz"))
    header = json.dumps(json.loads(str(arrays["header"])) | {"parts/gain": "novel"})
    np.savez(tmp_path / "a.npz", **arrays | {"header": header})
    with pytest.raises(mra.InputError, match=r"gain=novel.*Upgrade"):
        mra.load(tmp_path / "a.npz")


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
