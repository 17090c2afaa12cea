"""What `quartz eval` and `quartz leakage` found about a run, kept in its store for the report."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from smokyquartz.errors import QuartzError
from smokyquartz.locate import InRun
from smokyquartz.reporting.public_recipe import public_place
from smokyquartz.store.entries import Output, Store
from smokyquartz.store.files import Json
from smokyquartz.store.spec import Spec

VERSION = 1
_NAME = "findings"


class Finding(NamedTuple):
    """One command's result on one task. The same command again takes its place."""

    command: str  # with the options that are not its defaults
    task: str
    model: str  # `PHASE` or `PHASE:STEP`; empty for a scan of the corpus alone
    result: Json
    rests_on: dict[str, str]  # "corpus": its digest, and "phase": its key

    @property
    def spec(self) -> Spec:
        settings = {"command": self.command, "task": self.task, "model": self.model}
        return Spec(_NAME, VERSION, settings, self.rests_on)

    @property
    def title(self) -> str:
        """In the report's words, such as `mmlu of base, from quartz eval --limit 20`."""
        return f"{self.task}{self.model and f' of {self.model}'}, from {self.command}"


def command_line(name: str, options: Mapping[str, object]) -> str:
    """Such as `quartz eval --limit 20 --no-chat`."""
    words = ["quartz", name]
    for key, value in options.items():
        if isinstance(value, bool):
            words.append(f"--{key}" if value else f"--no-{key}")
        elif value not in (None, []):
            given = ",".join(value) if isinstance(value, list) else public_place(str(value))
            words += [f"--{key}", given]
    return " ".join(words)


def about_model(model: InRun) -> tuple[str, dict[str, str]]:
    """A finding's `model`, and what it rests on."""
    name = model.phase if model.step is None else f"{model.phase}:{model.step}"
    return name, {"phase": model.run.last_phases[model.phase]}


def keep(finding: Finding, store: Store) -> None:
    store.make(finding.spec, lambda _: Output(finding.result))


def forget(words: str, store: Store) -> list[str]:
    """Delete those whose titles have these whole words in a row. Gives the titles."""

    def spaced(text: str) -> str:
        return f" {' '.join(text.replace(',', ' ').split())} "

    stored = stored_findings(store)
    if not (chosen := [found for found in stored if spaced(words) in spaced(found.title)]):
        titles = "; ".join(dict.fromkeys(found.title for found in stored)) or "none"
        raise QuartzError(f"--forget: no result has the words '{words}'. The run has: {titles}.")
    for found in chosen:
        store.delete(found.spec.address)
    return [*dict.fromkeys(found.title for found in chosen)]


def stored_findings(store: Store) -> list[Finding]:
    """All, also those on a corpus or a model that the run no longer has."""
    findings = (
        Finding(**entry.spec.settings, result=entry.facts, rests_on=entry.spec.inputs)
        for entry in store.all_named(_NAME)
        if entry.spec.version == VERSION
    )
    return sorted(findings, key=lambda found: (found.command, found.model, found.task))


def by_command(findings: Iterable[Finding], key: str) -> Iterator[tuple[str, str, Json]]:
    """Each command and model with its results by task, of the findings that have this key."""
    having = (found for found in findings if key in found.result)
    for (command, model), alike in groupby(having, lambda found: (found.command, found.model)):
        yield command, model, {found.task: found.result for found in alike}
