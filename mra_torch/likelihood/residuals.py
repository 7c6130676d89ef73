"""What a model leaves of some rows: the evidence for most tests of its assumptions."""

from dataclasses import dataclass, fields
from functools import cached_property

import torch
from torch import Tensor

from mra_torch.core.devices import generator, normal
from mra_torch.core.fourier import samples_of
from mra_torch.core.shifts import nearest_sample
from mra_torch.core.tensors import add_at
from mra_torch.likelihood.e_step import Likelihood
from mra_torch.model import Batch, Innovations, Model


@dataclass(frozen=True)
class Residuals:
    """Each of n rows less its signal, at a class and shift drawn from its posterior.

    If the model is right these are distributed as its noise, however uncertain the alignment. They
    are in the signals' coordinates, but not shifted back, and are scaled to one noise level.
    """

    model: Model
    coefficients: Tensor  # (n, C, F); what is at the gaps means nothing
    fitted: Tensor  # (n, C, F): the signal that was taken away
    whitened: Tensor  # (n, C, d): 0 at the gaps
    weights: Tensor  # (n, C, d): 0 at the gaps, and small at outliers
    levels: Tensor  # (n, 1, 1): what each row was divided by
    gains: Tensor  # (n, 1, 1): without their signs
    variants: Tensor  # (n,): the class and its reflection
    elements: Tensor  # (n,): the shift

    @classmethod
    def of(cls, model: Model, batch: Batch, seed: int) -> Residuals:
        likelihood, random, found = Likelihood(model), generator(seed, 5, device=model.device), []
        for chunk in likelihood.chunks([batch]):
            logits, _, precision, gain = likelihood.joint(likelihood.terms(chunk))
            edges = logits.flatten(1).softmax(1).cumsum(1)
            draws = torch.rand(len(edges), 1, generator=random, device=model.device)
            cells = (edges[:, :-1] < draws * edges[:, -1:]).sum(1)
            variants, places = cells // chunk.group.size, cells % chunk.group.size
            index = torch.arange(len(cells), device=model.device), variants, places
            elements = chunk.group.element(places, variants)
            root = torch.ones_like(edges[:, 0]) if precision is None else precision[index].sqrt()
            root = root[:, None, None]
            fitted = model.group.act(likelihood.signals.to(chunk.seen)[variants], elements)
            gains = torch.ones_like(root)
            if gain is not None:
                mean, variance = (x.expand_as(logits)[index][:, None, None] for x in gain)
                gains = mean + variance.sqrt() / root * normal(mean.shape, random, model.device)
                fitted *= gains
            operator, left = chunk.operator, (chunk.seen - chunk.operator.forward(fitted)) * root
            whitened = operator.whitened(left, model.group, model.noise)
            weights = operator.weights if isinstance(operator, Innovations) else root.new_ones(())
            weights = weights.expand_as(whitened)
            found.append((left, fitted, whitened, weights, 1 / root, gains, variants, elements))
        return cls(model, *map(torch.cat, zip(*found, strict=True)))

    def first(self, count: int) -> Residuals:
        tensors = (getattr(self, field.name) for field in fields(self)[1:])
        return Residuals(self.model, *(x[:count] for x in tensors))

    @property
    def regular(self) -> Tensor:
        """``(n, C, d)``: the samples that are present, and are not outliers."""
        return self.weights > 0.3

    @property
    def labels(self) -> Tensor:
        return self.variants // len(self.model.reflections.elements)

    @property
    def signs(self) -> Tensor:
        """``(n, 1, 1)``."""
        signs = self.levels.new_tensor(self.model.reflections.signs)
        return signs[self.variants % len(signs), None, None]

    def aligned(self, coefficients: Tensor) -> Tensor:
        """``coefficients (n, C, F)``, each row's shifted and reflected back onto its class."""
        model, count = self.model, len(self.model.reflections.elements)
        back = model.group.act(coefficients, -self.elements % model.group.size)
        if count == 1:
            return back
        first = count * torch.arange(len(back), device=model.device)
        variants = model.reflections.variants(back, model.d, model.row_length)
        return variants[first + self.variants % count]

    @cached_property
    def positions(self) -> Tensor:
        """``(n, C, d)``: the nearest point of the signals ``(K, C, d)`` to each sample, as a flat index."""
        model, d, elements = self.model, self.model.d, self.model.reflections.elements
        shifts = nearest_sample(self.elements, model.group.size, d)
        points = torch.arange(d, device=model.device) - shifts[:, None]
        mirrored = points.new_tensor(elements)[self.variants % len(elements), :1] > 0
        points = points.where(~mirrored, model.row_length - 1 - points) % d
        channels = torch.arange(model.channels, device=model.device)
        first = self.labels[:, None] * model.channels + channels
        return d * first[..., None] + points[:, None]

    def by_position(self, values: Tensor) -> Tensor:
        """``values (n, C, d)``, added up at those points."""
        shape = torch.Size((len(self.model), *values.shape[1:]))
        return add_at(self.positions, values, shape.numel()).view(shape)

    def centred(self) -> tuple[Tensor, Tensor]:
        """The regular samples ``(n, C, d)``, less any baselines; and their means ``(n, C, 1)``."""
        regular = self.regular
        samples = samples_of(self.coefficients, self.model.d) * regular
        means = samples.sum(2, True) / regular.sum(2, True).clamp_min(1)
        return (samples - means * (self.model.noise.dof[:, :1] == 0)) * regular, means
