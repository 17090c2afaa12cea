"""Findings: the results of `quartz eval` and `quartz leakage` that a run keeps for its report."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.locate import RunPhase
from smokyquartz.core.store.artifacts import StageOutput, Store
from smokyquartz.core.store.cache_key import CacheKey
from smokyquartz.core.store.facts import Json
from smokyquartz.reporting.public_recipe import public_path

_FINDINGS_VERSION = 1
_FINDINGS = "findings"  # the name in their cache keys


class Finding(NamedTuple):
    """The result of one `eval` or `leakage` command on one task. A rerun replaces it."""

    command: str  # with the options that are not its defaults
    task: str
    model: str  # `PHASE` or `PHASE:STEP`; empty for a scan of the corpus alone
    result: Json
    inputs: dict[str, str]  # "corpus": its digest, and "phase": its key

    @property
    def cache_key(self) -> CacheKey:
        settings = {"command": self.command, "task": self.task, "model": self.model}
        return CacheKey(_FINDINGS, _FINDINGS_VERSION, settings, self.inputs)

    @property
    def title(self) -> str:
        """Name it as the report does: `mmlu of base, from quartz eval --limit 20`."""
        return f"{self.task}{self.model and f' of {self.model}'}, from {self.command}"


def command_line(name: str, options: Mapping[str, object]) -> str:
    """Format a command and its options, such as `quartz eval --limit 20 --no-chat`."""
    words = ["quartz", name]
    for key, value in options.items():
        if isinstance(value, bool):
            words.append(f"--{key}" if value else f"--no-{key}")
        elif value not in (None, []):
            argument = ",".join(value) if isinstance(value, list) else public_path(str(value))
            words += [f"--{key}", argument]
    return " ".join(words)


def model_name_and_inputs(model: RunPhase) -> tuple[str, dict[str, str]]:
    """Return the `model` and the `inputs` of a finding about this model."""
    name = model.phase if model.step is None else f"{model.phase}:{model.step}"
    return name, {"phase": model.run.last_phases[model.phase]}


def save_finding(finding: Finding, store: Store) -> None:
    store.make(finding.cache_key, lambda _: StageOutput(finding.result))


def delete_findings(words: str, store: Store) -> list[str]:
    """Delete the findings whose titles have these consecutive words, and return the titles.

    An option's dashes may be left out.
    """

    def spaced(text: str) -> str:
        words = (word.removeprefix("--") for word in text.replace(",", " ").split())
        return f" {' '.join(words)} "

    stored = load_findings(store)
    if not (matching := [finding for finding in stored if spaced(words) in spaced(finding.title)]):
        titles = "; ".join(dict.fromkeys(finding.title for finding in stored)) or "none"
        raise QuartzError(f"--forget: no result has the words '{words}'. The run has: {titles}.")
    for finding in matching:
        store.delete(finding.cache_key.address)
    return [*dict.fromkeys(finding.title for finding in matching)]


def load_findings(store: Store) -> list[Finding]:
    """Load all findings, even those about a corpus or a model that has been replaced."""
    findings = (
        Finding(
            **artifact.cache_key.settings, result=artifact.facts, inputs=artifact.cache_key.inputs
        )
        for artifact in store.find_all(_FINDINGS)
        if artifact.cache_key.version == _FINDINGS_VERSION
    )
    return sorted(findings, key=lambda finding: (finding.command, finding.model, finding.task))


def group_by_command(findings: Iterable[Finding], key: str) -> Iterator[tuple[str, str, Json]]:
    """Yield each command and model with its results by task, for the results with `key`."""
    matching = (finding for finding in findings if key in finding.result)
    for (command, model), group in groupby(
        matching, lambda finding: (finding.command, finding.model)
    ):
        yield command, model, {finding.task: finding.result for finding in group}
