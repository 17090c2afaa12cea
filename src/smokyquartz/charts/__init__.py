"""Numbers to SVG. A chart needs no style sheet or script, so it also stands alone as a file."""

from smokyquartz.charts.bars import bar_chart, largest_colours
from smokyquartz.charts.differences import Interval, difference_chart
from smokyquartz.charts.histogram import histogram_chart
from smokyquartz.charts.lines import Line, Link, line_chart

__all__ = [
    "Interval",
    "Line",
    "Link",
    "bar_chart",
    "difference_chart",
    "histogram_chart",
    "largest_colours",
    "line_chart",
]
