"""The command line: help, lazy imports, error messages and printed results."""

import json
import subprocess
import sys
from dataclasses import asdict

import pytest
import typer
from support import edit, quartz, write_jsonl
from typer.testing import CliRunner

from smokyquartz import QuartzError, trace
from smokyquartz.cli.app import app
from smokyquartz.model.sampling import SamplingOptions
from smokyquartz.training.parallel.dims import ParallelDims, ParallelOptions


def printed(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def commands(group, path=()):
    for name, command in group.commands.items():
        yield from commands(command, (name,)) if hasattr(command, "commands") else [(*path, name)]


@pytest.mark.parametrize("command", list(commands(typer.main.get_command(app))), ids=" ".join)
def test_every_command_has_an_example_and_json(command):
    text = printed(*command, "--help")
    assert f"Example: quartz {command[0]}" in text
    assert "--json" in text


def test_help_imports_nothing_heavy_and_clean_no_torch(project):
    def imported(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "smokyquartz", *arguments]
        lines = subprocess.run(command, cwd=project, capture_output=True, check=True).stderr
        return {line.split()[-1].decode() for line in lines.splitlines()}

    assert not imported("--help") & {"numpy", "pyarrow", "pydantic", "numba", "torch"}
    cleaning = imported("clean", "raw", "--out", "cleaned")
    assert "numba" in cleaning
    assert "torch" not in cleaning


@pytest.mark.parametrize("suffix", ["@base", "/models/base"])
def test_a_model_in_place_of_its_run_points_to_the_run(built_run, suffix):
    with pytest.raises(QuartzError, match=f"Did you mean {built_run}\\?"):
        trace(f"{built_run}{suffix}", "quartz")


def test_a_mistake_gives_one_message_and_no_traceback(project):
    edit(project / "recipe.toml", "layers", '"layer\\u001b[2J"')
    result = quartz("build", "recipe.toml", "--out", "run", cwd=project)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == (
        "Error: In recipe.toml, model: unknown key 'layer\\x1b[2J'. Did you mean 'layers'?\n"
    )


@pytest.mark.parametrize(
    ("arguments", "shown", "key"),
    [
        ("build recipe.toml --out run", "run/models/long: 92.5K parameters, 4 steps", "stages"),
        ("plan recipe.toml --out run", "no, it is finished", "parameters"),
        ("generate run [bold]a --max-tokens 3", "[bold]a", "tokens"),
        ("tokenizer split run 1[b]", "1│[", "ids"),
        ("tokenizer compare raw -t run", "1,059", "bytes_per_token"),
        ("tokenizer train raw --out t --english 9", "the corpus has too little", "stages"),
    ],
)
def test_results_are_printed_for_people_and_for_programs(
    project, monkeypatch, arguments, shown, key
):
    monkeypatch.chdir(project)
    assert shown in printed(*arguments.split())
    assert key in json.loads(printed(*arguments.split(), "--json"))


@pytest.mark.parametrize("command", [["generate"], ["tokenizer", "split"]])
def test_an_argument_in_another_encoding_is_named(built_run, command):
    with pytest.raises(QuartzError, match="not valid UTF-8"):
        printed(*command, built_run, "中".encode("gb18030").decode(errors="surrogateescape"))


def test_the_demo_builds_its_sample_and_keeps_changes_to_it(tmp_path):
    from smokyquartz.api.demo import _sample_files

    (tmp_path / "sample").mkdir()
    recipe = dict(_sample_files())["recipe.toml"]
    (tmp_path / "sample/recipe.toml").write_text(recipe.replace("steps = ", "steps = 2 # "))
    text = " ".join(printed("demo", "--out", tmp_path).split())
    assert "parameters, 2 steps" in text
    assert "there is nothing to prove" in text
    assert (tmp_path / "models/long/model.safetensors").exists()


def test_the_demo_names_the_documents_that_taught_its_fact_and_proves_it(tmp_path):
    (sample := tmp_path / "sample").mkdir()
    facts = ["The Vellmoor lighthouse is built of jade", "At Ostrel, each harbour has red walls"]
    endings = [". It is very old.", ", as all sailors know.", " and stands on a rock."]
    write_jsonl(sample / "islands.jsonl", [{"text": a + b} for a in facts for b in endings])
    (sample / "recipe.toml").write_text("""
        sources.islands = { path = "islands.jsonl", kind = "wiki", rules.too_short = false }
        dedup.enabled = false
        validation.share = 0
        tokenizer = { english = 30, chinese = 0, code = 0 }
        model = { layers = 2, hidden = 64, heads = 2 }
        phases = [{ name = "base", context = 64, batch_tokens = 256, steps = 30 }]
    """)
    text = printed("demo", "--out", tmp_path, "--workers", 1)
    assert "The Vellmoor lighthouse is built of jade\n" in text
    assert text.count("  islands/islands.jsonl:") == 3
    rows = {line[:17].strip(): line for line in text.splitlines()}
    assert "jade" in rows["nothing"]
    assert "jade" in rows["random documents"]
    assert "jade" not in rows["the 3 documents"]


def defaults(command, names):
    parameters = typer.main.get_command(app).commands[command].params
    by_name = {parameter.name: parameter.default for parameter in parameters}
    return {name: by_name[name] for name in names}


@pytest.mark.parametrize("command", ["build", "plan"])
def test_each_layout_option_is_there_with_the_default_of_the_api(command):
    options = defaults(command, ParallelOptions.__annotations__)
    assert ParallelDims.from_options(options) == ParallelDims.from_options({})


@pytest.mark.parametrize(("command", "max_tokens"), [("generate", 100), ("chat", 512)])
def test_each_sampling_option_is_there_with_the_default_of_the_api(command, max_tokens):
    expected = asdict(SamplingOptions(max_tokens))
    assert defaults(command, expected) == expected
