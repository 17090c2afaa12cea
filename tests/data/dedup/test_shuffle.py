"""The shuffle delivers rows to their reducers in order, in few chunks."""

import pickle
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from smokyquartz.core.workers import Executor
from smokyquartz.data.dedup import shuffle
from smokyquartz.data.dedup.shuffle import ShuffleContext


def run_shuffle(destinations, reducers, max_fan_out, memory=1e9):
    """Shuffle each mapper's batches, and return each reducer's (mapper, batch, position) rows."""

    def emit(context, mapper):
        for number, batch in enumerate(destinations[mapper]):
            rows = np.array([(mapper, number, at) for at in range(len(batch))], int).reshape(-1, 3)
            yield np.array(batch, int), rows, pa.array(map(str, rows.tolist()), pa.string())

    with tempfile.TemporaryDirectory() as name, patch.object(shuffle, "MAX_FAN_OUT", max_fan_out):
        context = ShuffleContext(Path(name), [], memory)
        output = shuffle.shuffle(
            context, Executor(1, context.folder), "", emit, len(destinations), reducers
        )
        received = [output.read_all(context, reducer) for reducer in range(reducers)]
    assert all(names.to_pylist() == [*map(str, rows.tolist())] for rows, names in received)
    assert output.rows == sum(len(rows) for rows, _ in received)
    return [[*map(tuple, rows.tolist())] for rows, _ in received]


@settings(max_examples=25)
@given(st.integers(1, 30), st.integers(1, 30), st.integers(2, 5), st.randoms(use_true_random=True))
def test_each_reducer_gets_its_rows_in_the_order_sent(mappers, reducers, max_fan_out, rng):
    destinations = [
        [rng.choices(range(reducers), k=rng.randrange(9)) for _ in range(rng.randint(1, 2))]
        for _ in range(mappers)
    ]
    expected = [[] for _ in range(reducers)]
    for mapper, batches in enumerate(destinations):
        for number, batch in enumerate(batches):
            for at, reducer in enumerate(batch):
                expected[reducer].append((mapper, number, at))
    assert run_shuffle(destinations, reducers, max_fan_out, rng.choice([2e3, 1e9])) == expected


def test_chunks_do_not_grow_with_the_square_of_the_tasks():
    with patch.object(pickle, "dump", wraps=pickle.dump) as dump:
        received = run_shuffle([[[mapper, 99]] for mapper in range(100)], 100, max_fan_out=5)
    assert len(received[99]) == 101
    assert dump.call_count <= 3 * 5 * 100  # two rounds of relays; with none it is 100 * 100
