"""Checking what `recover` is asked to do, before any long work."""

from typing import Any

import torch
from torch import Tensor

from mra_torch import limits
from mra_torch.data.source import as_tensor
from mra_torch.errors import InputError
from mra_torch.estimation.moment_search import identifiable_classes
from mra_torch.estimation.one_pass import decomposable_classes, decomposition_order
from mra_torch.estimation.options import Options
from mra_torch.invariants.tables import table

ONE_PASS = ("jennrich", "cp", "moments")
METHODS = ("likelihood", *ONE_PASS, "em", "synchronize")
TEXTBOOK = {
    "shifts": "whole",
    "noise": "white",
    "shift_distribution": "uniform",
    "row_noise": "equal",
}


def check_options(method: str, options: dict[str, Any]) -> Options:
    """The classical methods keep the textbook's assumptions unless an option says otherwise."""
    if method not in METHODS:
        raise InputError(f"method must be one of {', '.join(METHODS)}, got {method!r}.")
    checked = Options.of(options, **(TEXTBOOK if method in ("em", "synchronize") else {}))
    if method in ("jennrich", "cp") and checked.shifts == "fractional":
        raise InputError(f"method={method} needs whole shifts. Use method=moments or likelihood.")
    return checked


def check_classes(num_classes: Any) -> int | None:
    """``None`` for "auto"."""
    if isinstance(num_classes, str) and num_classes == "auto":
        return None
    return limits.check_count(
        "num_classes, unless it is 'auto',", num_classes, 1, limits.MAX_CLASSES
    )


def check_sigma(sigma: Any, channels: int, device: torch.device) -> Tensor | None:
    """One level per channel."""
    if sigma is None:
        return None
    several = isinstance(sigma, list | tuple) or getattr(sigma, "ndim", 0) > 0
    levels = as_tensor(sigma, "sigma").flatten().tolist() if several else [sigma]
    if len(levels) not in (1, channels):
        raise InputError(
            f"sigma must be one number or one for each of {channels} channels, got {len(levels)}."
        )
    levels = [limits.check_range("sigma", level) for level in levels]
    return torch.tensor(levels, dtype=torch.float64, device=device).expand(channels)


def check_shape(name: str, shape: tuple[int, ...], is_complex: bool) -> tuple[int, int]:
    """The channels and samples of rows of this ``shape``."""
    if len(shape) not in (2, 3):
        raise InputError(f"Expected {name} to have shape (n, d) or (n, C, d), got {shape}.")
    channels, d = (shape[1] if len(shape) == 3 else 1) * (1 + is_complex), shape[-1]
    limits.check_count(f"The number of samples in each row of {name}", d, 2, limits.MAX_LENGTH)
    limits.check_count(f"The number of channels of {name}", channels, 1, limits.MAX_CHANNELS)
    limits.check_count(
        f"Channels × samples in each row of {name}", channels * d, 2, limits.MAX_LENGTH
    )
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
        limits.check_count(
            "Classes × channels × samples", classes * size, 1, limits.MAX_TEMPLATE_VALUES
        )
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
