"""Read a finished corpus, shard by shard."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from smokyquartz.core.schema import CORPUS_FILE, TRAIN, VALIDATION
from smokyquartz.core.store.artifacts import CorpusArtifact
from smokyquartz.core.store.files import write_text_atomic
from smokyquartz.core.store.tables import read_row_groups, row_group_metadata

# `datasets` reads this as a data set card's header. It is hidden, so pyarrow and pandas skip it.
# Row filters belong to a config and not to a split, so the held-out rows need their own config.
_DATASET_CONFIG_FILE = ".huggingface.yaml"
_DATASET_CONFIG = f"""\
configs:
- config_name: default
  data_files: [{{split: {TRAIN}, path: "*.parquet"}}]
  filters: [[split, "==", {TRAIN}]]
- config_name: {VALIDATION}
  data_files: [{{split: {VALIDATION}, path: "*.parquet"}}]
  filters: [[split, "==", {VALIDATION}]]
"""


@dataclass(frozen=True)
class CorpusShard:
    """One Parquet file of the corpus, with documents of one source."""

    source: str
    path: Path
    digest: str
    size: int  # bytes of text

    def row_groups(self) -> int:
        """Count the file's row groups."""
        return len(row_group_metadata(self.path))

    def read(self, columns: list[str], groups: Iterable[int] | None = None) -> Iterator[pa.Table]:
        """Yield `split` and these columns, one row group of a few MB at a time."""
        return read_row_groups(self.path, ["split", *columns], groups)

    def ids(self, split: str) -> pa.ChunkedArray:
        """Return the ids of a split's documents, in the order in which they are numbered."""
        chunks = [
            chunk
            for table in self.read(["id"])
            for chunk in filter_split(table, split)["id"].chunks
        ]
        return pa.chunked_array(chunks, pa.string())


def filter_split(documents: pa.Table, split: str) -> pa.Table:
    """Keep the documents of one split."""
    return documents.filter(pc.equal(documents["split"], split))


def source_file_name(source: str) -> str:
    """Make a source's name safe as a file name. A run from elsewhere can give it any name."""
    return source.replace("/", "_")


def corpus_shards(corpus: CorpusArtifact) -> list[CorpusShard]:
    """List the shards, in the recipe's order of sources and then by position."""
    return [
        CorpusShard(
            part.facts["source"],
            part.folder / CORPUS_FILE,
            part.digest("corpus/"),
            part.facts["bytes"],
        )
        for part in corpus.parts_with("corpus/")
    ]


def write_dataset_config(folder: Path) -> None:
    """Make `datasets.load_dataset(folder)` give only the training rows of a public `corpus/`.

    The file belongs to no artifact, so that it changes no digest. One that exists is left alone.
    """
    path = folder / _DATASET_CONFIG_FILE
    if not path.exists():
        if any(folder.glob("*.parquet")):
            write_text_atomic(path, _DATASET_CONFIG)
    elif [*folder.iterdir()] == [path] and path.read_bytes() == _DATASET_CONFIG.encode():
        path.unlink()  # the corpus is out of date, and its files have been removed
        folder.rmdir()
