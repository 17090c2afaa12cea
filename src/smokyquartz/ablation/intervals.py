"""The interval of a difference between two variants that were trained with the same seeds."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

CONFIDENCE = 0.95


def paired_interval(values: Sequence[float], bases: Sequence[float]) -> tuple[float, float, float]:
    """The mean of the seeds' differences, and the low and high ends of Student's interval."""
    differences = [value - base for value, base in zip(values, bases, strict=True)]
    mean, count = fmean(differences), len(differences)
    margin = students_t(count - 1) * stdev(differences) / math.sqrt(count)
    return mean, mean - margin, mean + margin


def students_t(freedom: int) -> float:
    """The value that |T| stays below with the chance `CONFIDENCE`: 4.30 for three seeds."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _chance_within(angle, freedom) < CONFIDENCE else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _chance_within(angle: float, freedom: int) -> float:
    """With T = √freedom · tan(angle), the density of the angle is cos^(freedom - 1), scaled."""
    sine, cosine = math.sin(angle), math.cos(angle)
    part, whole = (angle, math.pi / 2) if freedom % 2 else (sine, 1.0)
    for power in range(3 - freedom % 2, freedom, 2):  # integration by parts
        part = (cosine ** (power - 1) * sine + (power - 1) * part) / power
        whole *= (power - 1) / power
    return part / whole
