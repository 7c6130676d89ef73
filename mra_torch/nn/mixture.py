"""The model of multi-reference alignment as a layer with learnable parameters."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from mra_torch.assumptions.edges import OpenEdges
from mra_torch.basis.samples import SampleBasis
from mra_torch.core.errors import InputError
from mra_torch.core.limits import MAX_CLASSES, MAX_LENGTH, check_count, check_range
from mra_torch.core.shifts import degrees_of_freedom
from mra_torch.likelihood.e_step import Likelihood
from mra_torch.model import Batch, Mask, Model, Operator, Shifts
from mra_torch.model.fractional import FractionalShifts
from mra_torch.nn.layer import RowLayer, spectrum
from mra_torch.nn.parts import Parts, probabilities
from mra_torch.nn.scored import Scored
from mra_torch.results.result import Result

MAX_OVERSAMPLE = 1024  # finer than any posterior that float32 resolves


class Mixture(RowLayer):
    """K shifted signals in noise: ``(..., d)`` to each row's log likelihood ``(...)``.

    The parameters are ``signals``, ``logits`` (of the weights), ``log_sigma`` (per channel), and any
    in ``parts``. They start at unit scale; `from_batch` gives a layer that trains in any units. Every
    method takes a boolean ``mask`` that broadcasts to the rows, and is false in their gaps.

    Parameters
    ----------
    oversample
        Shifts per sample. Above 1 they are fractional.
    length
        Of the signals, if the rows are windows on longer ones.
    options
        As in `recover`, without ``"auto"``: ``noise``, ``shift_distribution``, ``row_noise``,
        ``baseline``, ``gain``, ``mirror`` and ``channel_noise``. By default shifts are uniform, and
        the noise is white.
    """

    def __init__(
        self,
        d: int,
        num_classes: int,
        channels: int | None = None,
        *,
        sigma: float = 1.0,
        oversample: int = 1,
        length: int | None = None,
        **options: str,
    ) -> None:
        super().__init__(d, channels)
        self.num_classes = check_count("Mixture's num_classes", num_classes, 1, MAX_CLASSES)
        self.oversample = check_count("Mixture's oversample", oversample, 1, MAX_OVERSAMPLE)
        self.initial_sigma = check_range("Mixture's sigma", sigma, 1e-30)
        self.length = check_count(
            "Mixture's length", self.d if length is None else length, self.d, MAX_LENGTH
        )
        self._add_signals(torch.empty(self.num_classes, *self.row_shape[:-1], self.length))
        self.logits = torch.nn.Parameter(torch.empty(self.num_classes))
        self.log_sigma = torch.nn.Parameter(torch.empty(self.row_shape[:-1]))
        self.parts = Parts(self.num_classes, self.channels or 1, self.length, options)
        self.reset_parameters()

    def _add_signals(self, empty: Tensor) -> None:
        self.signals = torch.nn.Parameter(empty)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "length" not in state:  # 0.1.0 pickled it.
            self.length, self.parts = self.d, Parts(self.num_classes, 1, self.d, {})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes the state of a layer that `from_batch` made too."""
        if prefix + "standard" in state and "signals" in self._parameters:
            offset, scale, standard = (
                state.pop(prefix + x) for x in ("offset", "scale", "standard")
            )
            state[prefix + "signals"] = offset + scale * standard
        super()._load_from_state_dict(state, prefix, *rest)

    def reset_parameters(self) -> None:
        # Faint signals give soft posteriors, so every class learns from the first step.
        deviation = 2 * self.initial_sigma / math.prod(self.row_shape) ** 0.5
        torch.nn.init.normal_(next(self.parameters()), std=deviation)
        torch.nn.init.zeros_(self.logits)
        torch.nn.init.constant_(self.log_sigma, math.log(self.initial_sigma))

    @staticmethod
    def from_batch(
        rows: Tensor, num_classes: int, mask: Tensor | None = None, **options: Any
    ) -> Mixture:
        """A layer that starts at the level and scale of ``rows``, and whose steps are in that scale.

        ``rows`` is ``(n, d)`` or ``(n, C, d)``, with NaN or a false ``mask`` in any gaps. The options are the
        constructor's, but for ``channels`` and ``sigma``, which the rows give.
        """
        if not (isinstance(rows, Tensor) and rows.ndim in (2, 3)):
            raise InputError("Mixture.from_batch expected a tensor of shape (n, d) or (n, C, d).")
        if given := options.keys() & {"channels", "sigma"}:
            raise InputError(f"Mixture.from_batch takes {given.pop()} from the rows. Leave it out.")
        channels = rows.shape[1] if rows.ndim == 3 else None
        layer = StandardisedMixture(rows.shape[-1], num_classes, channels, **options)
        values = layer.rows(rows.detach())
        values = values if mask is None else values.where(layer._present(rows, mask), math.nan)
        layer.to(values.device, values.dtype).calibrate(values.double())
        return layer

    @classmethod
    def from_result(cls, result: Result, **options: Any) -> Self:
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
            layer = cls(
                model.row_length,
                len(signals),
                channels,
                oversample=oversample,
                length=None,
                **options,
            )
        sigma = torch.as_tensor(result.sigma).to(signals).maximum(1e-6 * signals.std())
        logits, log_sigma = (
            result.weights.clamp_min(1e-12).log(),
            sigma.log().view_as(layer.log_sigma),
        )
        state = {"signals": signals, "logits": logits, "log_sigma": log_sigma}
        layer.to(signals.device, signals.dtype).load_state_dict(layer.state_dict() | state)
        return layer

    @property
    def weights(self) -> Tensor:
        return self.logits.softmax(0)

    @property
    def sigma(self) -> Tensor:
        return self.log_sigma.exp()

    def _present(self, x: Tensor, mask: Any) -> Tensor:
        """``(n, C, d)``."""
        is_mask = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.ndim <= x.ndim
        if not is_mask or any(
            a not in (1, b) for a, b in zip(mask.shape[::-1], x.shape[::-1], strict=False)
        ):
            got = (
                f"{mask.dtype} {tuple(mask.shape)}"
                if isinstance(mask, Tensor)
                else type(mask).__name__
            )
            raise InputError(
                f"Mixture expected a boolean mask for rows {tuple(x.shape)}, got {got}."
            )
        present = mask.expand(x.shape).reshape(-1, self.channels or 1, self.d)
        # Shared noise cannot be taken out of a sample unless all channels have it.
        return (
            present.all(1, True).expand_as(present)
            if "channel_noise" in self.parts.options
            else present
        )

    def _scored(self, x: Tensor, mask: Tensor | None) -> Scored:
        rows, options = self.rows(x), self.parts.options
        signals = self.signals if self.channels else self.signals[:, None]
        dtype, leading = torch.promote_types(rows.dtype, signals.dtype), rows.shape[:-2]
        rows, signals = rows.to(dtype).reshape(-1, *rows.shape[-2:]), signals.to(dtype)
        log_sigma, length = self.log_sigma.to(dtype).reshape(-1, 1), self.length
        # Residuals are differences of norms, which a large common offset would swamp. A gain
        # multiplies that offset too, unless it is lost in a baseline.
        offset = signals.mean((0, 2))[:, None] * ("gain" not in options or "baseline" in options)
        present = None if mask is None else self._present(x, mask)
        rows = rows if present is None else rows.where(present, offset)

        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            white = [self.parts.unmixed((y - offset) * (-log_sigma).exp()) for y in (signals, rows)]
            parts = self.parts(
                degrees_of_freedom(length, x.device).to(dtype).expand(len(offset), -1)
            )
            points = self.oversample * length
            parts["group"] = (
                Shifts(length) if points == length else FractionalShifts(length, points)
            )
            if length > self.d:
                parts["edges"] = OpenEdges(self.d)
            model = Model(spectrum(white[0]), probabilities(self.logits.to(dtype)), **parts)
            batch = Batch(spectrum(white[1]), Operator() if present is None else Mask(present))
            likelihood = Likelihood(model, dtype, whole=True)
            joint = likelihood.joint(likelihood.terms(likelihood.project(batch)))

        present = torch.ones_like(rows[:1], dtype=torch.bool) if present is None else present
        counts = (present.sum(2) - int("baseline" in options)).clamp_min(0)
        constant = (joint.constant - (counts * log_sigma.T).sum(1)).to(dtype)
        elements = model.reflections.elements
        shape = self.num_classes, len(elements)
        gains = 1.0 if joint.gain is None else joint.gain[0].unflatten(1, shape)
        logits = joint.logits.unflatten(1, shape)
        return Scored(logits, constant, gains, rows, present, signals, elements, leading)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        scored = self._scored(x, mask)
        return scored.shaped(scored.logits.logsumexp((1, 2, 3)) + scored.constant)

    def posterior(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """``(..., K, oversample · length)``: the probability of each class and shift together."""
        scored = self._scored(x, mask)
        return scored.shaped(scored.posterior.sum(2))

    def class_posterior(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """``(..., K)``."""
        return self.posterior(x, mask).sum(-1)

    def shift_posterior(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """``(..., oversample · length)``."""
        return self.posterior(x, mask).sum(-2)

    def align(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Each row moved back onto its signal, averaged over the posterior; shaped like a signal.

        What the row does not show is first filled in as by `denoise`.
        """
        scored = self._scored(x, mask)
        whole = mask is None and self.length == self.d
        filling = None if whole else scored.clean("baseline" in self.parts.options)
        return self.unchannelled(scored.shaped(scored.aligned(filling)))

    def denoise(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The posterior mean of each row without its noise or gaps, at the row's own shift."""
        scored = self._scored(x, mask)
        clean = scored.clean("baseline" in self.parts.options)[..., : self.d]
        return self.unchannelled(scored.shaped(clean))

    def extra_repr(self) -> str:
        sizes = (
            f"num_classes={self.num_classes}, oversample={self.oversample}, length={self.length}"
        )
        return f"{super().extra_repr()}, {sizes}"


class StandardisedMixture(Mixture):
    """Its parameter is ``standard``, of order one, because Adam's steps do not follow the units."""

    offset: Tensor
    scale: Tensor

    def _add_signals(self, empty: Tensor) -> None:
        self.standard = torch.nn.Parameter(empty)
        self.register_buffer("offset", torch.zeros(*self.row_shape[:-1], 1))
        self.register_buffer("scale", torch.ones(*self.row_shape[:-1], 1))

    @property
    def signals(self) -> Tensor:  # type: ignore[override]
        return self.offset + self.scale * self.standard

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.log_sigma.add_(self.scale.log()[..., 0])

    def calibrate(self, rows: Tensor) -> None:
        """To ``rows (n, C, d)``. Neither signs nor baselines are part of the scale."""
        options, rows = self.parts.options, rows.where(rows.isfinite(), math.nan)
        if options.get("gain") == "signed":
            rows = rows * rows[:, :1].nanmean(2, True).signbit().mul(-2).add(1)
        offset = rows.nanmean((0, 2))[:, None]
        level = rows.nanmean(2, True) if "baseline" in options else offset
        scale = (rows - level).square().nanmean((0, 2)).sqrt()
        if not ((scale > 0) & scale.isfinite()).all():
            raise InputError("Mixture.from_batch expected finite rows that vary in every channel.")
        self.offset.copy_(offset.view_as(self.offset))
        self.scale.copy_(scale.view_as(self.scale))
        self.reset_parameters()
