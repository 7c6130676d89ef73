import mrcfile
import numpy as np
import pandas as pd
import pytest
import starfile
import torch

import mra_torch as mra
from mra_torch.images.geometry import translate


def relion_ctf(size, pixel, u, v, angle, kilovolts=300, aberration=2.7, contrast=0.1):
    """With the angle measured from the x axis towards y."""
    y, x = np.meshgrid(np.fft.fftfreq(size, pixel), np.fft.rfftfreq(size, pixel), indexing="ij")
    defocus = (u + v + (u - v) * np.cos(2 * (np.arctan2(y, x) - np.radians(angle)))) / 2
    wavelength, square = (
        12.2643247 / np.sqrt(1e3 * kilovolts * (1 + 0.978466e-3 * kilovolts)),
        x**2 + y**2,
    )
    phase = np.pi * wavelength * square * (defocus - 1e7 * aberration * wavelength**2 * square / 2)
    return np.sin(phase + np.arcsin(contrast))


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
    ctf = np.stack([relion_ctf(33, 4.0, *pair, angle) for pair in zip(u, v, strict=True)])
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
    # Each particle is its own slice of the stack, with the signs of its own CTF.
    blocks = starfile.read(real_data / "relion31.star")
    table = blocks["particles"].merge(blocks["optics"], on="rlnOpticsGroup")
    for image, (_, row) in zip(particles.tensor(), table.iterrows(), strict=True):
        stored = raw.tensor()[int(row["rlnImageName"].split("@")[0]) - 1]
        origin = [-row.get(f"rlnOrigin{axis}Angst", 0.0) / 2.806 for axis in "YX"]
        ratio = np.fft.rfft2(translate(image[None], torch.tensor([origin]))[0]) / np.fft.rfft2(
            stored
        )
        names = "DefocusU DefocusV DefocusAngle Voltage SphericalAberration AmplitudeContrast"
        ctf = relion_ctf(256, 2.806, *(row[f"rln{name}"] for name in names.split()))
        assert np.mean(np.abs(ratio - np.sign(ctf)) < 0.1) > 0.98
        assert 0.4 < np.mean(ctf < 0) < 0.6
