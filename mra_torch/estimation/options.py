"""The choices that are made from the data unless the user makes them."""

from dataclasses import dataclass, fields
from typing import Any

from mra_torch.errors import InputError
from mra_torch.limits import MAX_CLASSES, MAX_ORDER, check_count

CHOICES = {
    "shifts": ("auto", "whole", "fractional"),
    "noise": ("auto", "white", "coloured"),
    "shift_distribution": ("auto", "uniform", "learned"),
    "row_noise": ("auto", "equal", "varying"),
    "baseline": ("auto", "none", "per_row"),
    "junk": ("auto", "keep"),
    "prior": ("auto", "none"),
    "spare_classes": ("auto", "keep"),
}


@dataclass(frozen=True)
class Options:
    """Keyword options of `recover`. ``auto`` decides from the data; see ``CHOICES`` for the rest."""

    shifts: str = "auto"
    noise: str = "auto"
    shift_distribution: str = "auto"
    row_noise: str = "auto"
    baseline: str = "auto"
    junk: str = "auto"
    prior: str = "auto"
    spare_classes: str = "auto"
    order: int = 3  # the highest order in the moment fit
    max_classes: int = 20  # where num_classes="auto" stops looking
    max_passes: int | None = None  # over the data, per ascent; the default depends on the method

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, got {value!r}.")
        check_count("order", self.order, 3, MAX_ORDER)
        check_count("max_classes", self.max_classes, 1, MAX_CLASSES)
        if self.max_passes is not None:
            check_count("max_passes", self.max_passes, 1)

    @classmethod
    def of(cls, given: dict[str, Any], **defaults: Any) -> "Options":
        """From keywords, with ``defaults`` in place of those that are missing or ``auto``."""
        names = [field.name for field in fields(cls)]
        for name in given.keys() - set(names):
            raise InputError(f"There is no option {name!r}. The options are {', '.join(names)}.")
        return cls(**defaults | {k: v for k, v in given.items() if v not in ("auto", None)})
