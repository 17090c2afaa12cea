"""The tasks by name, and where their files are."""

import csv
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from pyarrow import ArrowException

from smokyquartz.errors import QuartzError, suggestion
from smokyquartz.sources.files import find_files
from smokyquartz.store.files import digest_json
from smokyquartz.store.memo import Memo
from smokyquartz.tasks import bbh, exams, long_texts, own
from smokyquartz.tasks.download import Origin, download
from smokyquartz.tasks.items import Content, Item, Task

# Published files that are cut short or are of another kind fail in these ways.
_MISREAD = (ValueError, LookupError, TypeError, AttributeError, OSError, csv.Error, ArrowException)


class Benchmark(NamedTuple):
    read: Callable[[list[Path]], Content]
    layouts: Sequence[Sequence[str]]  # the globs of each way in which it is published
    origin: Origin
    forms: Sequence[str] = ()


def _exam(read: Callable[[list[Path]], Content], origin: Origin, *layouts: list[str]) -> Benchmark:
    return Benchmark(read, layouts, origin, ["cloze"])


_MMLU_HUB = [f"all/{split}-*.parquet" for split in ("test", "dev", "validation")]
_CEVAL_HUB = ["*/val-*.parquet", "*/dev-*.parquet"]
_LONGBENCH = Origin("THUDM/LongBench", ["data.zip"])
_BBH = "https://github.com/suzgunmirac/BIG-Bench-Hard/archive/9ee07bd481feebf959a6b59d61ea57bdcf30964d.zip"

BENCHMARKS = {
    "mmlu": _exam(
        exams.read_mmlu,
        Origin("cais/mmlu", _MMLU_HUB),
        ["test/*_test.csv", "dev/*_dev.csv", "val/*_val.csv"],
        _MMLU_HUB,
    ),
    "cmmlu": _exam(
        exams.read_cmmlu,
        Origin("haonan-li/cmmlu", ["cmmlu_v1_0_1.zip"]),
        ["test/*.csv", "dev/*.csv"],
    ),
    "ceval": _exam(
        exams.read_ceval,
        Origin("ceval/ceval-exam", _CEVAL_HUB),
        ["val/*_val.csv", "dev/*_dev.csv"],
        _CEVAL_HUB,
    ),
    "bbh": Benchmark(bbh.read_bbh, [["bbh/*.json", "cot-prompts/*.txt"]], Origin(_BBH), ["cot"]),
    "longbench": Benchmark(
        long_texts.read_longbench,
        [[f"{name}.jsonl" for name in long_texts.COLUMNS]],
        _LONGBENCH,
    ),
    "narrativeqa": Benchmark(
        long_texts.read_narrativeqa,
        [["qaps*.csv", "tmp/*.content"], ["test-*.parquet"]],
        Origin("deepmind/narrativeqa", ["data/test-*.parquet"]),
    ),
}
_NEEDLE = "needle"  # it has no files: its items are made to the measure of a model
_FORMS = ("cloze", "cot", "bpb")


@dataclass(frozen=True)
class TaskFiles:
    """A task that is found but not read yet. Its digest is all that a key needs."""

    name: str
    kind: str
    form: str
    digest: str
    read: Callable[[], Content]

    def load(self) -> Task:
        content = vars(self.read())
        return Task(**content, name=self.name, kind=self.kind, form=self.form, digest=self.digest)


def find_tasks(names: Sequence[str], data: str | None, folder: Path, memo: Memo) -> list[TaskFiles]:
    """Each name is `TASK` or `TASK:FORM`, where the task is a benchmark or a path in `folder`.

    Benchmarks are looked for in `data`, and without that they are downloaded.
    """
    found = [_find(name, data, folder, memo) for name in dict.fromkeys(names)]
    labels = [task.name for task in found]
    if twice := next((label for label in labels if labels.count(label) > 1), None):
        raise QuartzError(f"Two tasks are called {twice}. Rename one of the files.")
    return found


def _find(given: str, data: str | None, folder: Path, memo: Memo) -> TaskFiles:
    name, _, form = given.rpartition(":")
    if form not in _FORMS:
        name, form = given, ""
    suffix = form and f":{form}"
    if name in BENCHMARKS:
        benchmark = BENCHMARKS[name]
        _check_form(name, form, benchmark.forms)
        root = folder / Path(data).expanduser() if data else download(benchmark.origin)
        place, files = _benchmark_files(name, root)
        digest = digest_json(
            {path.relative_to(place).as_posix(): memo.digest(path) for path in files}
        )
        return TaskFiles(given, name, form, digest, partial(_read_benchmark, name, files))
    if name == _NEEDLE:
        _check_form(name, form, [])
        return TaskFiles(given, name, form, "", lambda: Content({"test": []}))
    path = folder / Path(name).expanduser()
    if form == "bpb":
        texts, _ = find_files([name], folder)
        if any(file.is_remote for file in texts):
            raise QuartzError("A text to score must be on this machine. Download it first.")
        digest = digest_json([(file.name, memo.digest(Path(file.location))) for file in texts])
        return TaskFiles(path.name + suffix, "text", form, digest, partial(own.read_texts, texts))
    if not path.is_file():
        known = [*BENCHMARKS, _NEEDLE]
        known += [f"{name}:{form}" for name, each in BENCHMARKS.items() for form in each.forms]
        hint = suggestion(given, known)
        if name in long_texts.COLUMNS:
            hint = f"Write --task longbench --subjects {name}."
        elif name.partition(",")[0] in known:
            hint = "Give one task to each `leakage`, and a list in a recipe or in Python."
        elif path.is_dir():
            hint = f"For bits per byte on that folder, write {name}:bpb."
        raise QuartzError(f"'{given}' is neither a benchmark nor a file of questions. {hint}")
    _check_form(name, form, ["cloze", "bpb"])
    read = partial(own.read_questions, path)
    return TaskFiles(path.name + suffix, "own", form, memo.digest(path), read)


def _check_form(name: str, form: str, forms: Sequence[str]) -> None:
    if form and form not in forms:
        others = " or ".join([name, *(f"{name}:{each}" for each in forms)])
        raise QuartzError(f"{name} has no form '{form}'. Write {others}.")


def _benchmark_files(name: str, root: Path) -> tuple[Path, list[Path]]:
    """In `root` or in its folder for this benchmark, or one step down, as archives unpack."""
    layouts = BENCHMARKS[name].layouts
    if not root.is_dir():
        raise QuartzError(f"--data: {root} is not a folder. Give the official download, unpacked.")
    named = [path for path in sorted(root.iterdir()) if path.name.lower().startswith(name)]
    others = [other for other in BENCHMARKS if other != name]
    for base in [*named, root]:
        with suppress(NotADirectoryError):
            inner = [path for path in sorted(base.iterdir()) if path.name.lower() not in others]
            for place in [base, *inner]:
                for globs in layouts:
                    files = [path for glob in globs for path in sorted(place.glob(glob))]
                    # macOS leaves a `._NAME` beside each file that it archives.
                    if files := [path for path in files if not path.name.startswith(".")]:
                        return place, files
    raise QuartzError(
        f"{root} does not hold {name}: no files there match {', '.join(layouts[0])}. "
        "Give the official download, unpacked, or leave --data out to fetch it."
    )


def _read_benchmark(name: str, files: list[Path]) -> Content:
    try:
        content = BENCHMARKS[name].read(files)
        if not content.splits.get("test"):
            raise ValueError("they hold no test item")
        for item in chain(*content.splits.values()):
            _check_texts(item)
    except _MISREAD as error:
        why = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise QuartzError(
            f"The files in {files[0].parent} are not {name} as it is published: {why[:300]}. "
            "Give the official download, unpacked."
        ) from error
    return content


def _check_texts(item: Item) -> None:
    texts = (item.subject, item.question, item.context, *item.answers, *item.options, *item.classes)
    if not item.answers or not all(isinstance(text, str) for text in texts):
        raise ValueError(f"item {item.index} of {item.subject} lacks a text or an answer")
