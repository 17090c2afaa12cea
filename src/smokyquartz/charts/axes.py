"""Where a value lies on an axis, and which round values are written along it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

_MULTIPLES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K"))


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float  # where `low` is drawn
    end: float
    log: bool

    def __call__(self, value: float) -> float:
        low, at, high = (math.log2(v) if self.log else v for v in (self.low, value, self.high))
        return self.start + (self.end - self.start) * (at - low) / (high - low)

    def ticks(self, most: int, whole: bool = False) -> dict[float, str]:
        """Each with its label. They are powers of two on a logarithmic axis."""
        if self.log:
            powers = range(math.ceil(math.log2(self.low)), math.floor(math.log2(self.high)) + 1)
            return {2.0**p: _power_of_two(p) for p in powers[:: len(powers) // (most + 1) + 1]}
        least = (self.high - self.low) / most
        unit = 10.0 ** math.floor(math.log10(least))
        step = max(next(unit * m for m in (1, 2, 5, 10) if unit * m >= least), whole)
        size, letter = next((m for m in _MULTIPLES if step >= m[0] / 10 <= self.high / 20), (1, ""))
        decimals = max(-math.floor(math.log10(step / size) + 1e-9), 0)
        numbers = range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)
        return {
            n * step: f"{n * step / size:,.{decimals}f}{letter}".replace("-", "−") if n else "0"
            for n in numbers
        }


def _power_of_two(power: int) -> str:
    """As the lengths of contexts are written: 512, 8K, 1M."""
    thousands = min(max(power // 10, 0), 2)
    return f"{2 ** (power - 10 * thousands):g}{['', 'K', 'M'][thousands]}"


def axis_over(
    values: Iterable[float], start: float, end: float, margin: float = 0, log: bool = False
) -> Axis:
    """`margin` is the share of the range that is left free at each end."""
    ordered = sorted(filter(math.isfinite, values)) or [1.0]
    low, high = ordered[0], ordered[-1]
    if math.isclose(low, high):
        spread = abs(low) / 10 or 1
        low, high = low - spread, high + spread
    free = (high - low) * margin
    return Axis(low - free, high + free, start, end, log)
