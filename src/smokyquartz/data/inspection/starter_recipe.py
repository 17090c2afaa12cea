"""Write the recipe of `quartz init`, for a new or a published model, sized to data and machine.

Sizes follow the compute-optimal rule of thumb: 6 FLOPs per parameter and token, and a fixed number
of tokens per parameter. The recipe's comments say what was found and why each value was chosen.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal

from smokyquartz.core.amounts import format_count, format_percent
from smokyquartz.core.recipe.data import TokenizerConfig
from smokyquartz.core.recipe.training import (
    BYTES_PER_TOKEN,
    MAX_EPOCHS,
    TOKENS_PER_PARAMETER,
    ModelSettings,
)
from smokyquartz.core.store.facts import Json
from smokyquartz.core.workers.executor import core_count
from smokyquartz.data.inspection.profile import SourceProfile
from smokyquartz.data.readers.accounting import HIDDEN
from smokyquartz.data.readers.kinds import describe_inferred_kinds

# (layers, hidden size)
_MODEL_SHAPES = [
    (2, 128),
    (4, 192),
    (4, 256),
    (6, 384),
    (8, 512),
    (12, 768),
    (16, 1024),
    (24, 2048),
]
_MIN_BYTES_PER_VOCAB_TOKEN = 500  # less text than this is too little to train a token
_PAPER_VOCABULARY = TokenizerConfig().model_dump(include={"english", "chinese", "code"})
_MIN_STEPS = 20
_ADDED_CHINESE_TOKENS = 8000  # enough for the common characters and words
_MAX_TOKENS_PER_HAN = 1.0  # above this, a tokenizer spells many common characters as bytes
_MAX_START_CONTEXT = 4096

_TOKENIZER_PARTS = {"zh": "chinese", "code": "code"}  # other languages count as English
_MIN_SHARE_SHOWN = 0.05
_MIN_GROUP_SHARE = 0.85  # a source joins a language's group if this much of its text is in it
_LINE_WIDTH = 100
_CHAT, _CHAT_CONTEXT = "chat", 2048  # nearly all usual conversations fit in this context


class ComputeBudget(NamedTuple):
    """The compute that the recipe may spend on training."""

    description: str
    flops: float  # in total, not per second


class PublishedModel(NamedTuple):
    """What a recipe needs to know of the model that it starts from."""

    name: str  # as `model.start` gives it
    parameters: int
    hidden: int
    context: int
    tokens_per_han: float | None  # that its tokenizer takes on the data; None if that has no Han
    is_extensible: bool  # whether tokens can be added to its tokenizer


class TrainingSizes(NamedTuple):
    """The chosen vocabulary, model shape, context length, batch size and number of steps."""

    vocabulary: dict[str, int]
    model: ModelSettings
    context: int
    batch_tokens: int
    steps: int
    data_tokens: int


def draft_recipe(
    sources: Mapping[str, Json],
    profiles: Mapping[str, SourceProfile],
    budget: ComputeBudget,
    start: PublishedModel | None = None,
) -> str:
    """Return the TOML text of a recipe for these sources, given their settings and profiles."""
    text_bytes: dict[str, float] = defaultdict(float)
    for profile in profiles.values():
        for language, share in profile.kept_text_by_language.items():
            part = _TOKENIZER_PARTS.get(language, "english")
            given = profile.text_bytes + profile.unread_bytes
            text_bytes[part] += given * profile.kept_text * share
    lines = [
        "# Written by `quartz init`. Paths are relative to this file.",
        "# `quartz plan` shows what would run, and `quartz build` runs it.",
        "",
        "seed = 1",
        '# decontaminate = ["mmlu", "cmmlu"]  # remove documents that contain their test items',
    ]
    for name, settings in sources.items():
        lines += ["", *_source_lines(name, settings, profiles[name])]
    groups = dict.fromkeys(_mix_group(profile) or name for name, profile in profiles.items())
    mix = {group: 1 for group in groups if group != _CHAT} or {_CHAT: 1}
    if start:
        context = min(_context(start.hidden), start.context, _MAX_START_CONTEXT)
        lines += _continued_training_lines(start, text_bytes, context, budget)
    else:
        sizes = choose_sizes(text_bytes, budget)
        context = sizes.context
        lines += _training_lines(sizes, budget)
    lines += [f"# mix = {_toml_value(mix)}  # if unset, sources are weighted by their size"]
    lines += [] if start else _long_phase_lines(sizes)
    if _CHAT in groups and _CHAT not in mix:
        lines += _chat_phase_lines(context)
    lines += ["", "# [evaluate]", '# tasks = ["mmlu:cloze", "cmmlu:cloze"]']
    return "\n".join(lines) + "\n"


def local_compute_budget() -> ComputeBudget:
    """Estimate this machine's budget. A GPU is found by its device file, as torch loads slowly."""
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return ComputeBudget("8 hours on one GPU", 1e14 * 8 * 3600)  # training uses one device
    cores = core_count()
    return ComputeBudget(
        f"half an hour on {cores} CPU core{'s' * (cores > 1)}", cores * 6e10 * 1800
    )


def choose_sizes(text_bytes: Mapping[str, float], budget: ComputeBudget) -> TrainingSizes:
    """Choose the model, the vocabulary and the length of training for some data and a budget.

    `text_bytes` has the size of the text that cleaning would keep, under the keys `english`,
    `chinese` and `code`.
    """
    data_tokens = sum(text_bytes.values()) / BYTES_PER_TOKEN
    optimal_tokens = math.sqrt(budget.flops / 6 * TOKENS_PER_PARAMETER)
    target_parameters = min(optimal_tokens, MAX_EPOCHS * data_tokens) / TOKENS_PER_PARAMETER
    models = [ModelSettings(layers=layers, hidden=hidden) for layers, hidden in _MODEL_SHAPES]
    model = min(models, key=lambda m: abs(math.log(m.parameters(0) / max(target_parameters, 1))))
    # The paper's vocabulary at a width of 2,048 and above, and less for narrower models.
    scale = min(model.hidden / 2048, 1)
    vocabulary = {
        part: int(min(size * scale, text_bytes.get(part, 0) / _MIN_BYTES_PER_VOCAB_TOKEN))
        for part, size in _PAPER_VOCABULARY.items()
    }
    affordable_tokens = budget.flops / (6 * model.parameters(sum(vocabulary.values())))
    tokens = min(affordable_tokens, MAX_EPOCHS * data_tokens)
    context = _context(model.hidden)
    return TrainingSizes(vocabulary, model, context, *_batches(tokens, context), int(data_tokens))


def _context(hidden: int) -> int:
    return int(2 ** round(math.log2(2 * hidden)))


def _batches(tokens: float, context: int) -> tuple[int, int]:
    """Divide the tokens to train on into a batch size, in tokens, and a number of steps."""
    # Aim at 100 times as many steps as sequences per batch: few enough to be fast, enough to learn.
    batch_tokens = context * 2 ** round(math.log2(max(math.sqrt(tokens / context / 100), 1)))
    return batch_tokens, max(int(tokens / batch_tokens), _MIN_STEPS)


def _mix_group(profile: SourceProfile) -> str | None:
    """Return `chat` or the source's dominant language, or None if it is mixed."""
    if next(iter(profile.kinds), None) == _CHAT:
        return _CHAT
    language, share = next(iter(profile.kept_text_by_language.items()), ("", 0))
    return language if share >= _MIN_GROUP_SHARE else None


def _source_lines(name: str, settings: Json, profile: SourceProfile) -> Iterator[str]:
    def format_shares(shares: Mapping[str, float]) -> str:
        return ", ".join(
            f"{n} {share:.0%}" for n, share in shares.items() if share >= _MIN_SHARE_SHOWN
        )

    yield f"[sources.{_toml_key(name)}]"
    about = "" if profile.exact else "About "
    layouts = ", ".join(list(profile.reading["layouts"])[:3])
    yield _toml_comment(f"{about}{decimal(profile.text_bytes)} of text, read as {layouts}.")
    for sentence in describe_inferred_kinds(profile.reading):
        yield _toml_comment(sentence[0].upper() + sentence[1:])
    if profile.unread_bytes:
        yield _toml_comment(f"{about}{decimal(profile.unread_bytes)} more is not read.")
    for reason, (count, first, *_) in profile.reading["skipped"].items():
        if reason != HIDDEN:
            more = f" and {count - 1:,} more" if count > 1 else ""
            yield _toml_comment(f"Skipped as {reason}: {first}{more}.")
    yield _toml_comment(f"Languages: {format_shares(profile.languages) or 'many'}.")
    rules = format_shares({rule: impact.text for rule, impact in profile.rules.items()})
    yield _toml_comment(
        f"Cleaning keeps about {format_percent(profile.kept_text)} of the whole."
        + (rules and f" The rules that remove the most: {rules}.")
    )
    if profile.files > 1 and (len(profile.kinds) > 1 or not _mix_group(profile)):
        yield "# If its files are different corpora, make each a source of its own, to mix them."
    yield from (_toml_setting(key, value) for key, value in settings.items())
    if "kind" not in settings:
        yield f'# kind = "{next(iter(profile.kinds))}"  # if unset, the layout or the text decides'
    if "group" not in settings and (group := _mix_group(profile)):
        yield f"group = {_toml_value(group)}  # a name to use in a phase's mix"
    if "license" not in settings:
        yield '# license = "CC-BY-4.0"  # for the data card'


def _training_lines(sizes: TrainingSizes, budget: ComputeBudget) -> Iterator[str]:
    parameters = sizes.model.parameters(sum(sizes.vocabulary.values()))
    yield ""
    yield "[tokenizer]  # the vocabulary size for each kind of text"
    yield from (f"{part} = {size}" for part, size in sizes.vocabulary.items())
    yield ""
    yield f"[model]  # about {format_count(parameters)} parameters"
    yield f"# Sized to about {format_count(sizes.data_tokens)} tokens of data, and to at most"
    yield f"# roughly {budget.description}."
    yield f"layers = {sizes.model.layers}"
    yield f"hidden = {sizes.model.hidden}"
    yield f"heads = {sizes.model.head_count}"
    yield "# To continue training a published model instead, run `quartz init --start MODEL`."
    yield ""
    yield "[[phases]]  # each further phase continues from the one before"
    yield 'name = "base"'
    yield f"context = {sizes.context}"
    yield f"batch_tokens = {sizes.batch_tokens}"
    yield _steps_line(sizes.steps, sizes.batch_tokens, sizes.data_tokens)


def _continued_training_lines(
    start: PublishedModel, text_bytes: Mapping[str, float], context: int, budget: ComputeBudget
) -> Iterator[str]:
    """Train for one epoch, or as long as the budget allows, with Chinese tokens added if needed."""
    chinese, total = text_bytes.get("chinese", 0), sum(text_bytes.values())
    rate = start.tokens_per_han if chinese >= _MIN_SHARE_SHOWN * total else None
    added = 0
    if rate and rate > _MAX_TOKENS_PER_HAN and start.is_extensible:
        added = int(min(_ADDED_CHINESE_TOKENS, chinese / _MIN_BYTES_PER_VOCAB_TOKEN))
    chinese_tokens = chinese / 3 * rate if rate and not added else chinese / BYTES_PER_TOKEN
    data_tokens = (total - chinese) / BYTES_PER_TOKEN + chinese_tokens
    tokens = min(budget.flops / (6 * start.parameters), data_tokens)
    batch_tokens, steps = _batches(tokens, context)
    batch = [f"context = {context}", f"batch_tokens = {batch_tokens}"]

    yield ""
    yield f"[model]  # {format_count(start.parameters)} parameters"
    yield f"start = {_toml_value(start.name)}"
    if rate:
        verdict = "so tokens are added" if added else "and no token is added"
        yield f"# Its tokenizer takes {rate:.2f} tokens for a Han character here, {verdict}."
    if added:
        yield ""
        yield "[tokenizer]  # tokens to add"
        yield "# They shorten Chinese text, but must be learnt: a short training is better without."
        yield f"chinese = {added}"
        yield ""
        yield "[[phases]]  # the new tokens' embeddings settle before the layers change"
        yield from ('name = "embeddings"', 'trainable = "embeddings"', *batch)
        yield f"steps = {steps // 10}"
    yield ""
    yield f"[[phases]]  # at most one epoch, and roughly {budget.description}"
    yield from ('name = "base"', *batch, _steps_line(steps, batch_tokens, data_tokens))
    lora = "lora+embeddings" if added else "lora"
    yield f'# trainable = "{lora}"  # if `quartz plan` shows that the model does not fit'


def _steps_line(steps: int, batch_tokens: int, data_tokens: float) -> str:
    tokens = steps * batch_tokens
    epochs = tokens / max(data_tokens, 1)
    return f"steps = {steps}  # {format_count(tokens)} tokens, about {epochs:.1f} epochs"


def _chat_phase_lines(context: int) -> Iterator[str]:
    yield ""
    yield "[[phases]]  # one pass over the conversations, which the phases before leave out"
    yield 'name = "chat"'
    yield f"context = {max(context, _CHAT_CONTEXT)}  # longer conversations are left out"
    yield f"mix = {_toml_value({_CHAT: 1})}"


def _long_phase_lines(sizes: TrainingSizes) -> Iterator[str]:
    yield ""
    yield "# [[phases]]  # a longer context"
    yield '# name = "long"'
    yield f"# context = {4 * sizes.context}"
    yield f"# batch_tokens = {max(sizes.batch_tokens, 4 * sizes.context)}"
    yield "# rope_base = 500_000"
    yield f"# steps = {sizes.steps // 10}"


def _toml_value(value: object) -> str:
    """Format a value as TOML, in which JSON's strings, numbers and lists are valid too."""
    if isinstance(value, dict):
        return (
            "{ " + ", ".join(f"{_toml_key(k)} = {_toml_value(v)}" for k, v in value.items()) + " }"
        )
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _toml_setting(key: str, value: object) -> str:
    line = f"{key} = {_toml_value(value)}"
    if len(line) > _LINE_WIDTH and isinstance(value, list):
        return "\n".join([f"{key} = [", *(f"    {_toml_value(item)}," for item in value), "]"])
    return line


def _toml_key(name: str) -> str:
    return name if name.isascii() and name.replace("-", "_").isidentifier() else _toml_value(name)


def _toml_comment(text: str) -> str:
    return "# " + "".join(character if character.isprintable() else " " for character in text)
