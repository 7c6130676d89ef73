"""Particle stacks and tables, written without the package's own code."""

import mrcfile
import numpy as np
import pandas as pd
import starfile
import torch

import mra_torch as mra

SIZE, COUNT = 48, 900
VIEWS = mra.particle_views(3, SIZE)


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


def table(folder, state="raw", noise=1.5, sign=1, **columns):
    """The noise is added before anything is done to the stored images, as at a microscope."""
    random = np.random.default_rng(0)
    sample = mra.simulate_images(VIEWS, COUNT, 1e6, max_offset=2)
    u, angle = random.uniform(2e4, 5e4, COUNT), random.uniform(0, 180, COUNT)
    ctf = np.stack([relion_ctf(SIZE, 4.0, x, x - 3e3, a) for x, a in zip(u, angle, strict=True)])
    noises = noise * np.fft.rfft2(random.normal(size=sample.images.shape))
    spectra = sign * np.fft.rfft2(sample.images) * ctf + noises
    spectra *= {"raw": 1, "phase_flipped": np.sign(ctf), "premultiplied": ctf}[state]
    images = torch.from_numpy(np.fft.irfft2(spectra)).float()
    optics = {"rlnDefocusU": u, "rlnDefocusV": u - 3e3, "rlnDefocusAngle": angle}
    return mra.read(write_star(folder, images, "3.1", **optics, **columns)), sample
