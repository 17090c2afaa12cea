"""Progress between models: `compare`, curves over checkpoints, and scores before training."""

import json
import shutil

import pytest
from browser import assert_inert, open_page
from evaluation_support import exam_rows
from support import RECIPE, rows, sample_texts, write_jsonl, write_project
from typer.testing import CliRunner

from smokyquartz import QuartzError, build, compare, evaluate
from smokyquartz.cli.app import app

TASKS = '\n[evaluate]\ntasks = ["quiz.jsonl", "notes.jsonl:bpb"]\n'
# It holds out nothing of its own, and trains on the first run's held-out English.
TUNED = """
[sources.en]
path = "raw/en.jsonl"

[validation]
share = 0.0

[model]
start = "start"

[[phases]]
context = 256
batch_tokens = 1024
steps = 8
learning_rate = 0.02
"""


def run_command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    return result.stdout


@pytest.fixture(scope="module")
def folder(built_run, tmp_path_factory):
    """The shared `run` with tasks, and `tuned`, which goes on from its model in English alone."""
    folder = shutil.copytree(built_run.parent, tmp_path_factory.mktemp("compared") / "project")
    questions = exam_rows("en", 12, 0)
    write_jsonl(
        folder / "quiz.jsonl",
        ({"question": q, "options": o, "answer": a} for q, *o, a in questions),
    )
    write_jsonl(folder / "notes.jsonl", [text[:300] for text in sample_texts("zh")[:8]])
    build(write_project(folder, RECIPE + TASKS), folder / "run", progress=False)
    shutil.copytree(folder / "run/models/long", folder / "start")
    (folder / "tuned.toml").write_text(TUNED + TASKS)
    build(folder / "tuned.toml", folder / "tuned", progress=False)
    return folder


@pytest.fixture(autouse=True)
def _inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def stored_scores(run):
    (by_task,) = json.loads((run / "evaluation/scores.json").read_text()).values()
    return by_task


def test_a_build_shows_what_the_starting_model_forgot(folder):
    before, after = (stored_scores(folder / run)["notes.jsonl:bpb"] for run in ("run", "tuned"))
    assert "start" not in before
    assert after["start"]["baseline"] == pytest.approx(before["score"])
    assert after["start"]["score"] == pytest.approx(after["score"])
    assert after["start"]["verdict"] == "worse"
    summary = run_command("build", "tuned.toml", "--out", "tuned")
    (card,) = folder.glob("tuned/models/*/README.md")
    for shown in (summary, card.read_text(), (folder / "tuned/report.html").read_text()):
        assert "Before and after" in shown
        assert f"{after['start']['difference']:+.3f}" in shown


def test_a_run_without_its_starting_model_keeps_its_scores(folder, tmp_path):
    moved = shutil.copytree(
        folder, tmp_path / "moved", ignore=lambda at, _: ["start"] * (at == str(folder))
    )
    assert (
        not build(moved / "tuned.toml", moved / "tuned", progress=False).stages["evaluate"].reason
    )
    (moved / "tuned.toml").write_text(TUNED + TASKS + "limit = 2")
    build(moved / "tuned.toml", moved / "tuned", progress=False)
    assert "start" not in stored_scores(moved / "tuned")["quiz.jsonl"]


def test_every_kept_checkpoint_gives_a_curve(folder):
    result = evaluate("run@base:*", "notes.jsonl:bpb", progress=False)
    models = [result, *result.others]
    assert [model.model for model in models] == ["run@base:10", "run@base:20", "run@base:30"]
    shown = run_command("eval", "run@base:*", "--task", "notes.jsonl:bpb")
    dots = [line.index("●") for line in shown.splitlines() if "●" in line]
    assert len(dots) == 3
    assert dots[0] > dots[-1]
    report = (folder / "run/report.html").read_text()
    assert "notes.jsonl:bpb over the checkpoints of base" in report
    assert all(f"{model.tasks['notes.jsonl:bpb'].score:.3f}" in report for model in models)
    with pytest.raises(QuartzError, match="not a phase of a run"):
        evaluate("run:*", "quiz.jsonl")


def test_runs_are_compared_on_text_that_neither_trained_on(folder):
    result = compare([folder / "run", folder / "tuned"], html="page.html", progress=False)
    assert result.recipes["model.start"] == {"run": None, "tuned": "start"}
    assert result.recipes["phases.1.steps"] == {"run": 30, "tuned": 8}
    assert "sources.en.path" not in result.recipes
    assert result.corpora["zh"]["documents"]["tuned"] is None
    assert [curve.tokens[-1] for curve in result.curves.values()] == [34 * 512, 8 * 1024]

    held_out = {d["source"] for d in rows(folder / "run/corpus") if d["split"] == "validation"}
    assert "en" in held_out
    assert result.bits_per_byte.keys() == held_out - {"en"} | {"all"}
    assert result.bits_per_byte["zh"].runs["tuned"].difference > 0
    forgotten = stored_scores(folder / "tuned")["notes.jsonl:bpb"]["start"]
    paired = result.scores["notes.jsonl:bpb"].runs["tuned"]
    assert paired.interval == pytest.approx(forgotten["interval"])

    assert str(folder) not in result.html.read_text()
    with open_page("file://") as page:
        page.goto((folder / "page.html").as_uri())
        assert_inert(page)
        assert page.locator("h2").all_inner_texts()[-2:] == ["Text", "Scores"]
        assert page.locator("svg.chart").count() == 4  # the loss, the text, and scores in each unit


def test_the_command_takes_phases_tasks_and_a_text(folder):
    new = " ".join(question for question, *_ in exam_rows("en", 40, 1))
    trained = next(d["text"] for d in rows(folder / "tuned/corpus") if len(d["text"]) > 1000)
    write_jsonl(folder / "mine.jsonl", [new, trained])
    arguments = ["compare", "run@base", "run", "tuned", "--task", "quiz.jsonl:cloze", "--limit", 5]
    result = json.loads(run_command(*arguments, "--text", "mine.jsonl", "--json"))
    assert result["runs"] == ["run@base", "run", "tuned"]
    assert [*result["scores"]] == ["quiz.jsonl:cloze"]
    assert result["scores"]["quiz.jsonl:cloze"]["runs"]["tuned"]["count"] == 5
    assert result["bits_per_byte"]["mine.jsonl"]["runs"]["run"]["count"] == 1
    assert "The builds did not all score quiz.jsonl" in " ".join(result["notes"])
    assert "+ tuned" in run_command(*arguments)


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        (["run"], {}, "two or more different runs"),
        (["run", "run@long"], {}, "two or more different runs"),
        (["run", "start"], {}, "start is not a run"),
        (["run", "run@base:10"], {}, "is not a run, or RUN@PHASE"),
        (["run", "tuned"], {"html": "tuned.toml"}, "would write over it"),
    ],
)
def test_what_cannot_be_compared_is_refused(runs, options, message):
    with pytest.raises(QuartzError, match=message):
        compare(runs, progress=False, **options)
