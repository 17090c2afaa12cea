"""What `quartz eval` and `quartz leakage` found about a run, kept in its store for the report."""

from collections.abc import Mapping
from typing import NamedTuple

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
    settings = {"command": finding.command, "task": finding.task, "model": finding.model}
    store.make(Spec(_NAME, VERSION, settings, finding.rests_on), lambda _: Output(finding.result))


def stored_findings(store: Store) -> list[Finding]:
    """All, also those on a corpus or a model that the run no longer has."""
    findings = (
        Finding(**entry.spec.settings, result=entry.facts, rests_on=entry.spec.inputs)
        for entry in store.all_named(_NAME)
        if entry.spec.version == VERSION
    )
    return sorted(findings, key=lambda found: (found.command, found.model, found.task))
