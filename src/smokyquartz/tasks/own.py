"""A user's own files: questions with their answers, or any text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from smokyquartz.errors import QuartzError
from smokyquartz.recipe.reading import SourceReading
from smokyquartz.sources import content
from smokyquartz.sources.files import File
from smokyquartz.sources.formats import FORMATS, Format, detect
from smokyquartz.sources.pieces import Piece, whole
from smokyquartz.sources.probes import read_pieces
from smokyquartz.sources.records import DAMAGE, UNDECODABLE, WHOLE, Fault
from smokyquartz.sources.tables import table_records
from smokyquartz.tasks.items import Content, Item, choice
from smokyquartz.tasks.questions import Question, parse_question, right_options

_MOST_TEXT_BYTES = 200 * 10**6
_TABLES = ("json", "csv", "tsv", "parquet", "arrow")


def read_questions(path: Path) -> Content:
    try:
        questions = list(_questions(path))
        rights = right_options(questions)
    except (ValueError, *DAMAGE) as error:
        raise QuartzError(f"{path}: {str(error).rstrip('.')}.") from error
    splits: dict[str, list[Item]] = {}
    counts: Counter[tuple[str, str]] = Counter()
    for q, right in zip(questions, rights, strict=True):
        subject = q.subject or path.name.partition(".")[0]
        index = counts[q.split, subject]
        counts[q.split, subject] += 1
        if right is None:
            item = Item(subject, index, q.text, q.answers)
        else:
            item = choice(subject, index, q.text, q.options, right)
        splits.setdefault(q.split, []).append(replace(item, context=q.context))
    if "test" not in splits:
        why = "all its rows have the split dev or val" if splits else "it has no rows"
        raise QuartzError(f"{path} has no question to score, since {why}.")
    return Content(splits)


def _questions(path: Path) -> Iterator[Question]:
    with path.open("rb") as file:
        source = SourceReading(path=str(path), text="question")
        opened = content.Content(path.name, file, True, WHOLE, source)
        if (name := detect(opened)) not in _TABLES:
            raise ValueError(
                "questions are read from JSON, CSV, TSV or Parquet, in UTF-8. "
                f"For bits per byte on a text, write {path.name}:bpb"
            )
        table = FORMATS[name]
        assert isinstance(table, Format)
        chunks = (c if isinstance(c, list) else table_records(c) for c in table.read(opened))
        for row, record in enumerate((record for chunk in chunks for record in chunk), 1):
            if record == UNDECODABLE:
                raise ValueError(f"row {row} is not UTF-8. Save the file as UTF-8")
            if isinstance(record, Fault):
                raise ValueError(f"row {row} cannot be read: {record.why}")
            if record:
                yield parse_question(row, record)


def read_texts(files: Sequence[File]) -> Content:
    """The documents of any files that a source could have. Each file is a subject."""
    pieces = [Piece(file, whole(file)) for file in files]
    read = read_pieces("text", SourceReading(path="text"), pieces, _MOST_TEXT_BYTES)
    if read.cut_short:
        raise QuartzError(
            f"There are over {_MOST_TEXT_BYTES // 10**6} MB of text to score. Give a sample of it."
        )
    items, counts = [], Counter[str]()
    for document in read.records.select(["file", "text"]).to_pylist():
        if document["text"]:
            subject = document["file"]
            items.append(Item(subject, counts[subject], "", (), context=document["text"]))
            counts[subject] += 1
    if not items:
        raise QuartzError(f"{files[0].location} holds no text to score.")
    unread = len(read.records) - len(items)
    notes = [f"{unread:,} of its records have no text that can be read."] if unread else []
    return Content({"test": items}, notes=notes)
