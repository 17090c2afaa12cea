"""What counting lines adds to the dedup stage's CPU time, and a sample of the lines that it cuts.

python benchmarks/dedup_lines.py FILE... [--sample 200]

Each FILE is a source of web text.

The stage runs with and without the edits, and each time is the least of five. Counting includes
cutting, the second held-out check and writing the audit.
"""

import argparse
import random
import shutil
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from measure import cpu_seconds, print_table

import smokyquartz
from smokyquartz.core.recipe import parse_recipe
from smokyquartz.data.cleaning.edits import COUNTED_EDITS

REPEATS = 5


def stage_seconds(file: Path, run: Path, counting: bool) -> float:
    """The least CPU time from cleaned shards to the written corpus."""
    source = {"path": file.name, "kind": "web", "edits": dict.fromkeys(COUNTED_EDITS, counting)}
    recipe = parse_recipe({"sources": {"web": source}}, file.parent)

    def once() -> float:
        for artifacts in run.glob("store/dedup*"):
            shutil.rmtree(artifacts)
        return cpu_seconds(
            lambda: smokyquartz.build(recipe, run, until="dedup", workers=1, progress=False), 1
        )

    once()  # which cleans the raw file, and loads the kernels
    return min(once() for _ in range(REPEATS))


def cut_lines(run: Path) -> list[str]:
    edits = pq.read_table(run / "audit", columns=["edits"])["edits"].combine_chunks().flatten()
    cuts = (edit["old"] for edit in edits.to_pylist() if edit["name"] in COUNTED_EDITS)
    return [line.strip() for cut in cuts for line in cut.split("\n") if line.strip()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--sample", type=int, default=0, help="how many cut lines to print")
    arguments = parser.parse_args()
    rows, lines = [], []
    for file in arguments.files:
        with tempfile.TemporaryDirectory() as folder:
            run = Path(folder) / "run"
            rest, whole = (stage_seconds(file.resolve(), run, on) for on in (False, True))
            lines += (cut := cut_lines(run))
        seconds = [f"{value:.3f}" for value in (rest, whole - rest)]
        rows.append([file.name, f"{len(cut):,}", *seconds, f"{whole / rest - 1:.2f}"])
    print_table(["Text", "Lines cut", "The rest, CPU s", "Counting and cutting", "Ratio"], rows)
    print(*random.Random(0).sample(lines, min(arguments.sample, len(lines))), sep="\n")
