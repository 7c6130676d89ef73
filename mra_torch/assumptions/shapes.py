"""Rows with no noise to speak of, such as outlines, whose classes vary in shape.

Taken for coloured noise, that variation would leave the classes to be told apart by their faintest
kinks. So it is taken for white, and the likelihood, which then counts each sample of a smooth
residual as new evidence, is believed less.
"""

import math
from functools import lru_cache

from mra_torch.model import Model

NOISELESS = 2e-3  # the upper half of the rows' spectrum, over its mean. Tuned on outlines.
DOUBT = 0.05  # nats per value: a new assumption must explain a tenth of what is left


@lru_cache(maxsize=1)  # A fit asks often, about one model.
def is_noiseless(null: Model) -> bool:
    """Whether the rows are so smooth that they can hold next to no white noise."""
    spectrum = null.noise.variance[:, 1:]
    # Coefficients that are left out, as many of an image's are, say nothing of the noise.
    used = spectrum.where(null.noise.dof[:, 1:] > 0, math.nan)
    top = used[:, spectrum.shape[1] // 2 :].nanmedian(1).values
    return bool((top < NOISELESS * spectrum.mean(1))[null.noise.dof.any(1)].all())


def takes_shapes(model: Model, null: Model) -> bool:
    return not model.noise.memory and is_noiseless(null)


def doubt(model: Model, null: Model, count: int) -> float:
    """The nats that a new assumption may gain on ``count`` rows by lending ``model`` more shapes."""
    return DOUBT * model.dimension * count * takes_shapes(model, null)
