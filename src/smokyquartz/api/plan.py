"""Say what a build would do, and how large it is, without doing any of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from smokyquartz.model.shape import first_shape
from smokyquartz.pipeline import STAGES, course_of, why_run
from smokyquartz.recipe import Recipe, load_recipe
from smokyquartz.recipe.rules_of_thumb import BYTES_PER_TOKEN, MOST_EPOCHS
from smokyquartz.sources.sample import text_size
from smokyquartz.store.entries import Entry
from smokyquartz.store.run import Run, is_run
from smokyquartz.tokenizer.engine import Tokenizer
from smokyquartz.tokenizer.folder import FIRST_MERGED_ID
from smokyquartz.tokenizer.stage import find_tokenizer
from smokyquartz.tokens.mixing import Supply
from smokyquartz.tokens.phases import PhasePlan
from smokyquartz.tokens.planning import plan_phases
from smokyquartz.tokens.shards import STREAM_LENGTHS, token_type
from smokyquartz.training.history import abandoned_steps

_PROGRAM_BYTES = 800 * 10**6  # Python with torch, Arrow and Numba, and a slice of logits
_PARQUET_SHARE = 0.45  # of the text's size


@dataclass(frozen=True)
class SourceUse:
    group: str
    tokens: int  # that it has
    trained_tokens: int  # that all phases take from it
    epochs: float
    heavily_repeated: bool


@dataclass(frozen=True)
class Plan:
    stages: dict[str, str | None]  # why each would run; None if it is finished
    abandoned_steps: dict[str, int]  # by phase, which need `retrain`; at most these, if estimated
    estimated: bool  # token counts are exact only once the corpus is encoded
    vocabulary: int
    parameters: int
    memory_bytes: int  # to train on one device, a row at a time
    disk_bytes: int
    phases: list[PhasePlan]
    sources: dict[str, SourceUse]


def plan(recipe: str | PathLike[str] | Recipe, out: str | PathLike[str] | None = None) -> Plan:
    """What `build(recipe, out)` would run and why. Without `out`, a build from nothing."""
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    run = None if out is None else Run(Path(out))
    stages, done = _survey(recipe, run)
    course = course_of(recipe, done) if "encode" in done else None
    vocabulary = _vocabulary(recipe, done)
    if "encode" in done:
        facts = done["encode"].facts["sources"]
        sizes = {name: source["bytes"] for name, source in facts.items()}
        streams = {name: source["streams"] for name, source in facts.items()}
    else:
        sizes, none_longer = _text_sizes(recipe, done), [0] * (len(STREAM_LENGTHS) - 1)
        streams = {name: [int(n / BYTES_PER_TOKEN), *none_longer] for name, n in sizes.items()}
    phases = plan_phases(
        recipe,
        recipe.groups,
        {n: Supply(s) for n, s in streams.items()},
        first_shape(recipe.model, {"size": vocabulary}),
    )
    sources = {name: _use(name, recipe, sum(streams[name]), phases) for name in recipe.sources}

    model, parameters = recipe.model, recipe.model.parameters(vocabulary)
    longest = max(phase.context for phase in phases)
    activations = longest * model.layers * (28 * model.hidden + 8 * model.intermediate_size)
    token_bytes = np.dtype(token_type(vocabulary)).itemsize * sum(
        s.tokens for s in sources.values()
    )
    return Plan(
        stages=stages,
        abandoned_steps=abandoned_steps(run, course) if run else {},
        estimated="encode" not in done,
        vocabulary=vocabulary,
        parameters=parameters,
        # In fp32: weights, gradients and AdamW's two moments. And a bf16 copy of the weights.
        memory_bytes=_PROGRAM_BYTES + 18 * parameters + activations,
        # The text before and after dedup; and for each phase, two checkpoints and the model.
        disk_bytes=int(2 * _PARQUET_SHARE * sum(sizes.values()) + token_bytes)
        + len(phases) * (2 * 12 + 4) * parameters,
        phases=phases,
        sources=sources,
    )


def _survey(recipe: Recipe, run: Run | None) -> tuple[dict[str, str | None], dict[str, Entry]]:
    """Keys can be worked out only up to the first stage that must run."""
    stages: dict[str, str | None] = {}
    done: dict[str, Entry] = {}
    for name, prepare in STAGES.items():
        if not (run and is_run(run.folder)):
            stages[name] = "not built yet"
        elif len(done) < len(stages):
            unsure = "only if its input or its settings change"
            stages[name] = unsure if run.last_spec(name) else "not built yet"
        elif entry := run.store.find(spec := prepare(recipe, run, done).spec):
            stages[name], done[name] = None, entry
        else:
            stages[name] = why_run(run, spec)
    return stages, done


def _vocabulary(recipe: Recipe, done: Mapping[str, Entry]) -> int:
    if "tokenizer" in done:
        return int(done["tokenizer"].facts["size"])
    settings = recipe.tokenizer
    if settings.path is not None:
        return Tokenizer(find_tokenizer(settings.path, recipe.folder)).size
    return FIRST_MERGED_ID + settings.english + settings.chinese + settings.code


def _text_sizes(recipe: Recipe, done: Mapping[str, Entry]) -> dict[str, int]:
    if "dedup" in done:
        return {name: source["bytes"] for name, source in done["dedup"].facts["sources"].items()}
    return {name: text_size(name, s, recipe.folder) for name, s in recipe.sources.items()}


def _use(name: str, recipe: Recipe, tokens: int, phases: list[PhasePlan]) -> SourceUse:
    trained = round(sum(p.steps * p.batch_tokens * p.source_shares.get(name, 0) for p in phases))
    epochs = trained / max(tokens, 1)
    return SourceUse(recipe.groups[name], tokens, trained, epochs, epochs > MOST_EPOCHS)
