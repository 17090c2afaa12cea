"""LongBench's Chinese set and NarrativeQA."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import orjson
import pyarrow.parquet as pq

from smokyquartz.store.files import Json
from smokyquartz.tasks.exams import read_csv
from smokyquartz.tasks.items import Content, Item, missing_subjects

# LongBench's data sets, and the paper's column for each.
COLUMNS = {
    "multifieldqa_zh": "SQA",
    "dureader": "MQA",
    "vcsum": "Sum",
    "lsht": "FS",
    "lcc": "Code",
    "repobench-p": "Code",
}
_TEST_STORIES = 355

_Question = tuple[str, str, tuple[str, ...]]  # the story's id, the question and its answers


def read_longbench(paths: list[Path]) -> Content:
    items = []
    for path in paths:
        with path.open(encoding="utf-8-sig") as lines:
            rows = map(orjson.loads, filter(str.strip, lines))
            items += [_longbench_item(path.stem, index, row) for index, row in enumerate(rows)]
    return Content({"test": items}, notes=missing_subjects(items, len(COLUMNS)))


def _longbench_item(subject: str, index: int, row: Json) -> Item:
    answers, classes = row["answers"], row["all_classes"] or []
    if not isinstance(answers, list) or not isinstance(classes, list):
        raise TypeError(f"the answers or classes of item {index} of {subject} are not a list")
    item = Item(subject, index, row["input"], tuple(answers), context=row["context"])
    return replace(item, classes=tuple(classes), chance=1 / len(classes)) if classes else item


def read_narrativeqa(paths: list[Path]) -> Content:
    """An item's subject is its story's id, and its index counts over all the test questions."""
    stories: dict[str, str] = {}
    read = _from_hub if paths[0].suffix == ".parquet" else _from_repository
    items = [
        Item(story, index, question, answers, context=stories[story])
        for index, (story, question, answers) in enumerate(read(paths, stories))
        if story in stories
    ]
    notes = [f"The data holds {len(stories)} of its {_TEST_STORIES} test stories."]
    return Content({"test": items}, notes=notes if len(stories) < _TEST_STORIES else [])


def _from_repository(paths: list[Path], stories: dict[str, str]) -> Iterator[_Question]:
    """Stories are fetched from other sites by its script, so some are always missing or empty."""
    fetched = {p.stem: p for p in paths if p.suffix == ".content" and p.stat().st_size}
    for row in read_csv(paths[0]):
        if row["set"] == "test":
            if path := fetched.pop(row["document_id"], None):
                stories[path.stem] = path.read_text("utf-8-sig", "replace")
            question, *answers = (
                row.get(name) or row[f"{name}_tokenized"]
                for name in ("question", "answer1", "answer2")
            )
            yield row["document_id"], question, tuple(answers)


def _from_hub(paths: list[Path], stories: dict[str, str]) -> Iterator[_Question]:
    """Each row holds its whole story, so only a few are read at a time."""
    columns = ["document.id", "document.text", "question.text", "answers"]
    for path in paths:
        with pq.ParquetFile(path) as file:
            for batch in file.iter_batches(64, columns=columns):
                for row in batch.to_pylist():
                    if (story := row["document"]["id"]) not in stories:
                        stories[story] = row["document"]["text"].replace("\r\n", "\n")
                    yield story, row["question"]["text"], tuple(a["text"] for a in row["answers"])
