import contextlib
import shutil

import mrcfile
import numpy as np
import pandas as pd
import pytest
import starfile
import torch
from stacks import relion_ctf, write_star

import mra_torch as mra
from mra_torch.images.geometry import translate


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
    sample = mra.simulate_images(mra.particle_views(2, 24), 400, 0.5, empty=0.1)
    path = write_star(tmp_path, sample.images, "3.1")
    train("data=images", f"data.path={path}", "num_classes=2", "hydra.run.dir=run")
    with mrcfile.open(tmp_path / "run/classes.mrcs") as file:
        assert (file.data.shape, float(file.voxel_size.x)) == ((2, 24, 24), 4)
    table, particles = (
        pd.read_csv(tmp_path / "run/assignments.csv"),
        starfile.read(tmp_path / "run/assignments.star")["particles"],
    )
    used, aside = table[table["label"] >= 0], starfile.read(tmp_path / "run/set_aside.star")
    assert particles["rlnClassNumber"].tolist() == (used["label"] + 1).tolist()
    assert len(aside["particles"]) == 400 - len(used) == pytest.approx(40, abs=12)
    result = mra.load(tmp_path / "run")
    assert [result.set_aside["empty"], *result.counts] == np.bincount(table["label"] + 1).tolist()
    classes = starfile.read(tmp_path / "run/classes.star")["model_classes"]
    assert classes["rlnReferenceImage"].tolist() == ["000001@classes.mrcs", "000002@classes.mrcs"]
    assert classes["rlnClassDistribution"].is_monotonic_decreasing
    assert (
        mra.select_particles(tmp_path / "run", [1], tmp_path / "b.star")
        == (table["label"] == 1).sum()
    )
    assert (
        mra.read(tmp_path / "b.star").origins(0, 400) == used[used["label"] == 1]["source"].tolist()
    )
    far = tmp_path / "a/b/c/d/e/far.star"
    with contextlib.chdir(tmp_path / "run"):
        mra.select_particles(".", [0], far)
        assert len(mra.read(far)) == result.counts[0]
    for classes, name, message in (
        ([1], "b", "exists already"),
        ([2], "c", "no particles in class 2"),
    ):
        with pytest.raises(mra.InputError, match=message):
            mra.select_particles(tmp_path / "run", classes, tmp_path / f"{name}.star")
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


def test_imods_bytes_are_unsigned_and_a_stack_of_no_volumes_opens(tmp_path):
    values = np.random.default_rng(0).integers(256, size=(3, 16, 16), dtype=np.uint8)
    mrcfile.write(path := tmp_path / "a.mrcs", values.view(np.int8))
    words = np.memmap(path, np.int32, "r+", shape=256)
    words[[9, 22, 38]] = 0, 401, 1146047817  # mz, ispg and the stamp
    assert np.array_equal(mra.read(path).tensor(), values)
    words[39] = 1
    assert np.array_equal(mra.read(path).tensor(), values.view(np.int8))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda x: x + x, "joined by cat"),
        (lambda x: x.replace("_rlnDefocusV", "_rlnDefocusU"), "rlnDefocusU 2 times"),
        (lambda x: x.replace("000001@", ""), "without saying which"),
        (lambda x: x.replace("000002@", "000003@"), "image 3 of"),
        (lambda x: x.replace("_rlnDefocusV", "_rlnTomoName"), "subtomograms"),
        (lambda x: x.replace("1@Extract", "1@jobA").replace("2@Extract", "2@jobB"), "could be any"),
    ],
)
def test_a_table_in_doubt_is_refused(tmp_path, edit, message):
    path = write_star(tmp_path, torch.randn(2, 16, 16), "3.1", rlnDefocusU=9e3, rlnDefocusV=9e3)
    shutil.copy(tmp_path / "Extract/a.mrcs", tmp_path)
    path.write_text(edit(path.read_text()))
    with pytest.raises(mra.InputError, match=message):
        mra.read(path)


def test_an_apostrophe_is_part_of_a_name(tmp_path):
    path = write_star(tmp_path, images := torch.randn(2, 16, 16), "3.1")
    (tmp_path / "Extract").rename(tmp_path / "Ann's")
    path.write_text(path.read_text().replace("Extract", "Ann's"))
    assert torch.equal(mra.read(path).tensor(), images)
    assert mra.read(path).origins(0, 1) == ["000001@Ann's/a.mrcs"]


def test_a_new_pixel_size_changes_the_ctf_and_not_the_origins(tmp_path):
    images = torch.randn(2, 33, 33)
    path = write_star(tmp_path, images, "3.1", rlnDefocusU=9e3, rlnOriginXAngst=8)
    source, ctf = mra.read(path, pixel_size=3), relion_ctf(33, 3.0, 9e3, 9e3, 0)
    found = np.fft.rfft2(source.tensor().roll(-2, 2)) / np.fft.rfft2(images)
    assert np.allclose(found[:, np.abs(ctf) > 0.01], np.sign(ctf)[np.abs(ctf) > 0.01], atol=0.01)
    zeros = torch.zeros(2, 2)
    written = source.classified(zeros[0].long(), zeros[0], zeros, zeros)[0]["particles"]
    assert written["rlnOriginXAngst"].tolist() == [8, 8]


def test_cryosparc_and_relion_tables_agree(real_data):
    ours, theirs = (mra.read(real_data / f"empiar_10076_7.{x}") for x in ("cs", "star"))
    assert ours.pixel_size == pytest.approx(theirs.pixel_size)
    assert torch.allclose(ours.optics, theirs.optics, rtol=1e-4)
    assert (ours.tensor() - theirs.tensor()).norm() < 0.03 * theirs.tensor().norm()


def test_cryosparcs_indices_and_shifts(tmp_path):
    mrcfile.write(tmp_path / "a.mrc", (images := torch.randn(3, 17, 17)).numpy())
    fields = [
        ("blob/path", "S9"),
        ("blob/idx", "u4"),
        ("blob/shape", "u4", 2),
        ("blob/psize_A", "f4"),
    ]
    records = [(b">a.mrc", 2, (17, 17), 2.0, (3, -1))]
    with (tmp_path / "a.cs").open("wb") as file:
        np.save(file, np.array(records, [*fields, ("alignments2D/shift", "f4", 2)]))
    assert torch.allclose(
        mra.read(tmp_path / "a.cs").tensor()[0], images[2].roll((-1, 3), (0, 1)), atol=1e-4
    )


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
