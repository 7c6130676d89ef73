"""Is the noise of each channel independent of the others'?"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from mra_torch.assumptions.base import SIGNIFICANT, TEST_ROWS, TEST_VALUES, Assumption, Revision
from mra_torch.core.errors import InputError
from mra_torch.core.fourier import half_spectrum
from mra_torch.core.tensors import power
from mra_torch.likelihood.fit import Fit
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import NOISE_FLOOR, Batch, Channels, Mask, Model, Noise

# Nats per value below which a correlation changes no error by more than a percent or two.
LEAST_EFFECT = 0.01
EMPTY = 1e-10  # A combination of channels with less variance is only the rounding of float32.


def _mixed(matrix: Tensor, values: Tensor) -> Tensor:
    """``matrix`` applied to the channels of ``values (..., C, F)``."""
    if not values.is_complex():
        return matrix.to(values.dtype) @ values
    parts = _mixed(matrix, torch.view_as_real(values.resolve_conj()).flatten(-2))
    return torch.view_as_complex(parts.unflatten(-1, (-1, 2)))


def _in_all(present: Tensor, mixed: Tensor) -> Tensor:
    """The samples that the ``mixed (C,)`` channels' components have: each needs all of those."""
    return (present | ~mixed[:, None]).all(1, True).where(mixed[:, None], present)


@dataclass(frozen=True, eq=False)
class PrincipalChannels(Channels):
    """The model's channels are the principal components of the noise, each with its own spectrum."""

    kind = "correlated"
    schema: ClassVar = {"rotation": "rotation"}

    rotation: Tensor  # (C, C), orthogonal: from the rows' channels to the model's

    def read(self, batch: Batch, d: int) -> Batch:
        operator = batch.operator
        if isinstance(operator, Mask):
            operator = Mask(_in_all(operator.present, self.rotation.diagonal().abs() < 1))
        return Batch(_mixed(self.rotation, batch.coefficients), operator)

    def shown(self, signals: Tensor, d: int) -> Tensor:
        return _mixed(self.rotation.T, signals)

    def shown_variance(self, variance: Tensor, d: int) -> Tensor:
        return _mixed(self.rotation.T.square(), variance)

    @property
    def num_parameters(self) -> int:
        return math.comb(len(self.rotation), 2)


def _rotation(model: Model) -> Tensor:
    if isinstance(model.channel_noise, PrincipalChannels):
        return model.channel_noise.rotation
    return torch.eye(model.channels, dtype=model.weights.dtype, device=model.device)


def _effect(covariance: Tensor) -> float:
    """The nats per value that knowing the channels' correlation gains."""
    scale = covariance.diagonal().add(EMPTY).rsqrt()
    correlation = (covariance * scale * scale[:, None]).fill_diagonal_(1 + 1e-9)
    return -float(torch.linalg.slogdet(correlation)[1]) / (2 * len(scale))


class IndependentChannels(Assumption):
    option, parts = "channel_noise", (PrincipalChannels,)
    words: ClassVar = {
        "independent": "independent channels",
        "correlated": "noise shared by channels",
    }
    needs_rows = True

    @staticmethod
    def decision(model: Model) -> str:
        return model.channel_noise.kind

    @property
    def is_open(self) -> bool:
        """The components are tested even if the user has said that there are some."""
        return self.choice != "independent" and self.null.channels > 1

    def _revised(self, model: Model, rows: Batch, value: str) -> tuple[Model, float] | None:
        """With the channels that ``rows`` call for, if those are others; and the nats per value."""
        if value == "correlated" and not self._affordable:
            raise InputError(
                "With channel_noise=correlated, a gap in one channel costs that sample in all, and "
                "these rows would lose over half. Leave out the channels with most gaps."
            )
        rows = rows[: min(TEST_ROWS, max(TEST_VALUES // model.row_length, 8 * len(model)))]
        residuals, old = Residuals.of(model, rows, self.seed), _rotation(model)
        live = self.null.noise.dof.any(1)
        times = (residuals.regular | ~model.noise.dof.any(1, True)).all(1, True)
        samples = (residuals.centred()[0] * times).double()
        samples = _mixed(old.T, samples) if model.is_rotated else samples
        count = float(times.sum()) + 1e-9
        covariance = torch.einsum("nat,nbt->ab", samples, samples) / count
        by_chance = (model.channels + SIGNIFICANT * 2) / count * (1 + 3 * model.noise.memory)
        least, effect = LEAST_EFFECT + by_chance, _effect(covariance)
        if value == "auto":
            kept = isinstance(model.channel_noise, PrincipalChannels)
            value = (
                "correlated" if effect > least / (1 + kept) and self._affordable else "independent"
            )
        effect = _effect(old @ covariance @ old.T) if value == "correlated" else 0.0
        if value == self.decision(model) and effect < least:
            return None
        new, part = torch.eye(len(old), dtype=old.dtype, device=old.device), Channels()
        if value == "correlated":
            new[live[:, None] & live] = torch.linalg.eigh(covariance[live][:, live])[1].T.flatten()
            part = PrincipalChannels(new)
        spectrum = power(half_spectrum(_mixed(new, samples))).sum(0) * (model.d / count)
        return self._turned(replace(model, channel_noise=part), new @ old.T, spectrum), effect

    def _turned(self, model: Model, turn: Tensor, spectrum: Tensor) -> Model:
        """``model``, whose frame has been turned, with its signals turned too and this noise."""
        rows = model.read(self.rows.sample[:64]).coefficients
        varies = power(rows[..., 1:]).mean((0, 2))[:, None] > EMPTY
        dof, live = model.noise.dof, model.noise.dof.any(1)
        dof = torch.cat([dof[live, :1].amin(0), dof[:, 1:].amax(0)]) * varies
        spectrum[:, 0] = torch.where(dof[:, 0] > 0, spectrum[:, 0], spectrum[:, 1])
        noise = Noise(spectrum.clamp_min(NOISE_FLOOR), dof)
        model = model.with_parts(lambda x: x.resized(model.d, model.d))  # The prior starts again.
        kind = type(model.noise) if model.noise.memory else Noise
        return replace(model, signals=_mixed(turn, model.signals), noise=kind.like(noise))

    @cached_property
    def _affordable(self) -> bool:
        """Whether most samples that are present remain, when one gap costs every channel."""
        operator = self.rows.sample[:TEST_ROWS].operator
        if not isinstance(operator, Mask):
            return True
        kept = _in_all(operator.present, self.null.noise.dof.any(1))
        return bool(kept.sum() > operator.present.sum() / 2)

    def imposed(self, model: Model, value: str) -> Model:
        if value == self.decision(model):
            return model
        revised = self._revised(model, self.rows.sample, value)
        return model if revised is None else revised[0]

    def loosened(self, model: Model, pilot: Batch, num_classes: int) -> Model:
        return self.retuned(model, pilot) if self.is_open else model

    def retuned(self, model: Model, pilot: Batch) -> Model:
        revised = self._revised(model, pilot, self.choice)
        return model if revised is None else revised[0]

    def tested(self, fit: Fit) -> Revision | None:
        revised = self._revised(fit.estimate, self.rows.sample, self.choice)
        return Revision.by_value(fit, revised)
