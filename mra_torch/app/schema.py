"""The types of the settings. Their defaults and meanings are in ``configs/``."""

import difflib
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, cast

from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mra_torch.assumptions.options import Options
from mra_torch.core.errors import InputError
from mra_torch.core.limits import check_count
from mra_torch.simulation.flaws import Flaws


@dataclass(frozen=True)
class SimulatedData(Flaws):
    kind: str = MISSING
    d: int = MISSING
    n: float = MISSING  # a float, so that 1e6 is accepted
    sigma: float = MISSING
    channels: int | None = MISSING
    num_classes: int | None = MISSING
    weights: list[float] | None = MISSING
    signals: str = MISSING
    seed: int = MISSING


@dataclass(frozen=True)
class FileData:
    kind: str
    path: str | None
    key: str | None
    layout: str | None
    exclude: Any
    truth: str | None
    truth_key: str | None
    decimal: str | None = None


@dataclass(frozen=True)
class ImageData:
    kind: str
    path: str | None
    key: str | None
    pixel_size: float | None
    truth: str | None
    truth_key: str | None


@dataclass(frozen=True)
class ParticleData:
    kind: str
    size: int
    n: float
    snr: float
    num_classes: int | None
    weights: list[float] | None
    max_offset: float
    empty: float
    noise_correlation: float
    seed: int


@dataclass(frozen=True)
class ImageOptions:
    diameter: float | None
    ctf: str
    crop: int
    detail: int
    centring: str
    empty_picks: bool


@dataclass
class Config:
    data: Any
    model: Any
    images: Any
    study: Any
    num_classes: Any
    sigma: Any
    method: str
    seed: int
    device: str
    start: str | None
    assign: str | None
    overwrite: bool
    rank_timeout: int = 60


DATA = {
    "simulated": SimulatedData,
    "file": FileData,
    "images": ImageData,
    "particles": ParticleData,
}


def typed[T](schema: type[T], values: Any, prefix: str = "") -> T:
    """``values`` as a ``schema``. Hydra alone would accept ``+typo=3`` in silence."""
    assert is_dataclass(schema)
    names = [field.name for field in fields(schema)]
    if not isinstance(values, dict):
        raise InputError(f"{prefix.rstrip('.')} must be a group of settings, got {values!r}.")
    for name in values.keys() - set(names):
        close = difflib.get_close_matches(str(name), names, 1)
        hint = f"Did you mean {prefix}{close[0]}?" if close else f"There are {', '.join(names)}."
        raise InputError(f"There is no setting {prefix}{name}. {hint}")
    try:
        return cast(T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), values)))
    except OmegaConfBaseException as error:
        raise InputError(f"{prefix}{error.full_key}: {str(error).splitlines()[0]}.") from None


def parse(composed: DictConfig) -> Config:
    config = typed(Config, OmegaConf.to_container(composed, resolve=True))
    kind = config.data.get("kind") if isinstance(config.data, dict) else None
    if kind not in DATA:
        raise InputError(f"data must be one of {', '.join(DATA)}, got {kind!r}.")
    check_count("rank_timeout, in seconds,", config.rank_timeout, 2, 10**6)
    config.data = typed(DATA[kind], config.data, "data.")
    config.model = typed(Options, config.model, "model.")
    config.images = typed(ImageOptions, config.images, "images.")
    return config
