"""Is a reversed signal a class of its own?"""

from typing import ClassVar

from mra_torch.assumptions import reflections
from mra_torch.assumptions.base import Assumption, Revision
from mra_torch.assumptions.reflections import MIRROR, Reflected
from mra_torch.likelihood.fit import Fit
from mra_torch.model import Batch, Model


class SeparateMirrors(Assumption):
    option, parts = "mirror", (Reflected,)
    words: ClassVar = {"separate": "no reversed rows", "together": "some rows reversed"}
    has_rivals = needs_rows = True

    @staticmethod
    def decision(model: Model) -> str:
        return "together" if reflections.reflects(model, MIRROR) else "separate"

    def imposed(self, model: Model, value: str) -> Model:
        return reflections.with_reflection(model, MIRROR, value == "together")

    def rivals(self, model: Model, pilot: Batch) -> list[Model]:
        return reflections.rivals(model, MIRROR, pilot, self.null)

    def tested(self, fit: Fit) -> Revision | None:
        return reflections.tested(fit, MIRROR, self.rows.sample)

    def tightened(self, model: Model, pilot: Batch) -> Model:
        return reflections.upright(model)
