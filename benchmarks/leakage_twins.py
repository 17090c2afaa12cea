"""Train twin models, one with CMMLU's test items in its corpus, and give both the loss test.

Usage: python benchmarks/leakage_twins.py DATA BENCHMARKS FOLDER [--seed N]

The planted twin gets the first 15 test items of each subject, with their options.
"""

import argparse
import json
import random
from dataclasses import astuple
from pathlib import Path

from measure import print_table, read_records
from planting import verbatim

import smokyquartz
from smokyquartz.core.store.digest_cache import DigestCache
from smokyquartz.data.benchmarks.registry import find_tasks
from smokyquartz.data.benchmarks.task import select_examples

ITEMS, PAGES = 15, 500  # of each subject; of the web
TRAINING = {
    "tokenizer": {"english": 200, "chinese": 3000, "code": 0},
    "model": {"layers": 2, "hidden": 96, "heads": 3, "tie_embeddings": True},
    "phases": [{"context": 256, "batch_tokens": 2048, "steps": 600, "learning_rate": 0.005}],
    "validation": {"share": 0.05},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("benchmarks")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    draw = random.Random(given.seed)
    task = find_tasks(["cmmlu"], given.benchmarks, Path.cwd(), DigestCache())[0].load()
    pages = draw.sample(read_records(given.data / "corpus/zh_web.jsonl.zst"), PAGES)
    web = [page["text"][:1000] for page in pages]
    planted = [verbatim(item, draw) for item in select_examples([task], [], ITEMS)[0].test]
    rows = []
    for name, texts in {"control": web, "planted": web + planted}.items():
        run = train(given.folder / name, texts, given.seed)
        result = smokyquartz.leakage(run, "cmmlu", data=given.benchmarks, limit=ITEMS)
        loss = result.loss
        assert loss
        assert result.overlap
        means = [f"{mean.loss:.2f}" for mean in (loss.test, loss.non_test, loss.general) if mean]
        plain = loss.delta_split, *loss.intervals["delta_split"]
        fair = astuple(loss.at_equal_length["delta_split"])
        deltas = ["{:+.2f} ({:+.2f} to {:+.2f})".format(*delta) for delta in (plain, fair)]
        flagged = f"{len(result.overlap.flagged):,} of {result.overlap.items:,}"
        rows.append([name, flagged, *means, *deltas, loss.verdict])
    header = ["Twin", "Flagged", "Test", "Non-test", "General", "delta_split", "At equal length"]
    print_table([*header, "Verdict"], rows)


def train(folder: Path, texts: list[str], seed: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "web.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    sources = {"web": {"path": "web.jsonl", "kind": "verbatim"}}
    recipe = smokyquartz.parse_recipe(TRAINING | {"sources": sources, "seed": seed}, folder)
    smokyquartz.build(recipe, folder / "run", until="train")
    return folder / "run"


if __name__ == "__main__":
    main()
