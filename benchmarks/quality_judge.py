"""Measure the built-in judge on texts that it was not fitted on, beside fastText.

python benchmarks/quality_judge.py DATA PEERS_PYTHON

With `-` for PEERS_PYTHON, it gives only what is removed.

Settings were chosen by cross-validation, and DATA/labelled was never fitted on. Its labels follow
another standard: a model that read those texts under our rubric had an AUC of 0.777 in Chinese and
0.764 in English. Intervals are 95% bootstrap.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import print_table, run_peer
from quality_scorer import with_interval

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
from graded_texts import clean_as_web, edited_texts, read_labels, read_records, read_texts

LANGUAGES = "zh", "en"


def scores_of(texts: list[str]) -> list[float]:
    """A text with no score, which is in another language, ranks last."""
    return clean_as_web(texts).audit["score"].fill_null(0).to_pylist()


def edited(texts: list[str]) -> list[str]:
    return edited_texts(clean_as_web(texts, mask=False)).to_pylist()


def auc_rows(data: Path, peers: Path, language: str, graded: dict[bool, dict[str, int]]) -> list:
    """fastText learns from the same labels and edited texts, with grades 2 and 3 as good."""
    people = read_records(data, f"labelled/{language}")
    texts = {"held_out": [*graded[True]], "labelled": [record["text"] for record in people]}
    good = {
        "held_out": np.array([*graded[True].values()]) >= 2,
        "labelled": np.array([not record["bad"] for record in people]),
    }
    inputs = {name: edited(part) for name, part in (texts | {"train": [*graded[False]]}).items()}
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(inputs | {"good": [grade >= 2 for grade in graded[False].values()]}, file)
        file.flush()
        theirs = run_peer(peers, Path(__file__).with_name("quality_peer.py"), file.name, language)
    results = {f"fastText, {name}": result for name, result in theirs.items()}
    results["Smoky Quartz"] = {name: scores_of(part) for name, part in texts.items()}
    return [
        [language, name, *(with_interval(result[part], good[part]) for part in texts)]
        for name, result in results.items()
    ]


def removal_row(language: str, graded: dict[str, int]) -> list[str]:
    audit, grades = clean_as_web([*graded]).audit, np.array([*graded.values()])
    removed = audit["rule"].is_valid().to_numpy(False)
    as_spam = np.array(["spam" in failed for failed in audit["failed"].to_pylist()])
    return [
        language,
        *(
            f"{removed[rows].mean():.1%} of {rows.sum()} ({as_spam[rows].mean():.1%})"
            for rows in (grades == 0, grades == 1, grades >= 2)
        ),
    ]


def main(data: Path, peers: Path) -> None:
    labels, texts = read_labels(), read_texts(data)
    aucs, removals = [], []
    for language in LANGUAGES:
        graded: dict[bool, dict[str, int]] = {False: {}, True: {}}
        for text in texts:
            if (label := labels.get(text.digest)) and label["language"] == language:
                graded[text.held_out][text.text] = int(label["grade"])
        aucs += auc_rows(data, peers, language, graded) if peers.name != "-" else []
        removals.append(removal_row(language, graded[True]))
    print_table(["language", "scorer", "AUC on held-out grades", "AUC on labelled/"], aucs)
    print_table(["removed (by the judge)", "spam", "grade 1", "grades 2 and 3"], removals)

    rows = []
    for origin in ("zh_news", "zh_wiki", "en_wiki", "zh_qa", "en_qa", "verse"):
        held_out = [text.text for text in texts if text.origin == origin and text.held_out]
        audit, sizes = clean_as_web(held_out).audit, [*map(len, held_out)]
        kept = audit["rule"].is_null().to_numpy(False)
        passed = ["spam" not in failed for failed in audit["failed"].to_pylist()]
        shares = np.mean(passed), kept.mean(), np.average(kept, weights=sizes)
        rows.append([origin, len(held_out), *(f"{share:.1%}" for share in shares)])
    print_table(["cleaned as web text", "held out", "pass `spam`", "kept", "by length"], rows)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
