"""Read a finished corpus, shard by shard."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from smokyquartz.store.entries import Entry


@dataclass(frozen=True)
class CorpusShard:
    """One Parquet file, with documents of one source."""

    source: str
    path: Path
    digest: str
    size: int  # bytes of text

    def row_groups(self) -> int:
        return int(pq.read_metadata(self.path).num_row_groups)

    def read(self, columns: list[str], groups: Iterable[int] | None = None) -> Iterator[pa.Table]:
        """`split` and these columns, one row group of a few MB at a time."""
        with pq.ParquetFile(self.path, pre_buffer=False) as file:
            for number in range(file.num_row_groups) if groups is None else groups:
                yield file.read_row_group(number, ["split", *columns], use_threads=False)

    def ids(self, split: str) -> pa.ChunkedArray:
        """In the order in which that split's documents are numbered."""
        return only(pq.read_table(self.path, columns=["id", "split"]), split)["id"]


def only(documents: pa.Table, split: str) -> pa.Table:
    return documents.filter(pc.equal(documents["split"], split))


def file_name(source: str) -> str:
    """A run from elsewhere can give a source any name."""
    return source.replace("/", "_")


def corpus_shards(corpus: Entry) -> list[CorpusShard]:
    """In the recipe's order of sources, and then by position."""
    return [
        CorpusShard(
            part.facts["source"],
            part.folder / "corpus/part.parquet",
            part.digest("corpus/"),
            part.facts["bytes"],
        )
        for part in corpus.parts_with("corpus/")
    ]
