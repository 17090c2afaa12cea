"""One record's story, and the records that each rule removed."""

import json
import re
from itertools import groupby, islice
from typing import NamedTuple

from pydantic import NonNegativeInt

from smokyquartz.errors import QuartzError, suggestion
from smokyquartz.explorer.site import Site
from smokyquartz.reporting.cleaning import MOST_RULES, condition
from smokyquartz.reporting.removals import read_removals, removed_by_rule

_WINDOW = 20_000  # characters of a long text on one page
_LEAD_CHARACTERS, _LEAD_LINES = 240, 6  # before a passage, which must be in sight
_PAGE = 24  # removed records


class Window(NamedTuple):
    """A part of a text, with a passage in it that may be empty."""

    start: int
    end: int
    before: str
    passage: str
    after: str


def record_page(
    site: Site, id: str, at: NonNegativeInt = 0, opening: str = "", length: NonNegativeInt = 0
) -> str:
    """From character `at`, or around the passage with this `opening` that is nearest to it."""
    story = site.trail.why(id)
    edits = groupby(story.edits, lambda change: change.name)
    return site.page(
        "record.html",
        story=story,
        window=_window(story.text, at, opening, length),
        most=_WINDOW,
        spelt=_spelt,
        edits=[(name, [*changes]) for name, changes in edits],
        meta=json.dumps(story.meta, ensure_ascii=False, indent=2),
    )


def _spelt(text: str) -> str:
    """An edit of nothing but spaces or invisible characters would not be seen."""
    return text if any(c.isprintable() and c != " " for c in text) else ascii(text)[1:-1]


def _window(text: str, at: int, opening: str, length: int) -> Window:
    places = [m.start() for m in re.finditer(f"(?={re.escape(opening)})", text)] if opening else []
    if places:
        at = min(places, key=lambda place: abs(place - at))
        lead = text[max(at - _LEAD_CHARACTERS, 0) : at].split("\n")[-_LEAD_LINES:]
        start = at - len("\n".join(lead))
    else:
        start = at = min(at, len(text))
        length = 0
    end = min(max(start + _WINDOW, at + length), len(text))
    return Window(start, end, text[start:at], text[at : at + length], text[at + length : end])


def removed_page(
    site: Site, rule: str | None = None, source: str | None = None, start: NonNegativeInt = 0
) -> str:
    """With no rule, the one that removed most."""
    if not (removed := removed_by_rule(site.outputs)):
        return site.page("removed.html", rules={})
    rule = next(iter(removed)) if rule is None else rule
    if rule not in removed:
        raise QuartzError(f"Nothing was removed by '{rule}'. {suggestion(rule, removed)}")
    counts = removed[rule].by_source
    sources = [name for name in removed[rule].sources if source in (None, name)]
    return site.page(
        "removed.html",
        rules={name: own.by_source.total() for name, own in islice(removed.items(), MOST_RULES)},
        rule=rule,
        condition=condition(site.outputs, rule, sources),
        sources=dict(counts.most_common()),
        source=source,
        start=start,
        size=_PAGE,
        total=sum(counts[name] for name in sources),
        removals=read_removals(site.outputs, rule, sources, start, _PAGE),
    )
