"""Resolve a model's name to its config, tokenizer and weights, and digest them. No torch."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.locate import (
    MODEL_CONFIG_FILE,
    RunPhase,
    find_model,
    parse_run_phase,
    read_model_config,
    user_path,
    weight_files,
)
from smokyquartz.core.recipe.training import EvalProtocol
from smokyquartz.core.store.artifacts import ModelArtifact
from smokyquartz.core.store.digest_cache import DigestCache, FileSnapshot
from smokyquartz.core.store.files import digest_file, digest_json, read_json, write_json
from smokyquartz.core.store.record import is_run
from smokyquartz.core.store.run import Run
from smokyquartz.tokens.phases import PhasePlan
from smokyquartz.tokens.tokenizer.engine import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from smokyquartz.training.artifacts import find_saved_weights, model_folder
from smokyquartz.training.base_model import needs_base_model
from smokyquartz.training.plan import TrainPlan, open_train_plan, write_model_configs

_CONFIG_SUFFIXES = (".json", ".jinja")


@dataclass(frozen=True)
class ModelFiles:
    """The folders of a model to evaluate, and the digest that its results are cached under."""

    folder: Path  # with the configuration and the tokenizer
    weights: Path  # the folder of the safetensors files, often the same
    digest: str
    # The state of the weight files when they were digested.
    snapshots: Mapping[Path, FileSnapshot] = field(default_factory=dict, hash=False)


def stored_model_files(model: ModelArtifact) -> ModelFiles:
    """Return the files of a finished phase in the store."""
    return ModelFiles(model_folder(model), model_folder(model), model.digest())


def find_model_files(
    name: str, protocol: EvalProtocol, digest_cache: DigestCache, scratch: Path
) -> ModelFiles:
    """Resolve a model's name as `resolve_model_folders` does, and digest its files."""
    folder, weights = resolve_model_folders(name, protocol, scratch)
    shards = {*weights.glob("model*.safetensors"), *filter(Path.is_file, weight_files(weights))}
    with digest_cache.tracking_reads() as snapshots:
        digests = {str(path.relative_to(weights)): digest_cache.digest(path) for path in shards}
    digests |= {
        path.name: digest_file(path) for path in folder.iterdir() if path.suffix in _CONFIG_SUFFIXES
    }
    # Results of the releases that went by config.json alone are not reused where that mattered.
    if (config := read_model_config(folder)) != read_json(folder / MODEL_CONFIG_FILE):
        digests["the config in effect"] = digest_json(config)
    return ModelFiles(folder.absolute(), weights.absolute(), digest_json(digests), snapshots)


def resolve_model_folders(name: str, protocol: EvalProtocol, scratch: Path) -> tuple[Path, Path]:
    """Return the folder of a model's config and tokenizer, and the folder of its weights.

    `name` is a run, a model's folder, a Hub name, `RUN@PHASE` or the checkpoint `RUN@PHASE:STEP`.
    """
    if run_phase := find_run_model(name):
        return _run_model_folders(run_phase, scratch)
    read_model_config(folder := find_model(name))
    if _needs_transformers_tokenizer(folder, protocol) and find_spec("transformers"):
        return _resave_tokenizer(folder, Path(tempfile.mkdtemp(dir=scratch))), folder
    return folder, folder


def expand_checkpoints(name: str) -> list[str]:
    """Turn `RUN@PHASE:*` into the name of each kept checkpoint. Any other name stays as it is."""
    phase = name.removesuffix(":*")
    if phase == name or user_path(name).exists():
        return [name]
    if not (run_phase := parse_run_phase(phase)) or run_phase.step is not None:
        raise QuartzError(f"{name} is not a phase of a run. Write RUN@PHASE:* for its checkpoints.")
    run = run_phase.run
    saved = find_saved_weights(run.store, open_train_plan(run, -1).keys[run_phase.phase])
    if not saved:
        raise QuartzError(f"The phase '{run_phase.phase}' of {run.folder} has no checkpoint yet.")
    return [f"{phase}:{step}" for step in dict.fromkeys(weights.step for weights in saved)]


def find_run_model(name: str) -> RunPhase | None:
    """Return the run and phase that `name` refers to, or None for a model folder or a Hub name."""
    if is_run(folder := user_path(name)):
        return RunPhase(Run(folder), find_model(name).name, None)
    return parse_run_phase(name)


def _needs_transformers_tokenizer(folder: Path, protocol: EvalProtocol) -> bool:
    """Whether the tokenizer must be loaded through transformers.

    lm_eval uses the tokenizer's class in transformers, which may drop steps of `tokenizer.json`.
    """
    if not (folder / TOKENIZER_FILE).exists():
        return True
    config_file = folder / TOKENIZER_CONFIG_FILE
    config = read_json(config_file) if config_file.exists() else {}
    return protocol == "lm-eval" and config.get("tokenizer_class") != "PreTrainedTokenizerFast"


def _resave_tokenizer(folder: Path, copy: Path) -> Path:
    """Save the tokenizer to `copy` as transformers loads it, with the model's config."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer.save_pretrained(copy)
        # With no file to read, it makes up a tokenizer that has only special tokens.
        if not (copy / TOKENIZER_FILE).exists() or len(tokenizer) < 256:
            raise ValueError("it finds no vocabulary")
    except Exception as error:  # each kind of tokenizer fails in its own way
        raise QuartzError(
            f"transformers cannot read the tokenizer of {folder}: {str(error)[:200]}. "
            f"Give a model that has a whole {TOKENIZER_FILE}."
        ) from error
    write_json(copy / MODEL_CONFIG_FILE, read_model_config(folder))
    return copy


def _run_model_folders(run_phase: RunPhase, scratch: Path) -> tuple[Path, Path]:
    """Return the folders of a finished phase, or of a checkpoint, whose config is written here."""
    run, phase, step = run_phase
    finished = run.folder / "models" / phase
    if step is None and any(finished.glob("*.safetensors")):
        return finished, finished
    plan = open_train_plan(run, -1)
    saved = find_saved_weights(run.store, plan.keys[phase])
    checkpoints = {weights.step: weights.folder for weights in saved}
    if step not in checkpoints:
        state = "is not finished" if step is None else f"kept no checkpoint of step {step}"
        steps = ", ".join(map(str, checkpoints)) or "none yet"
        raise QuartzError(
            f"The phase '{phase}' of {run.folder} {state}. "
            f"Write @{phase}:STEP with one of these steps: {steps}."
        )
    return saved_model_folders(run, plan, plan.schedule.plan(phase), checkpoints[step], scratch)


def saved_model_folders(
    run: Run, plan: TrainPlan, phase: PhasePlan, weights: Path, scratch: Path
) -> tuple[Path, Path]:
    """Return the folders of a phase's saved weights. What they lack is written to `scratch`."""
    folder = scratch / digest_json(str(weights))
    if needs_base_model(phase, weights):
        from smokyquartz.training.phase import write_llama_folder  # which imports torch

        write_llama_folder(plan, phase, weights, folder, run)
        return folder, folder
    write_model_configs(plan, phase, folder)
    return folder, weights
