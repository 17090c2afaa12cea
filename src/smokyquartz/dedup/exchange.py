"""Bring rows from many tasks to many others, in few enough pieces that they stay large.

If each of n senders left a piece for each of n readers, there would be n * n pieces. So past
`MOST_PIECES` of both, a sender leaves one piece for a whole span of readers, and a relay joins the
pieces of several senders for one span and cuts them finer. Each round of relays is one more pass
over the rows, and serves `MOST_PIECES` times as many tasks.
"""

import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from math import ceil
from typing import Any

import numpy as np
import pyarrow as pa

from smokyquartz.dedup.desk import Desk
from smokyquartz.workers import Workers

# Rows, as NumPy or Arrow columns of one length. On their way, the first is each row's reader.
Parcel = Sequence[Any]
Sender = Callable[[Desk, int], Iterable[Parcel]]  # gives one parcel or more

MOST_PIECES = 128
_PARCEL_BYTES = 4 * 2**20  # smaller ones are joined up to this


@dataclass(frozen=True)
class Mail:
    """Rows on the desk. A sender's file has a piece for each of its boxes, parcel after parcel."""

    readers: int
    senders: int  # how many files have pieces for any one reader
    boxes: int  # in each file
    span: int  # how many readers in a row share a box
    topic: str = field(default_factory=lambda: uuid.uuid4().hex)
    rows: int = 0

    def read(self, desk: Desk, reader: int) -> Iterator[Parcel]:
        """Its rows, a few MB at a time: in the order of their senders, and then as sent."""
        parcels = _collect(self, desk, reader, range(self.senders))
        return _joined_up(desk, (columns for _, *columns in parcels))

    def read_all(self, desk: Desk, reader: int) -> Parcel:
        return _join([*self.read(desk, reader)])

    def discard(self, desk: Desk) -> None:
        shutil.rmtree(desk.folder / self.topic, ignore_errors=True)


def exchange(
    desk: Desk, workers: Workers, label: str, send: Sender, senders: int, readers: int
) -> Mail:
    """Call `send(desk, number)` for each sender, and bring its rows within their readers' reach."""
    fewer = min(senders, readers)
    rounds = next(n for n in count() if MOST_PIECES ** (n + 1) >= fewer)
    fan = next(n for n in count(1) if n ** (rounds + 1) >= fewer)
    mail = Mail(readers, senders, ceil(readers / fan**rounds), fan**rounds)
    rows = sum(desk.map_partitions(workers, partial(_post, mail, send), label, senders))
    for _ in range(rounds):
        finer = Mail(readers, ceil(mail.senders / fan), fan, mail.span // fan)
        relays = ceil(readers / mail.span) * finer.senders
        relay = partial(_post, finer, partial(_relay, mail, finer))
        desk.map_partitions(workers, relay, label, relays)
        mail.discard(desk)
        mail = finer
    return replace(mail, rows=rows)


def _post(mail: Mail, send: Sender, desk: Desk, number: int) -> int:
    """Gives the count of rows."""
    counts = []

    def pieces() -> Iterator[Parcel]:
        for readers, *columns in _joined_up(desk, send(desk, number)):
            readers = readers.astype(np.min_scalar_type(mail.readers))
            boxes = readers // mail.span % mail.boxes
            order = np.argsort(boxes, kind="stable")  # a radix sort, for so small a type
            for rows in np.split(order, np.bincount(boxes, minlength=mail.boxes).cumsum()[:-1]):
                yield [_take(column, rows) for column in (readers, *columns)]
            counts.append(len(order))

    desk.post(mail.topic, number, pieces())
    return sum(counts)


def _relay(mail: Mail, finer: Mail, desk: Desk, number: int) -> Iterator[Parcel]:
    box, group = divmod(number, finer.senders)
    senders = range(mail.senders)[group * finer.boxes :][: finer.boxes]
    return _collect(mail, desk, box, senders)


def _collect(mail: Mail, desk: Desk, box: int, senders: range) -> Iterator[Parcel]:
    """Boxes are numbered through. The files that have this one's pieces lie side by side."""
    files, place = divmod(box, mail.boxes)
    for sender in senders:
        yield from desk.fetch_every(mail.topic, files * mail.senders + sender, place, mail.boxes)


def _joined_up(desk: Desk, parcels: Iterable[Parcel]) -> Iterator[Parcel]:
    waiting, size = [], 0
    for parcel in parcels:
        waiting.append(parcel)
        size += sum(column.nbytes for column in parcel)
        if size >= min(_PARCEL_BYTES, desk.share):
            yield _join(waiting)
            waiting, size = [], 0
    if waiting:
        yield _join(waiting)


def _join(parcels: Sequence[Parcel]) -> Parcel:
    if len(parcels) == 1:
        return parcels[0]
    return [
        pa.concat_arrays(parts) if isinstance(parts[0], pa.Array) else np.concatenate(parts)
        for parts in zip(*parcels, strict=True)
    ]


def _take(column: Any, rows: Any) -> Any:
    return column.take(rows) if isinstance(column, pa.Array) else column.take(rows, axis=0)
