"""Horizontal bars, each a stack of named parts."""

from collections.abc import Callable, Mapping

from smokyquartz.charts import canvas
from smokyquartz.charts.canvas import add, label, shortened, text_width

_ROW, _BAR = 24, 17
_OTHERS = "others"
_PALE = {canvas.COLOURS[number] for number in (1, 3, 4, 7, 9)}  # black reads better on these


def largest_colours(sizes: Mapping[str, float], most: int = len(canvas.COLOURS)) -> dict[str, str]:
    """For the largest names, in that order. If there are too many, the last is for the others."""
    names = sorted(sizes, key=lambda name: -sizes[name])
    return canvas.colours_of(names if len(names) <= most else [*names[: most - 1], _OTHERS])


def bar_chart(
    rows: Mapping[str, Mapping[str, float]],
    *,
    title: str,
    written: Callable[[float], str],
    shares: bool = False,
    colours: Mapping[str, str] | None = None,
) -> str:
    """`rows` gives each bar's parts by name, and `written` the text for an amount.

    A bar ends in its total. With `shares`, all have the same, and each part shows its own amount.
    The parts are in the order of `colours`, and those that it does not name are drawn as one.
    """
    svg = canvas.new_chart(title)
    colours = colours or canvas.colours_of(name for parts in rows.values() for name in parts)
    rows = {row: _folded(parts, colours) for row, parts in rows.items()}
    used = {name for parts in rows.values() for name, amount in parts.items() if amount > 0}
    totals = {row: sum(parts.values()) for row, parts in rows.items()}
    left = min(max(map(text_width, rows), default=0), canvas.WIDTH * 0.4) + 12
    right = 0 if shares else max(map(text_width, map(written, totals.values())), default=0) + 10
    scale = (canvas.WIDTH - 4 - left - right) / (max(totals.values(), default=0) or 1)

    label(svg, title, 4, 9, "start", opacity=".7")
    for number, (row, parts) in enumerate(rows.items()):
        x, y = left, _ROW * (number + 1.5)
        label(svg, shortened(row, left - 11), left - 8, y, "end")
        for name, colour in colours.items():
            if (amount := parts.get(name, 0)) > 0:
                length, text = amount * scale, written(amount)
                bar = add(svg, "rect", x=x, y=y - _BAR / 2, width=length, height=_BAR, fill=colour)
                add(bar, "title", f"{row}, {name}: {text}")
                if shares and text_width(text) + 4 < length:
                    ink = "#000" if colour in _PALE else "#fff"
                    label(svg, text, x + length / 2, y, "middle", fill=ink, font_size=11)
                x += length
        if not shares:
            label(svg, written(totals[row]), x + 6, y, "start", opacity=".7")
    shown = {name: colour for name, colour in colours.items() if name in used}
    bottom = canvas.legend(svg, shown, _ROW * (len(rows) + 1) + 6, canvas.WIDTH)
    return canvas.finished(svg, canvas.WIDTH, bottom + 2)


def _folded(parts: Mapping[str, float], colours: Mapping[str, str]) -> dict[str, float]:
    others = sum(amount for name, amount in parts.items() if name not in colours)
    named = {name: amount for name, amount in parts.items() if name in colours}
    return named | {_OTHERS: named.get(_OTHERS, 0) + others}
