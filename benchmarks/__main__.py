"""Time everything beside its baseline, or measure accuracy, and print Markdown tables."""

import argparse
import os
import platform
from functools import partial

import torch

from benchmarks import accuracy, files, layers, particles, passes, real, recordings, speed, verdicts
from benchmarks.tools import markdown, timed
from mra_torch.core.devices import resolve_device

SPEED = {
    "moments": speed.moments,
    "em": speed.against_em,
    "passes": passes.passes,
    "resident": passes.resident,
    "device_work": passes.device_work,
    "methods": speed.methods,
    "images": speed.images,
    "layers": layers.layers,
    "readers": files.readers,
    "commands": files.commands,
}
ACCURACY = {
    "bound": accuracy.bound,
    "decompositions": accuracy.decompositions,
    "flaws": accuracy.flaws,
    "recordings": recordings.recordings,
    "uneven": recordings.uneven,
    "heartbeats": real.heartbeats,
    "outlines": real.outlines,
    "verdicts": verdicts.verdicts,
    "classes": accuracy.classes,
    "floor": accuracy.floor,
    "coverage": accuracy.coverage,
    "ribosome": accuracy.ribosome,
    "particles": particles.particles,
    "dearest": passes.dearest,
    "scale": files.scale,
    "many_particles": particles.many_particles,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        help=f"speed (the default): {', '.join(SPEED)}; accuracy: {', '.join(ACCURACY)}",
    )
    parser.add_argument(
        "--device", default="cpu", help="cpu or cuda; on a GPU the GPU tests run first"
    )
    arguments = parser.parse_args()
    device, groups = resolve_device(arguments.device), {"speed": SPEED, "accuracy": ACCURACY}
    names = [
        name for given in arguments.sections or ["speed"] for name in groups.get(given, [given])
    ]
    if unknown := set(names) - SPEED.keys() - ACCURACY.keys():
        parser.error(f"no section is named {unknown.pop()}")
    if device.type == "cuda":
        import pytest

        if pytest.main(["-q", "-m", "gpu", str(files.ROOT / "tests")]):
            raise SystemExit("The GPU tests failed, so nothing was timed.")
    machine = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{os.cpu_count()} {platform.machine()} cores"
    )
    print(
        f"{machine}, {torch.get_num_threads()} threads, torch {torch.__version__}, Python "
        f"{platform.python_version()}"
    )
    for name in names:
        section = (SPEED | ACCURACY)[name]
        print(f"\n## {name}\n\n{section.__doc__}\n")
        seconds = timed(partial(markdown, section(device)))[0]
        print(f"\n({seconds:.0f} s)")


main()
