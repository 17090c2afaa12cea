"""Time the encode stage against fastokens and `tokenizers`, and read its export with Megatron.

python benchmarks/encoding.py DATA PEERS_PYTHON

The stage is timed from Parquet to stored files with their digests, and the others from strings in
memory. Loading the tokenizer is left out. The stage and fastokens alternate, each with an empty
cache, and the best of seven counts.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import fastokens
import pyarrow.parquet as pq
from measure import megabytes, print_table, run_peer

import smokyquartz
from smokyquartz.core.corpus import corpus_shards
from smokyquartz.core.recipe import parse_recipe
from smokyquartz.core.store.artifacts import StageOutput
from smokyquartz.core.store.cache_key import CacheKey
from smokyquartz.core.store.run import Run
from smokyquartz.tokens import encode
from smokyquartz.tokens.tokenizer.engine import Tokenizer

GROUPS = {"English": "en_*", "Chinese": "zh_*", "code": "code.*"}
PEER = Path(__file__).with_name("tokens_peers.py")


def stage_seconds(run: Run, group: str, file: Path) -> float:
    """Time Parquet to stored token files with digests, on a new engine whose cache is empty."""
    encode._load_tokenizer.cache_clear()
    encode._load_tokenizer(file).eos_id  # noqa: B018
    shards = [shard for shard in corpus_shards(run.artifact("dedup")) if shard.source == group]
    shutil.rmtree(run.store.root / "timed", ignore_errors=True)
    started = time.process_time()
    for number, shard in enumerate(shards):
        run.store.make(
            CacheKey("timed", number),
            lambda out, s=shard: StageOutput(encode.encode_shard(file, s, out)),
        )
    return time.process_time() - started


def engine_seconds(texts: list[str], file: Path) -> float:
    """Time the fastest call of fastokens, on strings in memory that it has not seen."""
    engine, texts = fastokens.Tokenizer.from_file(str(file)), json.loads(json.dumps(texts))
    started = time.process_time()
    engine.encode_batch_flat(texts, split_special_tokens=True)
    return time.process_time() - started


def main(data: Path, peers: Path, folder: Path) -> None:
    sources = {
        group: {"path": f"corpus/{pattern}", "kind": "code" if group == "code" else "verbatim"}
        for group, pattern in GROUPS.items()
    }
    smokyquartz.build(parse_recipe({"sources": sources}, data), folder / "run", until="encode")
    run, file = Run(folder / "run"), folder / "run/tokenizer/tokenizer.json"
    corpus, rows = pq.read_table(folder / "run/corpus").to_pylist(), []
    for group in GROUPS:
        texts = [
            row["text"] for row in corpus if row["source"] == group and row["split"] != "withheld"
        ]
        trials = [(stage_seconds(run, group, file), engine_seconds(texts, file)) for _ in range(7)]
        ours, bare = (megabytes(texts) / min(seconds) for seconds in zip(*trials, strict=True))
        (folder / "texts.json").write_text(json.dumps(texts[::5]))
        theirs = (
            megabytes(texts[::5])
            / run_peer(peers, PEER, "tokenizers", file, folder / "texts.json")["seconds"]
        )
        rows.append(
            [
                group,
                f"{ours:.0f}",
                f"{bare:.0f}",
                f"{ours / bare:.0%}",
                f"{theirs:.1f}",
                f"{ours / theirs:.0f}x",
            ]
        )
    print_table(
        ["MB per CPU-s", "the stage", "bare fastokens", "share", "tokenizers", "ratio"], rows
    )

    smokyquartz.export(run.folder, folder / "out", format="megatron")
    sequences = run_peer(peers, PEER, "megatron", folder / "out/train/code")
    ids = pq.read_table(folder / "out/train/code.parquet")["id"].to_pylist()
    tokenizer, text_of = Tokenizer(file), {row["id"]: row["text"] for row in corpus}
    assert sequences == [[*tokenizer.encode(text_of[doc_id]), tokenizer.eos_id] for doc_id in ids]
    print(
        f"Megatron-Core's IndexedDataset gave back all {len(ids):,} documents of code, id for id."
    )


if __name__ == "__main__":
    os.environ["RAYON_NUM_THREADS"] = "1"  # as in a worker
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]), Path(scratch))
