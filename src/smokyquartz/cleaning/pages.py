"""Find the main text of a whole web page, among its menus, teasers and comments."""

import numpy as np

from smokyquartz.cleaning.edits import Patch
from smokyquartz.cleaning.furniture import Flags, Page, read_page
from smokyquartz.cleaning.tables import table
from smokyquartz.text import lines as sort
from smokyquartz.text.kernel import Texts
from smokyquartz.text.overlap import shared_terms
from smokyquartz.text.repetition import count_copies
from smokyquartz.text.spans import stands_at

Features = dict[str, np.ndarray]

_OF_BEST_LINE = 0.45  # the probability that keeps a line, as a share of its page's highest
_LONGEST_GAP = 20  # lines between kept ones that stay with them: headings, lists, tables, code


def cut_boilerplate(texts: Texts) -> Patch:
    page = read_page(texts)
    cut = page.furniture
    if page.whole.any():
        cut = cut | page.whole & ~main_lines(page, line_features(page))
    return Patch(page.lines.runs(texts, cut), whole_lines=True)


def main_lines(page: Page, features: Features) -> Flags:
    rows, weights = page.lines.spans.rows, table("weights")
    logit = weights["bias"] + sum(weights[name] * values for name, values in features.items())
    chance, best = 1 / (1 + np.exp(-logit)), np.zeros(len(page.lines.offsets))
    np.maximum.at(best, rows, chance)
    kept = chance > _OF_BEST_LINE * best[rows]

    places = np.arange(len(kept))
    above = np.maximum.accumulate(places * kept)
    below = np.minimum.accumulate(np.where(kept, places, places[-1])[::-1])[::-1]
    alien = page.furniture | features["copied"] | (features["site_words"] > 0.5)
    distance = np.cumsum(1 + alien * (_LONGEST_GAP // 2))
    enclosed = kept[above] & kept[below] & (rows[above] == rows[below])
    kept |= enclosed & (distance[below] - distance[above] <= _LONGEST_GAP)
    # Pages repeat a paragraph for another screen size, in a caption or in a quoted post.
    sizes = page.lines.spans.ends - page.lines.spans.starts
    return np.asarray(kept & ~(features["repeat"] & (sizes > 80)))


def line_features(page: Page) -> Features:
    """What `weights.toml` weighs: how each line looks, where it stands and what is next to it."""
    looks = _looks(page)
    sizes = page.lines.spans.ends - page.lines.spans.starts
    unended_prose = 0.6 * (sizes > 150) * (looks["marks"] > 1)
    prose = sizes * np.where(looks["ended"], 1, unended_prose) * (1 - looks["site_words"]).clip(0)
    prose *= ~(looks["cut_short"] | looks["repeat"] | looks["title"])
    around = page.lines.around
    return {
        **looks,
        **_standing(page, prose),
        "prose_above": np.log1p(around(prose, -1, -1) / 100),
        "prose_below": np.log1p(around(prose, 1, 1) / 100),
        "prose_on_both_sides": np.log1p(
            np.minimum(around(prose, -5, -1), around(prose, 1, 5)) / 100
        ),
        "site_words_near": around(looks["site_words"] * sizes, -2, 2) / around(sizes, -2, 2),
        "cut_short_near": np.log1p(around(looks["cut_short"], -6, 6)),
    }


def _looks(page: Page) -> Features:
    texts, lines, hits = page.texts, page.lines, page.hits
    rows, starts, ends = lines.spans
    counts, sizes, units = lines.counts.T, ends - starts, np.diff(page.units.offsets).clip(1)
    chinese = 2 * counts[sort.HAN] > units
    cut_short = stands_at(texts, ends - 3, "...", "…") | stands_at(texts, ends - 4, "...]", "…]")
    ended = (lines.endings == sort.STOP) | (lines.endings == sort.CLOSER) & (counts[sort.STOP] > 0)
    copies, repeat = count_copies(lines.hashes, rows)
    site_words = sum(hits[name].distinct for name in ("site", "notices", "notice_terms"))
    return {
        "size": np.log1p(np.minimum(sizes, 400)),
        "ended": ended & ~cut_short,
        "cut_short": cut_short,
        "colon": stands_at(texts, ends - 1, ":") | stands_at(texts, ends - 3, "："),
        "marks": np.minimum(counts[sort.STOP] + counts[sort.PAUSE], 3),
        "digits": counts[sort.DIGIT] / sizes,
        "capitals": np.minimum(counts[sort.CAPITAL] / units, 1),
        "spaced_han": np.minimum(4 * counts[sort.SPACE] / units, 1) * chinese,
        "site_words": np.minimum(50 * site_words / (sizes + 100), 1.5),
        "furniture": page.furniture,
        "copied": copies > 1,
        "repeat": repeat,
        "title": lines.first,
    }


def _standing(page: Page, prose: np.ndarray) -> Features:
    """A page's first line is its title. The article starts where a headline says that again."""
    lines, rows = page.lines, page.lines.spans.rows
    title, sizes = lines.first, lines.spans.ends - lines.spans.starts
    in_title, terms = shared_terms(page.units, lines.offsets, title, page.whole & (sizes < 300))
    headline = in_title >= np.maximum(0.7 * terms, 0.35 * terms[lines.offsets[rows]]).clip(2)
    early = (lines.so_far(headline) == 0) & (lines.total(headline) > 0)[rows]
    prose = prose * ~headline
    read = lines.so_far(prose * ((prose > 80) & ~early))
    started = read > 100
    clutter = lines.so_far(started * ((prose < 40) + 3 * page.furniture + 10 * page.endings))
    opening = started & (clutter < 8) & (prose > 0) & (read - prose < 2500)
    in_opening, terms = shared_terms(page.units, lines.offsets, opening | title, page.whole)
    clutter_passed = np.log1p(clutter / 10)
    endings_passed, forum = np.minimum(lines.so_far(page.endings & started), 2), _forum(page)
    return {
        "headline": headline,
        "before_headline": early,
        "started": started,
        "on_topic": np.minimum(3 * in_opening / (terms + 4), 1) * ~headline,
        "clutter_passed": clutter_passed,
        "endings_passed": endings_passed,
        "forum": forum,
        "clutter_passed_in_forum": clutter_passed * forum,
        "endings_passed_in_forum": endings_passed * forum,
    }


def _forum(page: Page) -> np.ndarray:
    """From 0 to 1: how much the page looks like a discussion, by its share of such labels."""
    units = np.diff(page.units.offsets)
    labels = (units <= 8) & (4 * page.hits["forum"].units >= units.clip(1))
    share = page.lines.total(labels) / np.diff(page.lines.offsets).clip(1)
    return np.asarray(np.minimum(share / 0.08, 1) ** 2)[page.lines.spans.rows]
