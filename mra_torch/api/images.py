"""`recover_images`: from particle images to class averages."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from mra_torch.api import checks
from mra_torch.assumptions.options import CHOICES, Options, Settings
from mra_torch.basis.base import ImageBasis
from mra_torch.basis.disc import DiscBasis
from mra_torch.core.devices import full_precision, resolve_device
from mra_torch.core.errors import InputError
from mra_torch.core.limits import MAX_BOX, MAX_CROP, check_count, check_memory, check_range
from mra_torch.core.tensors import moved
from mra_torch.data.pulse import PULSE
from mra_torch.data.ranks import Ranks
from mra_torch.data.source import Source, as_source
from mra_torch.images.ctf import STATES
from mra_torch.images.geometry import levelled
from mra_torch.particles import extent
from mra_torch.particles.classification import ROUNDS, Classes, Classifier, State
from mra_torch.particles.report import final_result, preview
from mra_torch.particles.sample import load_sample, scale_of
from mra_torch.results.progress import Callback, Monitor
from mra_torch.results.result import Result
from mra_torch.results.summary import Request

SMALLEST_BOX = 12  # The basis then has about 60 functions.
FEWEST_PER_CLASS = 5  # Fewer leave no residual to learn the noise from.
FEWEST_TO_CHOOSE = 50  # particles per class, where num_classes="auto" starts from
# Classes are learnt on a random sample, of 17 kB a particle; the averages use all.
SAMPLE_IMAGES, SAMPLE_PER_CLASS = 10_000, 300
# The basis fixes the first two, and a power law in the angular frequency would mean nothing. Views
# form a continuum, so two classes that are nearly the same are both real.
FIXED = {"shifts": "fractional", "baseline": "none", "prior": "none", "spare_classes": "keep"}
FOR_ROWS = {name: checks.CLASSICAL[name] for name in checks.NEED_ROWS if name != "gain"}
FIXED |= FOR_ROWS


def recover_images(
    images: Any,
    num_classes: int | str,
    seed: int = 0,
    device: str | torch.device | None = None,
    callback: Callback | None = None,
    *,
    diameter: float | None = None,
    pixel_size: float | None = None,
    ctf: str = "auto",
    crop: int = 65,
    detail: int = 129,
    centring: str = "auto",
    empty_picks: bool = True,
    start: Result | None = None,
    group: Any = None,
    **options: Any,
) -> Result:
    """Class averages ``(K, H, H)`` of noisy images ``(n, H, H)`` that are rotated and a little moved.

    They are corrected for the CTFs of a particle table. The other arguments are those of `recover`.

    Parameters
    ----------
    diameter
        Of a circle that holds the particle, in Å. Estimated by default.
    pixel_size
        In Å, for images that do not come from `read`, which takes it for files.
    ctf
        What was done to the stored images, if their table does not say: ``"raw"``,
        ``"phase_flipped"`` or ``"premultiplied"``. With ``"none"``, its CTF values are not used.
    crop, detail
        Larger boxes are Fourier-cropped to at most ``crop`` for finding classes and angles, and to
        ``detail`` for averaging. The averages come back at the input's size.
    centring
        ``"auto"`` searches for offsets if the particles are off centre; or ``"always"``, ``"never"``.
    empty_picks
        Set aside images with no particle in them.
    """
    source, classes = as_source(images), checks.check_classes(num_classes)
    if len(source.shape) != 3 or source.shape[1] != source.shape[2] or source.is_complex:
        raise InputError(
            f"Expected {source.name} to be real, square images of shape (n, H, H), got {source.shape}."
        )
    box = check_count("The images' size", source.shape[1], SMALLEST_BOX, MAX_BOX)
    _check_choice("centring", centring, ("auto", "always", "never"))
    if not isinstance(empty_picks, bool):
        raise InputError(f"empty_picks must be True or False, got {empty_picks!r}.")
    _check_choice("ctf", ctf, ("auto", *STATES, "none"))
    crop = min(check_count("crop", crop, SMALLEST_BOX, MAX_CROP), box) | 1
    detail = max(min(check_count("detail", detail, SMALLEST_BOX, MAX_CROP), box) | 1, crop)
    _check_count(source, len(source), classes)
    pixel_size = _pixel_size(source, pixel_size)
    share = None if diameter is None else _share_of_box(diameter, pixel_size, box)
    old = getattr(start, "basis", None)
    if start is not None and not (isinstance(old, ImageBasis) and old.shape == (box, box)):
        raise InputError(
            f"start must be a Result for images of {box} × {box} pixels, got {start!r}."
        )
    monitor, device = Monitor(callback, classes), resolve_device(device, source.device)
    count = min(len(source), max(SAMPLE_IMAGES, SAMPLE_PER_CLASS * (classes or 1)))
    size = 4.2 * count * crop**2 + 3.0 * detail**4 + 200.0 * (classes or 1) * detail**2
    check_memory(f"Classifying {source.name}", size, device, "Lower crop or detail.")
    settings = Settings(Options.of(options, **FIXED), checks.check_seed(seed))
    for name, value in vars(settings.options).items():
        if value != FOR_ROWS.get(name, value) or value == "signed":
            raise InputError(f"{name}={value} is for rows of samples, not for images.")
    decided = {x for x in CHOICES if x not in FIXED}
    request = Request("likelihood", classes, source.dtype, source.device, decided)
    ranks = Ranks(source, device, group, monitor.on_read)

    def classify() -> Result:
        basis = DiscBasis(
            (box, box), False, math.inf, scale_of(source), pixel_size, ctf, crop, crop
        )
        keep_junk = settings.options.junk == "keep"
        basis, usable = load_sample(ranks, basis, count, settings.seed, keep_junk)
        _check_count(source, usable, classes)
        if basis.rings is None and ctf in STATES:
            raise InputError(f"ctf={ctf} needs CTF values, and {source.name} has none.")
        most = max(1, min(settings.options.max_classes, usable // FEWEST_TO_CHOOSE))
        state, first = State(basis, classes or most, choosing=classes is None), 0
        if start is not None:
            state, first = _resumed(state, start, centring, device)
        watch = partial(preview, monitor, request, usable)
        classifier = Classifier(ranks, crop, usable, settings, centring, empty_picks, share, watch)
        state, model = classifier.run(state, first)
        ranks.shard.kept = None
        return final_result(ranks, monitor, request, detail, share is not None, state, model)

    with torch.no_grad(), full_precision(), PULSE.heard_by(monitor.on_beat):
        return moved(ranks.run(classify), source.device)


def _resumed(state: State, start: Result, centring: str, device: torch.device) -> tuple[State, int]:
    """With the classes of ``start``, and the round to go on from."""
    count, stages, old = start.model.num_classes, [plan.stage for plan in ROUNDS], start.basis
    images = levelled(start.signals[:count].to(device))[0] / state.basis.scale
    state = replace(state, classes=Classes(images, start.model.weights[:count].to(device)))
    if not isinstance(old, DiscBasis):
        return state, stages.index("regrouping")
    basis = replace(state.basis, spread=old.spread * (centring != "never"))
    ended = stages.index(start.stage) if start.stage in stages else None
    state = replace(state, basis=moved(old, device), diameter=old.width / old.size)
    if ended is not None and not ROUNDS[ended].fine:
        state = state.measured(moved(start.model, device), ROUNDS[ended])
    state = replace(state, basis=basis)
    if count != state.wanted or state.choosing:
        return state, stages.index("regrouping")
    return state, stages.index("refinement") if ended is None else min(ended + 1, len(stages) - 1)


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, got {value!r}.")


def _pixel_size(source: Source, given: float | None) -> float | None:
    if given is not None and source.pixel_size not in (None, given):
        raise InputError(
            f"{source.name} has pixels of {source.pixel_size:g} Å. To change that, pass pixel_size to read."
        )
    return source.pixel_size if given is None else check_range("pixel_size", given, 1e-6)


def _share_of_box(diameter: float, pixel_size: float | None, box: int) -> float:
    if pixel_size is None:
        raise InputError("diameter is in Å, so it needs the pixel size. Give pixel_size too.")
    width = box * pixel_size
    return (
        check_range(
            "diameter, in Å,",
            diameter,
            round(extent.LEAST_DIAMETER / 2 * width, 1),
            round(width, 1),
        )
        / width
    )


def _check_count(source: Source, count: int, classes: int | None) -> None:
    if count < (least := max(FEWEST_PER_CLASS * (classes or 1), 2 * FEWEST_PER_CLASS)):
        raise InputError(
            f"There are too few particles: {source.name} has {count} usable, and "
            f"num_classes={classes or 'auto'} needs at least {least}."
        )
