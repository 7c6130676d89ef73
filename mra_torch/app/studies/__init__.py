"""The paper's experiments. Each is a dataclass of its settings, with a ``run`` method."""

from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from mra_torch.app import folder as files
from mra_torch.app.board import Board
from mra_torch.app.schema import Config, typed
from mra_torch.app.studies.complexity import Heterogeneous, SampleComplexity
from mra_torch.app.studies.identifiability import LowerBound, NonGeneric
from mra_torch.app.studies.published import Published
from mra_torch.app.studies.tools import Bench
from mra_torch.core.errors import InputError

STUDIES: dict[str, Any] = {
    "sample_complexity": SampleComplexity,
    "heterogeneous": Heterogeneous,
    "lower_bound": LowerBound,
    "non_generic": NonGeneric,
    "published": Published,
}


def run_study(config: Config, folder: Path, device: torch.device) -> None:
    settings = dict(config.study) if isinstance(config.study, dict) else {}
    if (name := settings.pop("name", None)) not in STUDIES:
        raise InputError(f"study.name must be one of {', '.join(STUDIES)}, got {name!r}.")
    study = typed(STUDIES[name], settings, "study.")
    with closing(Board(folder)) as board:
        findings = study.run(Bench(config.seed, device, board))
        files.write_figure(folder / "figure.png", findings.figure)
        files.write_summary(folder, {"finished": True, "experiment": name} | findings.numbers)
        board.figure(name, findings.figure)
        board.text("summary", findings.text)
    print(f"\n{findings.text}")
