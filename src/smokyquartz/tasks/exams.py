"""MMLU, CMMLU and C-Eval, from their CSV files or from the Hub's Parquet."""

import csv
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from smokyquartz.store.files import Json
from smokyquartz.tasks.items import Content, Item, choice, missing_subjects

_LETTERS = ("A", "B", "C", "D")
_MMLU_SUBJECTS = 57

Row = tuple[str, str, Json]  # a split, a subject, and `question`, `A` to `D` and `answer`


def read_mmlu(paths: list[Path]) -> Content:
    def rows(path: Path) -> Iterator[Row]:
        split = _split(path).replace("validation", "val")
        if path.suffix == ".csv":
            for row in read_csv(path, ["question", *_LETTERS, "answer"]):
                yield split, path.stem.removesuffix(f"_{split}"), row
        else:
            for row in pq.read_table(path).to_pylist():
                options = dict(zip(_LETTERS, row["choices"], strict=True))
                answer = dict(enumerate(_LETTERS)).get(row["answer"], str(row["answer"]))
                yield split, row["subject"], row | options | {"answer": answer}

    splits = _items(row for path in paths for row in rows(path))
    titles = {item.subject: item.subject.replace("_", " ") for item in splits["test"]}
    return Content(splits, titles, missing_subjects(splits["test"], _MMLU_SUBJECTS))


def read_cmmlu(paths: list[Path]) -> Content:
    rows = (
        (_split(path), path.stem, row | {"question": row["Question"], "answer": row["Answer"]})
        for path in paths
        for row in read_csv(path)
    )
    return _chinese_exam("cmmlu", rows)


def read_ceval(paths: list[Path]) -> Content:
    """The split that is scored is `val`, as everywhere but on its own leaderboard."""

    def rows(path: Path) -> Iterator[Row]:
        split = "test" if _split(path) == "val" else "dev"
        if path.suffix == ".csv":
            return ((split, path.stem.rpartition("_")[0], row) for row in read_csv(path))
        return ((split, path.parent.name, row) for row in pq.read_table(path).to_pylist())

    return _chinese_exam("ceval", (row for path in paths for row in rows(path)))


def _chinese_exam(name: str, rows: Iterable[Row]) -> Content:
    titles = tomllib.loads(files(__package__).joinpath("subjects.toml").read_text("utf-8"))[name]
    splits = _items(rows)
    if unknown := {item.subject for item in splits["test"]} - titles.keys():
        raise ValueError(f"it has no subject '{min(unknown)}'")
    return Content(splits, titles, missing_subjects(splits["test"], len(titles)))


def read_csv(path: Path, names: list[str] | None = None) -> Iterator[dict[str, Any]]:
    """Each cell as it is written: `None` and `1.50` are options like any other."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        for number, row in enumerate(csv.DictReader(file, names), 1):
            if None in row or None in row.values():
                raise ValueError(f"row {number} of {path.name} has too few or too many cells")
            yield row


def _split(path: Path) -> str:
    return path.parent.name if path.suffix == ".csv" else path.name.partition("-")[0]


def _items(rows: Iterable[Row]) -> dict[str, list[Item]]:
    splits: dict[str, list[Item]] = {"test": []}
    counts: Counter[tuple[str, str]] = Counter()
    for split, subject, row in rows:
        index, answer = counts[split, subject], row["answer"].strip()
        counts[split, subject] += 1
        if answer not in _LETTERS:
            raise ValueError(f"the answer of {split} row {index + 1} of {subject} is {answer!r}")
        options = [row[letter] for letter in _LETTERS]
        item = choice(subject, index, row["question"], options, _LETTERS.index(answer))
        splits.setdefault(split, []).append(item)
    if unshown := [s for split, s in counts if split == "test" and not counts["dev", s]]:
        raise ValueError(f"{unshown[0]} has no dev rows")
    return splits
