"""Resolve which edits, filter rules and masks apply to a kind of record, and evaluate the rules.

The defaults of the kind or preset come from `rules.toml`, and the source's settings override them.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from smokyquartz.core.errors import QuartzError, suggestion
from smokyquartz.core.recipe import Source
from smokyquartz.core.serialization import Serializer
from smokyquartz.core.store.facts import Json
from smokyquartz.data.cleaning.edit_buffer import lists_by_row
from smokyquartz.data.cleaning.edits import edit_names
from smokyquartz.data.cleaning.language_model import language_codes
from smokyquartz.data.cleaning.patterns import builtin_table

MOSTLY_CHINESE = 0.5  # a rule's `chinese_limit` applies from this share of Han units

RULE_FORMAT = Serializer(["name", "signal", "above", "limit", "chinese_limit"])
POLICY_FORMAT = Serializer(["edits", "rules", "masks"])


class ThresholdRule(NamedTuple):
    """A filter that removes documents whose signal is above, or below, a threshold."""

    name: str
    signal: str
    above: bool  # whether it removes values above the limit, or below
    limit: float
    chinese_limit: float | None  # for text that is mostly Han characters; None is no limit

    def fails(self, values: np.ndarray, chinese: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return which values fail the rule. A missing value, which is NaN, fails none."""
        limits = np.array([self.limit, self.chinese_limit], float)[chinese.astype(int)]
        return np.asarray(values > limits if self.above else values < limits)


class CleaningPolicy(NamedTuple):
    """The edits, rules and masks for one kind of record, each in the order of application."""

    edits: tuple[str, ...] = ()
    rules: tuple[ThresholdRule, ...] = ()  # the first that fails is the reason given
    masks: tuple[str, ...] = ()

    def to_json(self) -> list[object]:
        """Return the form of the policy that is hashed into cache keys."""
        edits, rules, *rest = POLICY_FORMAT.dump_row(self)
        return [edits, [RULE_FORMAT.dump_row(rule) for rule in rules], *rest]

    def evaluate(self, signals: dict[str, np.ndarray], faults: pa.Array) -> dict[str, pa.Array]:
        """Apply the rules to a batch, and return the columns `rule`, `value` and `failed`.

        `rule` is the first rule that a record fails, `value` is its signal, and `failed` lists all
        that it fails. A record that could not be read has its entry in `faults` as its `rule`.
        """
        chinese = signals["han"] >= MOSTLY_CHINESE
        values = np.zeros((len(faults), len(self.rules)))
        fails = np.zeros(values.shape, bool)
        for column, rule in enumerate(self.rules):
            values[:, column] = signals[rule.signal]
            fails[:, column] = rule.fails(signals[rule.signal], chinese)
        fails[faults.is_valid().to_numpy(False)] = False
        names = pa.array([rule.name for rule in self.rules], pa.string())
        rows, columns = np.nonzero(fails)
        first_failures = pa.array(np.searchsorted(rows, np.arange(len(faults))), mask=~fails.any(1))
        return {
            "rule": pc.coalesce(faults, names.take(columns).take(first_failures)),
            "value": pa.array(values[rows, columns]).take(first_failures),
            "failed": lists_by_row(rows, names.take(columns), len(faults)),
        }


def resolve_policy(source: Source, kind: str) -> CleaningPolicy:
    """Build a source's policy for one kind of record. A preset does not change the masks."""
    if source.kind == "verbatim":
        return CleaningPolicy()
    if kind == "verbatim":  # an earlier run's documents get masks, and what the source asks for
        kind_defaults: Json = _resolve_inheritance("kinds", "chat") | {"rules": {}, "edits": {}}
    else:
        kind_defaults = _resolve_inheritance("kinds", kind)
    defaults = _resolve_inheritance("presets", source.preset) if source.preset else kind_defaults
    limits = defaults["rules"] | _implied_rules(source, kind) | source.rules
    enabled = defaults["edits"] | source.edits
    return CleaningPolicy(
        edits=tuple(name for name in edit_names() if enabled.get(name)),
        rules=tuple(
            _make_rule(name, limits[name])
            for name in builtin_table("rules")["rules"]
            if limits.get(name, False) is not False
        ),
        masks=tuple(kind_defaults["masks"]) if source.mask else (),
    )


def check_cleaning_settings(name: str, source: Source) -> None:
    """Reject unknown rules, edits and languages, and settings that cannot work.

    The recipe's own validation cannot do this, since it does not load the built-in tables.
    """
    for key, items, known in [
        ("rules", [*source.rules], builtin_table("rules")["rules"]),
        ("edits", [*source.edits], edit_names()),
        ("languages", source.languages or [], language_codes()),
    ]:
        for item in items:
            if item not in known:
                raise QuartzError(
                    f"sources.{name}.{key}: unknown {key[:-1]} '{item}'. {suggestion(item, known)}"
                )
    for rule, limit in source.rules.items():
        if limit is True:
            raise QuartzError(
                f"sources.{name}.rules.{rule}: give a threshold, or false to switch the rule off."
            )
    if source.sets_rule("top_share") and not 0 < source.rules["top_share"] <= 1:
        raise QuartzError(
            f"sources.{name}.rules.top_share: give a share above 0 and up to 1, such as 0.3."
        )
    if source.kind == "verbatim" and (given_keys := source.key_settings.keys() - {"mask"}):
        raise QuartzError(
            f"sources.{name}.{min(given_keys)}: the kind verbatim applies no rules or edits. "
            "Choose another kind, or remove this key."
        )
    if source.kind == "verbatim" and source.mask and "mask" in source.model_fields_set:
        raise QuartzError(
            f"sources.{name}.mask: the kind verbatim masks nothing. To mask and do nothing else, "
            'write preset = "none" in its place.'
        )
    if source.function_files and not source.functions:
        raise QuartzError(
            f"sources.{name}.function_files: these are files that `functions` read, and there are "
            'none. Name a rule as in functions = ["rules.py:name"], or remove this key.'
        )
    if source.languages == []:
        raise QuartzError(
            f"sources.{name}.languages: an empty list would keep nothing. "
            "To keep every language, set rules.language = false."
        )


def _resolve_inheritance(section: str, name: str) -> Json:
    """Return a kind's or a preset's table, merged over the one that its `like` key names."""
    entry = builtin_table("rules")[section][name]
    base = (
        _resolve_inheritance(section, entry["like"])
        if "like" in entry
        else {"rules": {}, "edits": {}}
    )
    merged = {part: base[part] | entry.get(part, {}) for part in ("rules", "edits")}
    result: Json = base | entry | merged
    return result


def _implied_rules(source: Source, kind: str) -> dict[str, float]:
    """Return the rules that other settings switch on, such as `few_likes` by `min_likes`."""
    rules: dict[str, float] = {}
    if source.languages is not None and kind != "code":
        rules["language"] = 0
    if source.min_likes is not None:
        rules["few_likes"] = source.min_likes
    if source.block_urls or source.block_lists:
        rules["blocked_url"] = 0
    return rules


def _make_rule(name: str, limit: float | dict[str, float]) -> ThresholdRule:
    ((direction, signal),) = builtin_table("rules")["rules"][name].items()
    limits = (limit["other"], limit.get("chinese")) if isinstance(limit, dict) else (limit, limit)
    return ThresholdRule(name, signal, direction == "above", *limits)
