"""Time whole training steps beside transformers at its best, in bf16 and in FP8.

python benchmarks/training_cuda.py 125M|1.3B [--packed RUN]

It is the last part of `make gpu-check`. Rows are whole documents, or else RUN's packed documents.
The larger model needs 80 GB.

A timed step has its forward and backward passes, clipping and fused AdamW, and a figure is the
median of three. transformers is compiled layer by layer and with its loss, and has torchao's
conversion for FP8. Neither flash-attn nor Liger is used. MFU is a share of the bf16 peak, also in
FP8.
"""

import argparse
import gc
import math
import os
import statistics
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gpu_check import report
from trainers import Ours, Transformers, small_job, split_micro_batches

from smokyquartz.core.errors import QuartzError
from smokyquartz.model.config import ModelConfig
from smokyquartz.tokens.shards import PackedBatch
from smokyquartz.training.estimate import fit_to_memory
from smokyquartz.training.parallel.dims import ParallelDims, step_flops
from smokyquartz.training.speed import check_float8, peak_flops

# Each model config, and the rows of a step.
SIZES = {
    "125M": (
        ModelConfig(32_000, 12, 768, 12, 12, 64, 2560, True, context=2048, rope_base=1e4),
        128,
    ),
    "1.3B": (
        ModelConfig(32_000, 24, 2048, 16, 16, 128, 5504, False, context=8192, rope_base=1e4),
        16,
    ),
}
REHEARSAL_SIZES = {
    "125M": (ModelConfig(512, 2, 64, 2, 2, 32, 192, True, context=64, rope_base=1e4), 8),
    "1.3B": (ModelConfig(512, 3, 128, 4, 4, 32, 352, False, context=256, rope_base=1e4), 4),
}
TRAINERS = ["ours bf16", "transformers bf16", "ours fp8", "transformers fp8"]
TIMED_STEPS = 3
MICRO_BATCH_TOKENS = 2**15  # at most, so that the logits of all who compile at once fit in 80 GB


class Benchmark:
    def __init__(self, size: str, rehearsal: bool, packed: Path | None = None) -> None:
        self.device = torch.device("cpu" if rehearsal else "cuda")
        self.config, rows = (REHEARSAL_SIZES if rehearsal else SIZES)[size]
        context, self.masked = self.config.context, packed is not None
        if packed:
            job = small_job(packed, context=context, batch_tokens=rows * context, steps=1)
            batch = job.batches[0]
            ids = (array % self.config.vocabulary for array in (batch.inputs, batch.targets))
            self.batch = PackedBatch(*ids, batch.lengths)
        else:  # skewed tokens, so that there is something to learn
            tokens = np.random.default_rng(0).zipf(1.2, rows * context + 1) % self.config.vocabulary
            self.batch = PackedBatch(tokens[:-1], tokens[1:], [context] * rows)
        self.micro_batch = 2
        if rehearsal:  # traced as on a GPU, without the minutes that a CPU's kernels take to build
            torch.compiler.set_stance(force_backend="aot_eager")
            torch.set_num_threads(1)  # so that micro-batches take turns, as they do there
        else:
            memory = torch.cuda.get_device_properties(self.device).total_memory
            fitting = fit_to_memory(
                ParallelDims(), self.config, rows, memory
            ).micro_batch  # a build's choice
            self.micro_batch = min(fitting, MICRO_BATCH_TOKENS // context)

    def trainer(self, name: str, config: ModelConfig) -> Ours | Transformers:
        fp8 = name.endswith("fp8")
        if name.startswith("ours"):
            return Ours(config, self.device, compiled=True, fp8=fp8)
        attention = "flex_attention" if self.masked and self.device.type == "cuda" else "sdpa"
        return Transformers(config, self.device, True, True, attention, self.masked, fp8)

    def unsupported(self, name: str) -> str | None:
        try:
            if name.endswith("fp8"):
                check_float8(self.config, self.device)
        except QuartzError as error:
            return str(error)
        return None

    def compile(self, name: str) -> None:
        """Fill the compiler's cache on disk. All layers share their code, so one is enough."""
        if not self.unsupported(name):
            micro_batches = split_micro_batches(self.batch, self.micro_batch * self.config.context)
            with suppress(torch.OutOfMemoryError):  # then it compiles later, with the GPU to itself
                self.trainer(name, replace(self.config, layers=1)).step(micro_batches[:1], 1e-4)

    def measure(self, name: str) -> dict[str, Any]:
        """Time a trainer, halving the micro-batch each time that memory runs out."""
        rows = self.micro_batch
        while True:
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
            try:
                return self._time(name, rows)
            except torch.OutOfMemoryError:
                if not (rows := rows // 2):
                    raise

    def _time(self, name: str, rows: int) -> dict[str, Any]:
        if on_gpu := self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        trainer, micro_batches = (
            self.trainer(name, self.config),
            split_micro_batches(self.batch, rows * self.config.context),
        )
        times, losses = [], []
        # The first step compiles and makes the optimizer's state, which takes no whole batch.
        for step in [micro_batches[:2], *[micro_batches] * TIMED_STEPS]:
            started = time.perf_counter()
            losses.append(trainer.step(step, 1e-4))
            if on_gpu:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - started)
        assert all(loss and math.isfinite(loss) for loss in losses), f"its losses are {losses}"
        seconds = statistics.median(times[1:])
        flops = step_flops(self.config, self.batch.lengths) / seconds
        return {
            "tokens_per_second": round(len(self.batch.inputs) / seconds),
            "mfu": round(flops / peak_flops(self.device), 4),
            "step_seconds": [round(elapsed, 4) for elapsed in times[1:]],
            "warm_up_seconds": round(times[0], 1),
            "micro_batch": rows,
            "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 1) if on_gpu else None,
            "losses": [round(loss, 3) for loss in losses],
        }


def compare(benchmark: Benchmark) -> bool:
    """Report each trainer as it ends. One that fails does not stop the others."""
    config, speeds, passed = benchmark.config, {}, True
    job = {"parameters": config.parameters, "context": config.context}
    report("job", job | {"batch_tokens": len(benchmark.batch.inputs), "on": benchmark.device.type})
    for name in TRAINERS:
        if reason := benchmark.unsupported(name):
            report(name, {"skipped": reason})
            continue
        try:
            figures = benchmark.measure(name)
        except Exception:
            report(name, {"failed": traceback.format_exc()[-1500:]})
            passed = False
            continue
        report(name, figures)
        speeds[name] = figures["tokens_per_second"]
        ratios = {
            f"{ours} / {theirs}": round(speeds[ours] / speeds[theirs], 3)
            for ours in speeds
            for theirs in speeds
            if ours.startswith("ours") and theirs.startswith("transformers")
        }
        if ratios:
            report("speed-up", ratios)
    return passed


def compile_all(rehearsal: bool) -> bool:
    """Compile for every trainer at once, each in its own process, since the host does that work."""
    command = [sys.executable, __file__, *["--rehearsal"] * rehearsal]
    jobs = [(size, name) for size in SIZES for name in TRAINERS]
    if rehearsal:  # which builds no kernels, so two show as much as eight
        jobs = jobs[2:4]
    # Each would otherwise start a compile worker for every core.
    shared = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": str(min(os.cpu_count(), 4))}
    processes = [
        subprocess.Popen([*command, size, "--compile", name], env=shared) for size, name in jobs
    ]
    for (size, name), process in zip(jobs, processes, strict=True):
        report(f"{size} {name}", "failed" if process.wait() else "passed")
    return not any(process.returncode for process in processes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", nargs="?", choices=list(SIZES), default="1.3B")
    parser.add_argument("--packed", type=Path, metavar="RUN", help="built as far as encode")
    parser.add_argument("--compile", nargs="?", const="all", help="only fill the compiler's cache")
    parser.add_argument("--rehearsal", action="store_true", help="on the CPU, at a small size")
    args = parser.parse_args()
    if args.compile == "all":
        sys.exit(not compile_all(args.rehearsal))
    benchmark = Benchmark(args.size, args.rehearsal, args.packed)
    if args.compile:
        benchmark.compile(args.compile)
    else:
        sys.exit(not compare(benchmark))
