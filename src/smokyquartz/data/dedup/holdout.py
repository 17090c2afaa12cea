"""Choose each source's held-out (validation) documents, and withhold their near duplicates.

The choice goes by content hash, so it depends on neither a seed nor the order of the documents.
It skips a document that would take the held-out text over a share of the source's bytes.
Near duplicates of the text in `validation.withhold` are withheld from training too.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from smokyquartz.core.recipe import Recipe, Source
from smokyquartz.core.recipe.data import ValidationConfig
from smokyquartz.core.schema import CLEANED_FILE, VALIDATION, WITHHELD, parquet_writer
from smokyquartz.core.store.artifacts import CleanArtifact
from smokyquartz.core.store.cache_key import CacheKey
from smokyquartz.core.store.digest_cache import DigestCache
from smokyquartz.core.store.facts import Json, TextShardFacts
from smokyquartz.core.store.files import digest_json
from smokyquartz.core.store.stage import ShardTask, StageContext
from smokyquartz.core.store.tables import partition_rows, read_row_groups, write_table
from smokyquartz.core.text.kernel import Offsets
from smokyquartz.core.workers import Executor
from smokyquartz.data.cleaning.cleaner import Cleaner
from smokyquartz.data.dedup.holdout_filter import find_holdout_copies
from smokyquartz.data.dedup.inputs import VERSION, hash_shards, shard_segments
from smokyquartz.data.dedup.segments import DedupBlock, DedupSegment
from smokyquartz.data.dedup.shuffle import ShuffleContext
from smokyquartz.data.readers.layouts import HELD_OUT_META
from smokyquartz.data.readers.shards import SourceShard, plan_source, read_shard

MIN_DISTINCT_TEXTS = 5  # a source with fewer different texts keeps them all for training

# A source's held-out text is at most twice `validation.share` of its bytes, or else this share,
# or else this many bytes. If no document fits, the shortest may be up to `_MAX_SINGLE_SHARE`.
_MIN_BUDGET_SHARE, _MIN_BUDGET_BYTES = 0.05, 4096
_MAX_SINGLE_SHARE = 0.1
_MIN_CANDIDATES = 64  # enough to find a short document among long ones

_WITHHOLD_KEY = "validation.withhold"
# These are the columns that `hash_shard` reads.
_WITHHELD_SCHEMA = pa.schema(dict.fromkeys(["id", "text", "url"], pa.string()))


class _Candidates(NamedTuple):
    """A source's documents of lowest SHA-256, in that order."""

    documents: Offsets
    copies: NDArray[np.number]  # of each one's text in the corpus, itself included
    wanted: int  # how many to hold out
    source_bytes: float  # estimated from the share of documents that dedup kept


def assign_splits(
    executor: Executor,
    settings: ValidationConfig,
    threshold: float,
    uncapped: Collection[str],
    own_blocks: range,
    context: ShuffleContext,
    folder: Path,
) -> None:
    """Write, for each segment of `own_blocks`, a table of its validation and withheld rows.

    The blocks before those belong to earlier runs, and the blocks after them hold the text of
    `validation.withhold`. The `uncapped` sources have no limit on their held-out bytes.
    """
    earlier = range(own_blocks.start)
    sources: dict[str, list[int]] = {}
    for index in own_blocks:
        sources.setdefault(context.blocks[index].source, []).append(index)
    sizes = [sum(context.blocks[n].size for n in indices) for indices in sources.values()]
    ranked = executor.map(
        partial(_lowest_hashes, settings, context), [*sources.values()], sizes, "held-out"
    )
    ranked = [
        candidates._replace(source_bytes=math.inf) if name in uncapped else candidates
        for name, candidates in zip(sources, ranked, strict=True)
    ]
    # Text that an earlier run trained on cannot validate a model that continues from that run.
    candidates = _concat_sorted([ranking.documents for ranking in ranked])
    trained_on = find_holdout_copies(context, executor, candidates, earlier, threshold).originals
    allowed = np.setdiff1d(candidates, trained_on)
    lengths = dict(zip(allowed.tolist(), _text_bytes(executor, context, allowed), strict=True))
    chosen = _concat_sorted([_choose(ranking, lengths, settings.share) for ranking in ranked])
    block_sizes = [context.blocks[index].size for index in own_blocks]
    inherited = _concat_sorted(
        executor.map(partial(_held_out_by_origin, context), [*own_blocks], block_sizes, "held-out")
    )
    held_earlier = [
        context.starts[n] + context.blocks[n].rows_in_splits(VALIDATION) for n in earlier
    ]
    to_withhold = np.arange(context.starts[own_blocks.stop], context.starts[-1])
    withheld = find_holdout_copies(
        context,
        executor,
        _concat_sorted([*held_earlier, np.union1d(chosen, inherited), to_withhold]),
        own_blocks,
        threshold,
    )
    untrained = np.union1d(withheld.copies, inherited)
    for index in own_blocks:
        validation_rows = context.rows_in_block(index, chosen)
        rows = np.union1d(validation_rows, context.rows_in_block(index, untrained))
        splits = pa.array(
            np.where(np.isin(rows, validation_rows), VALIDATION, WITHHELD), pa.string()
        )
        for name, table in context.blocks[index].segment_tables(rows, {"split": splits}):
            write_table(folder / name, table)


class WithheldText:
    """The text of `validation.withhold`, both as it is read and as each source would clean it.

    Cleaning can change a page so much that it is no longer a near duplicate of its raw text.
    """

    def __init__(self, recipe: Recipe, cleaned: CleanArtifact, digest_cache: DigestCache) -> None:
        source = Source(path=recipe.validation.withhold, split="all")
        self._plan = plan_source(_WITHHOLD_KEY, source, recipe.folder, digest_cache)
        self._cleanings: dict[str, tuple[Cleaner, str]] = {}  # by digest, as many are the same
        for name, facts in cleaned.facts["sources"].items():
            cleaner = Cleaner(name, recipe.sources[name], recipe.folder)
            rules = [
                cleaned.cache_key.version,
                cleaner.settings,
                [*cleaner.inputs(digest_cache).values()],
            ]
            for kind in facts["kinds"]:
                self._cleanings[digest_json([rules, kind])] = cleaner, kind
        self._rules = {f"the cleaning of {_WITHHOLD_KEY}": digest_json(sorted(self._cleanings))}
        self.inputs = self._plan.inputs | self._rules

    def segments(self, context: StageContext, fold_scripts: bool) -> list[DedupSegment]:
        """Read, clean and hash the text, and return its segments."""
        cleanings = [self._cleanings[key] for key in sorted(self._cleanings)]
        for cleaner, _ in cleanings:
            cleaner.prepare()
        tasks = [
            ShardTask(
                CacheKey("dedup-given", VERSION, shard.identity, self._rules), shard, shard.size
            )
            for shard in self._plan.shards
        ]
        shards = context.make_shards(partial(_write_variants, cleanings), tasks, _WITHHOLD_KEY)
        self._plan.summarize([shard.facts["notes"] for shard in shards])
        return [*chain(*shard_segments(shards, hash_shards(context, shards, fold_scripts)))]


class _WithheldShardFacts(TextShardFacts):
    notes: Json  # the reader's


def _concat_sorted(documents: Sequence[Offsets]) -> Offsets:
    return np.sort(np.concatenate([np.empty(0, np.int64), *documents]))


def _lowest_hashes(
    settings: ValidationConfig, context: ShuffleContext, indices: Sequence[int]
) -> _Candidates:
    """Find a source's documents of lowest SHA-256, with some spares, and how many to hold out.

    Exact copies that are still in the corpus leave training together with their text, so they count
    towards `validation.share`.
    """
    lowest, documents, total = np.empty(0, np.uint64), np.empty(0, np.int64), 0
    copies: NDArray[np.number] = np.empty(0)
    limit, size = 2 * settings.max_documents + _MIN_CANDIDATES, 0.0
    for index in indices:
        rows = context.blocks[index].kept_rows()
        hashes = context.blocks[index].hashes("sha256", rows).view(">u8")[:, 0]
        low = hashes <= lowest[-1] if len(lowest) == limit else slice(None)
        lowest, firsts, inverse = np.unique(
            np.concatenate([lowest, hashes[low]]), return_index=True, return_inverse=True
        )
        documents = np.concatenate([documents, context.starts[index] + rows[low]])[firsts[:limit]]
        copies = np.bincount(inverse, np.concatenate([copies, np.ones(len(rows[low]))]))[:limit]
        lowest, total = lowest[:limit], total + len(rows)
        size += context.blocks[index].size * len(rows) / context.blocks[index].documents
    if not settings.share or len(documents) < MIN_DISTINCT_TEXTS:
        return _Candidates(documents[:0], copies[:0], 0, size)
    within_share = int(np.sum(np.cumsum(copies) <= round(settings.share * total)))
    count = min(max(within_share, 1), settings.max_documents)
    end = max(2 * count + MIN_DISTINCT_TEXTS, _MIN_CANDIDATES)
    return _Candidates(documents[:end], copies[:end], count, size)


def _held_out_by_origin(context: ShuffleContext, index: int) -> Offsets:
    """Return a block's documents that were read from another run's corpus, and held out there."""
    block = context.blocks[index]
    matches = [
        pc.match_substring_regex(table["meta"], HELD_OUT_META).fill_null(False).to_numpy()
        for segment in block.segments
        for table in read_row_groups(segment.text_file, ["meta"], segment.groups)
    ]
    rows: Offsets = np.flatnonzero(np.concatenate([np.empty(0, bool), *matches]))
    return int(context.starts[index]) + np.intersect1d(rows, block.kept_rows())


def _text_bytes(executor: Executor, context: ShuffleContext, documents: Offsets) -> list[int]:
    """Measure the texts of these ascending documents, with one task for each block."""
    tasks = [(context.blocks[n], rows) for n, rows in partition_rows(documents, context.starts)]
    sizes = [block.size for block, _ in tasks]
    return [*chain(*executor.map(_block_text_bytes, tasks, sizes, "held-out"))]


def _block_text_bytes(task: tuple[DedupBlock, Offsets]) -> list[int]:
    block, rows = task
    lengths: list[int] = pc.binary_length(block.texts(rows)).to_pylist()
    return lengths


def _choose(candidates: _Candidates, lengths: Mapping[int, int], share: float) -> Offsets:
    """Take the first candidates that fit the source's byte budget, of those that `lengths` has."""
    costs = {
        document: lengths[document] * copies
        for document, copies in zip(candidates.documents.tolist(), candidates.copies, strict=True)
        if document in lengths
    }
    total = candidates.source_bytes
    budget = max(max(2 * share, _MIN_BUDGET_SHARE) * total, _MIN_BUDGET_BYTES)
    chosen: list[int] = []
    for document, cost in costs.items():
        if len(chosen) < candidates.wanted and cost <= budget:
            chosen.append(document)
            budget -= cost
    if not chosen and costs and min(costs.values()) <= _MAX_SINGLE_SHARE * total:
        chosen.append(min(costs, key=costs.__getitem__))
    return np.array(chosen, np.int64)


def _write_variants(
    cleanings: Sequence[tuple[Cleaner, str]], shard: SourceShard, folder: Path
) -> _WithheldShardFacts:
    """Write the distinct texts of one shard: each raw text, and the result of each cleaning."""
    notes: Json = {}
    with parquet_writer(folder / CLEANED_FILE, _WITHHELD_SCHEMA) as writer:
        (folder / CLEANED_FILE).chmod(0o600)  # it has unmasked text, as the audit does
        for batch in read_shard(shard, notes):
            records = batch.filter(pc.is_null(batch["fault"]))
            variants, kind_column = [records["text"]], records.schema.get_field_index("kind")
            for cleaner, kind in cleanings if len(records) else []:
                of_kind = records.set_column(kind_column, "kind", pa.repeat(kind, len(records)))
                variants.append(cleaner.clean(of_kind).kept["text"])
            texts = pa.concat_arrays(variants).unique()
            blank = pa.repeat("", len(texts))
            writer.write_batch(pa.record_batch([blank, texts, blank], schema=_WITHHELD_SCHEMA))
    return {"source": "/given", "notes": notes}  # No source's name can contain a slash.
