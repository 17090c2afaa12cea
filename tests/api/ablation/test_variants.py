import tomllib
from pathlib import Path

import numpy as np
import pytest

from smokyquartz import QuartzError, parse_recipe
from smokyquartz.api.ablation.results import paired_interval
from smokyquartz.api.ablation.variants import apply_variant, collect_variants
from smokyquartz.cli.commands.build import _parse_set_option
from smokyquartz.evaluation.paired import students_t

RECIPE = """
[sources]
wudao = { path = "a", group = "zh", kind = "web", rules = { too_short = 9 }, min_likes = 2 }
baike = { path = "b", group = "zh", kind = "wiki" }
novels = { path = "c", group = "zh", kind = "verbatim" }
spam = { path = "d", kind = "code" }

[[phases]]
steps = 10
mix = { zh = 3, spam = 1 }
within = { wudao = 0.5, baike = 0.375, novels = 0.125 }

[[phases]]
name = "long"
changes = [{ step = 2, mix = { wudao = 1, spam = 1 } }]
"""
BASE = parse_recipe(tomllib.loads(RECIPE), Path())


def varied(**changes):
    return apply_variant(BASE, "v", collect_variants([], {}, {"v": changes})["v"])


def test_a_source_or_group_leaves_the_mixes_too():
    recipe = varied(without="wudao")
    assert list(recipe.sources) == ["baike", "novels", "spam"]
    assert recipe.phases[0].within == {"baike": 0.75, "novels": 0.25}
    assert recipe.phases[1].changes[0].mix == {"spam": 1}
    assert varied(without="zh").phases[0].mix == {"spam": 1}
    assert parse_recipe(tomllib.loads(RECIPE), Path()) == BASE


def test_a_rule_or_edit_changes_only_the_sources_that_have_it():
    recipe = varied(without="rule:spam, wiki_markup")
    assert recipe.sources["wudao"].rules == {"too_short": 9, "spam": False}
    assert recipe.sources["baike"].key_settings == {"edits": {"wiki_markup": False}}
    assert recipe.sources["spam"] == BASE.sources["spam"]


def test_without_cleaning_a_source_keeps_only_its_kind():
    recipe = varied(without=["cleaning", "dedup"])
    assert recipe.sources["wudao"].key_settings == {"preset": "none", "mask": False}
    assert (recipe.sources["spam"].kind, recipe.dedup.enabled) == ("code", False)


def test_any_key_can_be_set():
    recipe = varied(
        set={
            "sources.*.limit": 5,
            "sources": {"wudao": {"rules": {"digits": 0.5}}},
            "phases[0].tokens": 4096,
            "phases.long.context": 1024,
            "model.layers": 3,
        }
    )
    assert {source.limit for source in recipe.sources.values()} == {5}
    assert recipe.sources["wudao"].rules == {"too_short": 9, "digits": 0.5}
    assert (recipe.phases[0].steps, recipe.phases[0].tokens) == (None, 4096)
    assert (recipe.phases[1].context, recipe.model.layers) == (1024, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"without": "wudoa"}, "Did you mean 'wudao'"),
        ({"without": "gutenberg"}, "uses no source, group, rule or edit named"),
        ({"without": "spam"}, "Write rule:spam or source:spam"),
        ({"without": "zh,source:spam"}, "no source is left"),
        ({"set": {"model.layer": 2}}, "In the variant 'v', model: unknown key 'layer'"),
        ({"set": {"phases.2.steps": 2}}, "there is no phase '2'"),
        ({"set": {"phases.0": 2}}, "name a key of that phase"),
        ({"set": {"phases": 2, "phases.0.steps": 2}}, "that it has replaced"),
        ({"set": {"seed": 2}}, "give --seeds"),
        ({"set": {"validation.share": 0.5}}, "measured on the same text"),
        ({"model": {"layers": 2}}, "must be a table with `without`"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(QuartzError, match=message):
        varied(**changes)


@pytest.mark.parametrize(
    ("values", "read"),
    [
        ("2, 1e-3,false", [2, 0.001, False]),
        ("gopher,c4", ["gopher", "c4"]),
        ("raw/*.json,7", ["raw/*.json", 7]),
        ('["zh","en"],{ zh = 1, en = 2 }', [["zh", "en"], {"zh": 1, "en": 2}]),
    ],
)
def test_values_are_read_as_a_shell_leaves_them(values, read):
    assert _parse_set_option(f"a.b={values}") == ("a.b", read)


def test_a_value_that_json_cannot_spell_still_names_its_variant():
    key, values = _parse_set_option("sources.web.path=2024-01-01")
    assert list(collect_variants([], {key: values}, {})) == ['sources.web.path = "2024-01-01"']


def test_students_t_is_as_in_the_tables():
    table = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 9: 2.262, 30: 2.042}
    assert {freedom: round(students_t(freedom), 3) for freedom in table} == table


def test_three_seeds_find_a_difference_that_is_not_there_one_time_in_twenty():
    generator = np.random.default_rng(0)
    trials = generator.normal(size=(2000, 2, 3)) + 9 * generator.normal(size=(2000, 1, 3))
    intervals = np.array([paired_interval(*trial) for trial in trials.tolist()])
    assert np.mean(intervals[:, 1] * intervals[:, 2] > 0) == pytest.approx(0.05, abs=0.015)
    assert np.median(intervals[:, 2] - intervals[:, 1]) < 7  # what the seeds share cancels
