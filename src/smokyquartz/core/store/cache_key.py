"""Cache keys, and the explanation for users of why two of them differ."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypedDict

from smokyquartz.core.amounts import pluralize
from smokyquartz.core.store.facts import Json
from smokyquartz.core.store.files import digest_json

AUDIT_INPUT = "the audit"  # of the dedup stage, which adds its edits to it; no text depends on it
_MAX_REASONS = 4
# Stored names of inputs, each followed by the name of a source.
_READING, _RULE_TABLE = "the reading of ", "the rule table of "
_CLEANING_VERSION, _SOURCE_TEXT = "the version that cleaned ", "the text of "
_SCORER_METHOD = "the way of learning a scorer"
# Settings and inputs that are computed from another input, and say nothing more when it changes.
_FOLLOWS_FROM = {
    **dict.fromkeys(["sources", "added_after", "the kept tokens"], "the corpus"),
    **dict.fromkeys(
        ["the kinds of the sources", "the kept corpus", AUDIT_INPUT], "the cleaned text"
    ),
}
# Inputs of the data stages that stand for the output of an earlier stage.
DERIVED_INPUTS = {*_FOLLOWS_FROM, "the cleaned text", "the corpus", "the tokenizer"}


class CacheKeyJson(TypedDict):
    """A `CacheKey` as it is stored."""

    name: str
    version: int
    settings: Json
    inputs: dict[str, str]


@dataclass(frozen=True)
class CacheKey:
    """Everything that determines one output, and nothing about the machine or absolute paths."""

    name: str  # a stage, or `stage-part` for its shards
    version: int  # raised whenever the code gives other output for the same settings and inputs
    settings: Json = field(default_factory=dict)  # nested as in the recipe, for messages
    inputs: dict[str, str] = field(default_factory=dict)  # digests, by a name that users know

    @cached_property
    def key(self) -> str:
        """The hash that names the output's folder."""
        return digest_json(self.to_json())[:24]

    @property
    def address(self) -> str:
        """The output's path within the store, which stays the same when the run is moved."""
        return f"{self.name}/{self.key}"

    def to_json(self) -> CacheKeyJson:
        return {
            "name": self.name,
            "version": self.version,
            "settings": self.settings,
            "inputs": self.inputs,
        }

    def changes_since(self, earlier: "CacheKey") -> str:
        """Explain to the user why the output of `earlier` is out of date. Empty if it is not."""
        reasons = _KeyDiff(earlier, self).reasons()
        if self.version != earlier.version:
            reasons.append("this release of Smoky Quartz builds it differently")
        return _summarize(reasons)


def flatten_settings(table: Json, prefix: str = "") -> dict[str, str]:
    """Flatten nested tables to dotted keys, with each value as JSON text."""
    flat: dict[str, str] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= flatten_settings(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = json.dumps(value, ensure_ascii=False)
    return flat


class _KeyDiff:
    """The differences between two keys, in words, without those that follow from another."""

    def __init__(self, old: CacheKey, new: CacheKey) -> None:
        self._old, self._new = old, new
        self._settings = _diff(flatten_settings(old.settings), flatten_settings(new.settings))
        self._inputs = _diff(old.inputs, new.inputs)
        # The sources and the phases that only one of the keys has, each with what became of it.
        self._sources = {
            name.removeprefix(_READING): _verb(*digests)
            for name, digests in self._inputs.items()
            if name.startswith(_READING) and not all(digests)
        }
        phases = (dict.fromkeys(key.settings.get("phases", ()), "present") for key in (old, new))
        self._phases = {name: _verb(*states) for name, states in _diff(*phases).items()}

    def reasons(self) -> list[str]:
        reasons = [
            *(f"the source '{name}' {verb}" for name, verb in self._sources.items()),
            *(f"the phase '{name}' {verb}" for name, verb in self._phases.items()),
            *(self._setting_reason(key, *values) for key, values in self._settings.items()),
            *(self._input_reason(name, _verb(*digests)) for name, digests in self._inputs.items()),
        ]
        return [*dict.fromkeys(filter(None, reasons))]

    def _setting_reason(self, key: str, old: str | None, new: str | None) -> str | None:
        if key in ("order", "order of phases"):
            then, now = self._old.settings.get(key, []), self._new.settings.get(key, [])
            if [name for name in then if name in now] == [name for name in now if name in then]:
                return None
            return f"the order of the {'sources' if key == 'order' else 'phases'} changed"
        tables = [f"sources.{s}." for s in self._sources] + [f"phases.{p}." for p in self._phases]
        if key.startswith(tuple(tables)) or self._follows(key.partition(".")[0]):
            return None
        return f"{key}: {old or 'unset'} → {new or 'unset'}"

    def _input_reason(self, name: str, verb: str) -> str | None:
        if self._follows(name) or name.partition("/")[0] in self._sources:
            return None
        for prefix in (_READING, _RULE_TABLE, _CLEANING_VERSION):
            if name.startswith(prefix):
                return self._release_reason(prefix, name.removeprefix(prefix))
        if name == _SCORER_METHOD:
            return "this release changed how the scorer is trained" if verb == "changed" else None
        if name.startswith(_SOURCE_TEXT):
            source = name.removeprefix(_SOURCE_TEXT)
            return {
                "changed": f"the text of the source '{source}' changed",
                "was added": f"training now uses the source '{source}'",
                "was removed": f"training no longer uses the source '{source}'",
            }[verb]
        return f"{name} {verb}"

    def _release_reason(self, prefix: str, source: str) -> str | None:
        """These inputs cover this release's code, together with a source's files or settings."""
        if source in self._sources:
            return None
        if prefix == _CLEANING_VERSION:
            return "this release changed how sources are cleaned"
        if prefix == _RULE_TABLE:
            is_edited = any(key.startswith(f"sources.{source}.") for key in self._settings)
            return None if is_edited else "this release changed the cleaning rules"
        files = (digests for name, digests in self._inputs.items() if name.startswith(f"{source}/"))
        if not all(map(all, files)):  # a file was added or removed
            return None
        return f"the files of '{source}' were reordered, or this release reads them differently"

    def _follows(self, name: str) -> bool:
        return _FOLLOWS_FROM.get(name) in self._inputs


def _diff(
    old: Mapping[str, str], new: Mapping[str, str]
) -> dict[str, tuple[str | None, str | None]]:
    pairs = {name: (old.get(name), new.get(name)) for name in {**old, **new}}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _verb(old: str | None, new: str | None) -> str:
    return "changed" if old and new else "was added" if new else "was removed"


def _summarize(reasons: list[str]) -> str:
    if more := reasons[_MAX_REASONS:]:
        reasons = [*reasons[:_MAX_REASONS], f"and {pluralize(len(more), 'more change')}"]
    return "; ".join(reasons)
