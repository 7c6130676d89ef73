"""RELION's STAR files (3.0, and 3.1 and later), as blocks by name."""

import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from mra_torch.core.errors import InputError
from mra_torch.core.files import atomic

try:
    import starfile
except ImportError:
    raise InputError(
        "Particle tables need starfile. In the project's folder, run: pip install '.[star]'"
    ) from None

Blocks = dict[str, Any]  # each a data frame, or a dictionary of single values
# starfile takes every apostrophe for a quote, so those inside a word pass through it as this.
APOSTROPHE, INSIDE_A_WORD = "\ue000", re.compile(r"(?<=\S)'(?=\S)")


def read_blocks(path: Path) -> Blocks:
    text = path.read_text("utf-8-sig")
    blocks = [
        re.findall(r"^\s*_(\w+)", x, re.M) for x in re.split(r"(?m)^\s*data_\S*\s*(?:#.*)?$", text)
    ]
    for labels in blocks:
        for label, count in Counter(labels).most_common(1):
            if count > 1:
                raise ValueError(f"it names the column {label} {count} times in one table")
    if (count := sum("rlnImageName" in labels for labels in blocks)) > 1:
        raise ValueError(
            f"it holds {count} tables of particles, as if files had been joined by cat. Join them "
            "with relion_star_handler --combine"
        )
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / "plain.star"
        copy.write_text(INSIDE_A_WORD.sub(APOSTROPHE, text), "utf-8")
        found = starfile.read(copy, always_dict=True)
    restored = {APOSTROPHE: "'"} if INSIDE_A_WORD.search(text) else {}
    return {
        name: block.replace(restored, regex=True) if restored and is_table(block) else block
        for name, block in found.items()
    }


def write_blocks(blocks: Blocks, path: Path) -> None:
    with atomic(path) as partial:
        starfile.write(blocks, partial)


def is_table(block: Any) -> bool:
    return hasattr(block, "columns")


def particle_block(blocks: Blocks) -> str:
    """The name of the block that lists the particles."""
    for name, block in blocks.items():
        if is_table(block) and "rlnImageName" in block and len(block):
            if block["rlnImageName"].isna().any() or block.iloc[-1].isna().any():
                raise ValueError("it is ragged or truncated: some particles lack values")
            return name
    raise ValueError("it has no table of particles with an rlnImageName column")


def with_optics(blocks: Blocks, name: str) -> Any:
    """That block, with the values of each particle's optics group beside it."""
    particles = blocks[name].copy()
    for other, block in blocks.items():
        if other != name and "rlnOpticsGroup" in block and "rlnOpticsGroup" in particles:
            groups = np.atleast_1d(block["rlnOpticsGroup"]).tolist()
            if unknown := set(particles["rlnOpticsGroup"]) - set(groups):
                raise ValueError(
                    f"it has particles in optics group {unknown.pop()}, which it does not define"
                )
            for column in set(block) - set(particles):
                by_group = dict(zip(groups, np.atleast_1d(block[column]), strict=True))
                particles[column] = particles["rlnOpticsGroup"].map(by_group)
    return particles
