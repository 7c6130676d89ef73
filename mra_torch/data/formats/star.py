"""RELION particle tables (3.0, and 3.1 and later), with the stacks that they point to."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mra_torch.core.devices import CPU
from mra_torch.core.errors import InputError
from mra_torch.core.tensors import as_tensor
from mra_torch.data.formats.opening import check_file, open_array, reading
from mra_torch.data.formats.stored import Stored
from mra_torch.data.source import Source, share
from mra_torch.images.geometry import translation

try:
    import starfile
    from torch_ctf import calculate_ctf_2d
except ImportError as error:
    raise InputError(
        f"STAR files need {error.name}. In the project's folder, run: pip install '.[star]'"
    ) from None

CTF_COLUMNS = ("rlnDefocusU", "rlnVoltage", "rlnSphericalAberration", "rlnAmplitudeContrast")


class Particles(Source):
    """The particles of a STAR file, moved by their origins and phase-flipped by their CTFs."""

    def __init__(self, path: Path) -> None:
        check_file(path)
        self.path, self.name, self.dtype = path, str(path), torch.float32
        with reading(path):
            self.blocks = starfile.read(path, always_dict=True)
            self.table = self._joined()
            images = self.table["rlnImageName"].astype(str)
            numbers, _, stacks = zip(*(name.rpartition("@") for name in images), strict=True)
            self.numbers = np.array([int(number or 1) - 1 for number in numbers])
            names, self.owners = np.unique(stacks, return_inverse=True)
            self.stacks = [
                self._stack(x, self.numbers[self.owners == i]) for i, x in enumerate(names)
            ]
            if len(shapes := {stack.shape[1:] for stack in self.stacks}) > 1:
                raise ValueError(f"its particles have different sizes: {sorted(shapes)}")
            self.shape = (len(self.table), *shapes.pop())
            self.pixel_size = self._pixel_size()
            self.origins_yx = np.column_stack([self._origin(axis) for axis in "YX"])
            self.flipped = self._needs_flipping()
        how = "phase-flipped" if self.flipped.any() else "used without CTF correction"
        self.notes = (f"Particles are {how}.",)

    def _joined(self) -> Any:
        """The particles' block, with the values of each particle's optics group beside it."""
        tables = {name: block for name, block in self.blocks.items() if hasattr(block, "columns")}
        self.block = next((k for k, x in tables.items() if "rlnImageName" in x and len(x)), None)
        if self.block is None:
            raise ValueError("it has no table of particles with an rlnImageName column")
        particles = tables.pop(self.block).copy()
        if particles["rlnImageName"].isna().any() or particles.iloc[-1].isna().any():
            raise ValueError("it is ragged or truncated: some particles lack values")
        for name, block in self.blocks.items():
            if name != self.block and "rlnOpticsGroup" in block and "rlnOpticsGroup" in particles:
                groups = np.atleast_1d(block["rlnOpticsGroup"]).tolist()
                if unknown := set(particles["rlnOpticsGroup"]) - set(groups):
                    raise ValueError(
                        f"it has particles in optics group {unknown.pop()}, which it does not define"
                    )
                for column in set(block) - set(particles):
                    by_group = dict(zip(groups, np.atleast_1d(block[column]), strict=True))
                    particles[column] = particles["rlnOpticsGroup"].map(by_group)
        return particles

    def _stack(self, name: str, numbers: np.ndarray) -> Stored:
        """RELION's paths start at the project's folder, which is the file's own or one above it."""
        here = self.path.absolute().parent
        places = [folder / name for folder in (here, *here.parents[:3], Path())]
        places.append(here / Path(name).name)
        if (found := next((place for place in places if place.is_file()), None)) is None:
            raise ValueError(
                f"the stack {name} that it refers to is missing from {here} and the folders above"
            )
        stack = open_array(found)
        if len(stack.shape) != 3 or not 0 <= numbers.min() <= numbers.max() < stack.shape[0]:
            raise ValueError(
                f"it refers to images {numbers.min() + 1} to {numbers.max() + 1} of {found}, "
                f"which has shape {stack.shape}"
            )
        return stack

    def _column(self, name: str, default: Any = 0.0) -> np.ndarray:
        values = self.table[name].to_numpy(float) if name in self.table else default
        values = np.broadcast_to(values, len(self.table))
        if not np.isfinite(values).all():
            raise ValueError(f"the column {name} has values that are missing or not finite")
        return values

    def _pixel_size(self) -> float | None:
        """The table's own, since those in stacks' headers are often wrong."""
        if "rlnImagePixelSize" in self.table:
            sizes = self._column("rlnImagePixelSize")
        elif "rlnDetectorPixelSize" in self.table and "rlnMagnification" in self.table:
            sizes = 1e4 * self._column("rlnDetectorPixelSize") / self._column("rlnMagnification")
        else:
            return None if self.stacks[0].pixel_size == 1 else self.stacks[0].pixel_size
        if not 0 < sizes.max() < 1.01 * sizes.min():
            raise ValueError(
                f"the pixel sizes in it run from {sizes.min():g} to {sizes.max():g} Å. "
                "Rescale the particles to one"
            )
        return float(sizes[0])

    def _origin(self, axis: str) -> np.ndarray:
        """In pixels, which RELION 3.1 replaced by Å."""
        if f"rlnOrigin{axis}Angst" not in self.table:
            return self._column(f"rlnOrigin{axis}")
        if self.pixel_size is None:
            raise ValueError("it gives origins in Å but no pixel size")
        return self._column(f"rlnOrigin{axis}Angst") / self.pixel_size

    def _needs_flipping(self) -> np.ndarray:
        if "rlnDefocusU" not in self.table:
            return np.zeros(len(self.table), bool)
        missing = [name for name in CTF_COLUMNS if name not in self.table]
        missing += ["pixel size"] * (self.pixel_size is None)
        if missing:
            raise ValueError(f"it gives defocus values but no {missing[0]}, which the CTF needs")
        u, angle = self._column("rlnDefocusU"), self._column("rlnDefocusAngle")
        v = self._column("rlnDefocusV", u)
        # torch-ctf takes µm, and needs the larger defocus first.
        self.ctf = {
            "defocus": (u + v) / 2e4,
            "astigmatism": np.abs(u - v) / 2e4,
            "astigmatism_angle": angle + 90 * (u < v),
            "voltage": self._column("rlnVoltage"),
            "spherical_aberration": self._column("rlnSphericalAberration"),
            "amplitude_contrast": self._column("rlnAmplitudeContrast"),
            "phase_shift": self._column("rlnPhaseShift"),
            "pixel_size": np.full(len(u), self.pixel_size),
        }
        return self._column("rlnCtfDataArePhaseFlipped") == 0

    def chunks(self, size: int, part: int = 0, parts: int = 1) -> Iterator[Tensor]:
        rows = share(len(self), part, parts)
        for start in rows[::size]:
            yield self._corrected(np.arange(start, min(start + size, rows.stop)))

    def _corrected(self, rows: np.ndarray) -> Tensor:
        owners, numbers = self.owners[rows], self.numbers[rows]
        breaks = np.flatnonzero((np.diff(owners) != 0) | (np.diff(numbers) != 1)) + 1
        runs = zip(owners[np.r_[0, breaks]], np.split(numbers, breaks), strict=True)
        pieces = (self.stacks[i].read((slice(run[0], run[-1] + 1),)) for i, run in runs)
        images = torch.cat([as_tensor(piece).float() for piece in pieces])
        if not (self.flipped.any() or self.origins_yx.any()):
            return images
        shape = (images.shape[1], images.shape[2])
        factor = translation(torch.from_numpy(self.origins_yx[rows]).float(), shape)
        if self.flipped.any():
            with CPU:
                values: Any = {name: torch.tensor(x[rows]).float() for name, x in self.ctf.items()}
                ctf = calculate_ctf_2d(**values, image_shape=shape, rfft=True, fftshift=False)
                negative = (ctf < 0) & torch.tensor(self.flipped[rows])[:, None, None]
                factor = torch.where(negative, -factor, factor)
        return torch.fft.irfft2(torch.fft.rfft2(images) * factor, s=shape)

    def origins(self, start: int, stop: int) -> list[str]:
        return self.table["rlnImageName"].iloc[start:stop].astype(str).tolist()

    def write(
        self, path: Path, labels: Tensor, shifts: Tensor, probabilities: Tensor, offsets: Tensor
    ) -> None:
        """The same file with each particle's class (from 1; 0 if set aside), angle and origin."""
        particles = self.blocks[self.block].copy()
        particles["rlnClassNumber"] = labels.numpy() + 1
        particles["rlnAnglePsi"] = (shifts.numpy() + 180) % 360 - 180
        particles["rlnMaxValueProbDistribution"] = probabilities.amax(1).numpy()
        for name in {"rlnAngleRot", "rlnAngleTilt"} & set(particles):
            particles[name] = 0.0  # they belonged with the old in-plane angle
        in_angstrom = "rlnImagePixelSize" in self.table or "rlnOriginXAngst" in particles
        unit, factor = ("Angst", self.pixel_size or math.nan) if in_angstrom else ("", 1.0)
        for axis, origin in zip("YX", (self.origins_yx - offsets.numpy()).T, strict=True):
            particles[f"rlnOrigin{axis}{unit}"] = origin * factor
        starfile.write(self.blocks | {self.block: particles}, path)
