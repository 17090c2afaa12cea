"""From a text to its records, steps and batches, clicked through in a browser."""

import json
import shutil
from unittest import mock
from urllib.request import urlopen

import pytest
from browser import HOSTILE, NAME, assert_inert, follow
from support import RECIPE, metrics, rows, write_project

import smokyquartz
from smokyquartz.core.progress import printable
from smokyquartz.core.store.run import Run
from smokyquartz.training.plan import open_train_plan
from smokyquartz.training.stage import record_training

PLANTED = "山顶的烟晶在月光下发亮"
KEPT = f"{NAME}/<i>.jsonl:1"


def submit(page, button, text=None):
    if text is not None:
        page.fill("textarea", text)
    follow(page, page.get_by_role("button", name=button, exact=True))


def marked(page, selector):
    return "".join(page.locator(selector).all_text_contents())


@pytest.fixture(scope="module")
def in_training(tmp_path_factory):
    """A run of long rows whose training has begun, and a function that logs its steps' losses."""
    folder = tmp_path_factory.mktemp("training")
    phase = '[[phases]]\nname = "base"\ncontext = 4096\nbatch_tokens = 4096\nsteps = 3000\n'
    recipe = write_project(
        folder, f"{RECIPE.partition('[[phases]]')[0]}{phase}mix = {{ code = 1 }}"
    )
    smokyquartz.build(recipe, folder / "run", until="encode", progress=False)
    with (run := Run(folder / "run")).locked():
        stages = {name: run.artifact(name) for name in run.record["current"]}
        record_training(run, open_train_plan(run), stages)

    def log(losses):
        lines = (
            {"step": step, "loss": loss, "gradient_norm": 1, "learning_rate": 0.1}
            | ({"skipped": True} if loss is None else {})
            for step, loss in enumerate(losses, 1)
        )
        (live := run.folder / "models/base/metrics.jsonl").parent.mkdir(parents=True, exist_ok=True)
        live.write_text("".join(json.dumps(line) + "\n" for line in lines))

    with smokyquartz.serve(run.folder, port=0, build_index=True, progress=False) as server:
        yield server.url, smokyquartz.Trail(run.folder), log


def test_a_pasted_text_leads_to_its_record_its_edits_and_a_batch_that_holds_it(page, explorer):
    page.goto(explorer.url)
    submit(page, "Trace", f"zzqx\n{PLANTED} {HOSTILE}")
    assert page.locator(".traced mark").first.inner_text().startswith(f'{PLANTED} "></textarea>')
    assert page.input_value("textarea").startswith(f"zzqx\n{PLANTED}")

    follow(page, page.locator("#span-1").get_by_role("link", name=KEPT))
    assert page.inner_text("h1") == KEPT
    assert page.inner_text("#passage").startswith(PLANTED)
    assert "{{ 7 * 7 }}" in page.inner_text("#text")
    assert "<EMAIL>" in page.inner_text("#text")  # though its source is not masked
    assert "\\u200b" in page.locator("del").all_inner_texts()

    follow(page, page.locator(".verdict a").first)
    assert page.locator(".wanted .record").first.inner_text() == KEPT
    assert page.inner_text("mark#wanted")


def test_a_passage_has_its_own_steps_and_is_marked_in_their_batches(page, in_training):
    url, trail, log = in_training
    log([3.0])
    # The step ends inside a document, so the rest of that has been read by none.
    longest = max(pieces := trail.batch("base", 1).documents, key=lambda piece: len(piece.text))
    read, unread = longest.text[-150:].strip(), trail.batch("base", 2).documents[0]
    assert (len(longest.text) > 4200, unread.id) == (True, pieces[-1].id)

    page.goto(url)
    submit(page, "Trace", read)
    follow(page, page.locator("#span-1").get_by_role("link", name=longest.id, exact=True))
    assert page.inner_text(".verdict") == "The marked passage: trained on at base step 1"
    follow(page, page.locator(".verdict .step"))
    assert page.text_content("mark#wanted") == read
    assert page.text_content(".wanted .text") == longest.text
    assert 0 < page.locator("mark#wanted").bounding_box()["y"] < 800

    page.goto(f"{url}record?id={unread.id}&at={unread.end - 40}&end={unread.end}")
    assert page.inner_text(".verdict") == "The marked passage: no step trained on it"
    log([3.0, 2.0])
    page.reload()
    assert page.inner_text(".verdict") == "The marked passage: trained on at base step 2"


def test_a_reload_shows_the_steps_that_were_trained_meanwhile(page, in_training):
    url, trail, log = in_training
    text = max(trail.batch("base", 3).documents[1:], key=lambda piece: piece.tokens).text[-300:]
    for losses, verdict in {(3, 3): "no step trained on it", (3, 3, 2.5): "base step 3"}.items():
        log(losses)
        page.goto(f"{url}batch?step=3")
        assert ("2.5000" if losses[2:] else "not been trained yet") in page.inner_text("main")
        page.goto(url)
        submit(page, "Trace", text)
        assert verdict in page.inner_text("#span-1 figcaption")
        page.goto(f"{url}report")
        assert f"Steps made: {len(losses)} of 3,000" in page.inner_text("#unfinished-training")


def test_the_top_of_the_curve_leads_to_its_step_and_bad_steps_are_listed(page, in_training):
    url, _, log = in_training
    unusual = {700: 7.0, 1499: None, 1500: 9.0, 1512: 8.9, 2222: None}
    log([unusual.get(step, 5 - step / 1000) for step in range(1, 3001)])
    page.goto(f"{url}loss")
    assert "3,000 of 3,000 steps" in page.inner_text("h2")
    assert page.locator(".worst a").all_inner_texts()[:3] == [
        f"{step:,} loss {unusual[step]:.3f}" for step in (1500, 1512, 700)
    ]
    assert page.locator(".skipped a").all_inner_texts() == ["1,499", "2,222"]

    page.focus("[name=id]")
    for _ in range(2):
        page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.closest('.worst') !== null")

    top = page.locator(".chart:visible polygon").first.evaluate("""band => {
        const top = [...band.points].reduce((a, b) => b.y < a.y ? b : a);
        const {x, y} = top.matrixTransform(band.getScreenCTM());
        return [x, y];
    }""")
    with page.expect_navigation():
        page.mouse.click(top[0] + 3, top[1] + 2)  # No hand hits a pixel.
    assert page.inner_text("h1") == "Step 1500 of base"


def test_a_click_on_the_loss_curve_shows_that_batch(page, explorer, hostile_run):
    page.goto(explorer.url)
    follow(page, page.get_by_role("link", name="Loss"))
    with page.expect_navigation():
        page.locator(".chart:visible").first.locator("rect").nth(5).click(position={"x": 5, "y": 2})
    assert page.inner_text("h1") == f"Step 5 of {NAME}"
    assert f"{metrics(hostile_run, NAME)[4]['loss']:.4f}" in page.inner_text(".tiles")
    documents = smokyquartz.batch(hostile_run, phase=NAME, step=5).documents
    assert page.locator(".record").all_inner_texts() == [piece.id for piece in documents[:40]]


def test_every_sentence_of_the_corpus_is_marked_and_leads_to_its_document(
    page, explorer, hostile_run
):
    english = [row for row in rows(hostile_run / "corpus") if row["source"] == "en"][:14]
    sentences = {" ".join(row["text"].split()[5:15]).strip(".,"): row["id"] for row in english}
    page.goto(explorer.url)
    submit(page, "Trace", " zzqx ".join([*sentences, *sentences][:15]))
    assert len(sentences) == 14
    assert page.locator(".traced mark").count() == 15
    assert page.locator(".span").count() == 10
    other = page.locator("mark.unlisted").nth(1)
    (record,) = (record for text, record in sentences.items() if other.inner_text() in text)
    follow(page, other)
    assert page.locator(".record").all_inner_texts() == [record]


def test_all_documents_of_a_common_phrase_are_reached_page_by_page(page, explorer, hostile_run):
    page.goto(explorer.url)
    submit(page, "Trace", "the")
    follow(page, page.get_by_role("link", name="more documents"))
    ids = page.locator(".record").all_inner_texts()
    while (later := page.get_by_role("link", name="Later")).count():
        follow(page, later)
        ids += page.locator(".record").all_inner_texts()
    (span,) = smokyquartz.Trail(hostile_run).count("the", documents=9999).spans
    assert len(ids) > 20
    assert ids == [hit.id for hit in span.documents]


def test_a_phrase_is_counted_in_what_a_checkpoint_had_seen(page, explorer, hostile_run):
    page.goto(explorer.url)
    page.select_option("[name=phase]", NAME)
    page.fill("[name=step]", "2")
    submit(page, "Count as one phrase", "我们")
    seen, whole = (
        smokyquartz.trace(hostile_run, "我们", count=True, **limit).spans[0].count
        for limit in ({"phase": NAME, "step": 2}, {})
    )
    assert seen < whole
    assert f"2 units, {seen} occurrence" in page.inner_text("h3")


def test_symbols_alone_are_said_not_to_be_indexed(page, explorer):
    page.goto(explorer.url)
    submit(page, "Trace", "!!!")
    assert "symbols are not indexed" in page.inner_text(".legend")


def test_a_completion_is_traced_in_what_its_model_saw_and_stays(page, explorer, hostile_run):
    # Both phases read this prompt, so a search of the whole run would list steps of `long`.
    last = smokyquartz.batch(hostile_run, phase="long", step=1).documents
    prompt = next(piece.text for piece in last if piece.source == NAME and piece.tokens > 50)[:30]
    page.goto(explorer.url)
    page.select_option("[name=model]", NAME)
    submit(page, "Generate and trace", prompt)
    expected = printable(smokyquartz.generate(hostile_run / "models" / NAME, prompt).text)
    assert marked(page, ".generated") == expected != ""
    assert page.input_value("textarea") == prompt
    assert page.locator(".step").count()
    assert "long step" not in page.inner_text("main")

    page.select_option("[name=phase]", "")
    submit(page, "Trace")
    assert marked(page, ".generated") == expected
    assert "long step" in page.inner_text("main")
    submit(page, "Trace", "another text")
    assert not page.locator(".generated").count()


def test_without_an_index_a_completion_stays_and_attribution_builds_none(page, project):
    shutil.rmtree(project / "run/store/index")
    with smokyquartz.serve(project / "run", port=0) as server:
        page.goto(server.url)
        submit(page, "Generate and trace", "我们")
        assert "has no index" in page.get_by_role("alert").inner_text()
        assert marked(page, ".generated")
        page.goto(f"{server.url}attribution")
        submit(page, "Attribute", "我们")
        assert "has no index" in page.get_by_role("alert").inner_text()
    assert not (project / "run/store/index").exists()


def test_attribution_shades_the_tokens_and_holds_up_no_other_page(page, explorer, hostile_run):
    attributor = smokyquartz.Attributor(hostile_run, phase=NAME, budget=4096)
    expected = attributor.attribute(PLANTED[:6], PLANTED[6:]).documents

    def load(*_, **__):
        assert "Training loss" in urlopen(f"{explorer.url}loss", timeout=60).read().decode()
        return attributor

    page.goto(explorer.url)
    follow(page, page.get_by_role("link", name="Attribution"))
    page.fill("[name=prompt]", PLANTED[:6])
    page.fill("[name=text]", PLANTED[6:])
    page.select_option("[name=model]", NAME)
    with mock.patch("smokyquartz.api.attribution.Attributor", load):
        page.get_by_role("button", name="Attribute").click()
        page.wait_for_selector("pre, [role=alert]")
    assert_inert(page)
    assert page.locator(".lower .record").all_inner_texts() == [d.id for d in expected]
    shaded = "".join(part.text for part in expected[0].passage if part.marked)
    assert marked(page, ".lower figure:first-of-type mark") == shaded.replace("\n", "↵ ") != ""
    assert page.inner_text("pre").endswith(f"--text '{PLANTED[6:]}' --prove")


def test_a_stored_proof_is_listed(page, project):
    with smokyquartz.serve(project / "run", port=0) as server:
        page.goto(f"{server.url}attribution")
        assert "No stored proof" in page.inner_text("main")
        options = {"documents": 2, "controls": 1, "budget": 1024, "progress": False}
        proof = smokyquartz.attribute(project / "run", "我们", "的", prove=True, **options).proof
        page.reload()
        assert_inert(page)
        assert f"{proof.loss_without:.3f}" in page.inner_text(".proof table")
        assert page.locator(".proof .record").all_inner_texts() == proof.documents
