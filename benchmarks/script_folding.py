"""Convert real Chinese to the other script, and count the twins that are found, and false merges.

The character table comes from OpenCC's dictionaries, so zhconv, which has MediaWiki's, is the
independent check. Both are in requirements-scripts.txt.

Usage: python benchmarks/script_folding.py DATA

The texts are 500 Simplified news articles and 500 Traditional DRCD passages. A conversion counts as
found by the overlap scan or by a trace if a quotation of 30 characters is, which a trace must match
whole. `s2twp`, `tw2sp`, `zh-tw` and `zh-cn` also replace regional words.
"""

import argparse
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zhconv
from measure import cpu_seconds, megabytes, print_table, read_records
from opencc import OpenCC

import smokyquartz
from smokyquartz.core.text.kernel import view_strings
from smokyquartz.core.text.units import split_units
from smokyquartz.data.benchmarks.task import Example, Task
from smokyquartz.data.decontam.matcher import build_matcher
from smokyquartz.data.dedup.minhash import hash_shingles, minhash_signatures

DOCUMENTS = 500
# The first such run of a document is traced, and is a question. A trace never starts inside a word.
QUOTE = re.compile("[一-鿿，。、]{30}")


def converter(name: str) -> Callable[[str], str]:
    return partial(zhconv.convert, locale=name) if name.startswith("zh-") else OpenCC(name).convert


def quote(text: str) -> str:
    return match[0] if (match := QUOTE.search(text)) else text


def deduplicate(sources: dict[str, list[str]], run: Path, fold_scripts: bool) -> list[dict]:
    """Return the rows that deduplication removes, with no cleaning."""
    inputs = {name: [{"text": text} for text in texts] for name, texts in sources.items()}
    dedup = {"fold_scripts": fold_scripts}
    smokyquartz.clean(inputs, run, kind="verbatim", dedup=dedup, workers=1, progress=False)
    return pq.read_table(run / "removed").to_pylist()


def twins_found(texts: list[str], names: list[str], folder: Path) -> list[list[str]]:
    """Measure each conversion of `texts` against a corpus of them as they were written."""
    deduplicate({"written": texts}, folder / "written", True)
    texts = pq.read_table(folder / "written/corpus")["text"].to_pylist()
    (trail := smokyquartz.Trail(folder / "written")).ensure_index(workers=1)
    examples = [Example("quotes", index, quote(text), ()) for index, text in enumerate(texts)]
    task = Task({"test": examples}, name="quotes", kind="own", form="", digest="")
    matcher, indexed = build_matcher([task])
    rows = []
    for name in names:
        twins = [*map(converter(name), texts)]
        counts = []
        for fold in (False, True):
            gone = deduplicate({"written": texts, "twins": twins}, folder / f"{name}-{fold}", fold)
            counts.append(sum(row["duplicate_of"].endswith(f":{row['row']}") for row in gone))
        found = matcher.find(pa.array(twins))
        pairs = {*zip(found.rows.tolist(), found.targets.tolist(), strict=True)}
        counts.append(sum((row, entry.question) in pairs for row, entry in enumerate(indexed)))
        counts.append(sum(trail.count(quote(twin)).spans[0].count > 0 for twin in twins))
        rows.append([name, *(f"{count / len(texts):.1%}" for count in counts)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    files = sorted(parser.parse_args().data.glob("corpus/zh_*.jsonl.zst"))
    corpus = {file.name.partition(".")[0]: read_records(file) for file in files}
    drcd = [record["text"] for record in corpus["zh_wiki"] if "DRCD" in record["source"]]
    news = [record["text"] for record in corpus["zh_news"] if QUOTE.search(record["text"])]
    cases = {
        "News": (news, ["s2t", "s2tw", "s2hk", "s2twp", "zh-hant", "zh-tw"]),
        "DRCD": (drcd, ["t2s", "tw2s", "tw2sp", "zh-hans", "zh-cn"]),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        header = ["Text", "Conversion", "Removed, not folded", "Removed", "Overlap", "Trace"]
        rows = [
            [label, *row]
            for label, (texts, names) in cases.items()
            for row in twins_found(texts[:DOCUMENTS], names, folder / label)
        ]
        print_table(header, rows)

        sources = {key: [record["text"] for record in records] for key, records in corpus.items()}
        plain, folded = (
            {row["id"]: row for row in deduplicate(sources, folder / f"all-{fold}", fold)}
            for fold in (False, True)
        )
        kept = {row["id"]: row for row in pq.read_table(folder / "all-True/corpus").to_pylist()}
    texts = [text for source in sources.values() for text in source]
    print(
        f"Of {len(texts):,} documents, {len(plain)} go without folding and {len(folded)} with it."
    )
    for row in (folded[key] for key in folded.keys() - plain.keys()):  # these are to be read
        print(row["value"], repr(row["text"][:60]), repr(kept[row["duplicate_of"]]["text"][:60]))
    strings, buffer = pa.array(texts), view_strings(pa.array(news))
    plain, folded = (
        len(np.unique(hash_shingles(buffer, split_units(buffer, fold), fold).values))
        for fold in (False, True)
    )
    print(f"The news has {plain:,} different shingles, and {folded:,} with folding.")
    for fold in (False, True) * 2:
        seconds = cpu_seconds(partial(minhash_signatures, strings, fold), repeats=15)
        print(
            f"Signatures, fold_scripts={fold}: {megabytes(texts) / seconds:.0f} MB per CPU-second"
        )


if __name__ == "__main__":
    main()
