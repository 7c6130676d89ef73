"""All the assumptions at once."""

from collections.abc import Iterator
from functools import reduce

from mra_torch.assumptions import shapes
from mra_torch.assumptions.base import Revision
from mra_torch.assumptions.noise import with_given_noise
from mra_torch.assumptions.options import Settings
from mra_torch.assumptions.registry import ASSUMPTIONS
from mra_torch.data.rows import Rows
from mra_torch.likelihood.fit import Fit
from mra_torch.model import Batch, Model


def decisions(model: Model) -> dict[str, str]:
    """In the words of the options that would force them."""
    return {x.option: x.decision(model) for x in ASSUMPTIONS if x.reported}


def relaxed(model: Model) -> set[str]:
    """The options in which ``model`` is not the textbook's."""
    return {x.option for x in ASSUMPTIONS if x.decision(model) != x.textbook()}


class Assumptions:
    """Each method calls its namesake in every `Assumption`, in the order of the list."""

    def __init__(self, rows: Rows, null: Model, settings: Settings) -> None:
        self.variance, self.null = settings.variance, null
        self.all = [kind(vars(settings.options), rows, null, settings.seed) for kind in ASSUMPTIONS]

    def imposed(self, model: Model) -> Model:
        """``model`` made to obey the user's choices."""
        for assumption in self.all:
            if assumption.choice != "auto":
                model = assumption.imposed(model, assumption.choice)
            model = assumption.reconciled(model)
        return with_given_noise(model, self.variance)

    def screened(self, model: Model) -> Model:
        undecided = (x for x in self.all if x.choice == "auto")
        return self.imposed(reduce(lambda model, x: x.screened(model), undecided, model))

    def tested(self, fit: Fit) -> list[Revision]:
        revisions = (assumption.tested(fit) for assumption in self.all if assumption.is_open)
        return [x for x in revisions if x and x.nats >= self.doubt(fit.model, x.model, fit.count)]

    def doubt(self, old: Model, new: Model, count: int) -> float:
        """The nats on ``count`` rows that are no reason to go from ``old`` to ``new``."""
        adopted = relaxed(new) - relaxed(old)
        return shapes.doubt(old, self.null, count) * bool(adopted and "edges" not in adopted)

    def rivals(self, model: Model, pilot: Batch) -> Iterator[Model]:
        return (rival for x in self.all if x.is_open for rival in x.rivals(model, pilot))

    def unrivalled(self, model: Model) -> Model:
        """Without what only comes from a rival."""
        others = (x for x in self.all if x.has_rivals)
        return reduce(lambda model, x: x.imposed(model, x.textbook()), others, model)

    def loosened(self, model: Model, pilot: Batch, num_classes: int) -> Model:
        return reduce(lambda model, x: x.loosened(model, pilot, num_classes), self.all, model)

    def retuned(self, model: Model, pilot: Batch) -> Model:
        undecided = (x for x in self.all if x.is_open)
        return reduce(lambda model, x: x.retuned(model, pilot), undecided, model)

    def tightened(self, model: Model, pilot: Batch) -> Model:
        return reduce(lambda model, x: x.tightened(model, pilot), self.all, model)

    def finished(self, model: Model) -> Model:
        return reduce(lambda model, x: x.finished(model), self.all, model)
