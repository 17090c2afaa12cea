"""Metrics of any length become a few points, and no spike is lost."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smokyquartz import QuartzError
from smokyquartz.reporting.curves import downsample, load_metrics


@given(st.lists(st.floats(0, 20) | st.just(math.nan), max_size=60), st.integers(1, 20))
def test_each_point_has_the_mean_range_and_worst_step_of_its_bucket(values, max_points):
    points = downsample(np.array(values, float), max_points, first_step=5)
    count = min(len(values), max_points)
    assert len(points.step) == count
    for number, (step, mean, low, high, worst) in enumerate(zip(*points, strict=True)):
        start, end = len(values) * number // count, len(values) * (number + 1) // count
        finite = [value for value in values[start:end] if not math.isnan(value)] or [math.nan]
        expected = sum(finite) / len(finite), min(finite), max(finite)
        assert (mean, low, high) == pytest.approx(expected, nan_ok=True)
        assert start <= step - 5 < end
        assert start <= worst - 5 < end
        all_finite = not any(map(math.isnan, values[start:end]))
        assert values[worst - 5] == high if all_finite else math.isnan(values[worst - 5])


def test_a_file_that_training_is_writing_is_read_to_its_last_complete_line(tmp_path):
    file = tmp_path / "metrics.jsonl"
    steps = [
        {"step": 1, "loss": 3, "other": "x"},
        {"step": 2, "loss": None, "skipped": True},
        {"step": 3, "loss": 2.5, "validation": {"zh": {"bits_per_byte": None}}},
    ]
    text = "".join(json.dumps(step) + "\n" for step in steps)
    for content, count in [("", 0), ('{"st', 0), (text + '{"step": 4, "lo', 3)]:
        file.write_text(content)
        metrics = load_metrics(file, ["zh", "en"])
        assert metrics.steps == count
    np.testing.assert_equal(metrics.series["loss"], [3, math.nan, 2.5])
    assert list(metrics.validation) == [3]


@pytest.mark.parametrize("line", [b"{", b"[]", b'{"loss": "x"}', b"\0\0\xff"])
def test_a_damaged_line_is_a_clear_error(tmp_path, line):
    (file := tmp_path / "metrics.jsonl").write_bytes(line + b"\n")
    with pytest.raises(QuartzError, match="is damaged"):
        load_metrics(file, ["zh"])
