"""`recover_images`: from particle images to class averages."""

from functools import partial
from typing import Any

import torch

from mra_torch.api import checks
from mra_torch.assumptions.options import CHOICES, Options, Settings
from mra_torch.basis.pixels import PixelBasis, levelled
from mra_torch.core.devices import full_precision, resolve_device
from mra_torch.core.errors import InputError
from mra_torch.core.limits import MAX_BOX, MAX_CROP, check_count, check_memory
from mra_torch.core.tensors import moved
from mra_torch.data.ranks import Ranks
from mra_torch.data.source import Source, as_source
from mra_torch.images.bessel import fourier_bessel
from mra_torch.images.geometry import resample
from mra_torch.particles.classification import Classifier, Views
from mra_torch.particles.report import final_result, preview
from mra_torch.particles.stack import Stack, sample_images
from mra_torch.results.progress import Callback, Monitor
from mra_torch.results.result import Result
from mra_torch.results.summary import Request
from mra_torch.uncertainty.outcome import Outcome

SMALLEST_BOX = 12  # The basis then has about 60 functions.
FEWEST_PER_CLASS = 5  # Fewer leave no residual to learn the noise from.
# Classes are learnt on a random sample, which this holds to about 1 GB; the averages use all.
SAMPLE_IMAGES, SAMPLE_PER_CLASS = 20_000, 500
# The basis fixes the first two, and a power law in the angular frequency would mean nothing. Views
# form a continuum, so two classes that are nearly the same are both real.
FIXED = {"shifts": "fractional", "baseline": "none", "prior": "none", "spare_classes": "keep"}
FIXED |= {"gain": "equal"}  # Offsets and blurred classes would read as gains.
FOR_ROWS = {name: checks.CLASSICAL[name] for name in checks.NEED_ROWS if name != "gain"}
FIXED |= FOR_ROWS


def recover_images(
    images: Any,
    num_classes: int | str,
    seed: int = 0,
    device: str | torch.device | None = None,
    callback: Callback | None = None,
    *,
    crop: int = 65,
    detail: int = 129,
    centring: str = "auto",
    empty_picks: bool = True,
    start: Result | None = None,
    group: Any = None,
    **options: Any,
) -> Result:
    """Class averages ``(K, H, H)`` of noisy images ``(n, H, H)`` that are rotated about the centre.

    The other arguments are those of `recover`.

    Parameters
    ----------
    crop, detail
        Larger boxes are Fourier-cropped to ``crop`` for finding classes and angles, and to
        ``detail`` for averaging. The averages come back at the input's size.
    centring
        ``"auto"`` centres the particles if they are off centre; also ``"always"`` or ``"never"``.
    empty_picks
        Set aside images with no particle in them.
    """
    source, classes = as_source(images), checks.check_classes(num_classes)
    if len(source.shape) != 3 or source.shape[1] != source.shape[2] or source.is_complex:
        raise InputError(
            f"Expected {source.name} to be real, square images of shape (n, H, H), got {source.shape}."
        )
    box = check_count("The images' size", source.shape[1], SMALLEST_BOX, MAX_BOX)
    if centring not in ("auto", "always", "never"):
        raise InputError(f"centring must be one of auto, always, never, got {centring!r}.")
    crop = min(check_count("crop", crop, SMALLEST_BOX, MAX_CROP), box)
    detail = max(min(check_count("detail", detail, SMALLEST_BOX, MAX_CROP), box), crop)
    _check_count(source, len(source), classes)
    old = getattr(start, "basis", None)
    if start is not None and not (isinstance(old, PixelBasis) and old.shape == (box, box)):
        raise InputError(
            f"start must be a Result for images of {box} × {box} pixels, got {start!r}."
        )
    monitor, device = Monitor(callback, classes), resolve_device(device, source.device)
    count = min(len(source), max(SAMPLE_IMAGES, SAMPLE_PER_CLASS * (classes or 1)))
    size = 14.0 * count * crop**2 + 3.0 * detail**4
    check_memory(f"Classifying {source.name}", size, device, "Lower crop or detail.")
    settings = Settings(Options.of(options, **FIXED), checks.check_seed(seed))
    for name, value in vars(settings.options).items():
        if value != FOR_ROWS.get(name, value) or value == "signed":
            raise InputError(f"{name}={value} is for rows of samples, not for images.")
    decided = {x for x in CHOICES if getattr(settings.options, x) != FIXED.get(x)}
    request = Request("likelihood", classes, source.dtype, source.device, decided)
    ranks = Ranks(source, device, group, monitor.on_read)

    def classify() -> tuple[Outcome, PixelBasis]:
        sample, pixels = sample_images(source, count, crop, device, settings, monitor.on_read)
        _check_count(source, len(sample), classes)
        views = None
        if start is not None:
            used = slice(start.model.num_classes)
            known = resample(levelled(start.signals[used].to(device))[0] / pixels.scale, crop)
            views = Views(
                fourier_bessel(crop, device)(known.float()), start.weights[used].to(device)
            )
        watch = partial(preview, monitor, request, len(sample))
        classifier = Classifier(settings, empty_picks, watch)
        return classifier.run(Stack.of(sample, pixels), classes, centring, views)

    with torch.no_grad(), full_precision():
        result = ranks.run(lambda: final_result(ranks, monitor, request, detail, *classify()))
    return moved(result, source.device)


def _check_count(source: Source, count: int, classes: int | None) -> None:
    if count < (least := max(FEWEST_PER_CLASS * (classes or 1), 2 * FEWEST_PER_CLASS)):
        raise InputError(
            f"There are too few particles: {source.name} has {count} usable, and "
            f"num_classes={classes or 'auto'} needs at least {least}."
        )
