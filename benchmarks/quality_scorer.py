"""Compare the quality scorer with fastText, both trained on the same curated and web texts.

python benchmarks/quality_scorer.py DATA PEERS_PYTHON

Curated text is Wikipedia and Q&A, and in Chinese also Baike and news. Both train on the same 70%,
unedited. fastText has word bigrams, with its defaults and with 25 epochs at a learning rate of 1
and 16 dimensions. Its time includes jieba for Chinese, and no preparation for English. Neither is
trained on DATA/labelled. Intervals are 95% bootstrap.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from measure import cpu_seconds, megabytes, print_table, read_records, run_peer

from smokyquartz.core.permutation import seeded_permutation
from smokyquartz.core.text.kernel import view_strings
from smokyquartz.data.quality.training import EXAMPLE_SCHEMA, roc_auc, train_scorer

CURATED = {"zh": ["zh_wiki", "zh_baike", "zh_news", "zh_qa"], "en": ["en_wiki", "en_qa"]}


def texts_of(data: Path, names: list[str]) -> list[str]:
    files = (data / f"corpus/{name}.jsonl.zst" for name in names)
    return [record["text"] for file in files for record in read_records(file)]


def examples(data: Path, language: str, labelled: list[str]) -> tuple[list[str], np.ndarray]:
    """Return shuffled texts and labels, without copies or texts that start like a labelled one."""
    prefixes = {"".join(text.split())[:40] for text in labelled}
    labels = dict.fromkeys(texts_of(data, [f"{language}_web"]), False)
    labels |= dict.fromkeys(texts_of(data, CURATED[language]), True)
    texts = [text for text in labels if "".join(text.split())[:40] not in prefixes]
    texts = [texts[number] for number in seeded_permutation(len(texts), "scorer")]
    return texts, np.array([labels[text] for text in texts])


def ours(train: list[str], good: np.ndarray, language: str, **to_score: list[str]) -> dict:
    columns = [train, train, [language] * len(train), good.astype(float)]
    scorer = train_scorer(pa.record_batch(columns, schema=EXAMPLE_SCHEMA), "good against raw")

    def score(texts: list[str]) -> np.ndarray:
        """Score Python strings, so that the timing starts from the same input as fastText's."""
        view = view_strings(pa.array(texts))
        return scorer.score(view, view, np.full(len(texts), language, object))

    scores = {name: score(texts) for name, texts in to_score.items()}
    return scores | {"seconds": cpu_seconds(lambda: score(to_score["held_out"]))}


def with_interval(scores: list[float], good: np.ndarray) -> str:
    """Format the AUC with its 95% bootstrap interval."""
    draws = np.random.default_rng(1).integers(len(good), size=(1000, len(good)))
    values = np.array(scores)
    low, high = np.quantile([roc_auc(values[d], good[d]) for d in draws], [0.025, 0.975])
    return f"{roc_auc(values, good):.3f} ({low:.3f} to {high:.3f})"


def compare(data: Path, peers: Path, language: str) -> list[list[object]]:
    records = read_records(data / f"labelled/{language}.jsonl.zst")
    labelled, labelled_good = (
        [r["text"] for r in records],
        np.array([not r["bad"] for r in records]),
    )
    texts, good = examples(data, language, labelled)
    cut = len(texts) * 7 // 10
    to_score = {"held_out": texts[cut:], "labelled": labelled}
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump({"train": texts[:cut], "good": good[:cut].tolist(), **to_score}, file)
        file.flush()
        theirs = run_peer(peers, Path(__file__).with_name("quality_peer.py"), file.name, language)
    results = {f"fastText, {name}": result for name, result in theirs.items()}
    results["Smoky Quartz"] = ours(texts[:cut], good[:cut], language, **to_score)
    return [
        [
            f"{language}, {cut:,} + {len(texts) - cut:,} texts",
            name,
            with_interval(result["held_out"], good[cut:]),
            with_interval(result["labelled"], labelled_good),
            f"{megabytes(texts[cut:]) / result['seconds']:.1f}",
        ]
        for name, result in results.items()
    ]


if __name__ == "__main__":
    data, peers = map(Path, sys.argv[1:])
    header = ["language", "scorer", "held-out AUC", "AUC on labelled/", "MB per CPU-second"]
    print_table(header, [row for language in CURATED for row in compare(data, peers, language)])
