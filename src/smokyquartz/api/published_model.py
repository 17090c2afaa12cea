"""Measure the model that `quartz init --start` names, without downloading its weights."""

import os
import re
from pathlib import Path

from smokyquartz.core.locate import (
    MODEL_CONFIG_FILE,
    find_model,
    parse_run_phase,
    read_model_config,
    resolve_path_or_hub,
    user_path,
)
from smokyquartz.core.recipe import Recipe
from smokyquartz.core.recipe.training import ModelSettings, TrainingConfig
from smokyquartz.data.inspection.starter_recipe import PublishedModel
from smokyquartz.data.readers.sample import sample_source
from smokyquartz.model.config import initial_config
from smokyquartz.tokens.tokenizer.engine import TOKENIZER_FILES, Tokenizer, find_tokenizer
from smokyquartz.tokens.tokenizer.extension import is_extensible

_SAMPLE_RECORDS, _SAMPLE_BYTES = 200, 2**19  # of each source
_HAN_RUN = re.compile("[\u4e00-\u9fff]+")


def describe_published_model(name: str, recipe: Recipe, recipe_folder: Path) -> PublishedModel:
    """Read a model's size, and try its tokenizer on the recipe's Chinese text.

    `name` is relative to the working folder, and the result names it from `recipe_folder`.
    """
    path = user_path(name)
    if path.exists() or parse_run_phase(name):
        folder = find_model(name)
        name = name if path.is_absolute() else os.path.relpath(name, recipe_folder)
    else:
        files = [MODEL_CONFIG_FILE, *TOKENIZER_FILES]
        folder = resolve_path_or_hub(
            name, Path.cwd(), files, lambda cached: all((cached / f).exists() for f in files[:3])
        )
    hf_config = read_model_config(folder)
    tokenizer = Tokenizer(find_tokenizer(str(folder), Path.cwd()))
    training = TrainingConfig(model=ModelSettings(start=name))
    config = initial_config(training, tokenizer.vocab_size, hf_config)
    return PublishedModel(
        name,
        config.parameters,
        config.hidden,
        config.context,
        _tokens_per_han(tokenizer, recipe),
        is_extensible(tokenizer),
    )


def _tokens_per_han(tokenizer: Tokenizer, recipe: Recipe) -> float | None:
    runs: list[str] = []
    for name, source in recipe.sources.items():
        sample = sample_source(name, source, recipe.folder, _SAMPLE_RECORDS, _SAMPLE_BYTES)
        runs += _HAN_RUN.findall("\n".join(sample.records["text"].to_pylist()))
    # SentencePiece adds a space before each text, so the runs are encoded as one.
    return len(tokenizer.encode("".join(runs))) / sum(map(len, runs)) if runs else None
