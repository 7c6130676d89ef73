"""cryoSPARC's ``.cs`` files, as the blocks that RELION 3.1 would hold for the same particles."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

DEGREES = 180 / np.pi
# RELION's column for each field, and the factor that gives RELION's unit.
PARTICLES = {
    "ctf/df1_A": ("rlnDefocusU", 1),
    "ctf/df2_A": ("rlnDefocusV", 1),
    "ctf/df_angle_rad": ("rlnDefocusAngle", DEGREES),
    "ctf/phase_shift_rad": ("rlnPhaseShift", DEGREES),
    "ctf/bfactor": ("rlnCtfBfactor", 1),
}
OPTICS = {
    "blob/psize_A": "rlnImagePixelSize",
    "ctf/accel_kv": "rlnVoltage",
    "ctf/cs_mm": "rlnSphericalAberration",
    "ctf/amp_contrast": "rlnAmplitudeContrast",
}


def read_blocks(path: Path) -> dict[str, Any]:
    records = np.load(path, allow_pickle=False)
    fields = records.dtype.names or ()
    if not {"blob/path", "blob/idx", "blob/shape", "blob/psize_A"} <= set(fields):
        raise ValueError(
            "it does not say where its images are (blob/path). Export the particles from cryoSPARC, "
            "which joins a job's files into one"
        )
    stacks = (x.removeprefix(">") for x in np.char.decode(records["blob/path"], "utf-8"))
    names = [f"{i + 1:06}@{x}" for i, x in zip(records["blob/idx"].tolist(), stacks, strict=True)]
    particles = pd.DataFrame({"rlnImageName": names})
    if "uid" in fields:  # for the way back
        particles["cryosparcUid"] = records["uid"]
    for field in (x for x in PARTICLES if x in fields):
        particles[PARTICLES[field][0]] = records[field].astype(float) * PARTICLES[field][1]
    for job in (x for x in ("alignments2D", "alignments3D") if f"{x}/shift" in fields):
        pixel = records[f"{job}/psize_A" if f"{job}/psize_A" in fields else "blob/psize_A"]
        particles[["rlnOriginXAngst", "rlnOriginYAngst"]] = records[f"{job}/shift"] * pixel[:, None]
    optics = pd.DataFrame(
        {name: records[x].astype(float) for x, name in OPTICS.items() if x in fields}
    )
    optics = optics.assign(rlnImageSize=records["blob/shape"][:, 0], rlnImageDimensionality=2)
    groups = optics.groupby(list(optics), sort=False, dropna=False).ngroup() + 1
    optics = optics.assign(
        rlnOpticsGroup=groups, rlnOpticsGroupName="opticsGroup" + groups.astype(str)
    )
    return {
        "optics": optics.drop_duplicates(),
        "particles": particles.assign(rlnOpticsGroup=groups),
    }
