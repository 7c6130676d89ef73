"""`select_particles`: from the classes that a user likes to the particles for the next job."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mra_torch.core.errors import InputError
from mra_torch.core.limits import check_count
from mra_torch.data.formats.opening import reading


def select_particles(run: str | Path, classes: Iterable[int], output: str | Path) -> int:
    """Write the particles of some classes to a new STAR file, and return their number.

    Parameters
    ----------
    run
        The folder of a run on a particle table, or its ``assignments.star``.
    classes
        As ``classes.png`` numbers them, from 0. Each one's ``rlnClassNumber`` is one more.
    """
    from mra_torch.data.formats import star  # needs an optional package

    path, output = Path(run).expanduser(), Path(output).expanduser()
    path = path / "assignments.star" if path.is_dir() else path
    numbers = {check_count("Each class", k, 0) + 1 for k in classes}
    if output.suffix.lower() != ".star":
        raise InputError(f"Expected the name of a .star file to write, got {output}.")
    if not path.exists() and (path.parent / "assignments.csv").exists():
        raise InputError(
            f"{path.parent} is not a run on a particle table. Its labels are in assignments.csv."
        )
    if output.exists():
        raise InputError(f"{output} exists already. Choose another name, or remove it.")
    with reading(path):
        blocks = star.read_blocks(path)
        table = blocks[name := star.particle_block(blocks)]
        if "rlnClassNumber" not in table:
            raise ValueError("it has no rlnClassNumber column. Give a run's assignments.star")
    if not numbers:
        raise InputError("Expected at least one class to select, got none.")
    if absent := numbers - set(table["rlnClassNumber"]):
        raise InputError(f"{path} has no particles in class {min(absent) - 1}, counting from 0.")
    chosen = table[table["rlnClassNumber"].isin(numbers)]
    chosen = chosen.assign(rlnImageName=_reachable(chosen["rlnImageName"], path.parent, output))
    with suppress(OSError):  # Writing names any failure.
        output.parent.mkdir(parents=True, exist_ok=True)
    star.write_blocks(blocks | {name: chosen}, output)
    return len(chosen)


def _reachable(images: Iterable[str], run: Path, output: Path) -> list[str]:
    """The names, with a full path for any stack that ``output`` would not find as the run's table did."""
    from mra_torch.data.particles import find_stacks

    parts = [name.rpartition("@") for name in images]
    names, paths = {name for _, _, name in parts}, dict[str, Path]()
    with suppress(OSError, ValueError, KeyError):  # With the stacks out of reach, the names stay.
        table = json.loads((run / "summary.json").read_text("utf-8"))["data_path"]
        paths = {name: x.resolve() for name, x in find_stacks(names, Path(table)).items()}
        if all(x.resolve() == paths[name] for name, x in find_stacks(names, output).items()):
            paths = {}
    return [f"{number}{at}{paths.get(name, name)}" for number, at, name in parts]
