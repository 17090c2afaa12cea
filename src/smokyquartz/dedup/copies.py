"""The first two steps: documents with the same URL in different sources, or the same SHA-256."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from smokyquartz.dedup.desk import Desk
from smokyquartz.dedup.exchange import Mail
from smokyquartz.dedup.grouping import FirstSeen, Records, Share, group
from smokyquartz.text.kernel import Offsets
from smokyquartz.workers import Workers

_NOBODY = 2**62  # later than any document


def match_urls(desk: Desk, workers: Workers, untouched: int) -> Mail:
    """The first `untouched` documents stay whatever their URL, so they go on to the next steps."""
    return group(desk, workers, "URLs", _url_records, (1, 4), partial(_first_pages, untouched))


def match_texts(desk: Desk, workers: Workers, before: Sequence[Mail]) -> Mail:
    return group(desk, workers, "exact copies", partial(_text_records, before), (1, 5))


def rows_left(desk: Desk, number: int, steps: Sequence[Mail]) -> Offsets:
    """The rows of a block that these steps, and the run that it is from, have not removed."""
    block = desk.blocks[number]
    removed = [step.read_all(desk, number)[0] - desk.starts[number] for step in steps]
    return block.kept_rows(*removed)


def _url_records(desk: Desk, number: int) -> Records:
    block = desk.blocks[number]
    rows = block.kept_rows()
    keys = block.hashes("url", rows)
    source = np.full(len(rows), desk.sources.index(block.source))
    return np.column_stack([keys, source, desk.starts[number] + rows])[keys.any(axis=1)]


def _first_pages(untouched: int, share: Share, width: int) -> Iterator[tuple[Records, Offsets]]:
    """A URL that one source has several times is a page of several records: it names none."""
    in_source, pages = FirstSeen(share.most_keys, width), FirstSeen(share.most_keys, width - 1)
    for records in share:
        repeats = records[in_source.enter(records) < records[:, -1]]
        pages.enter(np.column_stack([repeats[:, :2], np.full(len(repeats), _NOBODY)]))
    for records in share:
        firsts = pages.enter(records[:, [0, 1, 3]])
        yield records, np.where(records[:, -1] < untouched, _NOBODY, firsts)


def _text_records(before: Sequence[Mail], desk: Desk, number: int) -> Records:
    rows = rows_left(desk, number, before)
    return np.column_stack([desk.blocks[number].hashes("sha256", rows), desk.starts[number] + rows])
