"""How fast a corpus is scanned for all of MMLU and CMMLU.

Usage: python benchmarks/overlap_speed.py RUN BENCHMARKS

RUN is a run of the real corpus, such as the output of `quartz clean`.
"""

import argparse
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow as pa
from measure import cpu_seconds, print_table
from planting import verbatim

from smokyquartz.corpus import CorpusShard, corpus_shards
from smokyquartz.overlap.finder import Finder, build_finder
from smokyquartz.overlap.scan import scan_corpus
from smokyquartz.store.entries import Store
from smokyquartz.store.memo import Memo
from smokyquartz.store.run import Run
from smokyquartz.store.stage import Workshop
from smokyquartz.tasks.catalog import find_tasks
from smokyquartz.workers import Workers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("benchmarks")
    given = parser.parse_args()
    tasks = [t.load() for t in find_tasks(["mmlu", "cmmlu"], given.benchmarks, Path.cwd(), Memo())]
    corpus = Run(given.run).entry("dedup")
    shards, finder = corpus_shards(corpus), build_finder(tasks)[0]

    def whole() -> None:
        with tempfile.TemporaryDirectory() as folder:
            store = Store(Path(folder))
            store.scratch.mkdir()
            scan_corpus(Workshop(store, Workers(1, store.scratch)), corpus, tasks, tasks)

    work: dict[str, tuple[int, Callable[[], object]]] = {
        "the whole scan, with its index": (sum(shard.size for shard in shards), whole)
    }
    for prefix in ("", "en_", "zh_", "code"):
        own = [shard for shard in shards if shard.source.startswith(prefix)]
        label = f"reading and searching {prefix.rstrip('_') or 'all'}"
        work[label] = sum(shard.size for shard in own), partial(search, finder, own)
    exams = pa.array([verbatim(item, random.Random()) for task in tasks for item in task.test])
    work["searching the items themselves"] = exams.nbytes, partial(finder.find, exams)
    rows = [
        [label, f"{size / 1e6:.1f}", f"{size / 1e6 / cpu_seconds(run):.0f}"]
        for label, (size, run) in work.items()
    ]
    print_table(["Work", "MB", "MB per CPU-second"], rows)
    print(f"The index takes {cpu_seconds(lambda: build_finder(tasks)):.2f} CPU-seconds.")


def search(finder: Finder, shards: list[CorpusShard]) -> None:
    for table in (table for shard in shards for table in shard.read(["id", "text"])):
        finder.find(table["text"].chunk(0))


if __name__ == "__main__":
    main()
