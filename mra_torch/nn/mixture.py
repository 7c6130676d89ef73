"""The model of multi-reference alignment as a layer with learnable parameters."""

import math
from typing import Self

import torch
from torch import Tensor

from mra_torch.assumptions.shifts import FractionalShifts
from mra_torch.basis.samples import SampleBasis
from mra_torch.core.errors import InputError
from mra_torch.core.limits import MAX_CLASSES, check_count, check_range
from mra_torch.core.shifts import degrees_of_freedom
from mra_torch.likelihood.e_step import Likelihood
from mra_torch.model import TEXTBOOK, Batch, Model, Noise, Operator, Shifts
from mra_torch.nn.layer import RowLayer, spectrum
from mra_torch.results.result import Result

MAX_OVERSAMPLE = 1024  # finer than any posterior that float32 resolves


class Mixture(RowLayer):
    """K signals, uniformly shifted, in white noise: ``(..., d)`` to each row's log likelihood ``(...)``.

    The parameters are ``signals``, ``logits`` (of the weights) and ``log_sigma`` (per channel).

    Parameters
    ----------
    oversample
        Shifts per sample. Above 1 they are fractional.
    """

    def __init__(
        self,
        d: int,
        num_classes: int,
        channels: int | None = None,
        *,
        sigma: float = 1.0,
        oversample: int = 1,
    ) -> None:
        super().__init__(d, channels)
        self.num_classes = check_count("Mixture's num_classes", num_classes, 1, MAX_CLASSES)
        self.oversample = check_count("Mixture's oversample", oversample, 1, MAX_OVERSAMPLE)
        self.initial_sigma = check_range("Mixture's sigma", sigma, 1e-30)
        self.signals = torch.nn.Parameter(torch.empty(self.num_classes, *self.row_shape))
        self.logits = torch.nn.Parameter(torch.empty(self.num_classes))
        self.log_sigma = torch.nn.Parameter(torch.empty(self.row_shape[:-1]))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Faint signals give soft posteriors, so every class learns from the first step.
        deviation = 2 * self.initial_sigma / math.prod(self.row_shape) ** 0.5
        torch.nn.init.normal_(self.signals, std=deviation)
        torch.nn.init.zeros_(self.logits)
        torch.nn.init.constant_(self.log_sigma, math.log(self.initial_sigma))

    @classmethod
    def from_result(cls, result: Result) -> Self:
        """A layer with the signals, weights and σ of ``result``, on its device and in its dtype."""
        signals, model = result.signals, result.model
        if signals.is_complex() or not isinstance(result.basis, SampleBasis):
            raise InputError(
                f"Mixture expected a result for real rows, got {signals.dtype} signals of "
                f"shape {tuple(signals.shape)}."
            )
        oversample = min(math.ceil(model.group.size / model.d), MAX_OVERSAMPLE)
        channels = model.channels if signals.ndim == 3 else None
        with torch.random.fork_rng([]):
            layer = cls(model.row_length, len(signals), channels, oversample=oversample)
        sigma = torch.as_tensor(result.sigma).to(signals).maximum(1e-6 * signals.std())
        logits, log_sigma = (
            result.weights.clamp_min(1e-12).log(),
            sigma.log().view_as(layer.log_sigma),
        )
        state = {"signals": signals, "logits": logits, "log_sigma": log_sigma}
        layer.load_state_dict({name: value.clone() for name, value in state.items()}, assign=True)
        return layer

    @property
    def weights(self) -> Tensor:
        return self.logits.softmax(0)

    @property
    def sigma(self) -> Tensor:
        return self.log_sigma.exp()

    def _joint(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The log density with each class and shift: ``(..., K, shifts)`` plus ``(...)``."""
        rows, signals, d = self.rows(x), self.rows(self.signals), self.d
        dtype, leading = torch.promote_types(rows.dtype, signals.dtype), rows.shape[:-2]
        rows, signals = rows.to(dtype).reshape(-1, *rows.shape[-2:]), signals.to(dtype)
        log_sigma = self.log_sigma.to(dtype).reshape(-1, 1)
        # Residuals are differences of norms, which a large common offset would swamp.
        offset, scale = signals.mean((0, 2))[:, None], (-log_sigma).exp()
        dof = degrees_of_freedom(d, x.device).to(dtype).expand(len(scale), -1)
        weights = self.logits.to(dtype).softmax(0).clamp_min(torch.finfo(dtype).tiny)
        group = Shifts(d) if self.oversample == 1 else FractionalShifts(d, self.oversample * d)
        # torch.compile cannot trace a dataclass's defaults.
        parts = {**TEXTBOOK, "group": group, "noise": Noise(dof.sign(), dof)}
        model = Model(spectrum((signals - offset) * scale), weights, **parts)
        batch = Batch(spectrum((rows - offset) * scale), Operator())
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            likelihood = Likelihood(model, dtype)
            joint = likelihood.joint(likelihood.terms(likelihood.project(batch)))
        constant = (joint.constant - d * log_sigma.sum()).to(dtype)
        return joint.logits.reshape(*leading, *joint.logits.shape[1:]), constant.reshape(leading)

    def forward(self, x: Tensor) -> Tensor:
        logits, constant = self._joint(x)
        return logits.logsumexp((-2, -1)) + constant

    def posterior(self, x: Tensor) -> Tensor:
        """``(..., K, oversample · d)``: the probability of each class and shift together."""
        logits = self._joint(x)[0]
        return logits.flatten(-2).softmax(-1).view_as(logits)

    def class_posterior(self, x: Tensor) -> Tensor:
        """``(..., K)``."""
        return self.posterior(x).sum(-1)

    def shift_posterior(self, x: Tensor) -> Tensor:
        """``(..., oversample · d)``."""
        return self.posterior(x).sum(-2)

    def align(self, x: Tensor) -> Tensor:
        """Each row shifted back onto its signal, averaged over the posterior; shaped like ``x``."""
        turns = torch.fft.rfft(self.shift_posterior(x))[..., None, : self.d // 2 + 1]
        aligned = torch.fft.rfft(self.rows(x)) * turns.conj()
        return self.unchannelled(torch.fft.irfft(aligned, n=self.d))

    def denoise(self, x: Tensor) -> Tensor:
        """The posterior mean of each row without its noise, at the row's own shift."""
        turns = torch.fft.rfft(self.posterior(x))[..., None, : self.d // 2 + 1]
        clean = (torch.fft.rfft(self.rows(self.signals)) * turns).sum(-3)
        return self.unchannelled(torch.fft.irfft(clean, n=self.d))

    def extra_repr(self) -> str:
        sizes = f"num_classes={self.num_classes}, oversample={self.oversample}"
        return f"{super().extra_repr()}, {sizes}"
