"""`select_particles`: from the classes that a user likes to the particles for the next job."""

from collections.abc import Iterable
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
    star.write_blocks(blocks | {name: chosen}, output)
    return len(chosen)
