"""Taking a folder for a run, and clearing out the run that it held."""

import glob
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mra_torch.app.folder import EVENTS_SUFFIX, SUMMARY
from mra_torch.core.errors import InputError, OutputError
from mra_torch.core.files import PARTIAL, atomic

CONFIG, EVENTS = "config.yaml", "events.out.tfevents.*"
FIT = ("result.npz", "signals.npy", "weights.npy", "signals.png", "diagnostics.png")
CLASSES = ("classes.mrcs", "classes.star", "classes.png")
LABELS, TABLES, STUDY = (
    ("assignments.csv",),
    ("assignments.star", "set_aside.star"),
    ("figure.png",),
)
OUTPUTS = (SUMMARY, *FIT, *CLASSES, *LABELS, *TABLES, *STUDY)


def _outputs(settings: Any) -> tuple[str, ...]:
    """The files that a run with these settings may write."""
    images, path = settings.data.kind in ("images", "particles"), str(settings.data.get("path"))
    names = LABELS + TABLES * path.lower().endswith((".star", ".cs"))
    names += (FIT + CLASSES * images) * (settings.assign is None)
    return (SUMMARY, *(names if settings.study is None else STUDY))


def _written_by_last_run(folder: Path) -> list[Path]:
    try:
        patterns = (*_outputs(OmegaConf.load(folder / CONFIG)), f"{PARTIAL}*")
    except Exception:  # There is no such file, or it is another program's.
        return []
    # 0.1.0 gave its events no suffix.
    events = [*folder.glob(EVENTS + EVENTS_SUFFIX)] or [*folder.glob(EVENTS + "[0-9]")]
    return events + [path for pattern in patterns for path in folder.glob(pattern)]


def _inputs(settings: DictConfig, *names: str) -> set[Path]:
    found: list[Any] = []
    for name in names:
        if value := OmegaConf.select(settings, name):
            path = Path(value).expanduser()
            inside = path.glob("*" if name == "data.path" else "result.npz")
            found += [path, *inside, *glob.glob(str(path))]  # noqa: PTH207
            found += [path.with_suffix(".mrcs")] if path.suffix == ".star" else []
    return {Path(x).resolve() for x in found}


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return (status := path.stat()).st_ino, status.st_mtime_ns
    return None


@contextmanager
def claimed(folder: Path, settings: DictConfig, overwrite: bool) -> Iterator[Callable[[], None]]:
    """Take ``folder``. A run that fails with nothing to show leaves it as it was.

    Call what this yields once there is something to show: the old run's files then go.
    """
    found = [name for name in (CONFIG, *OUTPUTS) if (folder / name).exists()]
    data = _inputs(settings, "data.path", "data.truth")
    for name in set(found) & set(_outputs(settings)):
        if (folder / name).resolve() in data:
            raise InputError(
                f"This run would write over its data, {folder / name}. Choose another hydra.run.dir."
            )
    if found and not overwrite:
        raise InputError(
            f"{folder} already holds {found[0]}. Choose another hydra.run.dir, or add overwrite=true."
        )
    text, inputs = OmegaConf.to_yaml(settings), data | _inputs(settings, "start", "assign")
    stale = {x: _stamp(x) for x in _written_by_last_run(folder) if x.resolve() not in inputs}
    events, before = set(folder.glob(EVENTS)), [_stamp(folder / name) for name in OUTPUTS]

    @cache  # Each stage calls it, and once is enough.
    def take_over() -> None:
        for path, stamp in stale.items():
            if _stamp(path) == stamp:
                path.unlink(missing_ok=True)
        with atomic(folder / CONFIG) as path:
            path.write_text(text, "utf-8")

    if CONFIG not in found:
        _create(folder / CONFIG, text)
    try:
        yield take_over
    except BaseException:
        with suppress(OSError):
            if before != [_stamp(folder / name) for name in OUTPUTS]:
                take_over()
            else:
                if CONFIG not in found:
                    (folder / CONFIG).unlink()
                for path in set(folder.glob(EVENTS)) - events:
                    path.unlink()
        raise
    take_over()


def _create(path: Path, text: str) -> None:
    """Of two runs that begin at once, only one can."""
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        if not isinstance(error, FileExistsError):
            with suppress(OSError):
                path.unlink()
        raise OutputError(f"Cannot write to {path.parent}: {error.strerror}.") from None
