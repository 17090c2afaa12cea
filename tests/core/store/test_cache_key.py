"""The reasons that a build gives for running a stage again."""

from dataclasses import replace

import pytest

from smokyquartz.core.store.cache_key import CacheKey


def clean_key(*sources, **settings):
    inputs = {}
    for name in sources:
        inputs |= {
            f"{name}/a.jsonl": "1",
            f"the reading of {name}": "1",
            f"the rule table of {name}": "1",
        }
    tables = {name: {"kind": "web", **settings} for name in sources}
    return CacheKey("clean", 1, {"sources": tables, "order": [*sources]}, inputs)


def with_inputs(key, inputs):
    return replace(key, inputs=key.inputs | inputs)


def test_the_reason_names_each_setting_and_input():
    before = CacheKey("s", 1, {"rules": {"a": 0.2, "b": 1}}, {"x": "1", "y": "1"})
    now = CacheKey("s", 1, {"rules": {"b": 1, "a": 0.3}}, {"x": "2", "z": "1"})
    assert now.changes_since(before) == "rules.a: 0.2 → 0.3; x changed; y was removed; z was added"
    assert now.changes_since(now) == ""


JAN = clean_key("jan")


@pytest.mark.parametrize(
    ("now", "reason"),
    [
        (clean_key("jan", "feb"), "the source 'feb' was added"),
        (clean_key("feb"), "the source 'jan' was removed; the source 'feb' was added"),
        (with_inputs(JAN, {"jan/a.jsonl": "2"}), "jan/a.jsonl changed"),
        (
            with_inputs(JAN, {"jan/b.jsonl": "1", "the reading of jan": "2"}),
            "jan/b.jsonl was added",
        ),
        (
            with_inputs(JAN, {"the reading of jan": "2"}),
            "the files of 'jan' were reordered, or this release reads them differently",
        ),
        (
            with_inputs(JAN, {"the rule table of jan": "2"}),
            "this release changed the cleaning rules",
        ),
        (
            with_inputs(clean_key("jan", mask=False), {"the rule table of jan": "2"}),
            "sources.jan.mask: unset → false",
        ),
        (
            with_inputs(JAN, {f"jan/{number}": "1" for number in range(6)}),
            "; ".join([*(f"jan/{n} was added" for n in range(4)), "and 2 more changes"]),
        ),
    ],
)
def test_what_follows_from_a_change_is_left_out(now, reason):
    assert now.changes_since(JAN) == reason


def test_sources_in_another_order_are_one_reason():
    reason = clean_key("feb", "jan").changes_since(clean_key("jan", "feb"))
    assert reason == "the order of the sources changed"


def test_a_new_phase_is_one_reason():
    def train_key(*phases):
        tables = {name: {"steps": 5, "context": 32} for name in phases}
        return CacheKey("train", 1, {"phases": tables, "order of phases": [*phases]})

    reason = train_key("base", "long").changes_since(train_key("base"))
    assert reason == "the phase 'long' was added"
