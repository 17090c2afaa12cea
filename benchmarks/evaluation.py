"""Evaluation beside lm_eval's Hugging Face backend: the same answers, and how much sooner.

python benchmarks/evaluation.py DATA MODEL speed|parity|probe [--batch-size N]

`speed` scores two whole subjects of MMLU, whose prompts share as much as those of all MMLU do, and
both times include loading the model. `probe` finds lm_eval's fastest batch size. `parity` takes the
first items of subjects with short prompts; a written answer agrees if all its text does.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evaluation_peer import Agreement, compare, run_lm_eval
from lm_eval.models.huggingface import HFLM
from measure import print_table

import smokyquartz
from smokyquartz.core.locate import find_model
from smokyquartz.model.device import best_device

# Whole subjects. Of those with 100 items, these two repeat as much of their prompts as all of
# MMLU does: in SmolLM2's tokens, 6.4 and 6.6 are read for each new one, and in all of it 6.5.
_TIMED = ["college_chemistry", "us_foreign_policy"]
# The first items of subjects with short prompts, which lm_eval gets through soonest.
_SAMPLE = [
    ("cmmlu", ["elementary_mathematics", "journalism"], 10),
    ("ceval", ["discrete_mathematics", "plant_protection"], 8),
    ("bbh", ["boolean_expressions", "multistep_arithmetic_two", "sports_understanding"], 22),
]


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with each benchmark unpacked")
    parser.add_argument("model")
    parser.add_argument("part", choices=["speed", "parity", "probe"])
    parser.add_argument("--batch-size", type=int, default=1, help="lm_eval's; `probe` finds it")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    args = parser.parse_args()
    folder, dtype = (
        find_model(args.model),
        {"fp32": "float32", "bf16": "bfloat16"}[args.precision],
    )

    def load(batch_size: int) -> HFLM:
        return HFLM(str(folder), device=best_device().type, dtype=dtype, batch_size=batch_size)

    def ours(task: str, subjects: list[str], limit: int | None) -> list[Any]:
        settings = {"protocol": "lm-eval", "precision": args.precision, "devices": 1}
        with tempfile.TemporaryDirectory() as out:
            result = smokyquartz.evaluate(
                folder, task, data=args.data, subjects=subjects, limit=limit, out=out, **settings
            )
        return result.tasks[task].items

    if args.part == "probe":
        run_lm_eval(load(1), "mmlu", _TIMED[1:], args.data, 1)  # its first pass is slower
        rows = []
        for size in (1, 2, 4, 8):
            model = load(size)
            seconds, _ = timed(lambda m=model: run_lm_eval(m, "mmlu", _TIMED[1:], args.data, 8))
            rows.append([size, f"{seconds / 8:.2f}"])
        return print_table(["batch size", "seconds an item"], rows)

    rows = []
    for task, subjects, limit in [("mmlu", _TIMED, None)] if args.part == "speed" else _SAMPLE:
        # lm_eval goes first, because ours tunes the allocator for the whole process. Both times
        # hold loading the model and the data, and neither holds imports.
        theirs, samples = timed(
            lambda a=(task, subjects, args.data, limit): run_lm_eval(load(args.batch_size), *a)
        )
        our_seconds, items = timed(lambda a=(task, subjects, limit): ours(*a))
        *counts, gap = compare(items, samples)
        rows.append(
            [
                task,
                *counts,
                f"{gap:.1e}",
                f"{theirs:.1f}",
                f"{our_seconds:.1f}",
                f"{theirs / our_seconds:.1f}x",
            ]
        )
        print(*rows[-1], file=sys.stderr)  # in case a long run is cut short
    print_table(["task", *Agreement._fields, "lm_eval, s", "ours, s", "ratio"], rows)
    return None


if __name__ == "__main__":
    main()
