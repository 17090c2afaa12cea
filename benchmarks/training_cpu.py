"""A CPU step, and the time to a held-out loss, beside transformers.

python benchmarks/training_cpu.py RUN [--race]
QUARTZ_FP32=1 python benchmarks/training_cpu.py RUN    as on a CPU without bf16

Each trainer has a process of its own, and they take turns, so a change in the machine's speed
falls on all alike. The first steps of each are left out, and transformers' compiling with them.

transformers "at its best" has compiled layers and loss, fused AdamW, our allocator settings and,
with bf16, autocast. It attends across the documents of a row. In the race, its AdamW has the best
of ten settings that were tried on our model.
"""

import argparse
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from measure import print_table
from trainers import SMALL_STEPS, Ours, Transformers, small_job, split_micro_batches

from smokyquartz.training.estimate import fit_to_memory
from smokyquartz.training.parallel.dims import ParallelDims, step_flops
from smokyquartz.training.speed import peak_flops

CPU = torch.device("cpu")
TIMED_STEPS, STEP_TOKENS = 5, 8192
# AdamW's best on this job, of ten settings.
TUNED = {"learning_rate": 2e-3, "warmup_steps": 75, "schedule": "wsd", "decay_steps": 120}
THEIR_STEPS, OUR_STEPS = 300, 150

state: dict[str, Any] = {}  # of this process's trainer


def start(run: Path, name: str, rows: int | None, phase: dict[str, Any]) -> None:
    job = small_job(run, **phase)
    rows = (
        rows
        or fit_to_memory(
            ParallelDims(), job.config, job.phase.rows_per_step, 2**33, "cpu"
        ).micro_batch
    )

    def new() -> Ours | Transformers:
        if name in ("plain", "best"):
            return Transformers(job.config, CPU, tuned=name == "best", compiled=name == "best")
        return Ours(job.config, CPU, job.phase)

    batches = [split_micro_batches(batch, rows * job.phase.context) for batch in job.batches]
    warming = new()
    for micro_batches in batches[:2]:
        warming.step(micro_batches, 1e-4)
    state.update(job=job, batches=batches, trainer=new())


def timed_step(number: int) -> float:
    started = time.perf_counter()
    state["trainer"].step(state["batches"][number], state["job"].phase.lr_at(number + 1))
    return time.perf_counter() - started


def flops_and_peak() -> tuple[float, float]:
    """A step's mean FLOPs, and the FLOP/s of the fastest of many large products."""
    job = state["job"]
    flops = statistics.fmean(step_flops(job.config, batch.lengths) for batch in job.batches)
    return flops, max(peak_flops.__wrapped__(CPU) for _ in range(10))


def held_out_loss() -> float:
    return state["trainer"].loss(state["job"].held_out)


def launch(run: Path, name: str, rows: int | None, **phase: Any) -> ProcessPoolExecutor:
    # As `quartz` sets it for itself. transformers keeps OpenMP's own default.
    os.environ.pop("OMP_WAIT_POLICY", None)
    if name == "ours":
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    process = ProcessPoolExecutor(1, get_context("spawn"))
    process.submit(start, run, name, rows, phase).result()
    return process


def compare_steps(run: Path) -> None:
    short = {"steps": TIMED_STEPS, "batch_tokens": STEP_TOKENS}
    processes = {
        "transformers as it comes": launch(run, "plain", 16, **short),
        "transformers at its best, 16 rows at once": launch(run, "best", 16, **short),
        "transformers at its best, 4 rows at once": launch(run, "best", 4, **short),
        "ours, AdamW": launch(run, "ours", None, optimizer="adamw", **short),
        "ours, Muon": launch(run, "ours", None, optimizer="muon", **short),
    }
    turns = [
        [process.submit(timed_step, number).result() for process in processes.values()]
        for number in range(TIMED_STEPS)
    ]
    seconds = [statistics.median(times) for times in zip(*turns, strict=True)]
    plain, best = seconds[0], min(seconds[1:3])
    flops, peak = processes["ours, Muon"].submit(flops_and_peak).result()
    print_table(
        ["Trainer", "Tokens/s", "Against plain", "Against best", f"Of {peak / 1e9:.0f} GFLOP/s"],
        (
            [
                name,
                f"{STEP_TOKENS / times:,.0f}",
                *(f"{peer / times:.2f}x" for peer in (plain, best)),
                f"{flops / times / peak:.0%}",
            ]
            for name, times in zip(processes, seconds, strict=True)
        ),
    )


def race(run: Path) -> None:
    theirs = launch(run, "best", 8, steps=THEIR_STEPS, **SMALL_STEPS, **TUNED)
    ours = launch(run, "ours", None, steps=OUR_STEPS, **SMALL_STEPS)
    runners = {
        "transformers at its best, tuned AdamW": (theirs, THEIR_STEPS),
        "ours, all defaults": (ours, OUR_STEPS),
    }
    turns = [(n / steps, name, n) for name, (_, steps) in runners.items() for n in range(steps)]
    seconds = dict.fromkeys(runners, 0.0)
    for _, name, number in sorted(turns):
        seconds[name] += runners[name][0].submit(timed_step, number).result()
    print_table(
        ["Trainer", "Steps", "Seconds", "Held-out loss"],
        (
            [name, steps, f"{seconds[name]:.0f}", f"{process.submit(held_out_loss).result():.3f}"]
            for name, (process, steps) in runners.items()
        ),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="built as far as encode, as by end_to_end.py")
    parser.add_argument("--race", action="store_true", help="the time to a loss, not a step's")
    arguments = parser.parse_args()
    (race if arguments.race else compare_steps)(arguments.run)
