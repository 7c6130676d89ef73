import math

import mrcfile
import numpy as np
import pandas as pd
import pytest
import starfile
import torch
from helpers import known_angle_error

import mra_torch as mra
from mra_torch.images.bessel import FourierBessel
from mra_torch.images.geometry import resample, rotate, translate
from mra_torch.simulation.images import project


def check(views, sample, ratio, **options):
    result = mra.recover_images(sample.images, len(views), **options)
    found = mra.match_images(result.signals, views, translations=bool(sample.offsets.any()))
    assigned, present = result.assign(sample.images), sample.labels >= 0
    assert found.error < ratio * known_angle_error(sample, views)
    assert (assigned.labels == found.order[sample.labels])[present].float().mean() > 0.9
    return result, assigned


@pytest.mark.parametrize("size", [32, 33])
def test_the_basis_inverts_and_steers(size):
    basis, views = FourierBessel(size), resample(mra.particle_views(2, 19), size)
    coefficients = basis(views)
    assert (basis.images(coefficients) - views).norm() < 0.03 * views.norm()
    turned = coefficients * (-1j * math.radians(40) * torch.arange(basis.shape[1])).exp()
    assert (basis(rotate(views, torch.tensor([40.0, 40]))) - turned).norm() < 0.02 * turned.norm()


def test_rotation_is_counter_clockwise_and_features_ignore_it():
    views, expansion = mra.particle_views(2, 49), mra.nn.SteerableExpansion(49)
    assert torch.allclose(
        rotate(views, torch.tensor([90.0, 90])), views.rot90(1, (1, 2)), atol=0.01
    )
    network = torch.nn.Sequential(expansion, mra.nn.Invariants(expansion.d, expansion.channels))
    features, turned = network(views), network(rotate(views, torch.tensor([33.0, 211])))
    assert (features - turned).norm() < 0.02 * (features[0] - features[1]).norm()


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


def test_pure_noise_has_no_signal():
    assert mra.recover_images(torch.randn(600, 24, 24), 2).verdict == "no_signal"


@pytest.mark.parametrize(
    ("shape", "message"), [((50, 20, 24), "square"), ((5, 20, 20), "too few particles")]
)
def test_bad_stacks_are_named(shape, message):
    with pytest.raises(mra.InputError, match=message):
        mra.recover_images(torch.randn(shape), 2)


def write_star(folder, images, version, **columns):
    (folder / "Extract").mkdir()
    mrcfile.write(folder / "Extract/a.mrcs", images.numpy())
    table = pd.DataFrame(
        {"rlnImageName": [f"{i + 1:06}@Extract/a.mrcs" for i in range(len(images))], **columns}
    )
    optics = {"rlnVoltage": 300.0, "rlnSphericalAberration": 2.7, "rlnAmplitudeContrast": 0.1}
    if version == "3.0":
        blocks = {"": table.assign(**optics, rlnDetectorPixelSize=5.0, rlnMagnification=12500.0)}
    else:
        blocks = {
            "optics": pd.DataFrame([optics | {"rlnOpticsGroup": 1, "rlnImagePixelSize": 4.0}]),
            "particles": table.assign(rlnOpticsGroup=1),
        }
    starfile.write(blocks, folder / "a.star")
    return folder / "a.star"


@pytest.mark.parametrize(
    ("version", "origins"),
    [
        ("3.0", {"rlnOriginX": 2, "rlnOriginY": -1}),
        ("3.1", {"rlnOriginXAngst": 8, "rlnOriginYAngst": -4}),
    ],
)
def test_star_origins_and_phase_flipping(tmp_path, version, origins):
    images, u, v, angle = torch.randn(2, 33, 33), np.array([9e3, 6e3]), np.array([6e3, 9e3]), 25.0
    source = mra.read(
        write_star(
            tmp_path,
            images,
            version,
            rlnDefocusU=u,
            rlnDefocusV=v,
            rlnDefocusAngle=angle,
            **origins,
        )
    )
    # RELION's CTF, with the angle measured from the x axis towards y.
    y, x = np.meshgrid(np.fft.fftfreq(33, 4.0), np.fft.rfftfreq(33, 4.0), indexing="ij")
    defocus = ((u + v) / 2)[:, None, None] + ((u - v) / 2)[:, None, None] * np.cos(
        2 * (np.arctan2(y, x) - np.radians(angle))
    )
    wavelength, square = 0.019687, x**2 + y**2
    ctf = np.sin(
        np.pi * wavelength * defocus * square
        - np.pi / 2 * 2.7e7 * wavelength**3 * square**2
        + np.arcsin(0.1)
    )
    found = np.fft.rfft2(source.tensor().roll((1, -2), (1, 2))) / np.fft.rfft2(images)
    assert source.pixel_size == 4
    assert np.allclose(found[np.abs(ctf) > 0.01], np.sign(ctf)[np.abs(ctf) > 0.01], atol=0.01)


def test_a_star_file_in_gives_classes_and_a_star_file_out(tmp_path, train):
    sample = mra.simulate_images(mra.particle_views(2, 24), 400, 0.5)
    path = write_star(tmp_path, sample.images, "3.1")
    train("data=images", f"data.path={path}", "num_classes=2", "hydra.run.dir=run")
    with mrcfile.open(tmp_path / "run/classes.mrcs") as file:
        assert (file.data.shape, float(file.voxel_size.x)) == ((2, 24, 24), 4)
    table, particles = (
        pd.read_csv(tmp_path / "run/assignments.csv"),
        starfile.read(tmp_path / "run/assignments.star")["particles"],
    )
    assert particles["rlnClassNumber"].tolist() == (table["label"] + 1).tolist()
    assert {"angle", "offset_x", "offset_y", "probability"} < set(table)
    (tmp_path / "Extract/a.mrcs").unlink()
    assert "Extract/a.mrcs" in train(
        "data=images", f"data.path={path}", "num_classes=2", fails=True
    )


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_narrow_stacks(tmp_path, dtype):
    values = (10 * torch.randn(3, 16, 16)).numpy().astype(dtype)
    mrcfile.write(tmp_path / "a.mrcs", values, voxel_size=1.5)
    source = mra.read(tmp_path / "a.mrcs")
    assert np.array_equal(source.tensor(), values)
    assert source.pixel_size == 1.5


def test_real_stacks_open(real_data):
    assert mra.read(real_data / "empiar_10076_7.mrc").tensor().shape == (7, 320, 320)
    particles, raw = mra.read(real_data / "relion31.star"), mra.read(real_data / "relion31.mrcs")
    assert particles.pixel_size == pytest.approx(2.806)
    assert particles.tensor().norm() == pytest.approx(float(raw.tensor().norm()), rel=0.01)


def test_the_ribosome(real_data):
    views = project(mrcfile.read(real_data / "ribosome_70s.mrc"), 4)
    check(views, mra.simulate_images(views, 2500, 1 / 50), 0.6)
