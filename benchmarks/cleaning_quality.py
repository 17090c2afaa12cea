"""Compare what the default cleaning keeps and removes with datatrove's filters.

python benchmarks/cleaning_quality.py DATA PEERS_PYTHON [good|pages|labelled|presets|books ...]

`pages` needs no peer if PEERS_PYTHON is `-`.

datatrove chains its Gopher repetition, Gopher quality, C4 and FineWeb filters. For Chinese it has
FineWeb-2's Mandarin thresholds, a short stop list of ours, and no C4 word or sentence counts.
Intervals are 95% bootstrap. The Chinese labels are lenient: of 26 good texts that we remove, 15
were model-labelled blind as spam, 9 as of little value and 2 as ordinary.

`pages` renders each page as WET files and warc2text would (`scripts/page_text.py`; the tools
themselves are not run), and cleans it with a model fitted without its site, in four folds. A
removed page scores 0. Settings were chosen on folds 0 and 1, and never on `daniel`. `corpus` is
nearly the same pages as `news`, in a rendering that was not fitted on.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measure import print_table, read_records, run_peer

import smokyquartz
from smokyquartz.core.recipe import Source
from smokyquartz.core.schema import RECORDS
from smokyquartz.core.text.kernel import view_strings
from smokyquartz.core.text.units import split_units
from smokyquartz.data.cleaning import boilerplate
from smokyquartz.data.cleaning.cleaner import Cleaner

sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))
FOLDS = 4


def ours(texts: list[str], **settings: str) -> list[str]:
    """Clean the texts, and return what is left of each. A removed text is empty."""
    with tempfile.TemporaryDirectory() as run:
        smokyquartz.clean(
            [{"text": t} for t in texts], run, dedup=False, progress=False, **settings
        )
        kept = pq.read_table(f"{run}/corpus", columns=["row", "text"]).to_pydict()
    by_row = dict(zip(kept["row"], kept["text"], strict=True))
    return [by_row.get(row, "") for row in range(1, len(texts) + 1)]


def datatrove(peers: Path, texts: list[str], language: str, chain: str = "fineweb") -> dict:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(texts, file)
        file.flush()
        return run_peer(
            peers, Path(__file__).with_name("cleaning_peer.py"), file.name, language, chain
        )


def texts_of(data: Path, name: str, min_length: int = 0) -> list[str]:
    records = read_records(data / f"corpus/{name}.jsonl.zst")
    return [record["text"] for record in records if len(record["text"]) >= min_length]


def with_interval(*groups: np.ndarray) -> str:
    """Format the mean of the groups' means, with its 95% bootstrap interval."""
    generator = np.random.default_rng(1)
    means = np.mean([generator.choice(g, (5000, len(g))).mean(1) for g in groups], 0)
    low, high = np.quantile(means, [0.025, 0.975])
    return f"{np.mean([g.mean() for g in groups]):.3f} ({low:.2f} to {high:.2f})"


def good(data: Path, peers: Path) -> None:
    rows = []
    for name, min_length in [("zh_news", 0), ("zh_wiki", 300), ("en_wiki", 1000)]:
        texts = texts_of(data, name, min_length)
        results = datatrove(peers, texts, name[:2])["kept"], ours(texts, kind="web")
        rows.append([name, *(f"{len(''.join(r)) / len(''.join(texts)):.1%}" for r in results)])
    print_table(["characters kept of", "datatrove", "Smoky Quartz"], rows)


def four_grams(texts: list[str]) -> list[Counter]:
    units = split_units(view_strings(pa.array(texts)))
    id_lists = (ids.tolist() for ids in np.split(units.ids, units.offsets[1:-1]))
    return [Counter(zip(ids, ids[1:], ids[2:], ids[3:], strict=False)) for ids in id_lists]


def f1_scores(texts: list[str], references: list[str]) -> np.ndarray:
    pairs = zip(four_grams(texts), four_grams(references), strict=True)
    return np.array([2 * (a & b).total() / max(a.total() + b.total(), 1) for a, b in pairs])


def halves(values: np.ndarray) -> list[np.ndarray]:
    """Return all values, the half that the rules were tuned on, and the held-out half."""
    return [values, values[::2], values[1::2]]


def clean_in_process(texts: list[str]) -> tuple[list[str], list[str]]:
    """Return what default cleaning leaves of each text, and what its edits alone do."""
    origin = {"source": "s", "file": "f", "meta": "{}", "kind": "web"}
    rows = [origin | {"id": str(row), "row": row, "text": text} for row, text in enumerate(texts)]
    result = Cleaner("s", Source(path="f"), Path()).clean(pa.RecordBatch.from_pylist(rows, RECORDS))
    by_id = dict(zip(*result.kept.select(["id", "text"]).to_pydict().values(), strict=True))
    kept = [by_id.get(row["id"], "") for row in rows]
    return kept, [a or b or "" for a, b in zip(kept, result.audit["text"].to_pylist(), strict=True)]


def plain_pages(data: Path) -> list[dict]:
    """Render each page as WET and as warc2text, and add the corpus's pages, which are text."""
    from page_text import STYLES, headline_of, render, tokenize
    from reference_pages import FITTED_SETS, read_set

    found = []
    for name in (*FITTED_SETS, "daniel"):
        for record in read_set(data, name):
            tokens = tokenize(record.pop("html"))
            record |= {"set": name, "headline": headline_of(tokens)}
            found += [record | {"text": render(tokens, STYLES[s])} for s in ("wet", "warc2text")]
    for language in ("zh", "en"):
        records = read_records(data / f"corpus/{language}_web.jsonl.zst")
        fields = {"set": "corpus", "language": language, "type": "", "headline": ""}
        found += [record | fields for record in records if record.get("main_text")]
    return found


def pages(data: Path, peers: Path) -> None:
    """Score pages that arrive as text, each by a model that was fitted without its site.

    The corpus's pages are mostly those of `news`, rendered another way, so they are held out alike.
    The model's settings were chosen on folds 0 and 1. `daniel` is never fitted on.
    """
    from fit_page_weights import fit, make_examples
    from reference_pages import FITTED_SETS, fold_of, read_set, site_of

    examples = make_examples([record for name in FITTED_SETS for record in read_set(data, name)])
    records = plain_pages(data)
    for fold in range(FOLDS):
        model = fit([e for e in examples if fold_of(e.site, FOLDS, "cv") != fold])
        own = [record for record in records if fold_of(site_of(record), FOLDS, "cv") == fold]
        with patch.object(boilerplate, "load_model", return_value=model):
            results = clean_in_process([record["text"] for record in own])
        for record, kept, edited in zip(own, *results, strict=True):
            record |= {"fold": fold, "kept": kept, "edited": edited}
    print_page_scores(records, peers)


def print_page_scores(records: list[dict], peers: Path) -> None:
    groups: dict[str, list[dict]] = {}
    for record in records:
        name = f"{record['set']} {record['language']}"
        parts = [f"{name} {record['type']}"] if record["set"] in ("news", "wcxb") else []
        for group in (name, *parts):
            groups.setdefault(group, []).append(record)
    rows = []
    for name, group in sorted(groups.items()):
        references, copies = [r["main_text"] for r in group], 1 if "corpus" in name else 2
        raw, edited, kept = (
            f1_scores([r[key] for r in group], references).reshape(-1, copies).mean(1)
            for key in ("text", "edited", "kept")
        )
        untuned = kept[[record["fold"] >= 2 for record in group[::copies]]]
        headlines = [
            r["headline"] in r["edited"]
            for r in group
            if r["headline"] and r["headline"] in r["text"].split("\n")[1:]
        ]
        means = (f"{scores.mean():.3f}" for scores in (raw, edited))
        share = f"{np.mean(headlines):.0%}" if headlines else ""
        rows.append([name, len(kept), *means, with_interval(kept), f"{untuned.mean():.3f}", share])
    header = ["mean F1", "pages", "no cleaning", "edits alone", "default cleaning", "folds 2, 3"]
    print_table([*header, "headlines kept"], rows)
    for language in ("zh", "en") if peers.name != "-" else ():
        texts, references = (
            [record[key] for record in groups[f"corpus {language}"]]
            for key in ("text", "main_text")
        )
        for chain in ("fineweb", "c4"):
            scores = f1_scores(datatrove(peers, texts, language, chain)["kept"], references)
            print(f"datatrove's {chain} filters on corpus {language}: {scores.mean():.3f}")


def labelled(data: Path, peers: Path) -> None:
    def balanced(right: np.ndarray, bad: np.ndarray) -> str:
        return with_interval(right[bad], right[~bad])

    rows = []
    for language in ("zh", "en"):
        records = read_records(data / f"labelled/{language}.jsonl.zst")
        texts, bad = [r["text"] for r in records], np.array([bool(r["bad"]) for r in records])
        theirs, mine = (
            np.array([not text for text in kept]) == bad
            for kept in (datatrove(peers, texts, language)["kept"], ours(texts))
        )
        scores = [balanced(theirs, bad), *map(balanced, halves(mine), halves(bad))]
        kept = f"{theirs[~bad].mean():.0%}, {mine[~bad].mean():.0%}"
        rows.append([f"{language}, {len(texts)} texts", *scores, kept])
    header = ["balanced accuracy", "datatrove", "Smoky Quartz", "tuning half", "other half"]
    print_table([*header, "good texts kept by each"], rows)


def presets(data: Path, peers: Path) -> None:
    texts = texts_of(data, "en_web")
    passed = np.array(datatrove(peers, texts, "en")["passed"])
    c4 = np.array(datatrove(peers, texts, "en", "c4")["passed"])
    rows = []
    for preset, theirs in [("gopher", passed >= 2), ("fineweb", passed == 4), ("c4", c4 == 1)]:
        mine = np.array([bool(text) for text in ours(texts, preset=preset)])
        counts = (mine & ~theirs).sum(), (theirs & ~mine).sum()
        rows.append([preset, f"{(mine == theirs).mean():.1%}", *counts])
    header = [f"preset, on {len(texts):,} texts", "same verdict", "only we keep", "only it keeps"]
    print_table(header, rows)


def books(data: Path, _: Path) -> None:
    kept_by_corpus = {
        name: ours(texts_of(data, name), kind="book") for name in ("zh_books", "en_books")
    }
    rows = [
        [name, f"{sum(map(bool, kept))} of {len(kept)}"] for name, kept in kept_by_corpus.items()
    ]
    print_table(["books", "kept"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (good, pages, labelled, presets, books)}
    for name in sys.argv[3:] or parts:
        parts[name](Path(sys.argv[1]), Path(sys.argv[2]))
