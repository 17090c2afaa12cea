"""A phase's metrics, read at any length, and as few points that keep every spike."""

import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json as pj

from smokyquartz.charts import Line
from smokyquartz.store.files import Json

_SERIES = ("loss", "gradient_norm", "learning_rate")


@dataclass(frozen=True)
class Metrics:
    series: dict[str, np.ndarray]  # a value for each step, which is NaN where there is none
    validation: dict[int, Json]  # by step and source: `bits_per_byte`

    @property
    def steps(self) -> int:
        return len(self.series["loss"])


class Points(NamedTuple):
    """For each stretch of steps."""

    step: np.ndarray  # in its middle
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    worst: np.ndarray  # its first step with no value, or else that with the highest

    def line(self, name: str) -> Line:
        band = (self.low.tolist(), self.high.tolist()) if (self.low < self.high).any() else None
        return Line(name, self.step.tolist(), self.mean.tolist(), band)


def load_metrics(file: Path, sources: Iterable[str], most_validations: int = 60) -> Metrics:
    """Training may be writing it: a last line that is not whole is left out."""
    score = pa.struct({"bits_per_byte": pa.float64()})
    columns = dict.fromkeys(_SERIES, pa.float64()) | {
        "step": pa.int64(),
        "validation": pa.struct(dict.fromkeys(sources, score)),
    }
    options = pj.ParseOptions(pa.schema(columns), unexpected_field_behavior="ignore")
    series: dict[str, list[np.ndarray]] = {name: [np.empty(0)] for name in _SERIES}
    validated = [pa.schema(columns).empty_table()]
    if lines := _whole_lines(file):
        for batch in pj.open_json(pa.BufferReader(lines), parse_options=options):
            for name, parts in series.items():
                parts.append(batch[name].to_numpy(False))
            validated.append(pa.table(batch.filter(batch["validation"].is_valid())))
    table = pa.concat_tables(validated)
    shown = np.linspace(0, len(table) - 1, min(len(table), most_validations)).astype(int)
    return Metrics(
        {name: np.concatenate(parts) for name, parts in series.items()},
        {row["step"]: row["validation"] for row in table.take(shown).to_pylist()},
    )


def _whole_lines(file: Path) -> memoryview | None:
    if not file.stat().st_size:
        return None
    with file.open("rb") as opened:
        mapped = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    return memoryview(mapped)[: mapped.rfind(b"\n") + 1]


def thinned(values: np.ndarray, most: int, first_step: int = 1) -> Points:
    count = min(len(values), most)
    starts = np.arange(count) * len(values) // max(count, 1)
    ends = np.append(starts, len(values))[1:]
    known = np.isfinite(values)
    values = np.where(known, values, np.nan)
    with np.errstate(invalid="ignore"):  # a stretch with no value at all has NaN as its mean
        mean = np.add.reduceat(np.nan_to_num(values), starts) / np.add.reduceat(known * 1, starts)
    worst = [start + np.argmax(values[start:end]) for start, end in zip(starts, ends, strict=True)]
    return Points(
        (starts + ends - 1) // 2 + first_step,
        mean,
        np.fmin.reduceat(values, starts),
        np.fmax.reduceat(values, starts),
        np.array(worst, int) + first_step,
    )
