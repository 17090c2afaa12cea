"""Build a recipe, or plan its build without running anything."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Unpack

import numpy as np

from smokyquartz.api.reuse import StoredStages
from smokyquartz.api.runner import (
    StagePlanner,
    StageReport,
    rebuild_reason,
    run_stages,
)
from smokyquartz.core.errors import MissingInputError, QuartzError
from smokyquartz.core.locate import user_path
from smokyquartz.core.progress import show_progress
from smokyquartz.core.recipe import Recipe, load_recipe
from smokyquartz.core.recipe.training import BYTES_PER_TOKEN, MAX_EPOCHS, TOKENS_PER_PARAMETER
from smokyquartz.core.store.artifacts import StageArtifacts, by_stage_name
from smokyquartz.core.store.record import is_run
from smokyquartz.core.store.run import Run
from smokyquartz.model.config import initial_config
from smokyquartz.pipeline import STAGES
from smokyquartz.tokens.estimate import estimate_tokens_from_sample, estimate_tokens_from_size
from smokyquartz.tokens.mixing import SourceTokens
from smokyquartz.tokens.phases import PhasePlan
from smokyquartz.tokens.planning import plan_phases
from smokyquartz.tokens.shards import token_dtype
from smokyquartz.tokens.tokenizer.engine import Tokenizer, tokenizer_file
from smokyquartz.tokens.tokenizer.stage import (
    expected_tokenizer_facts,
    load_pretrained_tokenizer,
    starting_config,
)
from smokyquartz.training.estimate import (
    DeviceSpec,
    PhaseCost,
    choose_device_spec,
    estimate_disk_bytes,
    estimate_phase_cost,
)
from smokyquartz.training.parallel.dims import ParallelDims, ParallelOptions
from smokyquartz.training.parallel.launcher import coordinate_ranks, follow_rank_zero, torchrun_env
from smokyquartz.training.plan import phase_model_config, unused_data_warnings
from smokyquartz.training.stage import count_abandoned_steps


@dataclass(frozen=True)
class Build:
    """The run folder of a build, and a report on each of its stages."""

    run: Path
    stages: dict[str, StageReport]


def build(
    recipe: str | PathLike[str] | Recipe,
    out: str | PathLike[str],
    *,
    until: str | None = None,
    retrain: bool = False,
    upgrade: bool = False,
    redo: str | Sequence[str] = (),
    workers: int | None = None,
    cluster: str | None = None,
    progress: bool = True,
    **parallel: Unpack[ParallelOptions],
) -> Build:
    """Run the stages of `recipe` that are not finished in the run folder `out`.

    A build that would abandon trained steps raises `QuartzError`, unless `retrain` is set.
    A run with trained steps keeps the corpus and the defaults of the release that it started
    with, unless `upgrade` is set. The stages in `redo` run even if they are finished.

    `devices`, `pipeline`, `sequence`, `replicas`, `micro_batch` and `recompute` set the parallel
    layout of training. Under torchrun every process must call this: rank 0 builds, and the other
    ranks only train and report no stages. SIGTERM during training saves a checkpoint and raises
    `SystemExit`.
    """
    torchrun = torchrun_env()
    if torchrun and torchrun.rank:
        follow_rank_zero(torchrun, user_path(out))
        return Build(user_path(out), {})
    with show_progress(progress), coordinate_ranks() if torchrun else nullcontext():
        nodes, world_size = (torchrun.nodes, torchrun.world_size) if torchrun else (1, None)
        dims = ParallelDims.from_options(parallel, nodes=nodes, world_size=world_size)
        recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
        if dims.pipeline > 1 or dims.sequence > 1:  # now, and not after hours of cleaning
            with suppress(MissingInputError):  # the run may have stored what it needs of them
                dims.check(initial_config(recipe, *expected_tokenizer_facts(recipe)))
        run = Run(user_path(out))
        redo = [redo] if isinstance(redo, str) else redo
        stages = run_stages(recipe, run, until, retrain, workers, cluster, dims, upgrade, redo)
    return Build(user_path(out), stages)


NOT_BUILT = "not built yet"
_PARQUET_SHARE = 0.45  # of the text's size
_NODE_DEVICES = 8


@dataclass(frozen=True)
class SourceUse:
    """How many tokens a source has, and how many of them training takes."""

    group: str
    tokens: int | None  # that it has; None if it cannot be read
    trained_tokens: int  # that all phases take from it
    epochs: float | None
    heavily_repeated: bool
    problem: str | None  # why it cannot be read, which would stop a build


@dataclass(frozen=True)
class Plan:
    """What a build would run, and its estimated size, memory and time."""

    stages: dict[str, str | None]  # why each would run; None if it is finished
    abandoned_steps: dict[str, int]  # by phase, which need `retrain`; at most these, if estimated
    estimated: bool  # token counts are exact only once the corpus is encoded
    vocabulary: int
    parameters: int
    device: DeviceSpec
    memory_bytes: int  # of one device, in the phase that takes most
    days: float
    disk_bytes: int
    phases: list[PhasePlan]
    costs: dict[str, PhaseCost]  # by phase
    sources: dict[str, SourceUse]
    left_out: list[str]  # sources that no phase reads, and conversations that do not fit


def plan(
    recipe: str | PathLike[str] | Recipe,
    out: str | PathLike[str] | None = None,
    *,
    nodes: int | None = None,
    device_gb: float | None = None,
    tflops: float | None = None,
    mfu: float = 0.4,
    **parallel: Unpack[ParallelOptions],
) -> Plan:
    """Estimate what `build(recipe, out)` would run, and why. Without `out`, plan a new run.

    Memory and days are for GPUs of `device_gb` and a peak of `tflops`, by default H100s. With
    neither of those nor `devices`, on a machine that has no GPU, they are for its CPU. The
    parallel layout is given as for `build`.
    """
    devices = parallel.get("devices")
    device = choose_device_spec(devices, device_gb, tflops, mfu)
    count = 1 if devices is None else devices
    nodes = nodes or (1 if count % _NODE_DEVICES else count // _NODE_DEVICES)
    dims = ParallelDims.from_options(parallel, nodes=nodes)
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    run = None if out is None else Run(user_path(out))
    planner = StagePlanner(recipe, run) if run and is_run(run.folder) else None
    stages: dict[str, str | None] = dict.fromkeys(STAGES, NOT_BUILT)
    stages |= _stage_reasons(planner) if planner else {}
    artifacts: StageArtifacts = planner.artifacts if planner else {}
    train_plan = planner.train_plan if planner and "encode" in artifacts else None
    if planner and "tokenizer" in artifacts:
        facts = artifacts["tokenizer"].facts
        vocab_size, start_config = facts["size"], starting_config(planner.starting_model, facts)
    else:
        vocab_size, start_config = expected_tokenizer_facts(recipe)
    config = (
        train_plan.base_config if train_plan else initial_config(recipe, vocab_size, start_config)
    )

    measured, problems = (
        (train_plan.schedule.source_tokens, {})
        if train_plan
        else _estimate_tokens(recipe, artifacts)
    )
    # A source that cannot be read is assumed to be as large as the model can use.
    assumed = estimate_tokens_from_size(BYTES_PER_TOKEN * TOKENS_PER_PARAMETER * config.parameters)
    source_tokens = dict.fromkeys(problems, assumed) | measured
    if planner and not train_plan:
        for name, start in StoredStages(recipe, planner.run, upgrade=False).added_sources.items():
            source_tokens[name] = source_tokens[name]._replace(added_after=start)
    phases = (
        train_plan.schedule.plans
        if train_plan
        else plan_phases(recipe, recipe.groups, source_tokens, config)
    )
    sources = {
        n: _source_use(n, recipe, measured.get(n), problems.get(n), phases) for n in recipe.sources
    }
    costs = {
        p.name: estimate_phase_cost(p, phase_model_config(config, p), dims, device) for p in phases
    }

    tokens = sum(use.tokens or use.trained_tokens for use in sources.values())
    # The text before and after dedup, and its tokens.
    bytes_per_token = (
        2 * _PARQUET_SHARE * BYTES_PER_TOKEN + np.dtype(token_dtype(vocab_size)).itemsize
    )
    return Plan(
        stages=stages,
        abandoned_steps=count_abandoned_steps(run, train_plan) if run else {},
        estimated=train_plan is None,
        vocabulary=config.vocabulary,
        parameters=config.parameters,
        device=device,
        memory_bytes=max(cost.memory_bytes for cost in costs.values()),
        days=sum(cost.days for cost in costs.values()),
        disk_bytes=int(bytes_per_token * tokens)
        + sum(estimate_disk_bytes(p, config, recipe.monitoring) for p in phases),
        phases=phases,
        costs=costs,
        sources=sources,
        left_out=unused_data_warnings(phases, source_tokens),
    )


def _stage_reasons(planner: StagePlanner) -> dict[str, str | None]:
    """Give the reason why each stage would run, or None if it is finished.

    Keys can be computed only up to the first stage that must run.
    """
    stages: dict[str, str | None] = {}
    run, artifacts = planner.run, by_stage_name(planner.artifacts)
    for name in STAGES:
        if len(artifacts) < len(stages):
            unsure = "only if its input or its settings change"
            stages[name] = unsure if run.last_cache_key(name) else NOT_BUILT
        elif artifact := run.store.find(cache_key := planner.prepare(name).cache_key):
            stages[name], artifacts[name] = None, artifact
        else:
            stages[name] = rebuild_reason(run, cache_key)
    return stages


def _estimate_tokens(
    recipe: Recipe, artifacts: StageArtifacts
) -> tuple[dict[str, SourceTokens], dict[str, str]]:
    """Estimate each source's tokens from a sample, or give the error that reading it raised."""
    source_tokens, problems = {}, {}
    cleaned = artifacts["dedup"].facts["sources"] if "dedup" in artifacts else {}
    built = artifacts.get("tokenizer")
    tokenizer = Tokenizer(tokenizer_file(built)) if built else load_pretrained_tokenizer(recipe)
    for name, source in recipe.sources.items():
        try:
            kept = cleaned[name]["bytes"] if cleaned else None
            source_tokens[name] = estimate_tokens_from_sample(
                name, source, recipe.folder, kept, tokenizer
            )
        except QuartzError as error:
            problems[name] = str(error)
    return source_tokens, problems


def _source_use(
    name: str,
    recipe: Recipe,
    available: SourceTokens | None,
    problem: str | None,
    phases: list[PhasePlan],
) -> SourceUse:
    taken = [(p, p.steps * p.batch_tokens * p.source_shares.get(name, 0)) for p in phases]
    group, trained = recipe.groups[name], round(sum(count for _, count in taken))
    if available is None:
        return SourceUse(group, None, trained, None, False, problem)
    epochs = sum(count / sum(available.stream_weights(p.context)) for p, count in taken if count)
    tokens = sum(available.streams) + int(available.conversations.sum())
    return SourceUse(group, tokens, trained, epochs, epochs > MAX_EPOCHS, None)
