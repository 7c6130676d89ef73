"""Between rounds: pruning, splitting and centring the classes, on a pilot of aligned particles."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mra_torch.basis.disc import DiscBasis
from mra_torch.basis.offsets import THOROUGH, Screen, stencil
from mra_torch.core.fourier import harmonics
from mra_torch.core.tensors import power
from mra_torch.images.disc import Spectra
from mra_torch.likelihood.e_step import Likelihood, statistics
from mra_torch.likelihood.em import m_step
from mra_torch.likelihood.patterns import halved, patterns
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import Batch, Model, silent
from mra_torch.particles.learning import nudged
from mra_torch.selection.count import Trial, bic, count_classes
from mra_torch.starts.search import Search

NUDGE = 0.1  # of each coefficient, which parts the halves of a class that shows no pattern
TEST_STEP, OFF_CENTRE_NATS = 1 / 45, 20.0  # Tuned: a step off centre, in boxes, must gain so much.
# Junk gets one of at least so many classes if this share of the picks is in doubt. Tuned.
FEWEST_FOR_JUNK, DOUBTFUL, FAINT = 10, 0.02, 0.5
WITH_SIGNAL = 0.5  # about the share of the coefficients that the BIC should count
TEST_PARTICLES = 1000


@dataclass(frozen=True)
class Pilot:
    basis: DiscBasis
    spectra: Spectra
    offsets: Tensor | None
    random: np.random.Generator

    @cached_property
    def rows(self) -> Batch:
        return self.basis.batch(self.spectra, self.offsets)

    @property
    def search(self) -> Search:
        return Search(self.rows, self.random, silent, lambda model: model, hard=False, patience=1)

    def modes(self, model: Model) -> Tensor:
        """``(K, Q, M)``: the pattern in which each class's particles vary most, or zero if in none."""
        used, gram = slice(model.num_classes), self.basis.disc(model.device).gram(self.basis.rings)
        found = patterns(Residuals.of(model, self.rows, seed=0))[used]
        return found[:, -1] / gram.sqrt() if found.shape[1] else 0 * model.signals[used]

    def split(self, model: Model, modes: Tensor, extra: int) -> Model:
        """With ``extra`` more classes, from splitting those with the most to gain along their ``modes``."""
        count, gram = model.num_classes, self.basis.disc(model.device).gram(self.basis.rings)
        sizes = (power(modes) * model.noise.precision * gram).sum((1, 2))
        order = (model.weights[:count] * (sizes + 1e-3)).argsort(descending=True)
        parents = order[torch.arange(extra, device=model.device) % count]
        steps = modes[parents] + nudged(model.signals[parents], NUDGE, self.random)
        everyone = torch.arange(len(model), device=model.device)
        source = torch.cat([everyone[:count], parents, everyone[count:]])
        return halved(
            model, source, torch.arange(count, count + extra, device=model.device), steps
        )[0]

    def with_junk_class(self, model: Model) -> Model:
        """If many picks can hardly be told from ice, the class that is missed least is given to them.

        Shapeless junk would otherwise be spread over all classes.
        """
        count = model.num_classes
        if not model.empty_classes or count < FEWEST_FOR_JUNK or model.weights[-1] < DOUBTFUL:
            return model
        empty = Likelihood(model).by_class(self.rows)[:, -1]
        if ((empty > 0.01) & (empty < 0.9)).double().mean() < DOUBTFUL:
            return model
        model = self.search.prune(model, count - 1)
        grown = model.select([*range(count), count - 1])
        grown.signals[-2] = FAINT * (model.weights[:, None, None] * model.signals).sum(0)
        grown.weights[-1] /= 4
        return replace(grown, weights=grown.weights / grown.weights.sum())

    def counted(self, model: Model) -> tuple[Model, dict[int, float]]:
        """Pruned to the number of classes that the BIC prefers, and each number's BIC above that."""
        pilot = self

        def scored(count: int, previous: Model | None) -> Trial[Model]:
            nonlocal pilot
            fit = pilot.search.prune(model.regridded() if previous is None else previous, count)
            # Offsets that were found for a class would make it look needed.
            if self.offsets is not None:
                pilot = replace(self, offsets=self.basis.locator(fit)(self.spectra).offsets)
            fit = m_step(fit, statistics([pilot.rows], fit))
            value = float(statistics([pilot.rows], fit).log_likelihood)
            return Trial(fit, bic(value, fit.dimension * count * WITH_SIGNAL, len(self.rows)))

        return count_classes(scored, range(model.num_classes, 0, -1))

    def recentred(self, model: Model) -> Model:
        """With each class moved so that its particles' offsets, in its own frame, average zero."""
        if self.offsets is None:
            return model
        on, likelihood = self.basis.disc(model.device), Likelihood(model, whole=True)
        terms = map(likelihood.terms, likelihood.chunks([self.rows]))
        turns = torch.cat([harmonics(likelihood.e_step(x).responsibilities, 2) for x in terms])
        places = torch.complex(self.offsets[:, 1], -self.offsets[:, 0]).to(turns)
        means = places @ turns[..., 1] / (turns[..., 0].real.sum(0) + 1)
        centres = torch.stack([means.imag, -means.real], 1).float()
        return replace(
            model, signals=on.of_images(on.images(model.signals), centres).to(model.signals)
        )

    def is_off_centre(self, model: Model) -> bool:
        """Whether some spread of offsets explains the particles better than none."""
        basis, spectra = self.basis, self.spectra[:TEST_PARTICLES]
        on, places = basis.disc(model.device), stencil(TEST_STEP * basis.shape[0], model.device)
        values = Screen(model, on, on.gram(basis.rings)[0], places, THOROUGH[1])(
            spectra, on.gram(spectra.rings)
        )
        distances = stencil(1, model.device).square().sum(1)
        priors = torch.stack(
            [(-distances / (2 * spread**2)).log_softmax(0) for spread in (0.45, 1)]
        )
        gains = (values[:, None] + priors).logsumexp(2) - values[:, distances == 0]
        return float(gains.sum(0).max()) > OFF_CENTRE_NATS
