"""Find a record by its id, its file and row, its URL, or the id that its data set gave it."""

import json
import re
from bisect import bisect
from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.schema import AUDIT_FILE, CLEANED_FILE
from smokyquartz.core.store.artifacts import CleanArtifact
from smokyquartz.core.store.tables import explaining_corruption
from smokyquartz.data.cleaning.pii import mask_text
from smokyquartz.data.dedup.urls import normalise_url
from smokyquartz.data.readers.accounting import read_skipped

_CACHED_BYTES = 2**28  # of columns; those that do not fit are read again for each lookup
_OWN_ID_FIELD = re.compile(r"(.*_|q|u|uu|doc)?id")

_Predicate = Callable[[pa.Array], pa.Array]


class UnknownRecordError(QuartzError):
    """No record has the name that was asked for."""


class RecordLocation(NamedTuple):
    """A record's id, and the shard that holds it."""

    shard: int  # among the clean stage's, each of which becomes one shard of the corpus
    id: str


def parse_record_id(record: str) -> tuple[str, str, int]:
    """Split an id of the form `SOURCE/FILE:ROW`."""
    source, _, location = record.partition("/")
    file, _, row = location.rpartition(":")
    return source, file, int(row)


class RecordFinder:
    """Looks records up in a clean stage's tables, and keeps the columns that it has scanned."""

    def __init__(self, cleaned: CleanArtifact) -> None:
        self.cleaned, self.shards = cleaned, cleaned.parts_with(CLEANED_FILE)
        self._columns: dict[tuple[int, str, str], pa.Array] = {}
        self._cached_bytes = 0

    def find(self, name: str, *, own_ids: bool = False) -> list[RecordLocation]:
        """Find the records that an id, a `FILE:ROW` or a URL names. Only a URL can name several.

        With `own_ids`, the name may also be the value of a field such as `id` or `doc_id`.
        """
        if by_id := next(self._by_id(name), None):
            return [by_id]
        records = [*self._by_file_and_row(name)]
        records = [location for location in records if name.endswith(f"/{location.id}")] or records
        if not records and (by_url := [*self._by_url(name)]):
            return by_url
        if not records and own_ids:
            records = [*self._by_own_id(name)]
        if len(records) > 1:
            examples = ", ".join(location.id for location in records[:5])
            raise QuartzError(f"Several records are at {name}: {examples}. Give one of these ids.")
        if records:
            return records
        self._refuse_skipped(name)
        raise UnknownRecordError(
            f"No record has the id, URL or file and row '{name}'. An id looks like "
            f"{self._first_id(0) or 'SOURCE/FILE:ROW'}, and the sources are: "
            f"{', '.join(self.cleaned.facts['sources'])}."
        )

    def _by_id(self, name: str) -> Iterator[RecordLocation]:
        """Find a record by its id, starting with the shard that a bisection points to."""
        source = name.partition("/")[0]
        numbers = [n for n, shard in enumerate(self.shards) if shard.facts["source"] == source]
        files = {file: number for number, file in enumerate(self.cleaned.cache_key.inputs)}

        def sort_key(record: str) -> tuple[int, int]:
            """Shards follow the files in the stage's key, and then the rows."""
            file, _, row = record.rpartition(":")
            if file in files and re.fullmatch("[0-9]{1,18}", row):
                return files[file], int(row)
            return files.get(file.partition("!")[0], -1), 0  # in an archive

        likeliest = bisect(numbers, sort_key(name), key=lambda n: sort_key(self._first_id(n))) - 1
        for number in numbers[likeliest:] + numbers[:likeliest]:
            if pc.index(self._column(number, AUDIT_FILE, "id"), name).as_py() >= 0:
                yield RecordLocation(number, name)

    def _by_file_and_row(self, name: str) -> Iterator[RecordLocation]:
        """Find records by `FILE:ROW`. The file may have other folders, or lack its archive."""
        if not (parts := re.fullmatch(r"(.+):(\d+)", name)):
            return
        path, row = f"/{parts[1]}".replace("!", "/"), f":{parts[2]}"
        for location in self._scan("id", lambda ids: pc.ends_with(ids, row), [AUDIT_FILE]):
            file = f"/{parse_record_id(location.id)[1]}".replace("!", "/")
            if path.endswith(file) or file.endswith(path):
                yield location

    def _by_url(self, name: str) -> Iterator[RecordLocation]:
        """Find records by URL, masked or not, in any spelling that dedup takes for one page."""
        normalized, literal = normalise_url(name), pa.array([name, mask_text(name)])
        host = re.split("[:\0]", normalized)[0].lower() if normalized else ""

        def is_same(urls: pa.Array) -> pa.Array:
            variants = []
            if normalized:
                same_host = urls.filter(pc.match_substring(pc.utf8_lower(urls), host)).to_pylist()
                variants = [url for url in same_host if normalise_url(url) == normalized]
            return pc.is_in(urls, pa.concat_arrays([literal, pa.array(variants, pa.string())]))

        return self._scan("url", is_same, [CLEANED_FILE, AUDIT_FILE])

    def _by_own_id(self, name: str) -> Iterator[RecordLocation]:
        """Find records by a top-level field of their metadata. Only likely ones are parsed."""
        spellings = [json.dumps(name, ensure_ascii=False)]
        spellings += [f"{name},", f"{name}}}"] if name.isdigit() else []

        def has_id(metas: pa.Array) -> pa.Array:
            likely = reduce(pc.or_, (pc.match_substring(metas, f'id":{s}') for s in spellings))
            matching = [
                meta
                for meta in metas.filter(likely).to_pylist()
                for field, value in json.loads(meta).items()
                if _OWN_ID_FIELD.fullmatch(field) and str(value) == name
            ]
            if not matching:  # which saves hashing every record's metadata
                return pa.repeat(False, len(metas))
            return pc.is_in(metas, pa.array(matching, pa.string()))

        return self._scan("meta", has_id, [CLEANED_FILE, AUDIT_FILE])

    def _scan(
        self, column: str, predicate: _Predicate, files: list[str]
    ) -> Iterator[RecordLocation]:
        """Yield each record whose value in `column`, in any of the files, satisfies the predicate.

        The audit has a URL or metadata only where cleaning removed the record or changed them.
        """
        for number in range(len(self.shards)):
            ids = []
            for file in files:
                values = self._column(number, file, column)
                if values.null_count < len(values) and (matches := predicate(values)).true_count:
                    ids += self._column(number, file, "id").filter(matches).to_pylist()
            yield from (RecordLocation(number, record) for record in dict.fromkeys(ids))

    def _first_id(self, shard: int) -> str:
        return "".join(self._column(shard, AUDIT_FILE, "id")[:1].to_pylist())

    def _column(self, shard: int, file: str, name: str) -> pa.Array:
        if (column := self._columns.get((shard, file, name))) is None:
            path = self.shards[shard].folder / file
            with explaining_corruption(path), pq.ParquetFile(path) as parquet:
                column = parquet.read([name])[name].cast(pa.large_string()).combine_chunks()
            if self._cached_bytes + column.nbytes <= _CACHED_BYTES:
                self._columns[shard, file, name] = column
                self._cached_bytes += column.nbytes
        return column

    def _refuse_skipped(self, name: str) -> None:
        """Raise, with the reason, if the name is that of a skipped file or of a row in one."""
        path = f"/{re.sub(r':[0-9]+$', '', name)}"
        for source in self.cleaned.facts["sources"]:
            for file in read_skipped(self.cleaned.folder, source):
                in_folder = file.name.endswith("/") and f"/{file.name}" in f"{path}/"
                if (
                    in_folder
                    or f"/{source}/{file.name}".endswith(path)
                    or path.endswith(f"/{file.name}")
                ):
                    raise UnknownRecordError(
                        f"{source}/{file.name} has no records: it was skipped as {file.reason} "
                        f"({file.size:,} bytes)."
                    )
