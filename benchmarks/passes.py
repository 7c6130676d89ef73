"""Whole fits, counted in bare passes over their rows."""

from functools import partial

import numpy as np
import torch

import mra_torch as mra
from benchmarks import baselines
from benchmarks.tools import time_limit, timed
from benchmarks.verdicts import MODELLED
from tests.device_work import DeviceWork
from tests.helpers import true_error

# K, d, n and σ, then the flaws; `channels`, `repeats` and `auto` are read here.
JOBS = [
    (2, 50, 10_000_000, 2.5, {}),
    (2, 50, 1_000_000, 4.0, {}),
    (3, 71, 2_500_000, 2.0, {}),
    (100, 64, 100_000, 0.7, {}),
    (200, 64, 100_000, 0.7, {}),
    (2, 16_384, 1000, 4.0, {}),
    (2, 65_536, 1000, 4.0, {}),
    (2, 64, 1000, 4.0, {"channels": 256}),
    (1, 40, 50_000, 1.0, {"auto": True}),
    (5, 40, 50_000, 1.0, {"auto": True}),
    (15, 40, 50_000, 1.0, {"auto": True}),
    (3, 40, 5000, 1.0, {"auto": True, "repeats": 10}),
    (2, 45, 30_000, 0.1, {"fractional": True}),
    (2, 45, 30_000, 0.01, {"fractional": True}),
    (3, 37, 4000, 1.0, {}),
]
RANDOM_JOBS, DEAREST, MOST_SECONDS = 100, 10, 40


def bare_pass(rows, signals):
    """Seconds for the quicker of the two ways, from a share of the rows. Channels are laid end to end."""
    rows, signals = rows.flatten(1).nan_to_num().float(), signals.flatten(1).float()
    size = max((1 << 24 if rows.is_cuda else 1 << 18) // signals.numel(), 4)
    chunks = rows[: 40 * size].split(size)
    ways = [baselines.pass_by_fft] + [baselines.pass_by_matrix] * (rows.shape[1] <= 512)
    signals = signals / signals.norm(dim=1, keepdim=True)  # Subnormal posteriors would slow it.
    best = min(timed(lambda way=way: [way(x, signals) for x in chunks], 3)[0] for way in ways)
    return best * len(rows) / sum(map(len, chunks))


def simulated(job, device, seed=0):
    classes, d, n, sigma, flaws = job
    flaws = {name: x for name, x in flaws.items() if name not in ("auto", "repeats", "channels")}
    signals = mra.make_signals("gaussian", classes, d, job[4].get("channels"), seed).to(device)
    rows = mra.simulate(signals, n, sigma, seed=seed, **flaws).observations
    return signals, rows.repeat_interleave(job[4]["repeats"], 0) if "repeats" in job[4] else rows


def described(job):
    flaws = (name if x is True else f"{name} {x:.3g}" for name, x in job[4].items())
    return ", ".join(["K={}, d={:,}, n={:,}, σ={:.3g}".format(*job), *flaws])


def measured(job, device, seed=0):
    """A row of the table, and the result."""
    (signals, rows), classes = simulated(job, device, seed), job[0]
    seconds, result = timed(partial(mra.recover, rows, "auto" if "auto" in job[4] else classes))
    row = {"job": described(job), "s": seconds, "passes": seconds / bare_pass(rows, signals)}
    return row | {"error": true_error(result, signals, **job[4]), "verdict": result.verdict}, result


def passes(device):
    """The default `recover` with σ unknown. The plain job has K given, and whole shifts."""
    mra.recover(simulated(JOBS[-1], device)[1], 3)
    for job in JOBS:
        (classes, d, n, sigma, flaws), (row, result) = job, measured(job, device)
        plain = {name: x for name, x in flaws.items() if name not in ("auto", "fractional")}
        seconds = row["s"] if plain == flaws else measured((*job[:4], plain), device)[0]["s"]
        bound = sigma * (classes / n) ** 0.5  # the error with shifts and labels known
        if sigma**2 > d * flaws.get("channels", 1) / 25:
            signals = mra.make_signals("gaussian", classes, d).to(device)
            bound = float(mra.cramer_rao(signals, None, sigma, n))
        row |= {"error": row.pop("error") / bound, "K found": result.num_classes}
        yield {"error ÷ bound" if x == "error" else x: y for x, y in row.items()} | {
            "÷ plain job": row["s"] / seconds
        }


def resident(device):
    """Rows that fill much of a GPU, drawn there: K=2, d=50, σ=2.5. The second of two fits."""
    signals = mra.make_signals("gaussian", 2, 50).to(device)
    orbits = torch.cat([signals.roll(shift, 1) for shift in range(50)])
    for n in (10**7, 10**8) if device.type == "cuda" else (10**6,):
        random, rows = torch.Generator(device).manual_seed(n), orbits.new_empty((n, 50))
        for chunk in rows.split(1 << 22):
            chosen = torch.randint(len(orbits), chunk.shape[:1], device=device, generator=random)
            chunk.normal_(0, 2.5, generator=random).add_(orbits[chosen])
        seconds, result = timed(partial(mra.recover, rows, 2), 2)
        ratio = true_error(result, signals) / float(mra.cramer_rao(signals, None, 2.5, n))
        passes = seconds / bare_pass(rows, signals)
        yield {"n": n, "s": seconds, "passes": passes, "error ÷ bound": ratio}


def random_job(seed):
    random = np.random.default_rng(seed)
    classes, d = (round(np.exp(random.uniform(*np.log(x)))) for x in ((0.7, 12), (16, 1000)))
    n = round(np.exp(random.uniform(*np.log((2e6, 2e7)))) / d)
    sigma = (d / np.exp(random.uniform(*np.log((6, 3000))))) ** 0.5
    names = random.choice(list(MODELLED)[:-1], random.integers(2))
    return classes, d, n, sigma, {str(name): MODELLED[name](random, d) for name in names}


def limited(seed, device):
    """A random job's row of the table. If it is stopped, its figures are those so far."""
    job = random_job(seed)
    try:
        with time_limit(MOST_SECONDS):
            row = measured(job, device, seed)[0]
    except TimeoutError:
        cost = MOST_SECONDS / bare_pass(*simulated(job, device, seed)[::-1])
        row = {"job": described(job), "s": MOST_SECONDS, "passes": cost}
        row |= {"error": "", "verdict": "stopped"}
    return row | {"‖θ‖²/σ²": job[1] / job[3] ** 2}


def dearest(device):
    """The ten dearest of 100 random jobs of 2 to 20 million values, half with a flaw; then the quartiles."""
    rows = [limited(seed, device) for seed in range(RANDOM_JOBS)]
    rows.sort(key=lambda row: -row["passes"])
    print(f"{sum(row['verdict'] == 'stopped' for row in rows)} were stopped at {MOST_SECONDS} s.\n")
    yield from rows[:DEAREST] + rows[len(rows) // 4 :: len(rows) // 4]


def device_work(device):
    """What the default fit asks of its device. Each host read makes the host wait for a GPU."""
    plain, auto = (2, 50, 100_000, 2.5, {}), (5, 40, 50_000, 1.0, {"auto": True})
    jobs = {
        described(job): partial(mra.recover, simulated(job, device)[1], classes)
        for job, classes in (
            (JOBS[-1], 3),
            (plain, 2),
            ((2, 50, 10**6, 2.5, {}), 2),
            (auto, "auto"),
        )
    }
    stack = mra.simulate_images(
        mra.particle_views(4, 41).to(device), 4000, 0.1, max_offset=2
    ).images
    jobs["4,000 images, K=4"] = partial(mra.recover_images, stack, 4)
    for name, job in jobs.items():
        with DeviceWork() as work:
            job()
        yield {"job": name, "operations": work.operations, "host reads": work.reads}
