"""Run URL, exact and near deduplication in order, and write each segment's removed rows."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from smokyquartz.core.recipe.data import DedupConfig
from smokyquartz.core.store.files import atomic_write
from smokyquartz.core.store.tables import write_table
from smokyquartz.core.workers import Executor
from smokyquartz.data.dedup.exact_duplicates import find_exact_duplicates, find_url_duplicates
from smokyquartz.data.dedup.minhash import lsh_band_count
from smokyquartz.data.dedup.near_duplicates import (
    cluster_members,
    find_lsh_clusters,
    verify_clusters,
)
from smokyquartz.data.dedup.shuffle import ColumnBatch, ShuffleContext, ShuffleOutput, shuffle

LSH_RECALL = 0.9  # of pairs whose similarity is just the threshold

# Steps are numbered from 1 in this order. Each has a second rule for an earlier run's copies.
DUPLICATE_RULES = ["same_url", "exact_copy", "near_copy"]
_RULES = ["", *DUPLICATE_RULES, *(f"earlier_{step}" for step in DUPLICATE_RULES)]
_URL, _EXACT, _NEAR = 1, 2, 3

_DECISION = np.dtype([("step", np.int8), ("survivor", np.int64), ("similarity", np.float64)])
_LABEL = "survivors"

# Returns the documents that one step removes from a block, their survivors, and any similarities.
_StepRemovals = Callable[[ShuffleContext, int], ColumnBatch]


def find_duplicates(
    executor: Executor,
    settings: DedupConfig,
    earlier_blocks: int,
    protected_blocks: int,
    context: ShuffleContext,
    folder: Path,
) -> None:
    """Find all duplicates, and write one table of removals for each segment in `folder`.

    The first `earlier_blocks` blocks belong to earlier runs. Nothing is removed from the first
    `protected_blocks` blocks, which include those.
    """
    removable = range(protected_blocks, len(context.blocks))
    if not removable:
        return
    protected = int(context.starts[protected_blocks])
    exact_steps: dict[int, ShuffleOutput] = {}
    if len(context.sources) > 1:
        exact_steps[_URL] = find_url_duplicates(context, executor, protected)
    exact_steps[_EXACT] = find_exact_duplicates(context, executor, [*exact_steps.values()])
    bands = lsh_band_count(settings.similarity, LSH_RECALL)
    size = find_lsh_clusters(context, executor, [*exact_steps.values()], bands, protected)
    steps: dict[int, _StepRemovals] = {
        step: shuffled.read_all for step, shuffled in exact_steps.items()
    }
    steps[_NEAR] = _all_but_root
    if settings.verify:
        verified = verify_clusters(context, executor, size, settings.similarity, protected)
        steps[_NEAR] = verified.read_all
    resolved = _resolve_survivors(context, executor, steps, protected_blocks)
    write = partial(_write_removals, resolved, earlier_blocks, folder)
    context.map_blocks(executor, write, _LABEL, removable)


def _all_but_root(context: ShuffleContext, block_index: int) -> ColumnBatch:
    """Remove all of a cluster but its first document, unverified. This is the paper's rule."""
    rows, roots = cluster_members(context, block_index)
    documents = context.starts[block_index] + rows
    return documents[roots < documents], roots[roots < documents]


def _resolve_survivors(
    context: ShuffleContext,
    executor: Executor,
    steps: dict[int, _StepRemovals],
    protected_blocks: int,
) -> ShuffleOutput:
    """Send each block its removed documents, their decisions, and the ids of their survivors.

    A later step may have removed a document's survivor. So each decision is shuffled to its
    survivor's block once for each step, to follow that chain, and finally back to its own block.
    """
    blocks = len(context.blocks)
    first_mapper = partial(_map_decisions, steps, protected_blocks)
    shuffled = shuffle(context, executor, _LABEL, first_mapper, blocks, blocks)
    for mapper in [*[_follow_survivors] * (len(steps) - 1), _attach_survivor_ids]:
        previous = shuffled
        shuffled = shuffle(context, executor, _LABEL, partial(mapper, previous), blocks, blocks)
        previous.discard(context)
    return shuffled


def _map_decisions(
    steps: dict[int, _StepRemovals],
    protected_blocks: int,
    context: ShuffleContext,
    block_index: int,
) -> list[ColumnBatch]:
    """Spill one block's decisions, and send each removal to its survivor's block."""
    decisions = np.zeros(context.blocks[block_index].documents, _DECISION)
    for step, removals in steps.items() if block_index >= protected_blocks else ():
        documents, survivors, *similarities = removals(context, block_index)
        rows = documents - context.starts[block_index]
        decisions["step"][rows] = step
        decisions["survivor"][rows] = survivors
        decisions["similarity"][rows] = similarities[0] if similarities else np.nan
    context.spill("decisions", block_index, [decisions])
    rows = np.flatnonzero(decisions["step"])
    return [_to_survivors(context, context.starts[block_index] + rows, decisions[rows])]


def _follow_survivors(
    shuffled: ShuffleOutput, context: ShuffleContext, block_index: int
) -> Iterator[ColumnBatch]:
    """Replace each survivor that was itself removed by that document's own survivor."""
    block_decisions = context.load("decisions", block_index)
    for documents, decisions in shuffled.read(context, block_index):
        later = block_decisions[decisions["survivor"] - context.starts[block_index]]
        moved = later["step"] > 0
        decisions["survivor"][moved] = later["survivor"][moved]
        # An exact copy of a near duplicate is recorded as that same near duplicate.
        same = moved & (decisions["step"] == _EXACT)
        decisions[same] = later[same]
        yield _to_survivors(context, documents, decisions)


def _to_survivors(
    context: ShuffleContext, documents: NDArray[np.int64], decisions: NDArray[np.void]
) -> ColumnBatch:
    return context.block_of(decisions["survivor"]), documents, decisions


def _attach_survivor_ids(
    shuffled: ShuffleOutput, context: ShuffleContext, block_index: int
) -> Iterator[ColumnBatch]:
    """Look up the survivors' ids, and send each decision back to its document's block."""
    ids = context.blocks[block_index].ids()
    for documents, decisions in shuffled.read(context, block_index):
        survivor_ids = ids.take(decisions["survivor"] - context.starts[block_index])
        yield context.block_of(documents), documents, decisions, survivor_ids


def _write_removals(
    resolved: ShuffleOutput,
    earlier_blocks: int,
    folder: Path,
    context: ShuffleContext,
    block_index: int,
) -> None:
    documents, decisions, ids = resolved.read_all(context, block_index)
    order = np.argsort(documents)
    rows, decisions = documents[order] - context.starts[block_index], decisions[order]
    in_earlier_run = decisions["survivor"] < context.starts[earlier_blocks]
    rules = decisions["step"] + len(DUPLICATE_RULES) * in_earlier_run
    columns = {
        "rule": pa.DictionaryArray.from_arrays(rules.astype(np.int8), _RULES),
        "value": pa.array(decisions["similarity"].copy(), mask=np.isnan(decisions["similarity"])),
        "duplicate_of": ids.take(order),
    }
    for name, table in context.blocks[block_index].segment_tables(rows, columns):
        with atomic_write(folder / name, context.folder) as path:
            write_table(path, table)
