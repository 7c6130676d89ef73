"""The choices that are made from the data unless the user makes them."""

from collections.abc import Callable
from dataclasses import dataclass, fields, make_dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor

from mra_torch.assumptions.registry import ASSUMPTIONS
from mra_torch.core.errors import InputError
from mra_torch.core.limits import MAX_CLASSES, MAX_ORDER, check_count
from mra_torch.model import Model, Report, silent

CHOICES = {assumption.option: ("auto", *assumption.words) for assumption in ASSUMPTIONS}
CHOICES |= {"junk": ("auto", "keep"), "spare_classes": ("auto", "keep")}

if TYPE_CHECKING:
    Choices = Any
else:
    _FIELDS = [(name, str, "auto") for name in CHOICES]
    Choices = make_dataclass("Choices", _FIELDS, frozen=True, kw_only=True)


@dataclass(frozen=True, kw_only=True)
class Options(Choices):
    """Keyword options of `recover`: these, and one for each of ``CHOICES``, by default ``auto``."""

    order: int = 3  # the highest order in the moment fit
    max_classes: int = 20  # where num_classes="auto" stops looking
    max_passes: int | None = None  # over the data, per fit; the default depends on the method

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, got {value!r}.")
        check_count("order", self.order, 3, MAX_ORDER)
        check_count("max_classes", self.max_classes, 1, MAX_CLASSES)
        if self.max_passes is not None:
            check_count("max_passes", self.max_passes, 1)

    def forcing(self, **choices: Any) -> Self:
        return replace(self, **choices)

    @classmethod
    def of(cls, given: dict[str, Any], **defaults: Any) -> Self:
        """From keywords, with ``defaults`` in place of those that are missing or ``auto``."""
        names = [field.name for field in fields(cls)]
        for name in given.keys() - set(names):
            raise InputError(f"There is no option {name!r}. The options are {', '.join(names)}.")
        return cls(**defaults | {k: v for k, v in given.items() if v not in ("auto", None)})


@dataclass(frozen=True)
class Settings:
    """What all stages of one run share."""

    options: Options
    seed: int
    variance: Tensor | None = None  # (C,): of white noise, if it is given
    start: Model | None = None
    stage: Callable[[str], Report] = lambda name: silent  # begins one, and says whom to tell of it
