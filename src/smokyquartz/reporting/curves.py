"""Load a phase's `metrics.jsonl` at any length, and downsample a curve without losing spikes."""

import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json as pj

from smokyquartz.core.store.tables import explaining_corruption
from smokyquartz.reporting.charts import ChartLine

_SERIES = ("loss", "gradient_norm", "learning_rate")
_MAX_VALIDATIONS = 60  # that are sampled from one phase


@dataclass(frozen=True)
class PhaseMetrics:
    """The per-step metrics of one phase, and a sample of its validation results."""

    series: dict[str, np.ndarray]  # a value for each step, which is NaN where there is none
    validation: dict[int, dict[str, dict[str, float | None] | None]]  # by step, source and metric

    @property
    def steps(self) -> int:
        return len(self.series["loss"])


class CurvePoints(NamedTuple):
    """A downsampled curve. Each array has one element per bucket of consecutive steps."""

    step: np.ndarray  # the bucket's middle step
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    worst: np.ndarray  # its first step with no value, or else the step with the highest value

    def line(self, name: str) -> ChartLine:
        band = (self.low.tolist(), self.high.tolist()) if (self.low < self.high).any() else None
        return ChartLine(name, self.step.tolist(), self.mean.tolist(), band)


def load_metrics(file: Path, sources: Iterable[str]) -> PhaseMetrics:
    """Load a metrics file, ignoring an incomplete last line that training may be writing."""
    score = pa.struct({"bits_per_byte": pa.float64()})
    columns = dict.fromkeys(_SERIES, pa.float64()) | {
        "step": pa.int64(),
        "validation": pa.struct(dict.fromkeys(sources, score)),
    }
    options = pj.ParseOptions(pa.schema(columns), unexpected_field_behavior="ignore")
    series: dict[str, list[np.ndarray]] = {name: [np.empty(0)] for name in _SERIES}
    validated = [pa.schema(columns).empty_table()]
    if lines := _complete_lines(file):
        with explaining_corruption(file):
            for batch in pj.open_json(pa.BufferReader(lines), parse_options=options):
                for name, parts in series.items():
                    parts.append(batch[name].to_numpy(False))
                validated.append(pa.table(batch.filter(batch["validation"].is_valid())))
    table = pa.concat_tables(validated)
    sampled = np.linspace(0, len(table) - 1, min(len(table), _MAX_VALIDATIONS)).astype(int)
    return PhaseMetrics(
        {name: np.concatenate(parts) for name, parts in series.items()},
        {row["step"]: row["validation"] for row in table.take(sampled).to_pylist()},
    )


def downsample(values: np.ndarray, max_points: int, first_step: int = 1) -> CurvePoints:
    """Reduce a series to at most `max_points` buckets, each with its mean, minimum and maximum."""
    count = min(len(values), max_points)
    starts = np.arange(count) * len(values) // max(count, 1)
    ends = np.append(starts, len(values))[1:]
    finite = np.isfinite(values)
    values = np.where(finite, values, np.nan)
    with np.errstate(invalid="ignore"):  # A bucket with no finite value has NaN as its mean.
        mean = np.add.reduceat(np.nan_to_num(values), starts) / np.add.reduceat(finite * 1, starts)
    worst = [start + np.argmax(values[start:end]) for start, end in zip(starts, ends, strict=True)]
    return CurvePoints(
        (starts + ends - 1) // 2 + first_step,
        mean,
        np.fmin.reduceat(values, starts),
        np.fmax.reduceat(values, starts),
        np.array(worst, int) + first_step,
    )


def _complete_lines(file: Path) -> memoryview | None:
    if not file.stat().st_size:
        return None
    with file.open("rb") as opened:
        mapped = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    return memoryview(mapped)[: mapped.rfind(b"\n") + 1]
