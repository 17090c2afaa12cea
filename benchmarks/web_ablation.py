"""Write the inputs of the ablation of the web sources: docs/ablation.md has its commands.

python benchmarks/web_ablation.py DATA PEERS_PYTHON FOLDER
"""

import json
import re
import sys
from pathlib import Path

import pyarrow as pa
from cleaning_quality import datatrove
from measure import read_records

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

["top half by score"]
set = { quality.good = "good/*", "sources.*.rules.top_share" = 0.5 }
"""
# The only English news in DATA: the main text of these pages, which no variant then gets.
NEWS_PAGES = "scrapinghub/article-extraction-benchmark"
SET_BYTES = 200_000


def write(file: Path, texts: list[str]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with pa.output_stream(file) as stream:
        for text in filter(None, texts):
            stream.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")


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


def main(data: Path, peers: Path, folder: Path) -> None:
    for language in ("en", "zh"):
        records = read_records(data / f"corpus/{language}_web.jsonl.zst")
        texts = [record["text"] for record in records if record["source"] != NEWS_PAGES]
        write(folder / f"web/{language}.jsonl.zst", texts)
        if not (theirs := folder / f"datatrove/{language}.jsonl.zst").exists():  # it takes minutes
            write(theirs, datatrove(peers, texts, language)["kept"])
        # A third teaches the scorer, a third is spare for tuning rules, and a third is reported.
        for name in (f"{language}_{kind}" for kind in ("wiki", "news", "books")):
            texts = curated(data, name)
            write(folder / f"good/{name}.jsonl.zst", texts[0::3])
            write(folder / f"tuning/{name}.jsonl.zst", openings(texts[1::3]))
            write(folder / f"held-out/{name}.jsonl.zst", openings(texts[2::3]))
    (folder / "recipe.toml").write_text(RECIPE)
    (folder / "variants.toml").write_text(VARIANTS)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
