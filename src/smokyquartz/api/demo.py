"""Run a whole build on a small built-in sample, offline, and prove what taught the model a fact."""

import json
import sysconfig
import tokenize
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.resources import files
from os import PathLike
from pathlib import Path
from pydoc_data.topics import topics

from smokyquartz.api.attribution import attribute
from smokyquartz.api.build import Build, build
from smokyquartz.api.generation import Generation, Reply, chat, generate
from smokyquartz.api.lineage import trace
from smokyquartz.api.tokenizer import Tokenization, split_text
from smokyquartz.core.errors import writing_to
from smokyquartz.core.locate import user_path
from smokyquartz.core.store.files import write_text_atomic
from smokyquartz.core.store.run import Run
from smokyquartz.lineage.results import Attribution, TextTrace
from smokyquartz.training.plan import open_train_plan

_SPLIT = "烟晶是一种石头。 It is smoky quartz: def read(self):"
# An invented fact. Three documents of the source `islands` state it, in different words.
_PROMPT, _FACT, _FACT_DOCUMENTS = "The Vellmoor lighthouse is built of", " jade", 3
_ANSWER_TOKENS = 8
# Keyword matches and a sample are scored, as on a large run. Scored whole, a long module that only
# shares the answer's first token can outweigh a source of one sentence.
_BUDGET = 32_768
_QUESTIONS = ("你是谁？", "Who are you?")


@dataclass(frozen=True)
class Demo:
    """The demo's build, with chat replies, a completion, its trace and the proof of its sources."""

    recipe: Path
    build: Build
    split: Tokenization
    samples: list[Generation]
    replies: list[Reply]
    trace: TextTrace  # of the first sample
    attribution: Attribution | None  # of the invented fact, with its proof, if the model states it


def demo(
    out: str | PathLike[str] = "runs/demo", *, workers: int | None = None, progress: bool = True
) -> Demo:
    """Write the sample and its recipe to `out/sample`, build it, and prove a fact's sources."""
    Run(user_path(out)).refuse_foreign_folder()  # or a newer format, before anything is written
    folder = user_path(out) / "sample"
    with writing_to(user_path(out)):
        for name, content in _sample_files():
            if not (folder / name).exists():  # the user may have changed it
                write_text_atomic(folder / name, content)
    result = build(folder / "recipe.toml", out, workers=workers, progress=progress)
    is_chat = open_train_plan(Run(user_path(out))).schedule.plans[-1].chat
    replies = [chat(out, q, max_tokens=32, temperature=0) for q in _QUESTIONS if is_chat]
    sample = generate(out, _PROMPT, max_tokens=_ANSWER_TOKENS, temperature=0)
    sample_trace = trace(out, _PROMPT + sample.text, nested=True, progress=progress)
    attribution = None
    if sample.text.startswith(_FACT):  # with a recipe that the user has changed, it may not
        attribution = attribute(
            out,
            _PROMPT,
            _FACT,
            documents=_FACT_DOCUMENTS,
            budget=_BUDGET,
            max_tokens=_ANSWER_TOKENS,
            prove=True,
            controls=2,
            progress=progress,
        )
    split = split_text(out, _SPLIT)
    return Demo(folder / "recipe.toml", result, split, [sample], replies, sample_trace, attribution)


def _sample_files() -> Iterator[tuple[str, str]]:
    for packaged in files("smokyquartz").joinpath("sample").iterdir():
        yield packaged.name, packaged.read_text("utf-8")
    yield "python_help.jsonl", _json_lines(sorted(topics.items()))
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    yield "python_code.jsonl", _json_lines((path.name, _source(path)) for path in modules)


def _source(module: Path) -> str:
    with tokenize.open(module) as file:
        return file.read()


def _json_lines(documents: Iterable[tuple[str, str]]) -> str:
    return "".join(json.dumps({"name": n, "text": text}) + "\n" for n, text in documents)
