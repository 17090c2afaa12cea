"""`quartz label`: have a teacher score a sample, in a file that the quality scorer learns from."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from smokyquartz.api.inputs import Inputs, input_paths, recipe_from_sources, resolve_sources
from smokyquartz.core import progress as progress_output
from smokyquartz.core.corpus import corpus_shards
from smokyquartz.core.errors import QuartzError, suggestion
from smokyquartz.core.locate import user_path
from smokyquartz.core.recipe import Recipe, load_recipe
from smokyquartz.core.store.facts import Json
from smokyquartz.core.store.record import is_run
from smokyquartz.core.store.run import Run
from smokyquartz.data.labelling.endpoint import KEY_VARIABLE, EndpointTeacher
from smokyquartz.data.labelling.labels import (
    FAILED,
    UNREADABLE,
    Answer,
    Document,
    LabelFile,
    Teacher,
    check_label_file,
    open_labels,
)
from smokyquartz.data.labelling.rubric import load_rubric
from smokyquartz.data.labelling.sampling import interleave, sample_corpus, sample_raw

_MAX_SAMPLE, _MAX_CONCURRENCY = 1_000_000, 1024
_MAX_FAILURES_IN_A_ROW = 5
_MAX_ANSWERS_WITHOUT_A_SCORE = 20

# Draws a source's documents, given how many and their greatest length.
_Sampler = Callable[[int, int], list[Document]]


@dataclass(frozen=True)
class Labelling:
    """The labels in a file, and what this call added to it."""

    file: Path
    teacher: str
    scored: int  # documents in the file that have a score
    scores: dict[int, int]  # how many of those round to each whole number
    languages: dict[str, int]  # and are in each language
    unscored: dict[str, int]  # the other documents, by problem: unreadable, cut_off or refused
    asked: int  # documents that this call gave to the teacher
    failed: int  # those of them that brought no answer, and that another call asks again
    input_tokens: int  # of this call
    output_tokens: int


def label(
    inputs: Inputs,
    out: str | PathLike[str],
    *,
    teacher: str | None = None,
    endpoint: str | None = None,
    sample: int = 2000,
    sources: Sequence[str] = (),
    max_characters: int = 2000,
    rubric: str | PathLike[str] | None = None,
    scale: tuple[float, float] | None = None,
    api_key: str | None = None,
    request: Mapping[str, Any] | None = None,
    concurrency: int = 8,
    classes: Mapping[str, float] | None = None,
    retry: bool = False,
    hub: str | Sequence[str] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Labelling:
    """Have a teacher score sampled documents, until the JSON Lines file `out` holds `sample`.

    `inputs` is a run, a recipe, or what `clean` takes, with its `hub` and `settings`. `sources`
    limits the sample to some of its sources. The teacher reads each document's first
    `max_characters`, masked.

    With an OpenAI-compatible `endpoint`, `teacher` is a chat model there. It scores by the built-in
    rubric, or by the file `rubric`, whose lowest and highest scores are `scale`. `request` has more
    fields for each request, and `api_key` defaults to QUARTZ_API_KEY. Without an endpoint,
    `teacher` is a Hugging Face classifier, and `classes` says what each class is worth.

    Calling it again resumes. With `retry`, it also asks again where an answer had no score.
    """
    _check_range("--sample", sample, _MAX_SAMPLE)
    _check_range("--max-characters", max_characters, 10**6)
    _check_range("--concurrency", concurrency, _MAX_CONCURRENCY)
    check_label_file(path := user_path(out))
    with (
        progress_output.show_progress(progress),
        _open_sources(inputs, hub, settings, sample) as samplers,
    ):
        if unknown := [name for name in sources if name not in samplers]:
            hint = suggestion(unknown[0], samplers)
            raise QuartzError(f"--source: there is no source '{unknown[0]}' to label. {hint}")
        model: Teacher
        if endpoint and not classes:
            key = os.environ.get(KEY_VARIABLE, "") if api_key is None else api_key
            grading = load_rubric(user_path(rubric) if rubric else None, scale)
            model = EndpointTeacher(endpoint, teacher, grading, key, request or {}, concurrency)
        elif teacher and not (endpoint or rubric or scale or request):
            from smokyquartz.model.classifier import ClassifierTeacher

            model = ClassifierTeacher(teacher, classes)
        else:
            raise QuartzError(
                "Give a chat model's --endpoint, with any --rubric and --request, or else a "
                "classifier as --teacher, with any --class."
            )
        with open_labels(path, model) as labels:
            chosen = [samplers[name] for name in sources or samplers]
            documents = _unscored_documents(labels) if retry else []
            documents += _new_documents(labels, chosen, sample, max_characters)
            answers = _ask_teacher(model, documents, labels)
    return _summarize(path, model.name, labels.rows.values(), answers)


def _check_range(option: str, value: int, most: int) -> None:
    if not 1 <= value <= most:
        raise QuartzError(f"{option} is {value:,}. Give from 1 to {most:,}.")


@contextmanager
def _open_sources(
    inputs: Inputs, hub: str | Sequence[str] | None, settings: Json, sample: int
) -> Iterator[dict[str, _Sampler]]:
    """Yield a sampler for each source of a run, of a recipe or of raw inputs."""
    paths = [Path(path) for path in input_paths(inputs) or ()]
    whole = next((path for path in paths if is_run(path) or path.suffix == ".toml"), None)
    if (whole or isinstance(inputs, Recipe)) and (paths[1:] or hub or settings):
        raise QuartzError(
            "A run or a recipe has its own sources and settings. Give it alone, with any --source."
        )
    if isinstance(inputs, Recipe):
        yield _recipe_samplers(inputs)
    elif whole and not is_run(whole):
        yield _recipe_samplers(load_recipe(whole))
    elif whole:
        corpus = Run(whole).artifact("dedup")
        shards = corpus_shards(corpus)
        yield {
            name: partial(sample_corpus, [shard for shard in shards if shard.source == name])
            for name, facts in corpus.facts["sources"].items()
            if facts["kind"] != "chat"
        }
    else:
        with resolve_sources(inputs, hub, settings, max_records=4 * sample) as tables:
            yield _recipe_samplers(recipe_from_sources(tables, None))


def _recipe_samplers(recipe: Recipe) -> dict[str, _Sampler]:
    return {
        name: partial(sample_raw, name, source, recipe.folder)
        for name, source in recipe.sources.items()
        if source.kind != "chat"
    }


def _unscored_documents(labels: LabelFile) -> list[Document]:
    return [
        Document(row.get("id", ""), row.get("language"), row["text"])
        for row in labels.rows.values()
        if row["score"] is None
    ]


def _new_documents(
    labels: LabelFile, samplers: Sequence[_Sampler], sample: int, max_characters: int
) -> list[Document]:
    """Draw the documents that the file lacks of `sample`. The draw is the same on each call."""
    if (missing := sample - len(labels.rows)) <= 0:
        return []
    # A longer or shorter cut of a document that has a label is not a new document.
    known = {row["text"][:max_characters] for row in labels.rows.values()}
    ids = {row.get("id"): row["text"] for row in labels.rows.values()}
    drawn = (
        document
        for document in interleave([draw(sample, max_characters) for draw in samplers])
        if document.text not in known
        and not (document.id in ids and document.text.startswith(ids[document.id]))
    )
    documents = [*islice(drawn, missing)]
    if not (total := len(documents) + len(labels.rows)):
        raise QuartzError(
            "There is no document to label: conversations are left out, and so is what cleaning "
            "removes. See why with `quartz inspect`, or give --preset none."
        )
    if total < sample:
        progress_output.log(f"Found only {total:,} different documents that cleaning keeps.")
    return documents


def _ask_teacher(teacher: Teacher, documents: list[Document], labels: LabelFile) -> list[Answer]:
    """Store each document's answer as it arrives, and stop early if the teacher is of no use."""
    answers, failures_in_a_row, tokens, unscored = list[Answer](), 0, 0, 0
    has_score = any(row["score"] is not None for row in labels.rows.values())
    with (
        progress_output.track("label", len(documents), "documents") as bar,
        closing(teacher.score([document.text for document in documents])) as arriving,
    ):
        for position, answer in arriving:
            answers.append(answer)
            if answer.problem != FAILED:
                labels.add(documents[position], answer)
            failures_in_a_row = failures_in_a_row + 1 if answer.problem == FAILED else 0
            if failures_in_a_row == min(_MAX_FAILURES_IN_A_ROW, len(documents)):
                raise QuartzError(
                    f"The endpoint keeps failing ({answer.explanation}). The labels so far are "
                    "kept: run the command again to go on."
                )
            has_score |= answer.score is not None
            if not has_score and len(answers) == min(_MAX_ANSWERS_WITHOUT_A_SCORE, len(documents)):
                raise QuartzError(
                    f"None of the first {len(answers)} answers has a score. The last was "
                    f"{answer.problem}: {(answer.explanation or '')[-300:]!r}\nChange the teacher, "
                    "the rubric, --max-characters or --request max_tokens=N, and add --retry."
                )
            tokens += answer.input_tokens + answer.output_tokens
            unscored += answer.score is None
            bar.update(len(answers), f"{tokens:,} tokens, {unscored:,} without a score")
    return answers


def _summarize(path: Path, teacher: str, rows: Iterable[Json], answers: list[Answer]) -> Labelling:
    scores, languages, unscored = Counter[int](), Counter[str](), Counter[str]()
    for row in rows:
        if row["score"] is None:
            unscored[row.get("problem") or UNREADABLE] += 1
        else:
            scores[round(row["score"])] += 1
            languages[row.get("language") or "unknown"] += 1
    return Labelling(
        path,
        teacher,
        scored=scores.total(),
        scores=dict(sorted(scores.items())),
        languages=dict(languages.most_common()),
        unscored=dict(unscored.most_common()),
        asked=len(answers),
        failed=sum(answer.problem == FAILED for answer in answers),
        input_tokens=sum(answer.input_tokens for answer in answers),
        output_tokens=sum(answer.output_tokens for answer in answers),
    )
