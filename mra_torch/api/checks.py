"""Checking what `recover` is asked to do, before any long work."""

from typing import Any

import torch

from mra_torch.assumptions.options import Options
from mra_torch.assumptions.registry import ASSUMPTIONS
from mra_torch.core import limits
from mra_torch.core.errors import InputError
from mra_torch.core.limits import check_count
from mra_torch.invariants.moments import Moments
from mra_torch.invariants.tables import table
from mra_torch.moments.search import identifiable_classes
from mra_torch.starts.moments import decomposable_classes, decomposition_order

ONE_PASS = ("jennrich", "cp", "moments")
METHODS = ("likelihood", *ONE_PASS, "em", "synchronize")
# Every method copes with baselines, since none of their results would survive them.
CLASSICAL = {x.option: x.textbook() for x in ASSUMPTIONS if x.option != "baseline"}
NEED_ROWS = [x.option for x in ASSUMPTIONS if x.needs_rows]


def check_options(method: str, options: dict[str, Any]) -> Options:
    """The classical methods keep the textbook's assumptions unless an option says otherwise."""
    if method not in METHODS:
        raise InputError(f"method must be one of {', '.join(METHODS)}, got {method!r}.")
    checked = Options.of(options, **(CLASSICAL if method in ("em", "synchronize") else {}))
    if checked.edges == "open":  # Only the shifts say where in its signal a window lies.
        if options.get("shift_distribution") == "uniform":
            raise InputError("edges=open needs shift_distribution=learned, or auto.")
        checked = checked.forcing(shift_distribution="learned")
    if method in ("jennrich", "cp") and checked.shifts == "fractional":
        raise InputError(f"method={method} needs whole shifts. Use method=moments or likelihood.")
    for name in NEED_ROWS if method in ONE_PASS else ():
        if (value := getattr(checked, name)) not in ("auto", CLASSICAL[name]):
            raise InputError(f"method={method} cannot model {name}={value}. Use method=likelihood.")
    return checked


def check_classes(num_classes: Any) -> int | None:
    """``None`` for "auto"."""
    if isinstance(num_classes, str) and num_classes == "auto":
        return None
    return check_count("num_classes, unless it is 'auto',", num_classes, 1, limits.MAX_CLASSES)


def check_seed(seed: Any) -> int:
    return check_count("seed", seed, -(2**63), 2**64)


def check_shape(name: str, shape: tuple[int, ...], is_complex: bool) -> tuple[int, int]:
    """The channels and samples of rows of this ``shape``."""
    if len(shape) not in (2, 3):
        raise InputError(f"Expected {name} to have shape (n, d) or (n, C, d), got {shape}.")
    channels, d = (shape[1] if len(shape) == 3 else 1) * (1 + is_complex), shape[-1]
    check_count(f"The number of samples in each row of {name}", d, 2, limits.MAX_LENGTH)
    check_count(f"The number of channels of {name}", channels, 1, limits.MAX_CHANNELS)
    check_count(f"Channels × samples in each row of {name}", channels * d, 2, limits.MAX_LENGTH)
    return channels, d


def check_rows(name: str, count: int, num_classes: int | None, exact: bool) -> None:
    """Noise cannot be told from signal with under two rows per class; ``exact`` rows have none."""
    least = (num_classes or 1) if exact else 2 * (num_classes or 1) + 1
    if count < least:
        raise InputError(
            f"There are too few observations: {name} has {count} usable, and "
            f"num_classes={num_classes or 'auto'} needs at least {least}."
        )


def needed_order(method: str, num_classes: int | None, options: Options) -> int:
    return options.order if method == "moments" else decomposition_order(num_classes or 2)


def check_moments(moments: Moments, method: str, num_classes: int | None, options: Options) -> None:
    if method not in ONE_PASS:
        raise InputError(
            f"method={method} needs the rows themselves. With a Moments, use method="
            f"{', '.join(ONE_PASS)}."
        )
    if moments.order < (order := needed_order(method, num_classes, options)):
        raise InputError(
            f"method={method} with num_classes={num_classes or 'auto'} needs Moments of order "
            f"{order}, got order {moments.order}."
        )
    if not moments.sums.isfinite().all():
        raise InputError(
            "The Moments have seen NaN or Inf. Pass the rows themselves, to have those set aside."
        )


def check_feasible(
    method: str,
    num_classes: int | None,
    channels: int,
    d: int,
    options: Options,
    device: torch.device,
) -> None:
    """Refuse more classes than the method can identify, and jobs too large for it."""
    classes, size = num_classes or 1, channels * d
    if method not in ONE_PASS:
        check_count("Classes × channels × samples", classes * size, 1, limits.MAX_TEMPLATE_VALUES)
        return
    if num_classes is None and method != "moments":
        raise InputError(
            f"method={method} cannot choose num_classes. Give a number, or use method=likelihood."
        )
    other = "Use method=likelihood."
    if method != "moments" and classes > decomposable_classes(d):
        raise InputError(
            f"method={method} can identify at most {decomposable_classes(d)} classes from rows of "
            f"{d} samples, got num_classes={classes}. {other}"
        )
    if classes * size > limits.MAX_MOMENT_UNKNOWNS:
        raise InputError(
            f"method={method} is limited to {limits.MAX_MOMENT_UNKNOWNS:,} for classes × samples, "
            f"got {classes} × {size}. {other}"
        )
    entries = table(d, channels, needed_order(method, num_classes, options))
    if method != "moments":
        size = (classes * d) ** 2 * size if classes > 1 else size**3
        limits.check_memory(f"method={method} on these rows", 60.0 * size, device, other)
    elif classes > (most := identifiable_classes(entries)):
        raise InputError(
            f"The invariants up to order {options.order} can identify at most {most} classes from "
            f"rows of {size} samples, got num_classes={classes}. Raise order, or use method=likelihood."
        )
