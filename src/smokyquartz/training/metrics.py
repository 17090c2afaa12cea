"""The record of a phase, one line for each step, and what it says about divergence."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

from smokyquartz.errors import QuartzError
from smokyquartz.store.files import Json

METRICS_FILE = "metrics.jsonl"
_RECENT_STEPS = 9


def write_metrics(file: TextIO, steps: Iterable[Json]) -> None:
    file.writelines(json.dumps(metrics) + "\n" for metrics in steps)


def read_metrics(folder: Path) -> list[Json]:
    with (folder / METRICS_FILE).open() as lines:
        return [json.loads(line) for line in lines]


def mostly_skipped(history: Sequence[Json], steps: int) -> bool:
    """Whether most of the last few steps, of a phase of `steps`, were not finite."""
    skipped = sum("skipped" in metrics for metrics in history[-_RECENT_STEPS:])
    return 2 * skipped > min(_RECENT_STEPS, steps)


def diverged(phase: str, step: int) -> QuartzError:
    return QuartzError(
        f"The phase '{phase}' diverged by step {step}: its loss or gradient is no longer finite. "
        "Lower its learning_rate, or keep the steps before the trouble with a [[phases.changes]] "
        "table that lowers it from a later step."
    )
