"""What a run gives back."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from mra_torch.basis.base import Basis
from mra_torch.data.source import as_source
from mra_torch.model import Model
from mra_torch.results import storage
from mra_torch.results.assignment import Assignment, assign_chunks


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """K signals with their weights, and how far to trust them. Tensors are in the data's units."""

    signals: Tensor  # (K, d), (K, C, d) or (K, H, W); heaviest class first
    weights: Tensor  # (K,)
    sigma: Any  # a float, or a tensor with one level per channel
    stderr: Tensor  # one standard deviation, shaped like ``signals``
    converged: bool
    verdict: str  # "ok", "poor_fit", "too_few_observations" or "no_signal"
    predicted_error: float  # relative to the signals less their common mean
    rows_needed: int | None  # to bring that to 10%, if the data are too few
    undetermined: bool  # this method cannot determine these signals from any number of rows
    snr: Tensor  # (K, F): each frequency's power over the variance of its estimate
    spare: tuple[int, ...]  # classes that the data do not need; flat, and of weight 0
    decisions: dict[str, str]  # the value that each ``auto`` option took
    set_aside: dict[str, int]  # rows left out, by cause
    criteria: dict[int, float]  # with num_classes="auto": the BIC above the lowest, by count tried
    notes: tuple[str, ...]
    count: int  # rows used
    log_likelihood: float | None  # per row, in the model's own units
    method: str
    stage: str  # the last that ran
    finished: bool  # False for the estimates that a callback sees on the way
    model: Model  # the classes in use, in terms of the coefficients of ``basis``
    basis: Basis
    # If the fit was checked against rows: the relative size of what it leaves unexplained, and for
    # each class in use and each sample, the variance of the aligned residuals over the noise's.
    misfit: float | None = None
    residual_variance: Tensor | None = None
    # (K,), for images: in Å, or in pixels if their size is unknown. NaN is coarser than can be told.
    resolution: Tensor | None = None
    counts: Tensor | None = None  # (K,), for images: the particles that have each label

    @property
    def num_classes(self) -> int:
        return len(self.signals)

    @property
    def shift_distribution(self) -> Tensor:
        """For each class in use, the probability of each shift, to the nearest sample."""
        model = self.model.in_rows()
        zeros = model.weights.new_zeros((len(model), model.d))
        shares = zeros + model.shift_distribution.by_sample(model.d)
        return shares[: model.num_classes]

    def assign(self, observations: Any, device: Any = None) -> Assignment:
        """The class and shift of each observation, which need not be those that were fitted."""
        return Assignment.joined(self.assignments(observations, device))

    def assignments(self, observations: Any, device: Any = None) -> Iterator[Assignment]:
        """`assign`, a chunk at a time, for data of any size."""
        if getattr(observations, "shape", None) == self.basis.shape:
            observations = observations[None]
        source = as_source(observations)
        return assign_chunks(source, self.model, self.basis, self.num_classes, device)

    def save(self, path: str | Path) -> None:
        """Write one ``.npz`` file, atomically and without pickle, for `load` to open."""
        storage.write(self, Path(path))

    def __repr__(self) -> str:
        weights = ", ".join(f"{weight:.3f}" for weight in self.weights.tolist())
        return (
            f"Result(signals={tuple(self.signals.shape)}, weights=[{weights}], "
            f"verdict={self.verdict!r}, predicted_error={self.predicted_error:.3g}, "
            f"converged={self.converged})"
        )


def load(path: str | Path) -> Result:
    """Open what `Result.save` wrote, or the ``result.npz`` of a run folder. Tensors are on the CPU."""
    path = Path(path).expanduser()
    return Result(**storage.read(path / "result.npz" if path.is_dir() else path))
