import math

import mrcfile
import pytest
import torch
from helpers import known_angle_error

import mra_torch as mra
from mra_torch.images.geometry import rotate, translate
from mra_torch.simulation.images import project


def check(views, sample, ratio, **options):
    result = mra.recover_images(sample.images, len(views), **options)
    found = mra.match_images(result.signals, views, translations=bool(sample.offsets.any()))
    assigned, present = result.assign(sample.images), sample.labels >= 0
    assert found.error < ratio * known_angle_error(sample, views)
    assert result.predicted_error == pytest.approx(found.error, rel=0.3)
    assert (assigned.labels == found.order[sample.labels])[present].float().mean() > 0.9
    return result, assigned


@pytest.mark.parametrize(("size", "options"), [(33, {}), (48, {"crop": 32})])
def test_class_averages_beat_known_angles(size, options):
    views = mra.particle_views(3, size)
    sample = mra.simulate_images(views, 1500, 0.12, [5, 3, 1], empty=0.2)
    result, assigned = check(views, sample, 0.7, **options)
    assert result.signals.shape == (3, size, size)
    assert result.decisions["centring"] == "never"
    assert result.sigma == pytest.approx(0.12**-0.5, rel=0.05)
    assert (assigned.labels[sample.labels < 0] == -1).float().mean() > 0.95
    kept = assigned.labels >= 0
    rebuilt = rotate(result.signals[assigned.labels[kept]], assigned.shifts[kept])
    assert (sample.images[kept] - rebuilt).std() < 1.005 * 0.12**-0.5


def test_off_centre_particles_in_coloured_noise_and_odd_units():
    views = mra.particle_views(3, 40)
    sample = mra.simulate_images(1e-4 * views, 1200, 0.3, max_offset=2.5, noise_correlation=0.3)
    result, assigned = check(1e-4 * views, sample, 1.2)
    # Each class has a centre of its own, so offsets are checked by rebuilding the images.
    rebuilt = translate(rotate(result.signals[assigned.labels], assigned.shifts), assigned.offsets)
    assert (sample.images - rebuilt).std() < 1.005 * 1e-4 * 0.3**-0.5


def test_backgrounds_bad_images_and_the_hosts_defaults_change_little():
    views = mra.particle_views(2, 24)
    images = mra.simulate_images(views, 500, 0.5).images
    expected = mra.recover_images(images, 2)
    bad = torch.stack([images[0] * math.nan, images[0] * 0, images[0] * 60])
    dirty = torch.cat([images + 100 * torch.randn(500, 1, 1), bad])
    with torch.device("meta"):
        result = mra.recover_images(dirty, 2, start=expected)
    assert mra.match_images(result.signals - result.signals[0, 0, 0], expected.signals).error < 0.02
    assert result.assign(dirty).labels[-3:].tolist() == [-1] * 3


@pytest.mark.parametrize("centring", ["auto", "always"])
def test_pure_noise_has_no_signal_and_no_resolution(centring):
    result = mra.recover_images(torch.randn(400, 24, 24), 2, centring=centring)
    assert result.verdict == "no_signal"
    assert result.resolution.isnan().all()


@pytest.mark.parametrize("snr", [30, 1000, 1e14])
def test_clean_images_keep_their_scale(snr):
    views = mra.particle_views(2, 20)
    result = mra.recover_images(mra.simulate_images(views, 120, snr).images.double() * 1e200, 2)
    assert mra.match_images(result.signals / 1e200, views).error < min(
        0.15, 2 * result.predicted_error
    )


def test_the_number_of_views_is_found():
    images = mra.simulate_images(mra.particle_views(3, 24), 900, 0.5).images
    assert mra.recover_images(images, "auto", max_classes=7).num_classes == 3


class Killed(Exception):
    pass


def test_a_killed_run_goes_on_from_its_last_round(tmp_path):
    views = mra.particle_views(3, 32)
    images = mra.simulate_images(views, 600, 0.5, max_offset=2).images

    def kill(event):
        if event.stage_finished and event.stage == "regrouping":
            event.result.save(tmp_path / "a.npz")
            raise Killed

    with pytest.raises(Killed):
        mra.recover_images(images, 3, callback=kill)
    events = []
    result = mra.recover_images(
        images, 3, callback=events.append, start=mra.load(tmp_path / "a.npz")
    )
    assert {"search", "regrouping"}.isdisjoint(event.stage for event in events)
    assert mra.match_images(result.signals, views, translations=True).error < 0.1


@pytest.mark.parametrize(
    ("shape", "message"), [((50, 20, 24), "square"), ((5, 20, 20), "too few particles")]
)
def test_bad_stacks_are_named(shape, message):
    with pytest.raises(mra.InputError, match=message):
        mra.recover_images(torch.randn(shape), 2)


def test_the_ribosome(real_data):
    views = project(mrcfile.read(real_data / "ribosome_70s.mrc"), 4)
    check(views, mra.simulate_images(views, 2500, 1 / 50), 0.6)


def test_seven_classes():
    views = mra.particle_views(7, 31, seed=1)
    check(views, mra.simulate_images(views, 2800, 0.25), 0.8)
