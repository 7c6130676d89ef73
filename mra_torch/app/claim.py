"""Taking a folder for a run, and clearing out the run that it held."""

import glob
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mra_torch.app.folder import SUMMARY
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


def _written_by_last_run(folder: Path) -> list[Path]:
    """Its settings say which files a run writes. Others of those names are the user's."""
    try:
        old: Any = OmegaConf.load(folder / CONFIG)
        images, path = old.data.kind in ("images", "particles"), str(old.data.get("path")).lower()
        names = LABELS + TABLES * path.endswith((".star", ".cs"))
        names += (FIT + CLASSES * images) * (old.assign is None)
        patterns = (SUMMARY, EVENTS, f"{PARTIAL}*", *(names if old.study is None else STUDY))
    except Exception:  # There is no such file, or it is another program's.
        return []
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _inputs(settings: DictConfig) -> set[Path]:
    found: list[Any] = []
    for name in ("data.path", "data.truth", "start", "assign"):
        if value := OmegaConf.select(settings, name):
            path = Path(value).expanduser()
            inside = path.glob("*" if name == "data.path" else "result.npz")
            found += [path, *inside, *glob.glob(str(path))]  # noqa: PTH207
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
    if found and not overwrite:
        raise InputError(
            f"{folder} already holds {found[0]}. Choose another hydra.run.dir, or add overwrite=true."
        )
    text, inputs = OmegaConf.to_yaml(settings), _inputs(settings)
    stale = {x: _stamp(x) for x in _written_by_last_run(folder) if x.resolve() not in inputs}
    events, before = set(folder.glob(EVENTS)), [_stamp(folder / name) for name in OUTPUTS]

    def take_over() -> None:
        while stale:
            path, stamp = stale.popitem()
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
                for path in [folder / CONFIG] * (CONFIG not in found):
                    path.unlink()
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
