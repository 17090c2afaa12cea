"""Horizontal bars, each a stack of named parts."""

from collections.abc import Callable, Mapping

from smokyquartz.charts import canvas
from smokyquartz.charts.canvas import add, label, shortened, text_width

_ROW, _BAR = 24, 16


def bar_chart(
    rows: Mapping[str, Mapping[str, float]],
    *,
    title: str,
    written: Callable[[float], str],
    colours: Mapping[str, str] | None = None,
) -> str:
    """`rows` gives each bar's parts by name, and `written` the text for an amount."""
    svg = canvas.new_chart(title)
    names = {name for parts in rows.values() for name, amount in parts.items() if amount > 0}
    colours = colours or canvas.colours_of(name for parts in rows.values() for name in parts)
    totals = {row: sum(parts.values()) for row, parts in rows.items()}
    left = min(max(map(text_width, rows), default=0), canvas.WIDTH / 3) + 12
    room = canvas.WIDTH - left - max(map(text_width, map(written, totals.values())), default=0) - 12
    scale = room / (max(totals.values(), default=0) or 1)

    for number, (row, parts) in enumerate(rows.items()):
        x, y = left, _ROW * (number + 0.5)
        label(svg, shortened(row, left - 11), left - 8, y, "end")
        for name, colour in colours.items():
            if (amount := parts.get(name, 0)) > 0:
                length = max(amount * scale, 0.5)
                bar = add(svg, "rect", x=x, y=y - _BAR / 2, width=length, height=_BAR, fill=colour)
                add(bar, "title", f"{row}, {name}: {written(amount)}")
                x += amount * scale
        label(svg, written(totals[row]), x + 6, y, "start", opacity=".7")
    shown = {name: colour for name, colour in colours.items() if name in names}
    bottom = canvas.legend(svg, shown, _ROW * len(rows) + 8, canvas.WIDTH)
    return canvas.finished(svg, canvas.WIDTH, bottom + 2)
