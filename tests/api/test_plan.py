import tomllib
from pathlib import Path

import pytest
from chat_support import write_talk
from rich.console import Console
from support import edit, quartz, write_project

from smokyquartz import QuartzError, build, load_recipe, parse_recipe, plan
from smokyquartz.cli.views.build import plan_view

RECIPES = Path(__file__).parents[2] / "recipes"


def test_a_finished_run_has_nothing_to_do_and_exact_figures(project):
    facts = build(project / "recipe.toml", project / "run", progress=False).stages["train"].facts
    result = plan(project / "recipe.toml", project / "run")
    assert set(result.stages.values()) == {None}
    assert not result.estimated
    assert result.parameters == facts["phases"]["base"]["parameters"]
    for name, use in result.sources.items():
        trained = sum(phase["tokens"][name] for phase in facts["phases"].values())
        assert use.trained_tokens == pytest.approx(trained, abs=256)
        assert use.epochs == pytest.approx(use.trained_tokens / use.tokens, rel=1e-3)


def test_no_table_of_a_plan_wraps_at_80_columns(project):
    edit(project / "recipe.toml", 'name = "long"', 'name = "long"\ntrainable = "lora+embeddings"')
    console = Console(width=80, record=True)
    console.print(plan_view(plan(project / "recipe.toml")))
    (line,) = (line for line in console.export_text().splitlines() if "lora+embeddings" in line)
    assert line.split()[:3] == ["long", "lora+embeddings", "--micro-batch"]


def test_a_run_in_place_of_a_recipe_is_named(project):
    with pytest.raises(QuartzError, match="is a folder"):
        plan(project / "run")


def test_a_plan_says_why_and_changes_nothing(project):
    edit(project / "recipe.toml", "steps = 30", "steps = 3000")
    before = {file: file.stat().st_size for file in project.rglob("*")}
    result = plan(project / "recipe.toml", project / "run")
    assert result.stages["encode"] is None
    assert "phases.base.steps: 30 → 3000" in result.stages["train"]
    assert result.abandoned_steps == {"base": 30, "long": 4}
    assert result.sources["zh"].heavily_repeated
    assert {file: file.stat().st_size for file in project.rglob("*")} == before


def test_before_any_build_the_figures_are_estimates(project):
    exact, early = (plan(project / "recipe.toml", project / out) for out in ("run", "new"))
    assert early.estimated
    assert set(early.stages.values()) == {"not built yet"}
    assert early.parameters == exact.parameters
    assert 0.4 < early.sources["en"].tokens / exact.sources["en"].tokens < 2
    assert not (project / "new").exists()


def test_a_source_that_no_mix_names_is_pointed_out(project):
    assert plan(project / "recipe.toml").left_out == []
    edit(project / "recipe.toml", "code = 0.5, ", "")
    (sentence,) = plan(project / "recipe.toml").left_out
    assert sentence.startswith("No phase trains on 'code'.")


def test_a_plan_warns_of_steps_at_stake_and_sees_what_a_refused_build_stored(project):
    edit(project / "recipe.toml", "english = 300", "english = 299")
    early = plan(project / "recipe.toml", project / "run")
    assert (early.estimated, early.abandoned_steps) == (True, {"base": 30, "long": 4})
    with pytest.raises(QuartzError):
        build(project / "recipe.toml", project / "run", progress=False)
    stages = plan(project / "recipe.toml", project / "run").stages
    assert next(name for name, reason in stages.items() if reason) == "train"


def test_the_recipe_of_the_paper_gives_its_figures_with_no_data_at_hand():
    result = plan(RECIPES / "paper-7b.toml", devices=64, pipeline=4, tflops=312, mfu=0.44)
    assert (result.vocabulary // 1000, round(result.parameters / 1e9)) == (68, 7)
    assert result.costs["base"].days == pytest.approx(70, abs=3)
    assert result.memory_bytes < 80e9 < plan(RECIPES / "paper-7b.toml", devices=1).memory_bytes
    assert [(p.context, p.usable_context, p.optimizer) for p in result.phases] == [
        (8192, 8192, "adamw"),
        *[(32_768, 131_072, "adamw")] * 2,
    ]
    assert result.phases[0].source_shares["zh_web"] == pytest.approx(0.3)
    assert all("No file matches" in use.problem for use in result.sources.values())


@pytest.mark.parametrize("name", ["one-gpu", "laptop"])
def test_the_other_recipes_plan_on_local_data_in_place_of_the_hub(name, tmp_path):
    write_project(tmp_path)
    write_talk(tmp_path)
    tables = tomllib.loads((RECIPES / f"{name}.toml").read_text())
    assert load_recipe(RECIPES / f"{name}.toml").sources.keys() == tables["sources"].keys()
    for source, keys in tables["sources"].items():
        path = "raw/talk.jsonl" if "chat" in source else "raw/en.jsonl"
        tables["sources"][source] = {"path": path, "group": keys.get("group", source)}
    result = plan(parse_recipe(tables, tmp_path), devices=1)
    assert [phase.chat for phase in result.phases] == [False, False, True]
    assert result.memory_bytes < 80e9


def test_the_command_warns_of_what_does_not_fit():
    printed = " ".join(quartz("plan", RECIPES / "paper-7b.toml", "--devices", 1).stdout.split())
    assert "15 sources cannot be read" in printed
    assert "80.0 GB cannot hold base or long or chat" in printed


@pytest.mark.parametrize("options", [{"mfu": 40}, {"tflops": 0}, {"devices": 6, "pipeline": 4}])
def test_hardware_that_cannot_be_is_refused(options):
    with pytest.raises(QuartzError, match="--"):
        plan(RECIPES / "paper-7b.toml", **options)
