"""Class averages as a microscopist reads them: heaviest first, with counts, resolutions and a scale."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from mra_torch.core.files import atomic
from mra_torch.results.result import Result

LABEL_SHARE = 0.16  # of a tile's height, for the line above each image
NO_RESOLUTION = 999.0  # as RELION writes it


def pixel_size(result: Result) -> float | None:
    return getattr(result.basis, "pixel_size", None)


def unit(result: Result) -> str:
    return "Å" if pixel_size(result) else "px"


def counts(result: Result) -> list[int]:
    """While the classes form, those that their weights would give."""
    shares = result.weights * result.count
    return (shares.round().long() if result.counts is None else result.counts).tolist()


def resolutions(result: Result) -> list[float]:
    unknown = [math.nan] * result.num_classes
    return unknown if result.resolution is None else result.resolution.tolist()


def grid(count: int) -> tuple[int, int]:
    """Rows and columns."""
    rows = math.ceil(count / max(min(count, 4), math.ceil((2 * count) ** 0.5)))
    return rows, math.ceil(count / rows)


def draw(axes: Axes, result: Result) -> None:
    """All classes on one grey scale, in one image, which is far quicker than an axis for each."""
    images, (rows, columns) = result.signals.cpu().numpy(), grid(result.num_classes)
    box, length = images.shape[-1], pixel_size(result) or 1
    top, gap = math.ceil(LABEL_SHARE * box), box // 32 + 1
    sheet = np.full((rows * (box + top), columns * (box + gap)), np.nan)
    for k, (count, resolution) in enumerate(zip(counts(result), resolutions(result), strict=True)):
        y, x = k // columns * (box + top) + top, k % columns * (box + gap)
        sheet[y : y + box, x : x + box] = images[k]
        resolved = (
            f", {resolution:.3g} {unit(result)}"
            if math.isfinite(resolution)
            else ", no detail" * result.finished
        )
        axes.text(
            x - 0.5, y - 0.5 - top / 8, f"{k}: n = {count:,}{resolved}", fontsize=8, va="bottom"
        )
    axes.imshow(sheet, cmap="gray", interpolation="antialiased")
    decade = 10 ** math.floor(math.log10(box * length / 2))
    bar = max(x * decade for x in (1, 2, 5) if x * decade <= box * length / 2)
    left, low = 0.05 * box, top + 0.94 * box
    axes.plot([left, left + bar / length], [low, low], color="gold", lw=2.5, solid_capstyle="butt")
    axes.text(
        left, low - 0.03 * box, f"{bar:g} {unit(result)}", color="gold", fontsize=8, va="bottom"
    )
    axes.set_axis_off()


def write_classes(folder: Path, result: Result) -> None:
    """The stack, and the table of RELION's model file that lists it."""
    import mrcfile

    length, box = pixel_size(result) or 1.0, result.signals.shape[-1]
    with atomic(folder / "classes.mrcs") as path, mrcfile.new(path, overwrite=True) as file:
        file.set_data(result.signals.float().cpu().numpy())
        file.set_image_stack()
        file.voxel_size = length
    general = {
        "ReferenceDimensionality": 2,
        "DataDimensionality": 2,
        "OriginalImageSize": box,
        "PixelSize": length,
        "NrClasses": result.num_classes,
    }
    lines = ["data_model_general", "", *(f"_rln{name} {x}" for name, x in general.items())]
    columns = "ReferenceImage", "ClassDistribution", "EstimatedResolution"
    lines += ["", "data_model_classes", "", "loop_"]
    lines += [f"_rln{name} #{i}" for i, name in enumerate(columns, 1)]
    resolved = np.nan_to_num(resolutions(result), nan=NO_RESOLUTION)
    for number, (weight, x) in enumerate(zip(result.weights.tolist(), resolved, strict=True), 1):
        lines.append(f"{number:06}@classes.mrcs {weight:.6f} {x:.2f}")
    with atomic(folder / "classes.star") as path:
        path.write_text("\n".join(lines) + "\n", "utf-8")
