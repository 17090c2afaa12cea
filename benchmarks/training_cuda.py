"""Check the CUDA path against the CPU's, then time a 1.3B model at 8K beside transformers.

python benchmarks/training_cuda.py [RUN]

Rows are whole documents, and with RUN also that run's packed documents. It needs 80 GB.
"""

import argparse
import gc
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from measure import print_table
from trainers import Ours, Transformers, in_parts, small_job

from smokyquartz.model.shape import Shape
from smokyquartz.tokens.shards import Packed
from smokyquartz.training.parallel.layout import Layout, step_flops
from smokyquartz.training.parallel.memory import fit

CPU, GPU = torch.device("cpu"), torch.device("cuda")
SMALL = Shape(1000, 2, 256, 4, 2, 64, 704, False, context=4096, rope_base=1e4)
LARGE = Shape(32_000, 24, 2048, 16, 16, 128, 5504, False, context=8192, rope_base=1e4)
ROWS, TIMED_STEPS = 16, 3
H100_FLOPS = 989.4e12  # dense bf16
LONG_ENOUGH_TO_COMPILE = 10**12


def random_batch(lengths: list[int], vocabulary: int) -> Packed:
    """Of skewed tokens, so that there is something to learn."""
    tokens = np.random.default_rng(len(lengths)).zipf(1.2, sum(lengths) + 1) % vocabulary
    return Packed(tokens[:-1], tokens[1:], lengths)


def check() -> None:
    parts = [random_batch([5, 300, 2049, 1, 1741], SMALL.vocabulary)]

    def losses(device: torch.device, optimizer: str, fp32: bool, tokens: int = 0) -> np.ndarray:
        with patch.dict(os.environ, QUARTZ_FP32=str(int(fp32))):
            trainer = Ours(SMALL, device, optimizer, tokens)
            return np.array([trainer.step(parts, 1e-3) for _ in range(10)])

    rows = []
    for optimizer in ("adamw", "muon"):
        exact = losses(CPU, optimizer, True)
        paths = [(True, 0), (False, 0), (False, LONG_ENOUGH_TO_COMPILE)]
        gaps = [abs(losses(GPU, optimizer, *path) - exact).max() for path in paths]
        rows.append([optimizer, f"{exact[0]:.2f} to {exact[-1]:.2f}", *(f"{g:.1e}" for g in gaps)])
        assert np.less(gaps, [1e-3, 5e-2, 5e-2]).all(), rows
    print_table(["Optimizer", "CPU's loss", "Gap in fp32", "in bf16", "compiled"], rows)


def measure(new: Callable[[], Ours | Transformers], rows: int, batch: Packed) -> list[float]:
    """Tokens a second, the share of an H100's peak, and GB."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    trainer, parts, times = new(), in_parts(batch, rows * LARGE.context), []
    for _ in range(1 + TIMED_STEPS):
        started = time.perf_counter()
        trainer.step(parts, 1e-4)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    seconds = statistics.median(times[1:])
    share = step_flops(LARGE, batch.lengths) / seconds / H100_FLOPS
    return [len(batch.inputs) / seconds, share, torch.cuda.max_memory_allocated() / 1e9]


def compare(title: str, batch: Packed, attentions: list[str]) -> None:
    memory = torch.cuda.get_device_properties(GPU).total_memory
    rows = fit(Layout(), LARGE, ROWS, memory).micro_batch
    theirs = partial(Transformers, LARGE, GPU, True, masked=len(batch.lengths) > ROWS)
    trainers = {
        "transformers, not compiled": (partial(theirs, False), 1),
        **{f"transformers, compiled, {a}": (partial(theirs, True, a), 2) for a in attentions},
        "ours": (partial(Ours, LARGE, GPU, "adamw", LONG_ENOUGH_TO_COMPILE), rows),
    }
    figures = {name: measure(*trainer, batch) for name, trainer in trainers.items()}
    print_table(
        [title, "Tokens/s", "MFU", "GB", "Ours against it"],
        (
            [name, f"{speed:,.0f}", f"{mfu:.1%}", f"{gb:.0f}", f"{figures['ours'][0] / speed:.2f}x"]
            for name, (speed, mfu, gb) in figures.items()
        ),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, nargs="?", help="built as far as encode")
    run = parser.parse_args().run
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    check()
    compare("Whole rows", random_batch([LARGE.context] * ROWS, LARGE.vocabulary), ["sdpa"])
    if run:
        job = small_job(run, context=LARGE.context, batch_tokens=ROWS * LARGE.context, steps=1)
        compare("Packed documents", job.batches[0], ["flex_attention"])
