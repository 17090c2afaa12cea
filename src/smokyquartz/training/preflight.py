"""Check before training that each phase can work here, and choose its parallel layout."""

from functools import partial
from pathlib import Path

import torch

from smokyquartz.core import progress
from smokyquartz.core.amounts import pluralize
from smokyquartz.core.errors import MissingInputError, QuartzError
from smokyquartz.core.locate import EMBEDDING_WEIGHT, HEAD_WEIGHT, find_model
from smokyquartz.core.recipe import Recipe
from smokyquartz.core.recipe.training import PhaseConfig
from smokyquartz.model.config import ModelConfig, initial_config
from smokyquartz.model.device import best_device
from smokyquartz.model.weights import load_config, open_weights
from smokyquartz.tokens.phases import PhasePlan
from smokyquartz.tokens.tokenizer.chat_template import ChatTemplate
from smokyquartz.tokens.tokenizer.engine import Tokenizer, tokenizer_file
from smokyquartz.tokens.tokenizer.stage import expected_tokenizer_facts, load_pretrained_tokenizer
from smokyquartz.training.estimate import (
    fit_to_memory,
    host_memory,
    memory_per_device,
    min_host_memory,
)
from smokyquartz.training.parallel.context import ParallelContext
from smokyquartz.training.parallel.dims import ParallelDims
from smokyquartz.training.plan import TrainPlan
from smokyquartz.training.speed import check_float8, warn_if_emulated, warn_if_uncompiled
from smokyquartz.training.trainable import Trainable

_MAX_MEMORY_RATIO = 1.2  # An estimate over this multiple of a device's memory is refused.
# Between rows of the LM head, as a share of one's norm. For <|im_end|> and its nearest row, it is
# 0.014 in SmolLM2-135M and 0.14 in its chat model.
_UNTRAINED_DISTANCE = 0.05
_CHUNK_ROWS = 4096


def check_before_data_stages(recipe: Recipe, dims: ParallelDims | None) -> None:
    """Raise now for anything that training would refuse after hours of cleaning.

    A tokenizer that is not trained yet is assumed to fill its budgets. The data workers are new
    interpreters, so they do not inherit the torch that this module imports.
    """
    dims = dims or ParallelDims()
    try:
        configs = _phase_configs(recipe)
    except MissingInputError:  # The tokenizer stage reports this, if it needs those files.
        configs = []
    try:
        device = best_device()
        _device_memory(device, dims)
        for number, config in enumerate(configs):
            phase, (context, batch_tokens) = recipe.phases[number], recipe.context_and_batch(number)
            if recipe.inherited("precision", number) == "fp8":
                check_float8(config, device)
            _fit_or_raise(dims, config, batch_tokens // context, phase, device)
    except QuartzError as error:
        raise QuartzError(
            f"{error} To prepare the data here and train elsewhere, add --until encode."
        ) from error


def resolve_parallel_dims(
    dims: ParallelDims, train_plan: TrainPlan, phase: PhasePlan
) -> ParallelDims:
    """Choose the fields that `dims` leaves None for this phase, and log the resulting layout."""
    config, device, local_devices = (
        train_plan.model_config(phase),
        best_device(),
        dims.devices // dims.nodes,
    )
    fitted = _fit_or_raise(dims, config, phase.rows_per_step, phase, device)
    if device.type == "cuda" and local_devices < (present := torch.cuda.device_count()):
        progress.log(
            f"This machine has {present} GPUs, and {local_devices} will train: see --devices."
        )
    progress.log(f"train {phase.name}: on {device.type.upper()} with {fitted}")
    # These warnings are given here, since the ranks' own processes have no console.
    if phase.precision == "fp8":
        warn_if_emulated(device)
    warn_if_uncompiled(config.parameters, phase.steps * phase.batch_tokens // dims.devices, device)
    return fitted


def warn_if_replies_cannot_end(train_plan: TrainPlan, phase: PhasePlan, base: Path) -> None:
    """Warn if a chat phase freezes an LM head whose row for the end-of-turn token is untrained.

    Pre-training moves the rows of all the tokens that it never sees alike. LoRA then cannot raise
    the logit of one of them above the others, so the model writes those and does not stop.
    """
    if not phase.chat or Trainable.of(phase).embeddings:
        return
    tokenizer = Tokenizer(tokenizer_file(train_plan.tokenizer))
    end, config = ChatTemplate(tokenizer).end_of_turn_id, load_config(base)
    name = EMBEDDING_WEIGHT if config.tie_embeddings else HEAD_WEIGHT
    read = partial(open_weights(base, config).read, name)
    row, size = read(slice(end, end + 1)), tokenizer.vocab_size
    chunks = (read(slice(at, min(at + _CHUNK_ROWS, size))) for at in range(0, size, _CHUNK_ROWS))
    near = sum(
        int(((c - row).norm(dim=1) <= _UNTRAINED_DISTANCE * row.norm()).sum()) for c in chunks
    )
    if near > 1:
        progress.log(
            f"train {phase.name}: this model will probably never end a reply. Its frozen embedding "
            f"of {tokenizer.id_to_token(end)} is untrained, and nearly equals that of "
            f'{pluralize(near - 1, "other token")}. Set trainable = "lora+embeddings", or start '
            "from a model that is tuned for chat."
        )


def _phase_configs(recipe: Recipe) -> list[ModelConfig]:
    """Check the model's architecture, weights and tokenizer, and return each phase's config."""
    if recipe.model.start:
        folder = find_model(recipe.model.start, recipe.folder)
        open_weights(folder, load_config(folder))
    elif recipe.model.family == "qwen2":
        tokenizer = load_pretrained_tokenizer(recipe)
        if not (tokenizer and tokenizer.is_like_qwen):
            raise QuartzError(
                'model.family = "qwen2" needs a Qwen tokenizer as tokenizer.path, since '
                "transformers normalises and splits every Qwen2's text as Qwen does, and would "
                'give other ids than the trained ones. "qwen3" takes any tokenizer.'
            )
    config = initial_config(recipe, *expected_tokenizer_facts(recipe))
    return [config.with_context(recipe.context_and_batch(n)[0]) for n in range(len(recipe.phases))]


def _fit_or_raise(
    dims: ParallelDims,
    config: ModelConfig,
    rows: int,
    phase: PhasePlan | PhaseConfig,
    device: torch.device,
) -> ParallelDims:
    """Fit the layout to the devices, or raise before the OOM killer ends the process."""
    kind, bf16 = device.type, ParallelContext(device).dtype == torch.bfloat16
    memory, trainable = _device_memory(device, dims), Trainable.of(phase)
    fitted = fit_to_memory(dims, config, rows, memory, kind, bf16, trainable)
    needed = memory_per_device(config, fitted, kind, bf16, trainable)
    if needed > _MAX_MEMORY_RATIO * memory:
        advice = "Use more devices, --pipeline or --sequence"
        if kind == "cpu":  # All processes share the host's memory, so more would not help.
            advice = "Use a GPU, or raise the memory limit of the job or container if it has one"
        raise QuartzError(
            f"Training '{phase.name}' with {fitted} takes about {needed / 1e9:,.1f} GB on each "
            f"device, and there are {memory / 1e9:,.1f} GB. {advice}, or make [model] or the "
            "context smaller."
            + ' A trained model takes far less with trainable = "lora".'
            * trainable.layers
        )
    needed = min_host_memory(config, fitted, trainable)
    if kind == "cuda" and needed > (memory := host_memory()):
        raise QuartzError(
            f"Saving a checkpoint of '{phase.name}' takes at least {needed / 1e9:,.1f} GB of a "
            f"node's own memory, and this job may use {memory / 1e9:,.1f} GB. Give it more "
            "(Slurm's --mem, Docker's --memory), or use more nodes."
        )
    return fitted


def _device_memory(device: torch.device, dims: ParallelDims) -> int:
    """Return the memory in bytes that each rank on this node has. Raises if GPUs are too few."""
    local_devices = dims.devices // dims.nodes
    if device.type != "cuda":
        return host_memory() // local_devices
    if local_devices > (present := torch.cuda.device_count()):
        raise QuartzError(
            f"{local_devices} processes need a GPU each, and this machine shows {present}."
        )
    return int(min(torch.cuda.get_device_properties(n).total_memory for n in range(local_devices)))
