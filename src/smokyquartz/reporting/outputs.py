"""A read-only view of a run's finished outputs, for the report, the cards and the explorer."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, cast

import pyarrow.parquet as pq

from smokyquartz.core.errors import QuartzError, suggestion
from smokyquartz.core.schema import AUDIT_FILE
from smokyquartz.core.store.artifacts import (
    Artifact,
    ModelArtifact,
    StageArtifacts,
    Store,
    by_stage_name,
)
from smokyquartz.core.store.erasures import ErasureRecord, read_erasures
from smokyquartz.core.store.facts import (
    CleanSourceFacts,
    DedupSourceFacts,
    DocumentCounts,
    EncodeSourceFacts,
    Json,
    ModelFacts,
    OverlapCounts,
    VocabularyPart,
)
from smokyquartz.core.store.record import read_record
from smokyquartz.core.store.run import Run
from smokyquartz.data.cleaning.policy import RULE_FORMAT, ThresholdRule
from smokyquartz.data.readers.accounting import SourceAccount
from smokyquartz.pipeline import STAGES
from smokyquartz.reporting.account import Note, erasure_note, source_accounts, source_notes
from smokyquartz.reporting.findings import Finding, load_findings
from smokyquartz.tokens.phases import PhasePlan
from smokyquartz.training.artifacts import METRICS_FILE, model_folder
from smokyquartz.training.divergence import Divergence, find_divergence, has_divergences
from smokyquartz.training.plan import TrainPlan, open_train_plan

_REPORTED_STAGES = STAGES["report"].inputs


class UnfinishedTraining(NamedTuple):
    """A training that has started and has neither finished nor diverged."""

    metrics: dict[str, Path]  # the file of each phase that has started
    failure: str  # the error that ended it, if one did


def readable_audit(shard: Artifact[Any]) -> Path | None:
    """Return a cleaned shard's audit file, unless it is missing or only its owner may read it."""
    file = shard.folder / AUDIT_FILE
    return file if os.access(file, os.R_OK) else None


def _audited_rules(shards: Sequence[Artifact[Any]]) -> dict[str, list[Json]]:
    """Read the rules by kind from the audit, for a run whose facts do not have them."""
    file = readable_audit(shards[0])
    return json.loads(pq.read_schema(file).metadata[b"rules"]) if file else {}


class RunOutputs:
    """The finished stages of a run, with typed access to their facts.

    `recipe` is in its public form. `load_train_plan` is called only if training has started.
    """

    def __init__(
        self,
        recipe: Json,
        stages: StageArtifacts,
        load_train_plan: Callable[[], TrainPlan],
        store: Store,
    ) -> None:
        self.recipe, self._load_train_plan, self.store = recipe, load_train_plan, store
        self.folder = store.root.parent
        self.name = self.folder.resolve().name
        # With no tasks in the recipe, `evaluate` is finished and has nothing to show.
        finished = by_stage_name(stages)
        reported = {
            name: finished[name]
            for name in _REPORTED_STAGES
            if name in finished and any(finished[name].facts.values())
        }
        self.stages = cast("StageArtifacts", reported)

    # Each of the following properties is empty while its stage is not finished.

    @property
    def clean_sources(self) -> dict[str, CleanSourceFacts]:
        return self.stages["clean"].facts["sources"] if "clean" in self.stages else {}

    @property
    def scorer_facts(self) -> Json:
        return self.stages["clean"].facts.get("quality", {}) if "clean" in self.stages else {}

    @property
    def dedup_sources(self) -> dict[str, DedupSourceFacts]:
        return self.stages["dedup"].facts["sources"] if "dedup" in self.stages else {}

    @property
    def vocabulary_parts(self) -> dict[str, VocabularyPart]:
        return self.stages["tokenizer"].facts.get("parts", {}) if "tokenizer" in self.stages else {}

    @property
    def code_compression(self) -> dict[str, list[tuple[int, float]]]:
        return (
            self.stages["tokenizer"].facts.get("code_compression", {})
            if "tokenizer" in self.stages
            else {}
        )

    @property
    def encoded_sources(self) -> dict[str, EncodeSourceFacts]:
        return self.stages["encode"].facts["sources"] if "encode" in self.stages else {}

    @property
    def trained_phases(self) -> dict[str, ModelFacts]:
        return self.stages["train"].facts["phases"] if "train" in self.stages else {}

    @property
    def task_scores(self) -> dict[str, dict[str, Json]]:
        return self.stages["evaluate"].facts["phases"] if "evaluate" in self.stages else {}

    @property
    def task_overlap(self) -> dict[str, OverlapCounts]:
        return self.stages["evaluate"].facts["overlap"] if "evaluate" in self.stages else {}

    def check_sources(self, *sources: str) -> None:
        """Raise if any of these names, which a user gave, is not one of the run's sources."""
        for source in sources:
            if source not in (known := self.clean_sources):
                raise QuartzError(f"There is no source '{source}'. {suggestion(source, known)}")

    def group(self, source: str) -> str:
        """Return the group that a source belongs to in the mix."""
        return str(self.recipe["sources"][source].get("group", source))

    def cleaning_settings(self, source: str) -> Json:
        """Return the settings that a source was read and cleaned with, less the defaults."""
        settings: Json = self.stages["clean"].cache_key.settings["sources"][source]
        return settings

    def functions(self, source: str) -> list[str]:
        """Return the user's rules that a source was cleaned with, as `file.py:name`."""
        return [*self.cleaning_settings(source).get("functions", [])]

    def by_group(self, by_source: Mapping[str, float]) -> dict[str, float]:
        """Sum amounts by source into amounts by group."""
        sums: dict[str, float] = defaultdict(float)
        for source, amount in by_source.items():
            sums[self.group(source)] += amount
        return sums

    @cached_property
    def accounts(self) -> dict[str, SourceAccount]:
        """Each source's account, from its files to the corpus."""
        return source_accounts(self.clean_sources, self.dedup_sources)

    @cached_property
    def notes(self) -> list[Note]:
        """What was skipped, not read, inferred or blocked in each source, and what was erased."""
        notes = [
            note
            for name, source in self.clean_sources.items()
            for note in source_notes(name, source, self.accounts[name])
        ]
        return [*notes, erasure_note(self.erasures)] if self.erasures else notes

    @cached_property
    def kept(self) -> Mapping[str, DocumentCounts]:
        """Each source's documents and bytes in the corpus, or after cleaning if there is none."""
        return self.dedup_sources or {
            name: {"documents": source["kept"], "bytes": source["kept_bytes"]}
            for name, source in self.clean_sources.items()
        }

    @cached_property
    def shards(self) -> dict[str, dict[str, list[Artifact[Any]]]]:
        """The shards of `clean` and of `dedup`, by source. Where both exist, they pair up."""
        finished = by_stage_name(self.stages)
        shards: dict[str, dict[str, list[Artifact[Any]]]] = {}
        for stage, folder in {"clean": "audit/", "dedup": "corpus/"}.items():
            by_source = shards[stage] = defaultdict(list)
            for shard in finished[stage].parts_with(folder) if stage in finished else ():
                by_source[shard.facts["source"]].append(shard)
        return shards

    @cached_property
    def has_removed_text(self) -> bool:
        """Whether this user can read the text of removed records, which a copy leaves out."""
        shards = chain(*self.shards["clean"].values())
        return all(readable_audit(shard) and not shard.facts.get("redacted") for shard in shards)

    @cached_property
    def erasures(self) -> list[ErasureRecord]:
        return read_erasures(self.store)

    @cached_property
    def rules_by_kind(self) -> dict[str, dict[str, list[ThresholdRule]]]:
        """The rules that were applied to each source, for each kind of record that it has."""
        rules = {}
        for name, source in self.clean_sources.items():
            stored = source.get("rules") or _audited_rules(self.shards["clean"][name])
            rules[name] = {
                kind: [ThresholdRule(**RULE_FORMAT.load(rule)) for rule in stored.get(kind, [])]
                for kind in source["kinds"]
            }
        return rules

    @cached_property
    def rules(self) -> dict[str, list[ThresholdRule]]:
        """The rules that were applied to each source, over all its kinds of record."""
        return {
            name: [*dict.fromkeys(chain(*by_kind.values()))]
            for name, by_kind in self.rules_by_kind.items()
        }

    @cached_property
    def findings(self) -> list[Finding]:
        """The findings that are about the current corpus and models."""
        if not (stored := load_findings(self.store)) or "dedup" not in self.stages:
            return []
        current = {self.stages["dedup"].digest("corpus/")}
        current |= {*self.train_plan.phase_keys().values()} if "train" in self.stages else set()
        return [finding for finding in stored if current.issuperset(finding.inputs.values())]

    @cached_property
    def divergence(self) -> Divergence | None:
        """What stopped this recipe's training, if one of its phases diverged."""
        if "train" in self.stages or "encode" not in self.stages or not has_divergences(self.store):
            return None
        divergences = (find_divergence(self.store, self.train_plan, plan) for plan in self.plans)
        return next(filter(None, divergences), None)

    @cached_property
    def unfinished_training(self) -> UnfinishedTraining | None:
        """This recipe's training, if it failed, was stopped or is running."""
        if "train" in self.stages or "encode" not in self.stages or self.divergence:
            return None
        trainings = read_record(self.folder)["trainings"]
        if not trainings or trainings[-1]["phases"] != self.train_plan.phase_keys():
            return None
        files = {
            name: self.folder / "models" / name / METRICS_FILE for name in trainings[-1]["phases"]
        }
        started = {name: file for name, file in files.items() if file.is_file()}
        failure = trainings[-1].get("failure", "")
        return UnfinishedTraining(started, failure) if started or failure else None

    @cached_property
    def train_plan(self) -> TrainPlan:
        return self._load_train_plan()

    @property
    def plans(self) -> list[PhasePlan]:
        return self.train_plan.schedule.plans

    def plans_through(self, phase: str) -> list[PhasePlan]:
        """Return the plans up to and including this phase's."""
        return self.plans[: [plan.name for plan in self.plans].index(phase) + 1]

    def metrics_file(self, phase: str) -> Path:
        """Return a finished phase's `metrics.jsonl`, in the store."""
        return model_folder(self.model_artifact(phase)) / METRICS_FILE

    def model_artifact(self, phase: str) -> ModelArtifact:
        return next(m for m in self.stages["train"].parts if m.cache_key.settings["name"] == phase)

    def weight_digests(self, phase: str) -> dict[str, str]:
        """Return the SHA-256 of each of a phase's weight files, by file name."""
        files = self.model_artifact(phase).files.items()
        return {Path(name).name: f["sha256"] for name, f in files if name.endswith(".safetensors")}


def open_outputs(run: Run) -> RunOutputs:
    """Open a run's outputs from its `run.json` alone, with no recipe file."""
    names = dict.fromkeys(
        ["clean", *(name for name in _REPORTED_STAGES if name in run.record["current"])]
    )
    stages = cast("StageArtifacts", {name: run.artifact(name) for name in names})
    return RunOutputs(run.record["recipe"], stages, partial(open_train_plan, run), run.store)
