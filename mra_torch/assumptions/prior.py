"""Should the signals have a prior?

Near the noise floor maximum likelihood fits the noise. A Gaussian prior is learnt whose variance
falls with frequency as a power law, perhaps past a knee, chosen by marginal likelihood. Far from
the floor it does nothing, so it needs no test.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from mra_torch.assumptions.base import Assumption
from mra_torch.core.tensors import power
from mra_torch.model import Batch, Model, Noise, Prior

# From white signals to very smooth ones, in steps finer than the data can tell apart.
EXPONENTS = (0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 5, 6, 8)
KNEE_EXPONENTS = (2, 4, 6, 8, 12)
KNEE_NATS = 3.0  # what a knee must gain, being one more parameter
# A coefficient this many times above its expected power (one in 3,000 is) has a variance of its
# own, so that a lone tone is not shrunk away.
OUTLIER = 8.0


def _shapes(frequencies: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The candidate variances at frequencies 1 and up, and the price of each."""
    frequency = torch.arange(1, frequencies, dtype=like.dtype, device=like.device)
    knees = like.new_tensor([1.7**i for i in range(1, 20) if 1.7**i < frequencies])
    plain = frequency ** -like.new_tensor(EXPONENTS)[:, None]
    bent = 1 / (1 + (frequency / knees[:, None, None]) ** like.new_tensor(KNEE_EXPONENTS)[:, None])
    shapes = torch.cat([plain, bent.flatten(0, 1)])
    return shapes, KNEE_NATS * (torch.arange(len(shapes), device=like.device) >= len(plain))


def _learn(estimate: Tensor, variance: Tensor, noise: Noise) -> Tensor:
    """The prior variance ``(K, C, F)`` of signals seen as ``estimate`` with this ``variance``."""
    seen = power(estimate)
    # Classes share the prior, so each coefficient enters through their precision-weighted mean.
    trust = 1 / (variance + seen.mean(0) + 1e-300) ** 2
    y, error = ((x * trust).sum(0) / trust.sum(0) for x in (seen, variance))
    counts = (noise.dof / 2 * trust.sum(0) / trust.amax(0))[:, 1:]
    y, error = y[:, 1:], error[:, 1:]
    shapes, prices = _shapes(seen.shape[-1], seen)
    shapes = shapes[:, None]

    def scoring_step(total: Tensor) -> tuple[Tensor, Tensor]:
        weight = counts * shapes / total**2
        information = (weight * shapes).sum(2, True).clamp_min(1e-300)
        return (weight * (y - error)).sum(2, True) / information, information

    # An amplitude below its own standard error is no evidence that the signal is that weak.
    least = scoring_step(error)[1].rsqrt() / 2
    amplitude = torch.maximum(scoring_step(y + error)[0], least)
    for _ in range(5):
        target = torch.maximum(scoring_step(amplitude * shapes + error)[0], least)
        amplitude = (amplitude * target).sqrt()
    total = amplitude * shapes + error
    best = ((counts * (total.log() + y / total)).sum((1, 2)) + prices).argmin()
    # The mean is not part of the law; its prior is as wide as one row's spread.
    means = noise.variance[:, :1] + seen[..., :1].amax(0)
    law = torch.cat([means, (amplitude * shapes)[best]], 1).clamp_min(1e-30)
    return torch.where(seen > OUTLIER * (law + variance), seen, law)


@dataclass(frozen=True, eq=False)
class PowerLawPrior(Prior):
    kind = "power_law"
    schema: ClassVar = {"variance": "variance"}

    variance: Tensor  # (K, C, F)

    @property
    def precision(self) -> Tensor:
        return 1 / self.variance

    def learned(self, estimate: Tensor, variance: Tensor, noise: Noise) -> Self:
        return type(self)(_learn(estimate, variance, noise))

    def select(self, classes: Any) -> Self:
        return type(self)(self.variance[classes])

    def resized(self, old: int, new: int) -> Self:
        """To be learnt again."""
        shape = *self.variance.shape[:2], new // 2 + 1
        return type(self)(self.variance.new_full(shape, torch.inf))


class FlatPrior(Assumption):
    option, parts, reported = "prior", (PowerLawPrior,), False
    words: ClassVar = {"none": "no prior"}

    @staticmethod
    def decision(model: Model) -> str:
        return "auto" if isinstance(model.prior, PowerLawPrior) else "none"

    def imposed(self, model: Model, value: str) -> Model:
        return replace(model, prior=Prior())

    def reconciled(self, model: Model) -> Model:
        return self.screened(model) if self.is_open and type(model.prior) is Prior else model

    def screened(self, model: Model) -> Model:
        return replace(model, prior=PowerLawPrior(torch.full_like(model.signals.real, torch.inf)))

    def loosened(self, model: Model, pilot: Batch, num_classes: int) -> Model:
        return self.imposed(model, "none")
