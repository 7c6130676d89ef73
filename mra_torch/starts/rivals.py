"""Starts under other assumptions.

Signs, mirrors, gains, open edges and outliers all change what the classes are, so a start that was
found without them cannot simply be refined. Each gets a search of its own.
"""

import math
from collections.abc import Callable
from functools import cache

from mra_torch.assumptions.base import DECISIVE
from mra_torch.assumptions.outliers import has_a_spike
from mra_torch.assumptions.together import Assumptions
from mra_torch.likelihood.em import pilot_margin
from mra_torch.likelihood.information import ALIGNABLE_SNR
from mra_torch.likelihood.patterns import explains
from mra_torch.model import Batch, Model
from mra_torch.starts.search import Search


def challenged(
    start: Model, pilot: Batch, assumptions: Assumptions, begin: Callable[[], Search]
) -> Model:
    """``start``, unless the user's choices or a decisively better rival replace it.

    ``begin`` gives a search on ``pilot``, and is called only if one is needed.
    """
    classes, search = start.num_classes, cache(begin)

    def improved(model: Model, hurdle: float = -math.inf) -> tuple[Model, float]:
        return search().improve(assumptions.loosened(model, pilot, classes), classes, hurdle)

    best, to_beat = start, None
    # No rival can do much where aligned rows leave nothing but white noise.
    textbook = not (best.noise.memory or best.scales_rows) and best.row_snr.min() > ALIGNABLE_SNR
    explained = textbook and not has_a_spike(best) and explains(best, pilot)
    for _ in () if explained else assumptions.all:  # Each winner may make a case for another.
        for rival in assumptions.rivals(best, pilot):
            if to_beat is None:
                to_beat = search().polish(assumptions.loosened(best, pilot, classes))[1]
            doubt = assumptions.doubt(best, rival, len(pilot))
            hurdle = to_beat + pilot_margin(best, pilot) + DECISIVE + doubt
            trial, value = improved(rival, hurdle)
            if value > hurdle:
                best, to_beat = trial, value
                break
        else:
            break
    for assumption in (x for x in assumptions.all if x.has_rivals):
        if assumption.choice not in ("auto", assumption.decision(best)):
            best = improved(assumption.imposed(best, assumption.choice))[0]
    return start if best is start else assumptions.tightened(best, pilot)
