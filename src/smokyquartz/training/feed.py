"""Deal a step's rows out to the lanes as micro-batches, and read them while the device works."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from smokyquartz.tokens.phases import PhasePlan
from smokyquartz.tokens.shards import NO_LOSS, Packed, batch_digest, read_pieces
from smokyquartz.training.course import Course
from smokyquartz.training.parallel.layout import step_flops
from smokyquartz.training.parallel.team import Team

# Sharded weights are gathered by all lanes together, so one that has no rows left runs this.
BLANK = Packed(np.zeros(2, np.int64), np.full(2, NO_LOSS), [2])


class Batch(NamedTuple):
    """One lane's share of a step."""

    parts: list[Packed]
    digest: int
    tokens: int
    flops: int


def deal(count: int, team: Team) -> list[int | None]:
    """This lane's turns at `count` micro-batches. All have equally many, some of them idle."""
    lanes = team.layout.lanes
    return [n if n < count else None for n in range(team.lane, -(-count // lanes) * lanes, lanes)]


def batches(course: Course, plan: PhasePlan, steps: Sequence[int], team: Team) -> Iterator[Batch]:
    shape, begin = course.shape(plan), course.tokenizer.facts["begin"]
    rows = team.layout.micro_batch or 1
    turns = deal(-(-plan.rows_per_step // rows), team)

    def read(step: int) -> Batch:
        own = [slice(n * rows, (n + 1) * rows) for n in turns if n is not None]
        parts = [read_pieces(course.schedule.pieces(plan.name, step, r), begin) for r in own]
        lengths = [length for packed in parts for length in packed.lengths]
        return Batch(
            parts + [BLANK] * (len(turns) - len(parts)),
            int(batch_digest(parts), 16),
            sum(lengths),
            step_flops(shape, lengths),
        )

    with ThreadPoolExecutor(1) as reader:
        coming = None
        for step in steps:
            ready, coming = coming, reader.submit(read, step)
            if ready:
                yield ready.result()
        if coming:
            yield coming.result()
