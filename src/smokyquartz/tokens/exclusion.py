"""Resolve a phase's `exclude`, a list or a file of ids, to documents of the training split.

A plan knows an excluded document by its number within its source, so it needs no corpus to be
restored, and holds no file name.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smokyquartz.core.amounts import pluralize
from smokyquartz.core.corpus import corpus_shards
from smokyquartz.core.errors import MissingInputError, QuartzError
from smokyquartz.core.locate import user_path
from smokyquartz.core.recipe import Recipe
from smokyquartz.core.schema import TRAIN
from smokyquartz.core.store.artifacts import CleanArtifact, CorpusArtifact
from smokyquartz.core.store.tables import read_row_groups
from smokyquartz.tokens.phases import Exclusion


def resolve_exclusions(
    recipe: Recipe, corpus: CorpusArtifact, cleaned: CleanArtifact | None = None
) -> list[Exclusion]:
    """Find the documents that each phase excludes. A phase without the key inherits them.

    With `cleaned`, raise for an id that no record has. That of a removed or held-out record is
    accepted, so that a list outlives a change to the cleaning.
    """
    exclusions: list[Exclusion] = []
    for number, phase in enumerate(recipe.phases):
        if phase.exclude is None:
            exclusions.append(exclusions[-1] if exclusions else {})
            continue
        key, ids = f"phases[{number}].exclude", phase.exclude
        if isinstance(ids, str):
            ids = _read_ids(key, recipe.folder / user_path(ids))
        exclusion, others = locate_documents(corpus, ids)
        if cleaned and (unknown := _unknown_ids(others, cleaned, corpus)):
            more = f", nor {pluralize(len(unknown) - 1, 'other')}" if unknown[1:] else ""
            raise QuartzError(
                f"{key}: no record has the id '{unknown[0]}'{more}. Give ids as `quartz trace` "
                "and `quartz attribute` show them: SOURCE/FILE:ROW."
            )
        exclusions.append(exclusion)
    return exclusions


def locate_documents(corpus: CorpusArtifact, ids: Collection[str]) -> tuple[Exclusion, list[str]]:
    """Number the training documents that have these ids, and list the ids that none has."""
    wanted, sources = pa.array([*ids], pa.string()), {name.partition("/")[0] for name in ids}
    exclusion: Exclusion = {}
    found, before = set[str](), Counter[str]()
    for shard in corpus_shards(corpus):
        if shard.source in sources:
            shard_ids = shard.ids(TRAIN)
            if len(numbers := np.flatnonzero(pc.is_in(shard_ids, wanted))):
                found.update(shard_ids.take(numbers).to_pylist())
                in_source = (numbers + before[shard.source]).tolist()
                exclusion.setdefault(shard.source, []).extend(in_source)
            before[shard.source] += len(shard_ids)
    return exclusion, [name for name in dict.fromkeys(ids) if name not in found]


def merge_exclusions(*exclusions: Exclusion) -> Exclusion:
    """Return the union of some exclusions."""
    sources = dict.fromkeys(source for exclusion in exclusions for source in exclusion)
    return {s: sorted({n for e in exclusions for n in e.get(s, ())}) for s in sources}


def _read_ids(key: str, file: Path) -> list[str]:
    """Read a file that has one id on each line."""
    try:
        lines = file.read_text("utf-8-sig").split("\n")
    except OSError as error:
        raise MissingInputError(
            f"{key}: cannot read {file} ({error.strerror}). Give a file with one id on each "
            'line, or a list such as ["web/a.jsonl:7"].'
        ) from error
    except UnicodeDecodeError as error:
        raise QuartzError(f"{key}: {file} is not UTF-8. Save it as UTF-8.") from error
    return [*filter(None, map(str.strip, lines))]


def _unknown_ids(ids: Iterable[str], cleaned: CleanArtifact, corpus: CorpusArtifact) -> list[str]:
    """Keep the ids that neither `corpus/` nor `removed/` has."""
    unknown = dict.fromkeys(ids)
    wanted, tables = pa.array([*unknown], pa.string()), _id_tables(cleaned, corpus)
    while unknown and (table := next(tables, None)) is not None:
        for name in table["id"].filter(pc.is_in(table["id"], wanted)).to_pylist():
            unknown.pop(name, None)
    return [*unknown]


def _id_tables(cleaned: CleanArtifact, corpus: CorpusArtifact) -> Iterator[pa.Table]:
    for stage, folder in ((cleaned, "removed/"), (corpus, "removed/"), (corpus, "corpus/")):
        for _, path, _ in stage.named_files(folder):
            yield from read_row_groups(Path(path), ["id"])
