"""Particles with a CTF each, which NumPy applies here."""

import pytest
import torch
from stacks import VIEWS, table

import mra_torch as mra
from mra_torch.images.geometry import rotate, translate


def error(result, sign=1):
    return mra.match_images(sign * result.signals, VIEWS, translations=True).error


@pytest.mark.parametrize(
    ("state", "columns", "options"),
    [
        ("phase_flipped", {"rlnCtfDataArePhaseFlipped": 1}, {}),
        ("premultiplied", {"rlnCtfDataAreCtfPremultiplied": 1}, {}),
        ("phase_flipped", {}, {"ctf": "phase_flipped"}),
    ],
)
def test_averages_are_corrected_however_the_images_are_stored(tmp_path, state, columns, options):
    result = mra.recover_images(table(tmp_path, state, **columns)[0], 3, **options)
    assert error(result) < 0.16
    assert ((result.resolution > 8) & (result.resolution < 14)).all()


def test_too_small_a_diameter_is_named(tmp_path):
    result = mra.recover_images(table(tmp_path)[0], 1, diameter=40)
    assert any("cuts it off" in note for note in result.notes)


def test_dark_particles_give_dark_classes_that_save_and_label(tmp_path):
    source, sample = table(tmp_path, sign=-1)
    mra.recover_images(source, 3, diameter=130).save(tmp_path / "a.npz")
    result = mra.load(tmp_path / "a.npz")
    assert error(result, -1) < 0.16
    assert ((result.resolution > 8) & (result.resolution < 14)).all()
    found = result.assign(source)
    rebuilt = translate(rotate(-result.signals[found.labels], found.shifts), found.offsets)
    assert (rebuilt - sample.images).norm() < 0.25 * sample.images.norm()
    with pytest.raises(mra.InputError, match="found with CTF values"):
        result.assign(source.tensor())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"diameter": 100}, "needs the pixel size"),
        ({"diameter": 500, "pixel_size": 4}, "from 10.0 to 80"),
        ({"ctf": "phase_flipped"}, "needs CTF values"),
        ({"ctf": "flipped"}, "must be one of"),
    ],
)
def test_settings_that_cannot_hold_are_named(options, message):
    with pytest.raises(mra.InputError, match=message):
        mra.recover_images(torch.randn(50, 20, 20), 2, **options)
