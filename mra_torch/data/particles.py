"""A table of particles, with the stacks that it points to."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mra_torch.core.tensors import as_tensor
from mra_torch.data.formats import cryosparc, star
from mra_torch.data.formats.opening import check_file, open_array, reading
from mra_torch.data.source import Source, share
from mra_torch.images import ctf
from mra_torch.images.ctf import Picks

OPTICS = ("rlnVoltage", "rlnSphericalAberration", "rlnAmplitudeContrast")


def find_stacks(names: Iterable[str], table: Path) -> dict[str, Path]:
    """Paths start at the project's folder, which is the ``table``'s own or one above it."""
    here, found = table.absolute().parent, {}
    namesakes = Counter(Path(x).name for x in names)
    for name in names:
        places, beside = (
            [x / name for x in (here, *here.parents[:3], Path())],
            here / Path(name).name,
        )
        places += [beside] * (namesakes[beside.name] == 1)
        if (place := next((x for x in places if x.is_file()), None)) is None:
            doubt = f". The {beside.name} there could be any of the stacks of that name"
            raise ValueError(
                f"the stack {name} that it refers to is missing from {here} and the folders above"
                + doubt * beside.is_file()
            )
        found[name] = place
    return found


class Particles(Source):
    """Its `chunks` are moved by their origins and phase-flipped; its `picks` are as stored."""

    def __init__(self, path: Path, pixel_size: float | None = None) -> None:
        check_file(path)
        self.path, self.name, self.dtype = path, str(path), torch.float32
        with reading(path):
            self.blocks = (cryosparc if path.suffix.lower() == ".cs" else star).read_blocks(path)
            self.block = star.particle_block(self.blocks)
            self.table = star.with_optics(self.blocks, self.block)
            self._find_images()
            self.stated_pixel_size = self._pixel_size() or pixel_size  # the unit of its origins
            self.pixel_size = pixel_size or self.stated_pixel_size
            self.origins_yx = np.column_stack([self._origin(axis) for axis in "YX"])
            self.optics, self.states = self._optics()

    def _find_images(self) -> None:
        tomograms = {"rlnTomoName", "rlnTomoParticleName", "rlnCtfImage"} & set(self.table)
        if tomograms or (self._column("rlnImageDimensionality", 2) != 2).any():
            raise ValueError(
                "it lists subtomograms or tilt series, and only 2-D particles are read"
            )
        images = self.table["rlnImageName"].astype(str)
        numbers, _, stacks = map(np.array, zip(*(x.rpartition("@") for x in images), strict=True))
        self.numbers = np.array([int(number or 1) - 1 for number in numbers])
        names, self.owners = np.unique(stacks, return_inverse=True)
        last = np.zeros(len(names), int)
        np.maximum.at(last, self.owners, self.numbers)
        self.stacks = [open_array(x) for x in find_stacks(names, self.path).values()]
        unnumbered = set(stacks[numbers == ""])
        for name, stack, top in zip(names, self.stacks, last, strict=True):
            if len(stack.shape) != 3 or top >= stack.shape[0] or self.numbers.min() < 0:
                wanted = top + 1 if self.numbers.min() >= 0 else self.numbers.min() + 1
                raise ValueError(
                    f"it refers to image {wanted} of {name}, which has shape {stack.shape}"
                )
            if stack.shape[0] > 1 and name in unnumbered:
                raise ValueError(
                    f"it names {name}, which holds {stack.shape[0]} images, without saying which "
                    f"(as in 1@{name}). If that file is a volume: only 2-D particles are read"
                )
        if len(shapes := {stack.shape[1:] for stack in self.stacks}) > 1:
            raise ValueError(f"its particles have different sizes: {sorted(shapes)}")
        self.shape = (len(self.table), *shapes.pop())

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
        if self.stated_pixel_size is None:
            raise ValueError("it gives origins in Å but no pixel size. Add data.pixel_size")
        return self._column(f"rlnOrigin{axis}Angst") / self.stated_pixel_size

    def _optics(self) -> tuple[Tensor | None, Tensor | None]:
        if "rlnDefocusU" not in self.table:
            return None, None
        missing = [name for name in OPTICS if name not in self.table]
        if missing or self.pixel_size is None:
            name = missing[0] if missing else "pixel size (data.pixel_size)"
            raise ValueError(f"it gives defocus values but no {name}, which the CTF needs")
        u, contrast = self._column("rlnDefocusU"), self._column("rlnAmplitudeContrast")
        if self._column("rlnVoltage").min() <= 0 or np.abs(contrast).max() > 1:
            raise ValueError("it gives a voltage of 0 or less, or an amplitude contrast over 1")
        names = "rlnDefocusAngle", *OPTICS, "rlnPhaseShift", "rlnCtfBfactor"
        defocus = u, self._column("rlnDefocusV", u)
        flipped = self._column("rlnCtfDataArePhaseFlipped") != 0
        states = np.where(self._column("rlnCtfDataAreCtfPremultiplied") != 0, 2, flipped)
        optics = ctf.coefficients(self.pixel_size, defocus, *map(self._column, names))
        return optics, torch.from_numpy(states)

    def picks(self, size: int, part: int = 0, parts: int = 1) -> Iterator[Picks]:
        shared = share(len(self), part, parts)
        origins = torch.from_numpy(self.origins_yx).float() if self.origins_yx.any() else None
        for start in shared[::size]:
            rows = slice(start, min(start + size, shared.stop))
            owners, numbers = self.owners[rows], self.numbers[rows]
            breaks = np.flatnonzero((np.diff(owners) != 0) | (np.diff(numbers) != 1)) + 1
            runs = zip(owners[np.r_[0, breaks]], np.split(numbers, breaks), strict=True)
            pieces = (self.stacks[i].read((slice(run[0], run[-1] + 1),)) for i, run in runs)
            images = torch.cat([as_tensor(piece).float() for piece in pieces])
            details = (None if x is None else x[rows] for x in (origins, self.optics, self.states))
            yield Picks(images, *details)

    def chunks(self, size: int, part: int = 0, parts: int = 1) -> Iterator[Tensor]:
        return map(Picks.phase_flipped, self.picks(size, part, parts))

    def origins(self, start: int, stop: int) -> list[str]:
        return self.table["rlnImageName"].iloc[start:stop].astype(str).tolist()

    def classified(
        self, labels: Tensor, angles: Tensor, probabilities: Tensor, offsets: Tensor
    ) -> tuple[star.Blocks, star.Blocks]:
        """The table with each particle's class (from 1), angle and origin; and those set aside."""
        given, kept = self.blocks[self.block], labels.numpy() >= 0
        particles = given.assign(
            rlnClassNumber=labels.numpy() + 1,
            rlnAnglePsi=(angles.numpy() + 180) % 360 - 180,
            rlnMaxValueProbDistribution=probabilities.amax(1).numpy(),
        )
        for name in {"rlnAngleRot", "rlnAngleTilt"} & set(particles):
            particles[name] = 0.0  # they belonged with the old in-plane angle
        in_angstrom = "rlnImagePixelSize" in self.table or "rlnOriginXAngst" in particles
        unit, factor = ("Angst", self.stated_pixel_size) if in_angstrom else ("", 1.0)
        for axis, origin in zip("YX", (self.origins_yx - offsets.numpy()).T, strict=True):
            particles[f"rlnOrigin{axis}{unit}"] = origin * factor
        return self.blocks | {self.block: particles[kept]}, self.blocks | {self.block: given[~kept]}
