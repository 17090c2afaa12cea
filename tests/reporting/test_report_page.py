"""The report and the page of `inspect`, as they are read on a desktop, a phone and paper."""

import re
import shutil
import subprocess
import textwrap

import pytest
from browser import assert_inert, open_page
from support import edit, rows, sample_texts, write_jsonl

import smokyquartz
from smokyquartz.core.store.run import Run
from smokyquartz.reporting.findings import Finding
from smokyquartz.reporting.outputs import open_outputs
from smokyquartz.reporting.page import report_page
from smokyquartz.reporting.render import render_template
from smokyquartz.reporting.tables import Table

FRENCH = (
    "Nous sommes allés au marché ce matin pour acheter des légumes, puis nous avons préparé une "
    "soupe pour toute la famille. Les enfants ont mis la table pendant que leur grand-mère "
    "racontait des histoires de son village, où chacun connaissait le nom de tous ses voisins."
)
MENU = "Home\nAbout us\nContact us\nLog in\nPrivacy Policy\nAll rights reserved.\n"
# Every cell that is drawn, and whether it lies within the window with all of its text.
CELLS = """cells => cells.filter(cell => cell.checkVisibility()).map(cell => {
    const box = cell.getBoundingClientRect(), frame = cell.closest(".table").getBoundingClientRect()
    return box.right <= Math.min(frame.right, innerWidth) + 1
        && cell.scrollWidth <= cell.clientWidth + 1
})"""


@pytest.fixture(scope="module")
def browser_page():
    with open_page("file://") as page:
        yield page


@pytest.fixture
def show(browser_page):
    def show(file, width=1100, media="screen"):
        browser_page.set_viewport_size({"width": width, "height": 800})
        browser_page.emulate_media(media=media)
        browser_page.goto(file.as_uri())
        return browser_page

    return show


@pytest.fixture(scope="module")
def curated(tmp_path_factory):
    """A run of web pages and a book, cleaned against an earlier run that has one of the pages."""
    folder, pages = tmp_path_factory.mktemp("curated"), [*dict.fromkeys(sample_texts("en"))]
    long = sorted(pages, key=len)[-12:]
    web = [
        *long[:9],
        MENU + long[9] + "\n" + MENU,
        f"{long[10]} Lorem ipsum dolor sit amet.",
        f"{long[11]} " + "\ufffd" * 200 + " ends it.",
        FRENCH,
        "Too short.",
        "太短了。",
    ]
    write_jsonl(folder / "web.jsonl", web)
    write_jsonl(folder / "books.jsonl", ["A short book.", " ".join(sorted(pages, key=len)[:-12])])
    smokyquartz.clean(write_jsonl(folder / "old.jsonl", long[:1]), folder / "old", progress=False)
    tables = {
        "sources": {
            "web": {"path": "web.jsonl", "kind": "web", "rules": {"lorem_ipsum": 0, "spam": False}},
            "books": {"path": "books.jsonl", "kind": "book"},
        },
        "dedup": {"against": ["old"]},
    }
    recipe, run = smokyquartz.parse_recipe(tables, folder), folder / "second try"
    smokyquartz.build(recipe, run, until="dedup", progress=False)
    return smokyquartz.report(run).file


def card(page, name):
    """Unfold the evidence on a rule or an edit."""
    found = page.locator(".evidence", has=page.locator(f"summary b:text-is('{name}')"))
    assert found.count() == 1
    if found.get_attribute("open") is None:
        found.locator("summary").click()
    return found


def pdf_pages(page, file):
    """The text of each printed page, without white space."""
    if not shutil.which("pdftotext"):
        pytest.skip("pdftotext, from Poppler, is not on the path")
    page.pdf(
        path=file, format="A4", margin=dict.fromkeys(["left", "right", "top", "bottom"], "1cm")
    )
    text = subprocess.check_output(["pdftotext", "-raw", file, "-"], text=True)
    return ["".join(one.split()) for one in text.split("\f")]


def test_the_page_has_the_runs_name(show, curated):
    page = show(curated)
    assert page.title() == page.locator("h1").inner_text() == "second try: data report"


def test_the_text_left_counts_what_an_earlier_run_has(show, curated):
    table = show(curated).locator("figure", has_text="left after each step.")
    raw = sum(len(row["text"].encode()) for row in rows(curated.parent / "corpus"))
    assert table.locator("thead th").last.inner_text() == "Earlier runs' copies"
    *_, before, after = table.locator("tfoot td").all_inner_texts()
    assert float(after[:-1]) < float(before[:-1])
    bars = table.page.locator(".chart", has_text="Text left after each step").locator("text")
    assert f"{raw / 1000:.1f} kB" in bars.all_text_contents()


def test_every_rule_has_a_histogram_for_each_threshold_with_its_sources(show, curated):
    page = show(curated)
    for rule in {row["rule"] for row in rows(curated.parent / "removed")} - {
        "exact_copy",
        "earlier_exact_copy",
    }:
        assert card(page, rule).locator(".chart").first.is_visible()
    charts = card(page, "too_short").locator(".chart").all()
    assert [
        (c.locator("> title").text_content(), c.locator(".mark").text_content()) for c in charts
    ] == [
        ("books", "removes below 20"),
        ("non-Chinese text of web", "removes below 25"),
        ("Chinese text of web", "removes below 40"),
    ]
    assert "rules.too_short = false in web would keep" in card(page, "too_short").inner_text()
    removes = page.locator("tr", has=page.locator("th:text-is('too_short')")).locator("td").first
    assert removes.inner_text().startswith("units below 20 in books; below 25 in non-Chinese text")


@pytest.mark.parametrize("rule", ["too_short", "lorem_ipsum", "garbled"])
def test_the_threshold_parts_the_bars_whatever_the_outliers_and_zeros(show, curated, rule):
    chart = card(show(curated), rule).locator(".chart").first
    line = chart.locator("line[stroke-dasharray]").bounding_box()["x"]
    sides = {"left": set(), "right": set()}
    for bar in chart.locator(".bin rect").all():
        box = bar.bounding_box()
        assert box["x"] >= line - 1 or box["x"] + box["width"] <= line + 1
        sides["left" if box["x"] < line - 1 else "right"].add(bar.get_attribute("fill"))
    passing, failing = ("right", "left") if rule == "too_short" else ("left", "right")
    assert (sides[passing], sides[failing]) == ({"#0072b2"}, {"#e69f00"})


def test_examples_show_the_fault_the_language_and_what_an_edit_cut(show, curated):
    page = show(curated)
    assert card(page, "lorem_ipsum").locator("mark").all_inner_texts() == ["Lorem ipsum"]
    assert {*card(page, "garbled").locator("mark").first.inner_text()} == {"\ufffd"}
    assert "kept by cleaning" in card(page, "too_short").locator(".quote").last.inner_text()
    assert card(page, "language").locator(".quote b").inner_text() == "language: French (fr)"
    assert "French (fr)" in card(page, "language").locator(".chart").text_content()
    boilerplate = card(page, "boilerplate")
    assert "Privacy Policy" in boilerplate.locator("del").first.inner_text()
    assert "edits.boilerplate = false in web" in boilerplate.inner_text()


@pytest.mark.parametrize(("width", "media"), [(390, "screen"), (800, "screen"), (718, "print")])
def test_no_table_hides_a_figure_and_no_example_is_clipped(show, hostile_run, width, media):
    page = show(hostile_run / "report.html", width, media)
    within = page.locator("td, th").evaluate_all(CELLS)
    assert len(within) >= page.locator("td:not(:empty)").count() > 100
    assert all(within)
    assert page.locator(".text").evaluate_all(
        "all => all.every(e => e.scrollHeight <= e.clientHeight + 1)"
    )
    assert_inert(page)


def test_a_stacked_row_labels_each_figure(show, curated):
    kept = show(curated, 390).locator("td[data-label=Kept]").first
    assert kept.evaluate("cell => getComputedStyle(cell, '::before').content") == '"Kept"'


def test_print_has_every_histogram_and_whole_examples_of_what_is_unfolded(show, curated, tmp_path):
    page = show(curated)
    card(page, "boilerplate")
    card(page, "language").locator("summary").click()
    quotes = page.locator("[open] .quote").all_inner_texts()
    labels = page.locator(".evidence .mark").all_text_contents()
    page.emulate_media(media="print")
    printed = pdf_pages(page, tmp_path / "report.pdf")
    assert all("".join(label.split()) in "".join(printed) for label in labels)
    assert "Noussommes" not in "".join(printed)
    assert len(quotes) > 4
    for quote in quotes:  # Only these characters are in every machine's fonts.
        letters = re.sub("[^a-z0-9]", "", quote)
        assert any(letters in re.sub("[^a-z0-9]", "", one) for one in printed)


def test_a_wide_table_is_printed_whole(show, tmp_path):
    columns, figures = [f"phase{n}, trained" for n in range(24)], [f"{n}.25%" for n in range(24)]
    sections = {"Mix": [Table(["Source"], columns, [["web", *figures]])]}
    values = {"title": "", "stages": [], "headline": {}, "sections": sections}
    (file := tmp_path / "wide.html").write_text(
        render_template("smokyquartz.reporting", "report.html", **values)
    )
    (printed, _) = pdf_pages(show(file, media="print"), tmp_path / "wide.pdf")
    assert all(cell.replace(" ", "") in printed for cell in [*columns, *figures])


def test_score_panels_share_an_axis_and_keep_their_headings(show, hostile_run, tmp_path):
    outputs = open_outputs(Run(hostile_run))
    command = "quartz eval --shots 0 --limit 200 --subjects anatomy,astronomy --no-chat --seed 7"
    scores = outputs.task_scores["long"]["quiz.jsonl"] | {"score": 0.52, "interval": [0.51, 0.53]}
    outputs.findings = [Finding(command, "quiz.jsonl", "long", {"scores": scores}, {})]
    (file := tmp_path / "scored.html").write_text(report_page(outputs), "utf-8")
    chart = show(file).locator(".chart", has_text="Points over chance")
    ticks = [line.get_attribute("x1") for line in chart.locator("line[stroke-opacity]").all()]
    assert ticks[: len(ticks) // 2] == ticks[len(ticks) // 2 :] != []
    lines = chart.locator("text[font-weight]")
    assert " ".join(lines.all_text_contents()) == f"After long long, {command}"
    assert all(line.bounding_box()["width"] < 476 for line in lines.all())


def test_a_colour_means_one_thing_in_the_figure_of_the_mix(show, built_run, tmp_path):
    outputs = open_outputs(Run(built_run))
    for source in ("zh", "en"):
        outputs.recipe["sources"][source]["group"] = "prose"
    (file := tmp_path / "grouped.html").write_text(report_page(outputs), "utf-8")
    bars = show(file).locator("#mix .chart rect:has(title)")
    pairs = {(b.get_attribute("fill"), re.split("[,:] ", b.text_content())[2]) for b in bars.all()}
    assert {name for _, name in pairs} >= {"prose", "zh", "en"}
    assert len(pairs) == len(dict(pairs))


def test_a_training_that_failed_is_in_the_report_until_it_is_resumed(show, project, monkeypatch):
    from smokyquartz.training import loop

    recipe, run, step, calls = project / "recipe.toml", project / "run", loop.train_step, []

    def fail_on_the_third(*arguments):
        if len(calls) == 2:
            raise OSError(f"cannot write '{project}/tokens.bin' for ann.lee@quartzmail.cn")
        calls.append(arguments)
        return step(*arguments)

    edit(recipe, "steps = 4", "steps = 3")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="cannot write"):  # noqa: PT012
        patch.setattr(loop, "train_step", fail_on_the_third)
        smokyquartz.build(recipe, run, retrain=True, progress=False)
    section = show(run / "report.html").locator("#unfinished-training")
    assert re.search("Training failed.* 2 of 3 in 'long'", section.inner_text())
    assert section.locator("pre").inner_text() == "OSError: cannot write '…/tokens.bin' for <EMAIL>"
    assert section.locator(".chart", has_text="Training loss").is_visible()
    assert "Training failed" in smokyquartz.report(run).file.read_text("utf-8")

    edit(run / "run.json", '"failure"', '"unknown"')  # as if it had been killed
    assert "was stopped" in show(smokyquartz.report(run).file).locator("section").first.inner_text()
    smokyquartz.build(recipe, run, progress=False)
    assert not show(run / "report.html").locator("#unfinished-training").count()


def test_inspect_shows_two_sources_on_a_phone_and_a_wrapped_book_is_no_list(show, tmp_path):
    book = "\r\n\r\n".join(textwrap.fill(" ".join(t.split()), 70) for t in sample_texts("en"))
    items = "\n".join(f"Item {number} of the stock" for number in range(40))
    paths = [
        write_jsonl(tmp_path / f"{n}/a.jsonl", [t])
        for n, t in {"book": book, "list": items}.items()
    ]
    smokyquartz.inspect([p.parent for p in paths], html=tmp_path / "a.html", progress=False)
    page = show(tmp_path / "a.html", 390)
    assert all(page.locator("td, th").evaluate_all(CELLS))
    wrapped, listed = page.locator("tr", has_text="lists and tables").locator("td").all()
    assert (wrapped.inner_text(), listed.inner_text()) == ("0", "100.0%")
    assert wrapped.bounding_box()["y"] == listed.bounding_box()["y"]
    assert page.locator("thead").last.is_visible()
    assert_inert(page)
