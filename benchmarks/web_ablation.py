"""Run an ablation of the web sources: cleaning, datatrove's filters, and selection by score.

python benchmarks/web_ablation.py DATA PEERS_PYTHON FOLDER

It resumes from what FOLDER holds.

Each model trains on half Chinese and half English, with no text repeated. The variant `datatrove`
is the output of its four filters, with our deduplication. No rule was tuned on the held-out text,
whose English news is the reference text of Zyte's article benchmark.
"""

import json
import random
import re
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from cleaning_quality import datatrove
from measure import print_table, read_records
from scipy import stats

import smokyquartz

RECIPE = """\
[sources]
en = { path = "web/en.jsonl.zst", kind = "web" }
zh = { path = "web/zh.jsonl.zst", kind = "web" }

[validation]
withhold = ["held-out", "tuning"]

[tokenizer]
english = 2000
chinese = 2500
code = 0

[model]
layers = 2
hidden = 128
tie_embeddings = true

[[phases]]
context = 256
batch_tokens = 2048
tokens = 600_000  # up to 2,000,000, no variant repeats its text
mix = { en = 1, zh = 1 }
"""
VARIANTS = """\
[raw]
without = ["cleaning", "dedup"]

[datatrove]
without = ["cleaning"]
set.sources = { en.path = "datatrove/en.jsonl.zst", zh.path = "datatrove/zh.jsonl.zst" }

["random half"]
set = { "sources.*.score_field" = "chance", "sources.*.rules.top_share" = 0.5 }

["top half"]
set = { "sources.*.rules.top_share" = 0.5 }
"""
SEEDS = 5
PAIRS = [("base", other) for other in ("raw", "datatrove")]
PAIRS += [("top half", other) for other in ("base", "random half", "datatrove")]
# The only English news in DATA: the main text of these pages, which no variant then gets.
NEWS_PAGES = "scrapinghub/article-extraction-benchmark"
SET_BYTES = 100_000


def write(file: Path, texts: list[str]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    generator = random.Random(0)
    with pa.output_stream(file) as stream:
        for text in filter(None, texts):
            record = {"text": text, "chance": generator.random()}
            stream.write(json.dumps(record, ensure_ascii=False).encode() + b"\n")


def curated(data: Path, name: str) -> list[str]:
    """With one line to a paragraph and no blank ones, so that layout decides little."""
    if name == "en_news":
        pages = read_records(data / "corpus/en_web.jsonl.zst")
        texts = [page["main_text"] for page in pages if page["source"] == NEWS_PAGES]
    else:
        texts = [record["text"] for record in read_records(data / f"corpus/{name}.jsonl.zst")]
    if name.endswith("books"):  # from past the front matter
        texts = [text[20_000:120_000] for text in texts]
    if name == "en_books":
        texts = [re.sub(r"(?<=\S)\r?\n(?=\S)", " ", text) for text in texts]
    return [re.sub(r"\s*\n\s*", "\n", text).strip() for text in texts]


def openings(texts: list[str]) -> list[str]:
    """About `SET_BYTES` in all, from at most 200 texts that are spread over the list."""
    chosen = texts[:: -(-len(texts) // 200)]
    return [text.encode()[: SET_BYTES // len(chosen)].decode(errors="ignore") for text in chosen]


def write_inputs(data: Path, peers: Path, folder: Path) -> None:
    for language in ("en", "zh"):
        records = read_records(data / f"corpus/{language}_web.jsonl.zst")
        texts = [record["text"] for record in records if record["source"] != NEWS_PAGES]
        write(folder / f"web/{language}.jsonl.zst", texts)
        if not (theirs := folder / f"datatrove/{language}.jsonl.zst").exists():  # it takes minutes
            write(theirs, datatrove(peers, texts, language)["kept"])
        # A third is spare for tuning, and another is reported.
        for name in (f"{language}_{kind}" for kind in ("wiki", "news", "books")):
            texts = curated(data, name)
            write(folder / f"tuning/{name}.jsonl.zst", openings(texts[1::3]))
            write(folder / f"held-out/{name}.jsonl.zst", openings(texts[2::3]))
    (folder / "recipe.toml").write_text(RECIPE)
    (folder / "variants.toml").write_text(VARIANTS)


def difference(ours: np.ndarray, theirs: np.ndarray) -> str:
    """Format the mean difference over seeds, with its 95% Student interval."""
    margin = stats.sem(ours - theirs) * stats.t.ppf(0.975, len(ours) - 1)
    return f"{np.mean(ours - theirs):+.3f} ± {margin:.3f}"


def main(data: Path, peers: Path, folder: Path) -> None:
    write_inputs(data, peers, folder)
    result = smokyquartz.ablate(
        folder / "recipe.toml",
        folder / "run",
        variants=folder / "variants.toml",
        held_out=sorted(folder.glob("held-out/*")),
        seeds=SEEDS,
    )
    rows = []
    for language in ("en", "zh"):
        bits = {
            name: np.mean(
                [c.by_seed for key, c in variant.bits_per_byte.items() if key.startswith(language)],
                0,
            )
            for name, variant in result.variants.items()
        }
        pairs = (difference(bits[ours], bits[theirs]) for ours, theirs in PAIRS)
        rows.append([language, f"{bits['base'].mean():.3f}", *pairs])
    print_table(["bits per byte", "base", *(" against ".join(pair) for pair in PAIRS)], rows)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
