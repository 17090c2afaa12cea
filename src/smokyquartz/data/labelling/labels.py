"""What a teacher answers, and the JSON Lines file that keeps its answers.

The file is the whole state of a labelling. Each answer is appended as it arrives, so an interrupted
command loses only the requests that were under way.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import NoneType
from typing import IO, NamedTuple, Protocol

import orjson

from smokyquartz.core.errors import QuartzError, writing_to
from smokyquartz.core.store.facts import Json
from smokyquartz.core.store.files import try_lock
from smokyquartz.core.store.outputs import check_output

_FIRST_BYTES = b'{"teacher_digest":'  # of every line
_FIELDS = {"teacher_digest", "teacher", "text", "score"}  # that reading a line needs
_OPTIONAL_NAMES = ("id", "language", "problem")


class Answer(NamedTuple):
    """A teacher's score of one text, or else the `problem` that kept it from giving one."""

    score: float | None = None
    problem: str | None = None
    explanation: str | None = None  # what the teacher or its server wrote
    input_tokens: int = 0
    output_tokens: int = 0


# The problems. A request that has failed brought no answer, so it is not stored.
UNREADABLE, CUT_OFF, REFUSED, FAILED = "unreadable", "cut_off", "refused", "failed"


class Teacher(Protocol):
    """A model that scores texts."""

    name: str
    digest: str  # of all that decides what its scores mean

    def score(self, texts: Sequence[str]) -> Generator[tuple[int, Answer]]:
        """Yield each text's position and its answer, in any order."""


class Document(NamedTuple):
    """A sampled document, masked and cut to the length that the teacher reads."""

    id: str
    language: str | None
    text: str


class LabelFile:
    """An open file of one teacher's labels. Of two lines with one text, the later counts."""

    def __init__(self, path: Path, file: IO[bytes], teacher: Teacher) -> None:
        self._path, self._file, self._teacher = path, file, teacher
        file.seek(0)
        *lines, torn = file.read().split(b"\n")
        if torn and _parse_line(torn):  # an editor has left out the last line feed
            lines.append(torn)
            file.write(b"\n")
        else:
            file.truncate(file.tell() - len(torn))
        rows = [self._read_line(*line) for line in enumerate(lines, 1) if line[1].strip()]
        if other := next((r for r in rows if r["teacher_digest"] != teacher.digest), None):
            if any(row["score"] is not None for row in rows):
                raise QuartzError(
                    f"{path} has labels from '{other['teacher']}', with another model, rubric or "
                    "scale. Scores of two teachers do not mix: give another --out."
                )
            file.truncate(0)
            rows = []
        self.rows: dict[str, Json] = {row["text"]: row for row in rows}

    def add(self, document: Document, answer: Answer) -> None:
        teacher = {"teacher_digest": self._teacher.digest, "teacher": self._teacher.name}
        row = self.rows[document.text] = teacher | answer._asdict() | document._asdict()
        with writing_to(self._path):
            self._file.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE))
            self._file.flush()

    def _read_line(self, number: int, line: bytes) -> Json:
        if not (row := _parse_line(line)):
            raise QuartzError(f"Line {number} of {self._path} is not a label. Fix or delete it.")
        return row


def check_label_file(path: Path) -> None:
    """Raise unless labels may be written to `path`."""
    if path.suffix != ".jsonl":
        raise QuartzError(f"--out is {path}. Give a file whose name ends in .jsonl.")
    check_output(path, "--out", _is_label_file)


@contextmanager
def open_labels(path: Path, teacher: Teacher) -> Iterator[LabelFile]:
    """Open or create a file of labels, and lock it, so that no text is paid for twice."""
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    with file:
        if not try_lock(file):
            raise QuartzError(f"Another `quartz label` is writing to {path}.")
        try:
            yield LabelFile(path, file, teacher)
        finally:
            if not path.stat().st_size:
                path.unlink()


def _is_label_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_FIRST_BYTES)) == _FIRST_BYTES


def _parse_line(line: bytes) -> Json | None:
    try:
        row = orjson.loads(line)
    except orjson.JSONDecodeError:
        return None
    if not isinstance(row, dict) or not row.keys() >= _FIELDS:
        return None
    is_label = isinstance(row["text"], str) and type(row["score"]) in (int, float, NoneType)
    has_valid_names = all(isinstance(row.get(name), str | None) for name in _OPTIONAL_NAMES)
    return row if is_label and has_valid_names else None
