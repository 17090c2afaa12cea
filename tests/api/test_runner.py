import json
import shutil
import signal
import subprocess
import sys

import pytest
from support import RECIPE, edit, metrics, rows, write_jsonl, write_project

from smokyquartz import QuartzError, build, generate
from smokyquartz.training import loop

LAST_PHASE = "rope_base = 500_000\nsteps = 4\n"


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(loop, "train_step", lambda *_: pytest.fail("a step was trained"))


def rebuild(project, **options):
    """Why each stage that ran did so, but for the report, which shows the whole recipe."""
    stages = build(project / "recipe.toml", project / "run", progress=False, **options).stages
    return {
        name: report.reason for name, report in stages.items() if report.reason and name != "report"
    }


def public_files(run):
    """Their content, less the metrics, which hold timings."""
    files = (f for f in run.rglob("*") if f.is_file() and f.name != "metrics.jsonl")
    named = {file.relative_to(run): file for file in files}
    return {n: f.read_bytes() for n, f in named.items() if n.parts[0] not in ("store", "run.json")}


def trained_models(run):
    return len(list((run / "store/phases").glob("*/model/*")))


def test_each_record_is_kept_or_removed_once(built_run):
    ids = [row["id"] for folder in ("corpus", "removed") for row in rows(built_run / folder)]
    raw = {f: len(f.read_bytes().splitlines()) for f in (built_run.parent / "raw").iterdir()}
    expected = [f"{f.stem}/{f.name}:{row + 1}" for f, count in raw.items() for row in range(count)]
    assert sorted(ids) == sorted(expected)


def test_a_moved_run_is_finished_and_a_second_build_opens_no_raw_file(project):
    assert rebuild(project) == {}
    watch = (
        "import sys, smokyquartz\n"
        "sys.addaudithook(lambda event, a: event == 'open' and 'jsonl' in str(a[0]) and print(a))\n"
        "smokyquartz.build('recipe.toml', 'run')\n"
        "print(bool({'torch', 'numba', 'loky'} & {*sys.modules}))"
    )
    assert subprocess.check_output([sys.executable, "-c", watch], cwd=project) == b"False\n"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('kind = "code"', 'kind = "code"\nlicense = "PSF-2.0"'),
        ("[model]", "[monitoring]\ncheckpoint_steps = 3\nvalidation_steps = 2\n[model]"),
        ("en = 4.5, code = 0.5, zh = 5", "zh = 50, en = 45, code = 5"),
        ("steps = 30", "tokens = 15_360"),
    ],
)
def test_what_does_not_change_the_model_rebuilds_nothing(project, old, new):
    edit(project / "recipe.toml", old, new)
    assert rebuild(project) == {}


def test_a_group_can_be_renamed(project):
    edit(project / "recipe.toml", "[sources.zh]", '[sources.zh]\ngroup = "chinese"')
    edit(project / "recipe.toml", "zh = 5", "chinese = 5")
    assert rebuild(project) == {}


def test_a_threshold_that_removes_nothing_more_only_cleans_again(project):
    edit(project / "recipe.toml", "[sources.en]", "[sources.en]\nrules.too_long = 90_000")
    reasons = rebuild(project)
    assert "too_long" in reasons["clean"]
    assert not reasons.keys() & {"tokenizer", "encode", "train"}


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("recipe.toml", "[sources.en]", "[sources.en]\nrules.too_short = 175", "too_short"),
        ("raw/en.jsonl", "quartz", "glass", "en/en.jsonl changed"),
        ("recipe.toml", "steps = 30", "steps = 31", "phases.base.steps: 30 → 31"),
    ],
)
def test_a_change_that_abandons_steps_needs_retrain(project, file, old, new, cause):
    run = project / "run"
    before, spoken = public_files(run), generate(run / "models/long", "a")
    edit(project / file, old, new)
    with pytest.raises(QuartzError, match=r"(?s)30 trained steps of 'base'.*--retrain") as error:
        rebuild(project)
    assert cause in str(error.value)
    assert public_files(run) == before

    assert "train" in rebuild(project, retrain=True)
    assert public_files(run) != before
    stored = (run / "store/phases").glob("*/model/*/models/long")
    assert [generate(folder, "a") for folder in stored].count(spoken) == 1
    assert len(json.loads((run / "run.json").read_text())["trainings"]) == 2


def test_a_later_phase_can_be_added_changed_or_renamed_without_the_first(project):
    recipe, run = project / "recipe.toml", project / "run"
    edit(recipe, LAST_PHASE, LAST_PHASE + '[[phases]]\nname = "more"\nsteps = 2\n')
    assert list(rebuild(project)) == ["train"]
    assert trained_models(run) == 3

    edit(recipe, "steps = 2\n", "steps = 3\n")
    with pytest.raises(QuartzError, match="abandon 2 trained steps of 'more', because"):
        rebuild(project)
    rebuild(project, retrain=True)
    assert trained_models(run) == 4

    timed = (run / "models/base/metrics.jsonl").read_text()
    edit(recipe, '"base"', '"first"')
    rebuild(project)
    assert sorted(folder.name for folder in (run / "models").iterdir()) == ["first", "long", "more"]
    assert (run / "models/first/metrics.jsonl").read_text() == timed


def test_a_phase_is_renamed_without_its_checkpoints(project, no_training):
    for folder in (project / "run/store/phases").glob("*/checkpoints"):
        shutil.rmtree(folder)
    edit(project / "recipe.toml", '"base"', '"first"')
    assert list(rebuild(project)) == ["train"]


def test_a_model_that_was_saved_over_comes_back_and_the_edit_is_kept(project, no_training):
    run = project / "run"
    before = public_files(run)
    stored = next(run.glob("store/phases/*/model/*/models/base/model.safetensors"))
    (run / "models/base/model.safetensors").unlink()
    (run / "models/base/model.safetensors").hardlink_to(stored)  # as it was before the copy
    (run / "models/base/model.safetensors").write_bytes(b"fine-tuned")
    assert rebuild(project) == {"train": "a stored file is missing or damaged"}
    assert [file.read_bytes() for file in run.glob("edited/*/models/*/*")] == [b"fine-tuned"]
    shutil.rmtree(run / "edited")
    assert public_files(run) == before


def test_new_held_out_text_is_scored_without_training(project, no_training):
    recipe = project / "recipe.toml"
    edit(recipe, "english = 300\nchinese = 400\ncode = 100", 'path = "kept"')
    shutil.copytree(project / "run/tokenizer", project / "kept")
    write_jsonl(project / "raw/extra.jsonl", [f"Line {n} is unlike the rest." for n in range(9)])
    edit(
        recipe,
        "[validation]",
        '[sources.extra]\npath = "raw/extra.jsonl"\nkind = "verbatim"\n[validation]',
    )
    assert "held-out text changed" in rebuild(project)["train"]
    assert "extra" in metrics(project / "run")[-1]["validation"]


@pytest.mark.parametrize(
    ("until", "old", "new"),
    [
        ("clean", "[sources.en]", "[sources.en]\nrules.too_short = 175"),
        ("dedup", "[sources.en]", "[sources.en]\nrules.too_short = 175"),
        ("tokenizer", "english = 300", "english = 299"),
        ("encode", "zh = 5", "zh = 6"),
    ],
)
def test_stopping_early_does_not_get_round_the_guard(project, until, old, new):
    run = project / "run"
    before = public_files(run)
    assert rebuild(project, until=until) == {}
    edit(project / "recipe.toml", old, new)
    with pytest.raises(QuartzError, match="abandon 30 trained steps"):
        rebuild(project, until=until)
    assert public_files(run) == before

    rebuild(project, until=until, retrain=True)
    shown = [name for name in ("corpus", "tokenizer", "models") if (run / name).exists()]
    assert shown == {"clean": [], "dedup": ["corpus"]}.get(until, ["corpus", "tokenizer"])
    edit(project / "recipe.toml", new, old)
    assert rebuild(project) == {}
    assert public_files(run) == before


# Builds, and dies by SIGKILL just before it would put its nth artifact of one name in place.
KILLED = """
import os, signal, sys, smokyquartz
name, left = sys.argv[1], int(sys.argv[2])
def watch(event, arguments):
    global left
    if event == "os.rename" and os.path.dirname(arguments[1]).endswith(name):
        left -= 1
        if not left:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(watch)
until = None if name == "checkpoints" else "encode"  # which spares importing torch
smokyquartz.build("recipe.toml", "run", until=until, progress=False)
"""


def test_after_a_kill_in_every_stage_a_rerun_equals_an_unbroken_run(tmp_path, built_run):
    write_project(tmp_path, RECIPE + "[monitoring]\ncheckpoint_steps = 7")
    moments = [
        ("clean-part", 2),
        ("dedup", 1),
        ("tokenizer", 1),
        ("encode-part", 2),
        ("checkpoints", 3),
    ]
    for name, count in moments:
        killed = subprocess.run([sys.executable, "-c", KILLED, name, str(count)], cwd=tmp_path)
        assert killed.returncode == -signal.SIGKILL, name
    assert list(rebuild(tmp_path)) == ["train", "evaluate", "index"]
    ours, unbroken = public_files(tmp_path / "run"), public_files(built_run)
    assert ours.keys() == unbroken.keys()
    differing = {file.name for file in ours if ours[file] != unbroken[file]}
    assert differing == {"report.html", "DATA_CARD.md"}  # they quote the longer recipe
    for phase in ("base", "long"):
        assert metrics(tmp_path / "run", phase) == metrics(built_run, phase)


def test_an_unknown_stage_is_refused_with_the_nearest(project):
    with pytest.raises(QuartzError, match="Did you mean 'tokenizer'"):
        rebuild(project, until="tokeniser")
