"""The command line: Hydra, with one plain message for anything that goes wrong."""

import argparse
import atexit
import gc
import logging
import os
import shlex
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from mra_torch.app import torchrun
from mra_torch.core.errors import InputError, MRAError

PACKAGE = Path(__file__).resolve().parents[1]
CONFIGS = PACKAGE / "_configs" if (PACKAGE / "_configs").is_dir() else PACKAGE.parent / "configs"
PATH_SETTINGS = ("data.path", "data.truth", "start", "assign", "hydra.run.dir", "hydra.sweep.dir")


def check_arguments(arguments: list[str]) -> None:
    """Catch the slips for which Hydra's own message does not show the way out."""
    sweeping = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))
    if sweeping and torchrun.world_size() > 1:
        raise InputError("A sweep cannot run under torchrun. Use hydra/launcher=joblib for that.")
    settings = dict(argument.partition("=")[::2] for argument in arguments)
    for key in PATH_SETTINGS:
        if value := settings.get(key):
            try:
                override = OverridesParser.create().parse_overrides([f"{key}={value}"])[0]
                is_text = override.is_sweep_override() or not isinstance(
                    override.value(), list | dict
                )
                plain = is_text and (sweeping or not override.is_sweep_override())
            except OverrideParseException, HydraException:
                plain = False
            if not plain:
                escaped = value.replace('"', '\\"')
                quoted = shlex.quote(f'{key}="{escaped}"')
                raise InputError(f"Hydra's grammar needs this path in quotes. Write: {quoted}")
    if "data.path" in settings and not {"data", "experiment"} & settings.keys():
        raise InputError("data.path needs data=file, or data=images for particle images.")


def _allow_lazy_help() -> None:
    """argparse refuses the object that Hydra passes as a help text."""
    check = argparse.ArgumentParser._check_help  # type: ignore[attr-defined]

    def lenient(parser: argparse.ArgumentParser, action: Any) -> None:
        if isinstance(action.help, str):
            check(parser, action)

    argparse.ArgumentParser._check_help = lenient  # type: ignore[attr-defined]


def job(composed: DictConfig) -> None:
    from mra_torch.app.run import run  # --help and a mistyped key need none of this

    settings = HydraConfig.get()
    folder = Path(settings.runtime.output_dir)
    sweep = Path(settings.sweep.dir) if settings.mode == RunMode.MULTIRUN else None
    try:
        run(composed, folder, sweep)
    except MRAError as error:
        if not any(override.startswith("hydra.run.dir") for override in settings.overrides.hydra):
            with suppress(OSError):  # Hydra has made it, and a refused run leaves it empty.
                folder.rmdir()
        if sweep is None:
            sys.exit(f"Error: {error}")
        print(f"Error: {error}", file=sys.stderr)  # Hydra goes on, and reports only one at the end.
        raise MRAError(f"Job {settings.job.num} of the sweep failed, as told above.") from None


def _keep_interrupts(failure: Any) -> None:
    """Python drops a Ctrl-C that arrives while it collects garbage, so that one is sent again."""
    if isinstance(failure.exc_value, KeyboardInterrupt):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    else:
        sys.__unraisablehook__(failure)


def main() -> None:
    import torch

    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach the handlers below
    _allow_lazy_help()
    atexit.register(gc.freeze)  # Collecting all of torch at exit would take most of a second.
    # It would report on building its cache of fonts.
    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        check_arguments(sys.argv[1:])
        if torchrun.rank():  # Only the first rank has a run folder.
            sys.argv = [x for x in sys.argv if not x.startswith("hydra.run.dir=")]
            sys.argv.append("hydra.run.dir=.")
        sys.unraisablehook = _keep_interrupts
        hydra.main(str(CONFIGS), "config", version_base="1.3")(job)()
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(130)
    except (MRAError, HydraException, OmegaConfBaseException) as error:
        noise = ("To append", "See https", "Config search", "\tprovider")
        lines = [line for line in str(error).splitlines() if not line.startswith(noise)]
        hint = "\nSee --help for the settings." * isinstance(error, HydraException)
        sys.exit("Error: " + "\n".join(lines).strip() + hint)
    except OSError as error:
        name = error.filename or "the run folder"
        sys.exit(f"Error: Cannot write {name}: {error.strerror or error}.")
    except MemoryError, torch.OutOfMemoryError:
        advice = "Use fewer classes or shorter rows, or another device."
        sys.exit(f"Error: The job ran out of memory. {advice}")
