"""Show what a cleaning edit does: how much it cut from each record, and examples.

Totals are exact. The rest comes from a few row groups of the audit, whose edits are mostly text.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tomli_w

from smokyquartz.core.amounts import pluralize
from smokyquartz.core.schema import AUDIT_FILE, CLEANED_FILE, CORPUS_FILE
from smokyquartz.core.store.tables import read_row_groups, read_rows_by_id
from smokyquartz.data.cleaning.edits import COUNTED_EDITS, edit_names
from smokyquartz.lineage.redaction import AuditEdit, replay_edits
from smokyquartz.lineage.results import EditInContext
from smokyquartz.reporting.charts import canvas
from smokyquartz.reporting.meanings import describe_edit
from smokyquartz.reporting.outputs import RunOutputs, readable_audit
from smokyquartz.reporting.source_audit import evenly_spaced
from smokyquartz.reporting.threshold_chart import threshold_chart

_SAMPLED_SHARDS = 8
_SHARD_RECORDS = 500  # With this many edited records, no further row group of a shard is read.
_CHANGES_SHOWN, _CLIP_CHARACTERS = 2, 160
_LONG_CHARACTERS = 50_000
_MARGIN_BYTES = 8192  # for personal data to be found whole


@dataclass(frozen=True)
class EditExample:
    """An edit's largest changes to one record, with personal data masked."""

    id: str
    count: int  # all of its changes to the record
    changes: list[EditInContext]


def recipe_lines(sources: Sequence[str], key: str, value: float) -> str:
    """Write the TOML that sets a dotted key in each of these sources."""
    setting = tomli_w.dumps({"key": value}).replace("key", key, 1)
    return "\n".join(tomli_w.dumps({"sources": {name: {}}}) + setting for name in sources)


def edit_totals(outputs: RunOutputs, sources: Sequence[str]) -> dict[str, dict[str, Counter[str]]]:
    """Total the `edits` and the `bytes` cut by edit and source, with the largest cut first."""
    totals = defaultdict[str, dict[str, Counter[str]]](dict)
    for source in sources:
        for facts in (outputs.clean_sources[source], outputs.dedup_sources.get(source)):
            for name, counts in facts.get("edits", {}).items() if facts else ():
                totals[name].setdefault(source, Counter()).update(counts)
    order = sorted(totals, key=lambda name: -sum(n["bytes"] for n in totals[name].values()))
    return {name: totals[name] for name in order}


class EditEvidence:
    """The evidence on one edit or mask, in the records of some sources that cleaning kept."""

    def __init__(self, outputs: RunOutputs, name: str, sources: Sequence[str]) -> None:
        self.name, self._outputs = name, outputs
        by_source = edit_totals(outputs, sources).get(name, {})
        self.sources = sorted(by_source, key=lambda source: -by_source[source]["bytes"])
        self.edits = sum(counts["edits"] for counts in by_source.values())
        self.cut_bytes = max(sum(counts["bytes"] for counts in by_source.values()), 0)
        action = describe_edit(name) or "is a function of the recipe"
        self.meaning = f"{action[0].upper()}{action[1:]}."
        key = f"edits.{name}" if name in edit_names() else "mask" * name.startswith("mask_")
        self.recipe = recipe_lines(self.sources, key, False) if key else ""  # to switch it off
        self._example = lru_cache(64)(self._replay)

    def chart(self, width: int = canvas.WIDTH) -> str:
        """Draw the histogram of the characters that it cut from a record, if it cut any."""
        if not len(self._sample) or (cut := self._sample["cut"].to_numpy()).max() <= 0:
            return ""
        basis = "" if pc.sum(self._sample["count"]).as_py() == self.edits else "A sample of "
        title = basis + pluralize(len(cut), "edited record")
        return threshold_chart(
            cut.astype(float), title=title, x_label="characters cut", width=width
        )

    def examples(self, count: int = 4, start: int = 0, largest: bool = False) -> list[EditExample]:
        """Return edited records in a fixed random order, or those with the largest cuts first."""
        rows = np.random.default_rng(0).permutation(len(self._sample))
        if largest and len(rows):
            rows = np.argsort(-self._sample["cut"].to_numpy(), kind="stable")
        return [*filter(None, map(self._example, rows[start : start + count].tolist()))]

    @cached_property
    def _files(self) -> list[tuple[Path, Path]]:
        """The audit file and the text file of each sampled shard, taking the sources in turn."""
        # Dedup makes the counted edits, and writes an audit that has them.
        stage, texts = (
            ("dedup", CORPUS_FILE) if self.name in COUNTED_EDITS else ("clean", CLEANED_FILE)
        )
        by_source = [
            [
                s
                for s in self._outputs.shards[stage][source]
                if self.name in s.facts.get("edits", {})
            ]
            for source in self.sources
        ]
        spaced = zip_longest(*(evenly_spaced(shards, _SAMPLED_SHARDS) for shards in by_source))
        shards = filter(readable_audit, filter(None, chain(*spaced)))
        files = ((shard.folder / AUDIT_FILE, shard.folder / texts) for shard in shards)
        # A copy of a run leaves out what the edits replaced.
        return [*islice(files, _SAMPLED_SHARDS)] if self._outputs.has_removed_text else []

    @cached_property
    def _sample(self) -> pa.Table:
        tables = [table for number in range(len(self._files)) for table in self._read(number)]
        return pa.concat_tables(tables) if tables else pa.table({})

    def _read(self, file: int) -> Iterator[pa.Table]:
        """Yield a shard's edited records, with the `count` of changes and the characters `cut`."""
        found = 0
        for table in read_row_groups(self._files[file][0], ["id", "language", "rule", "edits"]):
            table = table.filter(table["rule"].is_null())
            lists = table["edits"].combine_chunks()
            is_mine = pc.equal(lists.flatten().field("name"), self.name)
            changes = lists.flatten().filter(is_mine)
            owners = pc.list_parent_indices(lists).filter(is_mine).to_numpy()
            old, new = (pc.utf8_length(changes.field(side)).to_numpy() for side in ("old", "new"))
            rows, firsts, counts = np.unique(owners, return_index=True, return_counts=True)
            cut, files = np.add.reduceat(old - new, firsts), np.full(len(rows), file)
            yield pa.table(
                [*table.take(rows).columns, counts, cut, files],
                [*table.column_names, "count", "cut", "file"],
            )
            if (found := found + len(rows)) >= _SHARD_RECORDS:
                return

    def _replay(self, row: int) -> EditExample | None:
        (record,) = self._sample[row : row + 1].to_pylist()
        texts = self._files[record["file"]][1]
        for table in read_rows_by_id(texts, [record["id"]], ["id", "text"]):
            text, edits, shown = table["text"][0].as_py(), record["edits"], record["count"]
            if len(text) > _LONG_CHARACTERS:  # To replay all of a book takes a second.
                (text, edits), shown = _truncate_history(text, edits, self.name), 1
            history = replay_edits(text, edits, record["language"], redact=True, as_prose=True)
            changes = [change for change in history.changes if change.name == self.name][:shown]
            largest = sorted(changes, key=lambda change: -len(change.old))[:_CHANGES_SHOWN]
            clipped = [replace(c, old=_clip(c.old), new=_clip(c.new)) for c in largest]
            return EditExample(record["id"], record["count"], clipped)
        return None


def _truncate_history(
    text: str, edits: Sequence[AuditEdit], name: str
) -> tuple[str, list[AuditEdit]]:
    """Truncate a final text soon after the named edit's first change, and drop the later edits."""
    first = next(number for number, edit in enumerate(edits) if edit["name"] == name)
    sizes = [(edit["at"], len(edit["old"].encode()), len(edit["new"].encode())) for edit in edits]
    end = edits[first]["at"] + sizes[first][2] + _MARGIN_BYTES
    for at, old, new in sizes[first + 1 :]:
        if at <= end:
            end = max(end + new - old, at + new)
    start = (text.encode()[: end + _MARGIN_BYTES]).decode(errors="ignore")
    end, inside = len(start.encode()), []
    for edit, (at, old, new) in zip(reversed(edits), reversed(sizes), strict=True):
        if at + new <= end:
            inside.append(edit)
            end += old - new
        else:  # What is left of it is not undone, so no earlier edit may reach into that.
            end = min(end, at)
    return start, inside[::-1]


def _clip(text: str) -> str:
    """Shorten a long text to its start and end."""
    half = _CLIP_CHARACTERS // 2
    return f"{text[:half]} … {text[-half:]}" if len(text) > _CLIP_CHARACTERS + 3 else text
