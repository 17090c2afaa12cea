"""Scores and labels that records carry in a field."""

import math
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import orjson
import pyarrow as pa

from smokyquartz.quality.ridge import Values
from smokyquartz.sources.fields import lookup, resolve


def field_scores(meta: pa.Array, field: str, good: Sequence[object] = ()) -> Values:
    """NaN where there is no number. With `good`, 1 for those values and 0 for any other."""
    values = [_value(orjson.loads(text or "{}"), field) for text in meta.to_pylist()]
    if good:
        wanted = set(map(_spelling, good))
        values = [None if value in (None, "") else _spelling(value) in wanted for value in values]
    return np.array([*map(_number, values)], float)


def _value(record: dict[str, object], field: str) -> object:
    path = resolve(field, tuple(record))
    return path and lookup(record, path)


def _number(value: object) -> float:
    """CSV has only strings, and a spreadsheet may write a decimal comma."""
    text = unicodedata.normalize("NFKC", str(value)).strip().lower().replace(",", ".")
    with suppress(ValueError):
        if math.isfinite(number := float({"true": "1", "false": "0"}.get(text, text))):
            return number
    return math.nan


def _spelling(value: object) -> float | str:
    number = _number(value)
    return str(value).strip().casefold() if math.isnan(number) else number
