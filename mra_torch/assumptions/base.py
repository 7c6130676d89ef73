"""What every assumption offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from mra_torch.data.rows import Rows
from mra_torch.likelihood.fit import Fit
from mra_torch.model import Batch, Model, Part

SIGNIFICANT = 5.0  # standard deviations, which chance reaches once in three million tests
DECISIVE = 30.0  # nats, which a few more parameters never gain by chance
TEST_ROWS = 2000  # enough to show a variance to 3%
TEST_VALUES = 1 << 15  # enough to show a correlation to 0.5%, or 30 outliers in a share of 0.1%


class Revision(NamedTuple):
    """A model to go on from, and about how many nats of evidence there are for it."""

    model: Model
    nats: float

    @classmethod
    def by_value(cls, fit: Fit, found: tuple[Model, float] | None) -> Revision | None:
        """From a model, if any, and the nats that it gains on each value of a row."""
        return found and cls(found[0], found[1] * fit.count * fit.model.dimension)


@dataclass(frozen=True)
class Assumption(ABC):
    """One decision about the model of ``rows``. Only the first two methods must be written."""

    option: ClassVar[str]
    words: ClassVar[dict[str, str]]  # each value of the option, the textbook's first, in words
    parts: ClassVar[tuple[type[Part], ...]] = ()  # those that it brings
    reported: ClassVar[bool] = True  # in ``result.decisions``
    has_rivals: ClassVar[bool] = False  # searches begin with the textbook's value
    needs_rows: ClassVar[bool] = False  # relaxing it changes the invariants

    choices: Mapping[str, str]  # the user's, by option
    rows: Rows
    null: Model  # noise alone, with the rows' power spectrum
    seed: int

    @property
    def choice(self) -> str:
        return self.choices[self.option]

    @staticmethod
    @abstractmethod
    def decision(model: Model) -> str:
        """The value that ``model`` has."""

    @abstractmethod
    def imposed(self, model: Model, value: str) -> Model:
        """``model`` with that value."""

    def reconciled(self, model: Model) -> Model:
        """``model`` with this decision kept, in a form that suits the others."""
        return model

    def rivals(self, model: Model, pilot: Batch) -> list[Model]:
        """Alternatives to a start that deserve a search of their own. Only while `is_open`."""
        return []

    def screened(self, model: Model) -> Model:
        """A start for the fit, after whatever cheap test can be made first. Only for ``auto``."""
        return model

    def tested(self, fit: Fit) -> Revision | None:
        """A better model, if the fit to all rows calls for one. Only while `is_open`."""
        return None

    @classmethod
    def textbook(cls) -> str:
        return next(iter(cls.words))

    @property
    def is_open(self) -> bool:
        return self.choice == "auto"

    def loosened(self, model: Model, pilot: Batch, num_classes: int) -> Model:
        """For the search for a start, in which a wrong assumption could cost a class."""
        return model

    def retuned(self, model: Model, pilot: Batch) -> Model:
        """Now and then in that search, for what the M step does not fit. Only while `is_open`."""
        return model

    def tightened(self, model: Model, pilot: Batch) -> Model:
        """After that search: the assumption taken back, unless the pilot contradicts it."""
        return model

    def finished(self, model: Model) -> Model:
        """The final estimate, with whatever the likelihood has left out."""
        return model
