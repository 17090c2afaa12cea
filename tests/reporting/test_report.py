"""The report in a browser, what it shows of each stage, and when it is made again."""

import json
import re
import subprocess
import sys
from importlib import import_module

import pytest
from browser import NAME, assert_inert, open_page
from support import edit, metrics, quartz_output, rows, write_jsonl

import smokyquartz
from smokyquartz import QuartzError
from smokyquartz.core.store.run import Run

QUIZ = "quiz.jsonl"


@pytest.fixture(scope="module")
def page(hostile_run):
    address = (hostile_run / "report.html").as_uri()
    with open_page(address, viewport={"width": 400, "height": 800}) as opened:
        opened.goto(address)
        yield opened


def table(page, caption):
    """Its rows by their first cell, each with its cells by heading."""
    head, *body = (
        page.locator("figure", has_text=caption)
        .locator("tr")
        .evaluate_all(
            "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
        )
    )
    return {cells[0]: dict(zip(head, cells, strict=True)) for cells in body}


def sections(file):
    return re.findall("<h2>(.*)</h2>", file.read_text("utf-8"))


def test_every_section_is_there_and_hostile_text_stays_text(page, hostile_run):
    assert page.locator("nav a").all_inner_texts() == [
        *("Corpus", "Cleaning", "Rules", "Edits", "Signals", "Quality", "Tokenizer"),
        *("Mix", "Training", "Scores", "Leakage", "Provenance"),
    ]
    assert page.locator(".quote", has_text=f"matching {NAME}/<i>.jsonl:1").is_visible()
    assert page.locator(".quote .text").first.inner_text().startswith('<EMAIL> "></textarea>')
    assert_inert(page)
    assert page.title() == "run: data and training report"
    assert str(hostile_run.parent) not in page.content()


def test_the_policy_stops_markup_that_gets_past_the_escaping(page):
    other = page.context.browser.new_page()
    other.set_content(page.content().replace("<header>", "<script>document.title = 1</script>"))
    assert other.title() == "run: data and training report"


def test_the_tables_agree_with_the_run(page, hostile_run):
    corpus, removed = rows(hostile_run / "corpus"), rows(hostile_run / "removed")
    sources = table(page, "The sources.")
    assert sources["All"]["Records"] == str(len(corpus) + len(removed))
    assert sources[NAME]["Kept"] == str(sum(row["source"] == NAME for row in corpus))
    assert sources[NAME]["Licence"] == f"</td>{NAME}"

    raw = (hostile_run.parent / "raw/en.jsonl").read_text("utf-8").splitlines()
    before = sum(len(json.loads(line)["text"].encode()) for line in raw)
    after = sum(len(row["text"].encode()) for row in corpus if row["source"] == "en")
    assert table(page, "left after each step.")["en"]["Near copies"] == f"{after / before:.1%}"

    rules = table(page, "What each rule removed.")
    for rule in {row["rule"] for row in removed}:
        assert rules[rule]["Records"] == str(sum(row["rule"] == rule for row in removed))
    assert f"; below 40 in Chinese text of {NAME}, en" in rules["too_short"]["Removes"]

    batches = [smokyquartz.batch(hostile_run, phase="long", step=step) for step in (1, 2)]
    source_tokens = sum(
        piece.tokens for batch in batches for piece in batch.documents if piece.source == NAME
    )
    mix = table(page, "The mix by source.")[NAME]
    assert (mix["long, asked"], mix["long, trained"]) == ("80.0%", f"{source_tokens / 8192:.1%}")

    held_out = metrics(hostile_run, "long")[-1]["validation"]["en"]["bits_per_byte"]
    assert table(page, "at the end of a phase")["en"]["Bits/byte, long"] == f"{held_out:.3f}"
    assert table(page, "Scores of long.")[QUIZ]["Chance"] == "50.0"
    assert table(page, "Overlap:")[QUIZ]["Found"] == "1"
    loss = json.loads((hostile_run / "evaluation/scores.json").read_text())["long"][QUIZ]["loss"]
    shown = {name: row[QUIZ] for name, row in table(page, "The loss test of long").items()}
    assert shown["Test split"] == f"{loss['test']['loss']:.3f}"
    assert shown["Test − non-test"].startswith(f"{loss['delta_split']:+.3f} (")
    assert shown["Verdict"] == "too few items"
    assert 0.5 < float(table(page, "An AUC of 0.5")["zh"]["Held-out AUC"]) <= 1


def test_the_figures_are_drawn_and_mark_the_phase_and_the_change(page):
    titles = page.locator(".chart > title").all_text_contents()
    assert {"units", "score", "Compression", "Loss by position"} <= set(titles)
    loss = page.locator(".chart", has_text="Training loss")
    assert loss.locator(".mark").all_text_contents() == ["peak learning rate 0.002", "long"]
    lines = loss.locator("polyline").evaluate_all("all => all.map(line => line.points.length)")
    assert lines == [16, 2]


def test_a_cleaned_run_has_a_report_that_lasts_until_it_is_out_of_date(tmp_path):
    raw, run = write_jsonl(tmp_path / "a.jsonl", ["too short", "far too short"]), tmp_path / "run"
    smokyquartz.clean(raw, run, progress=False)
    program = (
        "import sys, smokyquartz as q; q.report(sys.argv[1]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, run], check=True)
    assert sections(run / "report.html") == ["Corpus", "Cleaning", "Rules", "Provenance"]
    smokyquartz.clean(raw, run, progress=False)
    assert (run / "report.html").exists()
    smokyquartz.clean(raw, run, kind="verbatim", progress=False)
    assert not (run / "report.html").exists()


def test_it_shows_whichever_stages_are_finished(project):
    for until in ("clean", "tokenizer", "encode"):
        smokyquartz.build(project / "recipe.toml", project / "new", until=until, progress=False)
        report = smokyquartz.report(project / "new")
        assert report.stages[-1] == until
        assert ("Tokenizer" in sections(report.file)) == (until != "clean")
        assert "Training" not in sections(report.file)


def test_a_copy_elsewhere_is_the_same_page(built_run, tmp_path):
    printed = quartz_output("report", built_run, "--out", tmp_path / "new/page.html", "--json")
    assert json.loads(printed)["stages"][-1] == "train"
    assert (tmp_path / "new/page.html").read_bytes() == (built_run / "report.html").read_bytes()


def test_a_folder_that_is_no_run_is_left_alone(tmp_path):
    with pytest.raises(QuartzError, match="not a run"):
        smokyquartz.report(tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_task_with_no_fixed_items_has_scores_and_no_overlap(project):
    with (project / "recipe.toml").open("a") as recipe:
        recipe.write('[evaluate]\ntasks = ["needle"]\nsubjects = ["en-256-0"]\nlimit = 1\n')
    smokyquartz.build(project / "recipe.toml", project / "run", progress=False)
    for name in ("report.html", "models/long/README.md"):
        text = (project / "run" / name).read_text("utf-8")
        assert "Needles found" in text
        assert "Overlap:" not in text


def test_eval_and_leakage_reach_the_report_of_the_model_that_they_measured(project):
    run, asked = project / "run", {"options": ["甲", "乙"], "answer": "A"}
    both = [asked | {"question": f"第{n}题", "split": s} for n in range(3) for s in ("test", "dev")]
    quiz = write_jsonl(project / "quiz.jsonl", both)
    (card := run / "models/long/README.md").unlink()
    card.write_text("my own words")

    options = {"out": project / "out", "shots": 0, "progress": False}
    smokyquartz.evaluate([run, f"{run}@base:10", run / "models/base"], quiz, **options)
    smokyquartz.evaluate(run, quiz, limit=2, **options)
    smokyquartz.leakage(run, quiz, reference=quiz, progress=False)
    smokyquartz.leakage(run, quiz, model=run / "models/base", limit=2, progress=False)
    page = (run / "report.html").read_text("utf-8")
    assert re.findall(r"(?:Scores|loss test) of (.*?)(?:\. All|, in nats)", page) == [
        "base:10, from quartz eval --shots 0",
        "long, from quartz eval --shots 0",
        "long, from quartz eval --shots 0 --limit 2",
        "long, from quartz leakage --reference …/quiz.jsonl",
    ]
    assert "Overlap, from quartz leakage --limit 2" in page
    assert str(project) not in page
    assert card.read_text() == "my own words"

    def rebuild():
        built = smokyquartz.build(project / "recipe.toml", run, retrain=True, progress=False)
        return built.stages["report"].reason, (run / "report.html").read_text("utf-8")

    assert rebuild() == (None, page)
    assert smokyquartz.verify(run, progress=False).ok
    edit(project / "recipe.toml", "steps = 4", "steps = 3")
    _, page = rebuild()
    assert ("of long, from" in page, "of base:10, from" in page) == (False, True)


@pytest.fixture
def quiz(project):
    return write_jsonl(project / QUIZ, [{"question": "?", "A": 1, "B": 2, "answer": "A"}])


def test_a_run_that_is_being_built_still_gets_its_scores(project, quiz):
    with Run(run := project / "run").locked():
        assert smokyquartz.evaluate(run, quiz, out=project / "out", progress=False).tasks
    assert "from quartz eval" not in (run / "report.html").read_text("utf-8")
    assert "from quartz eval" in smokyquartz.report(run).file.read_text("utf-8")


def test_forget_takes_an_option_without_its_dashes_and_else_lists_the_results(project, quiz):
    run = project / "run"
    for limit in (20, 200):
        smokyquartz.evaluate(run, quiz, limit=limit, out=project / "out", progress=False)
    with pytest.raises(QuartzError, match=r"The run has: quiz\.jsonl of long, from quartz eval"):
        smokyquartz.report(run, forget="")
    output = quartz_output("report", run, "--forget", "limit 20")
    assert output.startswith("Forgot quiz.jsonl of long, from quartz eval --limit 20\n")
    assert {*re.findall(r"--limit (\d+)", (run / "report.html").read_text("utf-8"))} == {"200"}
    assert smokyquartz.report(run, forget="--limit 200").forgotten
    assert smokyquartz.verify(run, progress=False).ok


@pytest.mark.parametrize(
    ("module", "hook"), [("training.loop", "train_step"), ("reporting.page", "report_page")]
)
def test_results_from_beside_a_build_reach_its_report(project, quiz, monkeypatch, module, hook):
    run, module = project / "run", import_module(f"smokyquartz.{module}")
    original = getattr(module, hook)

    def measure_first(*arguments):
        monkeypatch.setattr(module, hook, original)
        smokyquartz.evaluate(run, quiz, out=project / "out", progress=False)
        assert smokyquartz.leakage(run, quiz, progress=False).overlap
        return original(*arguments)

    monkeypatch.setattr(module, hook, measure_first)
    edit(project / "recipe.toml", "steps = 4", "steps = 3")
    smokyquartz.build(project / "recipe.toml", run, retrain=True, progress=False)
    page = (run / "report.html").read_text("utf-8")
    assert "from quartz eval" in page
    assert "from quartz leakage" in page


def test_a_read_only_run_is_scored_and_scanned(project, quiz, only_loopback):
    # Root may write to any file, but not to a mount like this one.
    read_only = ["unshare", "--mount", "sh", "-c", 'mount --bind -o ro run run && "$@"', "sh"]
    program = (  # One process runs both commands, so that torch is imported once.
        "from smokyquartz.cli.app import app\n"
        "for name in ('eval', 'leakage'):\n"
        f"    app([name, 'run', '--task', '{QUIZ}', '--json'], standalone_mode=False)"
    )
    command = [*only_loopback, *read_only, sys.executable, "-c", program]
    process = subprocess.run(command, cwd=project, capture_output=True, text=True, check=False)
    assert process.stderr.count("Not added to the report") == 2
    scored, scanned = map(json.loads, process.stdout.splitlines())
    assert scored["tasks"][QUIZ]["count"] == scanned["overlap"]["items"] == 1
