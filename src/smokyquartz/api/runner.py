"""Run the stages of a recipe in order. This is the only place where they are wired together."""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from smokyquartz.api.reuse import StoredStages, location_digests
from smokyquartz.core import progress
from smokyquartz.core.corpus import write_dataset_config
from smokyquartz.core.errors import MissingInputError, QuartzError, suggestion
from smokyquartz.core.recipe import Recipe
from smokyquartz.core.recipe.training import TrainingConfig
from smokyquartz.core.store.artifacts import CleanArtifact, StageArtifacts, Store, by_stage_name
from smokyquartz.core.store.cache_key import CacheKey
from smokyquartz.core.store.permissions import repair_modes, share_cleaned_text
from smokyquartz.core.store.record import RunRecord, StartingModel
from smokyquartz.core.store.redo import RedoStore, salt_inputs, with_salt
from smokyquartz.core.store.run import Run
from smokyquartz.core.store.stage import Stage, watch_inputs
from smokyquartz.core.workers import Executor
from smokyquartz.data.cleaning.stage import clean_stage, load_kernels
from smokyquartz.data.dedup.stage import dedup_stage
from smokyquartz.evaluation.stage import check_evaluate_settings, evaluate_stage
from smokyquartz.lineage.corpora import raw_file_paths, record_replaced_corpus
from smokyquartz.lineage.erase_search import discard_returned
from smokyquartz.lineage.index.stage import index_stage
from smokyquartz.pipeline import PUBLIC_FOLDERS, STAGES, StageName, downstream
from smokyquartz.reporting.outputs import RunOutputs
from smokyquartz.reporting.public_recipe import public_recipe
from smokyquartz.reporting.stage import publish_report, record_failure, report_stage
from smokyquartz.tokens.encode import encode_stage
from smokyquartz.tokens.exclusion import resolve_exclusions
from smokyquartz.tokens.phases import Exclusion
from smokyquartz.tokens.tokenizer.stage import read_starting_model, tokenizer_stage
from smokyquartz.training.divergence import DivergedError
from smokyquartz.training.parallel.dims import ParallelDims
from smokyquartz.training.plan import TrainPlan, make_train_plan
from smokyquartz.training.recovery import restore_models
from smokyquartz.training.stage import protect_trained_steps, record_training, train_stage

_MAX_LISTED = 4


@dataclass(frozen=True)
class StageReport:
    """What one stage did in a build, and the counts and figures of its output."""

    reason: str | None  # why it ran; None if it was finished already
    seconds: float
    facts: Mapping[str, Any]


class StagePlanner:
    """Prepares the stages of one recipe in one run. `artifacts` has the outputs so far."""

    def __init__(
        self,
        recipe: Recipe,
        run: Run,
        dims: ParallelDims | None = None,
        upgrade: bool = False,
        redo: Collection[str] = (),
    ) -> None:
        self.recipe, self.run, self.dims, self._upgrade = recipe, run, dims, upgrade
        self.artifacts: StageArtifacts = {}
        self._starting_model: StartingModel | None = None
        self._stored, self._announced = StoredStages(recipe, run, upgrade), set[str]()
        self._redo, self._salt = redo, salt_inputs(run.last_cache_key("clean"), "clean" in redo)

    @property
    def starting_model(self) -> StartingModel | None:
        """The record of `model.start`, from its folder or, if that is absent, from the run."""
        return self._starting_model or self.run.starting_model(self.artifacts["tokenizer"])

    @starting_model.setter
    def starting_model(self, model: StartingModel | None) -> None:
        self._starting_model = model

    @cached_property
    def exclusions(self) -> list[Exclusion]:
        """The documents that each phase excludes. An unknown id is an error."""
        return resolve_exclusions(self.recipe, self.artifacts["dedup"], self.artifacts["clean"])

    @cached_property
    def train_plan(self) -> TrainPlan:
        """The training plan, with the run's recorded defaults unless it is being upgraded."""
        run = None if self._upgrade else self.run
        return plan_recipe(self.recipe, self.artifacts, self.starting_model, run, self.exclusions)

    @property
    def outputs(self) -> RunOutputs:
        return RunOutputs(
            public_recipe(self.recipe), self.artifacts, lambda: self.train_plan, self.run.store
        )

    def prepare(self, name: StageName) -> Stage:
        """Prepare the next stage, or point it at its stored output where the run reuses that."""
        if name in self._redo:
            if name == "dedup":
                _check_unredacted(self.artifacts["clean"])
            try:
                return self.prepare_afresh(name)
            except MissingInputError as error:
                raise MissingInputError(
                    f"--redo {name} needs all its input files. {error}"
                ) from error
        stage = self._stored.prepare(name, partial(self.prepare_afresh, name), self.artifacts)
        return with_salt(stage, self._salt) if name == "clean" else stage

    def store_for(self, name: StageName) -> Store:
        """Return the store to run a stage in. For one that is redone in place, it is empty."""
        if name not in self._redo or name == "clean":
            return self.run.store
        is_trained_on = "train" in downstream(name) and bool(self.run.record["trainings"])
        return RedoStore(self.run.store.root, must_match=is_trained_on)

    def prepare_afresh(self, name: StageName) -> Stage:
        """Prepare a stage from its input files, as this release makes it."""
        recipe, run, artifacts, dims = self.recipe, self.run, self.artifacts, self.dims
        digests, devices = run.digest_cache, dims.devices // dims.nodes if dims else 1
        stages: dict[StageName, Callable[[], Stage]] = {
            "clean": lambda: with_salt(clean_stage(recipe, digests), self._salt),
            "dedup": lambda: dedup_stage(recipe, artifacts["clean"], run),
            "tokenizer": self._tokenizer_stage,
            "encode": lambda: encode_stage(artifacts["dedup"], artifacts["tokenizer"]),
            "train": lambda: train_stage(self.train_plan, run, dims),
            "evaluate": lambda: evaluate_stage(
                recipe, artifacts["dedup"], artifacts["train"], digests, devices
            ),
            "index": lambda: index_stage(recipe.index, artifacts["dedup"]),
            "report": lambda: report_stage(self.outputs),
        }
        return watch_inputs(stages[name], digests)

    def _tokenizer_stage(self) -> Stage:
        start = self._starting_model = read_starting_model(self.recipe, self.run.digest_cache)
        return tokenizer_stage(self.recipe, self.artifacts["dedup"], start, self.run.digest_cache)

    def announce_reuse(self) -> None:
        """Log, once each, that input files are absent and that older outputs are kept."""
        stored, notices = self._stored, {}
        if stored.missing:
            names = ", ".join(f"'{name}'" for name in stored.missing)
            notices["missing"] = (
                f"Using the stored corpus, since the files of {names} are not available here."
            )
        kept = [f"the output of {name}" for name in dict.fromkeys(stored.outdated)]
        if "encode" in self.artifacts and self.run.record["trainings"]:
            defaults = self.train_plan.kept_defaults.items()
            kept += [f"{key} = {then} (now {now})" for key, (then, now) in defaults]
        if kept:
            more = f" and {len(kept) - _MAX_LISTED} more" if kept[_MAX_LISTED:] else ""
            notices["outdated"] = (
                "This run has trained steps, so it keeps what an earlier release gave: "
                f"{', '.join(kept[:_MAX_LISTED])}{more}. To take this release's cleaning and "
                "defaults, build with --upgrade --retrain, or into another --out."
            )
        for kind in [kind for kind in notices if kind not in self._announced]:
            self._announced.add(kind)
            progress.log(notices[kind])


def plan_recipe(
    recipe: Recipe,
    artifacts: StageArtifacts,
    start: StartingModel | None,
    run: Run | None = None,
    exclusions: list[Exclusion] | None = None,
) -> TrainPlan:
    """Plan a recipe's training on its encoded corpus."""
    # An ablation's variant may lack the source of an excluded id, so the ids are not checked here.
    exclusions = exclusions or resolve_exclusions(recipe, artifacts["dedup"])
    return make_train_plan(
        recipe, recipe.groups, artifacts["tokenizer"], artifacts["encode"], start, run, exclusions
    )


def stages_until(last: str | None) -> list[StageName]:
    """List the stages up to and including `last`, or all of them."""
    names = list(STAGES)
    if last is not None and last not in names:
        raise QuartzError(f"--until: there is no stage '{last}'. {suggestion(last, names)}")
    return names[: [*map(str, names)].index(last) + 1] if last else names


def _check_redo(redo: Collection[str], wanted: Collection[str]) -> None:
    for name in redo:
        if name not in STAGES:
            raise QuartzError(f"--redo: there is no stage '{name}'. {suggestion(name, STAGES)}")
        if name == "train":
            raise QuartzError(
                "--redo train would replace the models under their own keys. To train again, "
                "build into another --out, or change the seed and add --retrain."
            )
        if name not in wanted:
            raise QuartzError(f"--redo {name}: this build stops before that stage.")


def _check_unredacted(cleaned: CleanArtifact) -> None:
    """Refuse to hash blanked records again, which would make them duplicates of each other."""
    if any(shard.facts.get("erased") or shard.facts.get("redacted") for shard in cleaned.parts):
        raise QuartzError(
            "--redo dedup needs the cleaned text, part of which `quartz copy` or `quartz erase` "
            "has left out of this run. Use --redo clean, with the raw files."
        )


def rebuild_reason(run: Run, cache_key: CacheKey) -> str:
    """Explain why a stage's output is not in the store."""
    earlier = run.last_cache_key(cache_key.name)
    if earlier is None:
        return "not built yet"
    return cache_key.changes_since(earlier) or "a stored file is missing or damaged"


def run_stages(
    recipe: Recipe,
    run: Run,
    until: str | None,
    retrain: bool,
    worker_count: int | None,
    cluster: str | None,
    dims: ParallelDims | None = None,
    upgrade: bool = False,
    redo: Collection[str] = (),
) -> dict[str, StageReport]:
    """Run the stages that are not finished, and bring the run's public folders up to date."""
    wanted = stages_until(until)
    _check_redo(redo, wanted)
    reports: dict[str, StageReport] = {}
    nodes = dims.nodes if dims else 1
    if "evaluate" in wanted:
        check_evaluate_settings(recipe, run.digest_cache)
    with Executor(worker_count, run.store.scratch, cluster) as executor, run.locked():
        closed_text = repair_modes(run.folder)
        restore_models(run)
        current, planner = run.record["current"], StagePlanner(recipe, run, dims, upgrade, redo)
        artifacts = by_stage_name(planner.artifacts)
        for name in STAGES:
            # Beyond `until` nothing runs, but what the run has stays for as long as it is valid.
            if name not in wanted and name not in current:
                break
            started, reason = time.monotonic(), None
            # One core hashes a large raw file, so the workers can start on the others.
            warm_up = partial(executor.warm_up, load_kernels)
            with run.digest_cache.on_long_read(warm_up) if name == "clean" else nullcontext():
                stage, store = planner.prepare(name), planner.store_for(name)
            run.digest_cache.save()
            if not (artifact := store.find(stage.cache_key)):
                # Only training is work for several nodes. What follows it is for a later build.
                if name not in wanted or (nodes > 1 and "train" in artifacts):
                    break
                reason = "--redo" if name in redo else rebuild_reason(run, stage.cache_key)
                planner.announce_reuse()
                if "encode" in artifacts:  # a model must not wait on a later stage
                    _publish(planner, retrain, will_train=True)
                elif nodes > 1:
                    raise QuartzError(
                        f"The stage '{name}' is not finished ({reason}), and {nodes} nodes "
                        "would wait for it. First run `quartz build RECIPE --out "
                        f"{run.folder} --until encode`, without torchrun."
                    )
                elif "train" in wanted and not any(report.reason for report in reports.values()):
                    _check_training(recipe, run, dims)
                if name != "evaluate" or recipe.evaluate.tasks:
                    progress.log(
                        f"Running {name}" + f" ({reason})" * bool(run.last_cache_key(name))
                    )
                try:
                    artifact = stage.find_or_make(store, executor)
                except DivergedError:
                    publish_report(run, planner.outputs)
                    raise
                except Exception as error:
                    if name == "train":
                        # On a full disk this fails too, and must not hide the first error.
                        with suppress(OSError, QuartzError):
                            record_failure(run, error)
                            publish_report(run, planner.outputs)
                    raise
            artifacts[name] = artifact
            if name == "clean" and discard_returned(run, planner.artifacts["clean"], executor):
                artifact = artifacts[name] = stage.find_or_make(store, executor)
            if name == "clean" and (reason or closed_text):
                shards = (part.folder for part in artifact.parts)
                share_cleaned_text(run.folder, shards, raw_file_paths(run, artifact.cache_key))
            reports[name] = StageReport(reason, time.monotonic() - started, artifact.facts)
        planner.announce_reuse()
        _publish(planner, retrain, will_train="train" in artifacts)
    return {name: report for name, report in reports.items() if name in wanted}


def _check_training(recipe: Recipe, run: Run, dims: ParallelDims | None) -> None:
    """Check the devices and the memory before the data stages, unless the run is trained."""
    if not run.last_cache_key("train"):
        from smokyquartz.training.preflight import check_before_data_stages  # imports torch

        check_before_data_stages(recipe, dims)


def _publish(planner: StagePlanner, retrain: bool, will_train: bool) -> None:
    """Record the finished stages in `run.json`, and update the public folders.

    The check for abandoned steps comes first, so that a refusal leaves the run as it was.
    """
    recipe, run, artifacts = planner.recipe, planner.run, planner.artifacts
    has_plan = "encode" in artifacts and (will_train or run.record["trainings"])
    plan = planner.train_plan if has_plan else None
    protect_trained_steps(run, plan, artifacts, retrain)
    if plan and will_train:
        record_training(run, plan, artifacts)
    outputs = planner.outputs
    fields: RunRecord = {"recipe": outputs.recipe, "locations": location_digests(recipe)}
    if "encode" in artifacts:  # from here on, the run's batches can be made without the recipe
        fields["training"] = recipe.model_dump(
            include=set(TrainingConfig.model_fields), exclude_unset=True
        )
        fields["groups"] = recipe.groups
        if any(planner.exclusions) or "exclusions" in run.record:
            fields["exclusions"] = planner.exclusions
    if "tokenizer" in artifacts and (start := planner.starting_model):
        earlier = run.record.get("starting_models", {})
        fields["starting_models"] = earlier | {
            artifacts["tokenizer"].cache_key.key: start.to_json()
        }
    by_name = by_stage_name(artifacts)
    record_replaced_corpus(run, artifacts["clean"].cache_key)
    run.record_stages(by_name.values(), **fields)
    for folder, stages in PUBLIC_FOLDERS.items():
        if "train" not in stages:  # the models are published below, with their cards
            finished = artifacts.keys() >= set(stages)
            run.publish(folder, *(by_name[name] for name in stages if finished))
    write_dataset_config(run.folder / "corpus")
    publish_report(run, outputs)
