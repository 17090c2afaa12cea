"""Signatures beside Daft, and the whole stage beside datatrove, per CPU-second on the same text.

python benchmarks/dedup_speed.py DATA PEERS_PYTHON

Imports and compilation are left out. Daft normalises and takes 112 MinHash values with its faster
hash, and spaces are put into its Chinese outside the timing. Signatures are the best of three runs
on both sides. datatrove runs its four MinHash stages on plain JSON Lines, once. Our stage runs from
cleaned Parquet to the written corpus, 40 times, half before datatrove and half after.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import mean

import pyarrow as pa
from measure import cpu_seconds, megabytes, print_table, read_records, run_peer

import smokyquartz
from smokyquartz.core.recipe import parse_recipe
from smokyquartz.data.dedup.minhash import minhash_signatures


def stage_seconds(file: Path) -> list[float]:
    """From cleaned shards to the written corpus: all three steps, the split and every digest."""
    recipe = parse_recipe(
        {"sources": {"web": {"path": file.name, "kind": "verbatim"}}}, file.parent
    )
    run = file.parent / "run"

    def once() -> float:
        for artifacts in run.glob("store/dedup*"):
            shutil.rmtree(artifacts)
        return cpu_seconds(
            lambda: smokyquartz.build(recipe, run, until="dedup", workers=1, progress=False), 1
        )

    once()  # which reads the raw file, and loads the kernels
    return [once() for _ in range(20)]


def compare(data: Path, peers: Path, language: str, folder: Path) -> list[list[str]]:
    records = read_records(data / f"corpus/{language}_web.jsonl.zst")
    file = folder / "web.jsonl"
    file.write_text("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records), "utf-8")
    texts = [record["text"] for record in records]
    size, strings = megabytes(texts), pa.array(texts)
    # datatrove's one long run averages over the machine's slow moments, so ours must too.
    before = stage_seconds(file)
    theirs = run_peer(peers, Path(__file__).with_name("dedup_peers.py"), file, language)
    comparisons = [
        ("text to signatures", cpu_seconds(lambda: minhash_signatures(strings)), "Daft"),
        ("the whole stage", mean(before + stage_seconds(file)), "datatrove"),
    ]
    return [
        [
            f"{language}, {size:.1f} MB",
            work,
            f"{size / ours:.0f}",
            f"{peer} {size / theirs[peer.lower()]:.2f}",
            f"{theirs[peer.lower()] / ours:.1f}x",
        ]
        for work, ours, peer in comparisons
    ]


if __name__ == "__main__":
    data, peers = map(Path, sys.argv[1:])
    rows = []
    for language in ("en", "zh"):
        with tempfile.TemporaryDirectory() as folder:
            rows += compare(data, peers, language, Path(folder))
    print_table(["Text", "Work", "MB per CPU-second", "Peer", "Ratio"], rows)
