"""Write a first recipe, with comments that say what was seen and why each value was chosen."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping

from rich.filesize import decimal

from smokyquartz.amounts import brief
from smokyquartz.inspection.profile import Profile
from smokyquartz.inspection.sizing import Machine, Sizes, choose_sizes
from smokyquartz.store.files import Json

_PARTS = {"zh": "chinese", "code": "code"}  # of the tokenizer; other languages go with English
_COMMON = 0.05
_OF_ONE_LANGUAGE = 0.85  # the share of its text from which a source joins that language's group
_WIDTH = 100
_CHAT, _CHAT_CONTEXT = "chat", 2048  # which holds nearly all of the usual conversations


def draft_recipe(
    sources: Mapping[str, Json], profiles: Mapping[str, Profile], machine: Machine
) -> str:
    text_bytes: dict[str, float] = defaultdict(float)
    for profile in profiles.values():
        for language, share in profile.kept_text_by_language.items():
            part = _PARTS.get(language, "english")
            text_bytes[part] += profile.text_bytes * profile.kept_text * share
    lines = [
        "# Written by `quartz init`. Paths are relative to this file.",
        "# `quartz plan` on it says what would run, and `quartz build` runs it.",
        "",
        "seed = 1",
        '# decontaminate = ["mmlu", "cmmlu"]  # remove documents that hold their items',
    ]
    for name, keys in sources.items():
        lines += ["", *_source(name, keys, profiles[name])]
    groups = dict.fromkeys(_group(profile) or name for name, profile in profiles.items())
    mix = {group: 1 for group in groups if group != _CHAT} or {_CHAT: 1}
    lines += _training(sizes := choose_sizes(text_bytes, machine), machine, mix)
    lines += _long_phase(sizes)
    if _CHAT in groups and _CHAT not in mix:
        lines += _chat_phase(sizes)
    lines += ["", "# [evaluate]", '# tasks = ["mmlu:cloze", "cmmlu:cloze"]']
    return "\n".join(lines) + "\n"


def _toml(value: object) -> str:
    """JSON's strings, numbers and lists are TOML too."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(k)} = {_toml(v)}" for k, v in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _setting(key: str, value: object) -> str:
    line = f"{key} = {_toml(value)}"
    if len(line) > _WIDTH and isinstance(value, list):
        return "\n".join([f"{key} = [", *(f"    {_toml(item)}," for item in value), "]"])
    return line


def _key(name: str) -> str:
    return name if name.isascii() and name.replace("-", "_").isidentifier() else _toml(name)


def _comment(text: str) -> str:
    return "# " + "".join(character if character.isprintable() else " " for character in text)


def _group(profile: Profile) -> str | None:
    if next(iter(profile.kinds), None) == _CHAT:
        return _CHAT
    language, share = next(iter(profile.kept_text_by_language.items()), ("", 0))
    return language if share >= _OF_ONE_LANGUAGE else None


def _source(name: str, keys: Json, profile: Profile) -> Iterator[str]:
    def common(shares: Mapping[str, float]) -> str:
        return ", ".join(f"{n} {share:.0%}" for n, share in shares.items() if share >= _COMMON)

    yield f"[sources.{_key(name)}]"
    about = "" if profile.exact else "About "
    layouts = ", ".join(list(profile.reading["layouts"])[:3])
    yield _comment(f"{about}{decimal(profile.text_bytes)} of text, read as {layouts}.")
    yield _comment(f"Languages: {common(profile.languages) or 'many'}.")
    rules = common({rule: removal.text for rule, removal in profile.rules.items()})
    yield _comment(
        f"Cleaning keeps about {profile.kept_text:.0%} of it."
        + (rules and f" Rules that remove much: {rules}.")
    )
    if profile.files > 1 and (len(profile.kinds) > 1 or not _group(profile)):
        yield "# If its files are different corpora, make each a source of its own, to mix them."
    yield from (_setting(key, value) for key, value in keys.items())
    if "kind" not in keys:
        yield f'# kind = "{next(iter(profile.kinds))}"  # unset, each record has its layout\'s'
    if "group" not in keys and (group := _group(profile)):
        yield f"group = {_toml(group)}  # a name that mixes can use"
    if "license" not in keys:
        yield '# license = "CC-BY-4.0"  # for the data card'


def _training(sizes: Sizes, machine: Machine, mix: Mapping[str, int]) -> Iterator[str]:
    tokens = sizes.steps * sizes.batch_tokens
    parameters = sizes.model.parameters(sum(sizes.vocabulary.values()))
    yield ""
    yield "[tokenizer]  # tokens to learn from each kind of text"
    yield from (f"{part} = {size}" for part, size in sizes.vocabulary.items())
    yield ""
    yield f"[model]  # about {brief(parameters)} parameters"
    yield f"# Sized to about {brief(sizes.data_tokens)} tokens of data, and to at most"
    yield f"# roughly {machine.words}."
    yield f"layers = {sizes.model.layers}"
    yield f"hidden = {sizes.model.hidden}"
    yield f"heads = {sizes.model.head_count}"
    yield "# To go on from a published model, put this in place of the shape and of [tokenizer]:"
    yield '# start = "HuggingFaceTB/SmolLM2-135M"'
    yield ""
    yield "[[phases]]  # each further phase continues from the one before"
    yield 'name = "base"'
    yield f"context = {sizes.context}"
    yield f"batch_tokens = {sizes.batch_tokens}"
    epochs = tokens / max(sizes.data_tokens, 1)
    yield f"steps = {sizes.steps}  # {brief(tokens)} tokens, about {epochs:.1f} times the data"
    yield f"# mix = {_toml(dict(mix))}  # unset, each source has its natural share"


def _chat_phase(sizes: Sizes) -> Iterator[str]:
    yield ""
    yield "[[phases]]  # one pass over the conversations, which the first phase leaves out"
    yield 'name = "chat"'
    yield f"context = {max(sizes.context, _CHAT_CONTEXT)}  # longer ones are left out"
    yield f"mix = {_toml({_CHAT: 1})}"


def _long_phase(sizes: Sizes) -> Iterator[str]:
    yield ""
    yield "# [[phases]]  # a longer context"
    yield '# name = "long"'
    yield f"# context = {4 * sizes.context}"
    yield f"# batch_tokens = {max(sizes.batch_tokens, 4 * sizes.context)}"
    yield "# rope_base = 500_000"
    yield f"# steps = {sizes.steps // 10}"
