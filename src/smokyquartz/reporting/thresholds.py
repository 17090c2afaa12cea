"""A rule's thresholds, which differ by source, kind and language, and how they are worded."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from smokyquartz.core.amounts import format_value
from smokyquartz.data.cleaning.policy import ThresholdRule
from smokyquartz.data.cleaning.redaction import BLOCKED_URL, RULE_DESCRIPTIONS, USER_RULES
from smokyquartz.reporting.outputs import RunOutputs

# The signals of these rules are 0 or 1, so their threshold is no choice and says nothing.
YES_OR_NO_RULES = {
    "language": "a text in a language that is not among its source's languages",
    BLOCKED_URL: "a page that a block list has",
}
RULE_MEANINGS = {
    **RULE_DESCRIPTIONS,
    **YES_OR_NO_RULES,
    USER_RULES: "what the recipe's functions removed, for reasons that are not shown",
}


class Scope(NamedTuple):
    """The records of a source that share a threshold."""

    source: str
    kind: str
    chinese: bool


def rule_limits(outputs: RunOutputs, name: str, sources: Sequence[str]) -> dict[float, list[Scope]]:
    """Map each threshold that a rule has in these sources to the records that it applies to."""
    scopes = defaultdict[float, list[Scope]](list)
    for source in sources:
        for kind, rules in outputs.rules_by_kind[source].items():
            for rule in (rule for rule in rules if rule.name == name):
                for chinese, limit in enumerate([rule.limit, rule.chinese_limit]):
                    if limit is not None:
                        scopes[limit].append(Scope(source, kind, bool(chinese)))
    return dict(sorted(scopes.items()))


def describe_scopes(outputs: RunOutputs, scopes: Sequence[Scope]) -> str:
    """Name the sources of a threshold, with the kinds and the language where it is not for all."""
    phrases, given = defaultdict[str, dict[str, None]](dict), {*scopes}
    kinds = Counter(source for source, _ in {(scope.source, scope.kind) for scope in scopes})
    for source, kind, chinese in scopes:
        is_whole = kinds[source] == len(outputs.rules_by_kind[source])
        script = "Chinese text of " if chinese else "non-Chinese text of "
        script *= Scope(source, kind, not chinese) not in given
        phrases[script][source if is_whole else f"{source} ({kind})"] = None
    return " and ".join(script + ", ".join(names) for script, names in sorted(phrases.items()))


def describe_condition(above: bool, limit: float) -> str:
    return f"{'above' if above else 'below'} {format_value(limit)}"


def describe_threshold(rule: ThresholdRule) -> str:
    """Describe a threshold, such as `below 25`, with the one for Chinese if it differs."""
    chinese = "none" if rule.chinese_limit is None else format_value(rule.chinese_limit)
    differs = "" if rule.chinese_limit == rule.limit else f" (Chinese: {chinese})"
    return describe_condition(rule.above, rule.limit) + differs


def describe_rule(outputs: RunOutputs, name: str, sources: Sequence[str]) -> str:
    """Describe what a rule removes from these sources. A user's rule has no description.

    Where it has several thresholds, each is followed by the text that it applies to.
    """
    rules = [rule for source in sources for rule in outputs.rules[source] if rule.name == name]
    if name in RULE_MEANINGS or not rules:
        return RULE_MEANINGS.get(name, "")
    limits = rule_limits(outputs, name, sources)
    is_uniform = len(limits) == 1 and all(rule.chinese_limit is not None for rule in rules)
    conditions = (
        describe_condition(rules[0].above, limit)
        + ("" if is_uniform else f" in {describe_scopes(outputs, scopes)}")
        for limit, scopes in limits.items()
    )
    return f"{rules[0].signal} {'; '.join(conditions)}"
