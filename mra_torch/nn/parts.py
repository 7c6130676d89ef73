"""The model's other parts as parameters of a layer. Only those that are asked for exist."""

import math
from typing import Any

import torch
from torch import Tensor

from mra_torch.assumptions.gain import NormalGain
from mra_torch.assumptions.noise import ColouredNoise
from mra_torch.assumptions.reflections import Reflected
from mra_torch.assumptions.row_noise import StudentNoise
from mra_torch.assumptions.shift_distribution import LearnedDistribution
from mra_torch.core.errors import InputError
from mra_torch.model import TEXTBOOK, Noise

# Named as the options of `recover`; the first value is the textbook's.
VALUES = {
    "noise": ("white", "coloured"),
    "shift_distribution": ("uniform", "learned"),
    "row_noise": ("equal", "varying"),
    "baseline": ("none", "per_row"),
    "gain": ("equal", "varying", "signed"),
    "mirror": ("separate", "together"),
    "channel_noise": ("independent", "correlated"),
}
FIRST_GAIN_VARIANCE, FIRST_NU = 0.05, 10.0


def probabilities(logits: Tensor) -> Tensor:
    """Over the last axis. None is zero, so their logarithms have gradients."""
    return logits.softmax(-1).clamp_min(torch.finfo(logits.dtype).tiny)


class Parts(torch.nn.Module):
    """For K signals of C channels and ``length`` samples."""

    def __init__(
        self, num_classes: int, channels: int, length: int, options: dict[str, str]
    ) -> None:
        super().__init__()
        for name, value in options.items():
            if value not in VALUES.get(name, ()):
                known = "; ".join(f"{x}={'|'.join(values)}" for x, values in VALUES.items())
                raise InputError(f"Mixture expected options among {known}, got {name}={value!r}.")
        self.options = {name: x for name, x in options.items() if x != VALUES[name][0]}
        self.reflections = 1 + ("mirror" in self.options), 1 + (options.get("gain") == "signed")
        shapes = {
            "log_spectrum": ("noise" in self.options, (channels, length // 2 + 1)),
            "shift_logits": ("shift_distribution" in self.options, (num_classes, length)),
            "log_nu": ("row_noise" in self.options, ()),
            "log_gain_variance": ("gain" in self.options, ()),
            "reflection_logits": (self.reflections != (1, 1), (num_classes, *self.reflections)),
            "channel_mixing": ("channel_noise" in self.options, (channels, channels)),
        }
        for name, (wanted, shape) in shapes.items():
            self.register_parameter(
                name, torch.nn.Parameter(torch.empty(shape)) if wanted else None
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        first = {"log_nu": math.log(FIRST_NU), "log_gain_variance": math.log(FIRST_GAIN_VARIANCE)}
        for name, parameter in self.named_parameters():
            torch.nn.init.constant_(parameter, first.get(name, 0.0))

    def unmixed(self, rows: Tensor) -> Tensor:
        """``(..., C, d)``, with what earlier channels predict of each one's noise taken out."""
        mixing: Any = self.channel_mixing
        return rows if mixing is None else rows - mixing.tril(-1).to(rows.dtype) @ rows

    def forward(self, dof: Tensor) -> dict[str, Any]:
        """The fields of a `Model` whose rows have noise of level 1 and these ``dof (C, F)``."""
        own = {name: x.to(dof.dtype) for name, x in self.named_parameters()}
        parts = {**TEXTBOOK, "noise": Noise(dof.sign(), dof)}
        if "log_spectrum" in own:
            spectrum = own["log_spectrum"].exp()
            mean = (spectrum * dof).sum(1, True) / dof.sum(1, True)
            parts["noise"] = ColouredNoise(spectrum / mean, dof)
        if "baseline" in self.options:
            parts["noise"] = parts["noise"].with_means(False)
        if "shift_logits" in own:
            parts["shift_distribution"] = LearnedDistribution(probabilities(own["shift_logits"]))
        if "log_nu" in own:
            parts["row_noise"] = StudentNoise(own["log_nu"].exp())  # type: ignore[arg-type]
        if "log_gain_variance" in own:
            parts["gain"] = NormalGain(own["log_gain_variance"].exp())  # type: ignore[arg-type]
        if (logits := own.get("reflection_logits")) is not None:
            parts["reflections"] = Reflected(probabilities(logits.flatten(1)).view_as(logits))
        return parts

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.options.items())
