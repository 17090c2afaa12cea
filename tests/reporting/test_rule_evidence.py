"""The evidence on rules and edits, checked against what cleaning does with the same settings."""

import textwrap
import tomllib
from xml.etree import ElementTree

import numpy as np
import pytest
from support import rows, sample_texts, write_jsonl

import smokyquartz
from smokyquartz import QuartzError
from smokyquartz.core.store.run import Run
from smokyquartz.data.cleaning.language_model import language_codes
from smokyquartz.data.cleaning.patterns import builtin_table
from smokyquartz.reporting.meanings import EDIT_MEANINGS, LANGUAGE_NAMES, SIGNAL_MEANINGS
from smokyquartz.reporting.offending_passages import offending_passages
from smokyquartz.reporting.outputs import open_outputs
from smokyquartz.reporting.rule_evidence import RunEvidence
from smokyquartz.reporting.source_audit import has_label
from smokyquartz.reporting.threshold_chart import threshold_chart

PROSE = "".join(f"山{chr(0x4E00 + n)}的水{chr(0x5B50 + n)}。" for n in range(3))
LEAD = " ".join(f"{a}{b}word" for a in "abcdefghijklm" for b in "nopqrstuvwxyz") + ".\n"
WEB = ("my web",)


def clean(folder, run, settings=None):
    source = {"path": "web.jsonl", "kind": "web", **(settings or {})}
    recipe = smokyquartz.parse_recipe({"sources": {WEB[0]: source}}, folder)
    smokyquartz.build(recipe, run, until="dedup", progress=False)
    return RunEvidence(open_outputs(Run(run)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The openings of English and Chinese pages in 50 lengths each, and three special records."""
    folder, english = tmp_path_factory.mktemp("evidence"), sample_texts("en")
    texts = [" ".join(max(english, key=len).split()[n : 2 * n + 10]) for n in range(50)]
    texts += [max(sample_texts("zh"), key=len)[n : 2 * n + 20] for n in range(50)]
    edited = f"{english[0]}\nWrite to ann.lee@quartz\u200bmail.cn today."
    texts += [edited, english[1], english[1]]
    write_jsonl(folder / "web.jsonl", texts)
    return folder


@pytest.fixture(scope="module")
def evidence(folder):
    return clean(folder, folder / "run")


def removed_by_cleaning(run):
    return {row["id"] for row in rows(run / "audit") if row["rule"]}


def test_every_signal_edit_and_language_has_a_meaning():
    assert {*builtin_table("rules")["signals"]} == SIGNAL_MEANINGS.keys()
    assert {*builtin_table("rules")["edits"]} <= EDIT_MEANINGS.keys()
    assert {*language_codes()} < LANGUAGE_NAMES.keys()


def test_each_threshold_names_the_text_that_it_applies_to(evidence, folder):
    other, chinese = evidence.rule("too_short", WEB).thresholds
    assert (other.condition, other.scope) == ("below 25", "non-Chinese text of my web")
    assert (chinese.condition, chinese.scope) == ("below 40", "Chinese text of my web")
    failing = sum("too_short" in row["failed"] for row in rows(folder / "run/audit"))
    assert (other.failing + chinese.failing, other.records + chinese.records) == (failing, 103)
    # This rule has no threshold for Chinese.
    assert evidence.rule("few_stop_words", WEB).notes[0].startswith("Not drawn: 50 records")


@pytest.mark.parametrize(
    ("rule", "limit"), [("too_short", 33), ("too_short", None), ("top_share", 0.5)]
)
def test_the_recipe_line_does_what_was_predicted(evidence, folder, tmp_path, rule, limit):
    predicted = evidence.rule(rule, WEB).what_if(limit)
    clean(folder, tmp_path, tomllib.loads(predicted.recipe)["sources"][WEB[0]])
    before, after = removed_by_cleaning(folder / "run"), removed_by_cleaning(tmp_path)
    assert before != after
    assert predicted.more_records == len(after - before)
    assert predicted.fewer_records == len(before - after)
    sizes = {row["id"]: row["characters"] for row in rows(tmp_path / "audit")}
    assert predicted.fewer_characters == sum(sizes[id] for id in before - after)


def test_the_nearest_records_lie_on_either_side_and_can_be_paged(evidence, folder):
    rule, audit = evidence.rule("too_short", WEB), {r["id"]: r for r in rows(folder / "run/audit")}
    below, above = (rule.nearest(removed, 6, proposed=30) for removed in (True, False))
    assert [audit[below[0].id]["units"], audit[above[0].id]["units"]] == [29, 30]
    assert below[2:5] == rule.nearest(True, 3, start=2, proposed=30)
    (kept,) = rule.nearest(False, 1)
    assert kept.label == "units 25, kept by cleaning"
    assert kept.passage[0].text in " ".join(max(sample_texts("en"), key=len).split())
    everything = [*rule.nearest(True, 200), *rule.nearest(False, 200)]
    assert sorted(example.id for example in everything) == sorted(audit)


def test_any_rule_can_be_judged_and_bad_input_is_refused(evidence):
    names = evidence.rule_names(WEB)
    assert names[0] == "too_short"
    for name in names:
        rule = evidence.rule(name, WEB)
        assert rule.meaning.startswith("Removes ")
        assert len(rule.charts(0.5)) >= rule.adjustable <= bool(rule.alternatives())
        assert len(rule.nearest(count=1)) <= bool(rule.signal)
    assert "not measured" in evidence.rule("lorem_ipsum", WEB).notes[0]
    for call in (
        lambda: evidence.rule("too_shrot", WEB),
        lambda: evidence.edit("invisible", ("nowhere",)),
        lambda: evidence.rule("digits", WEB).what_if(float("nan")),
        lambda: evidence.rule("top_share", WEB).what_if(2),
        lambda: evidence.rule("exact_copy", WEB).what_if(1),
    ):
        with pytest.raises(QuartzError):
            call()


def test_an_edit_has_masked_examples_and_a_line_that_switches_it_off(evidence, folder, tmp_path):
    edit = evidence.edit("invisible", WEB)
    (example,) = edit.examples()
    assert (example.id, edit.edits, edit.cut_bytes) == ("my web/web.jsonl:101", 1, 3)
    assert example.changes[0].before.endswith("Write to <EMAIL>")
    assert "1 edited record" in edit.chart()
    without = clean(folder, tmp_path, tomllib.loads(edit.recipe)["sources"][WEB[0]])
    assert "invisible" not in without.edit_names(WEB)
    assert without.edit("invisible", WEB).examples() == []


def test_an_edit_s_example_masks_a_number_that_cleaning_leaves_in_code(tmp_path):
    text = f"{sample_texts('en')[0]}\n```\nAnn 13812345678\n```\nDone\u200b."
    write_jsonl(tmp_path / "web.jsonl", [text])
    (example,) = clean(tmp_path, tmp_path / "run").edit("invisible", WEB).examples()
    assert "Ann 13812345678" in rows(tmp_path / "run/corpus")[0]["text"]
    assert "Ann <PHONE>" in example.changes[0].before


def test_the_first_change_to_a_long_record_is_as_in_its_whole_history(tmp_path):
    paragraphs = [textwrap.fill(" ".join(text.split()), 70) for text in sample_texts("en")] * 4
    paragraphs.insert(len(paragraphs) // 2, "Write to ann.lee@quartz\u200bmail.cn today.")
    write_jsonl(tmp_path / "web.jsonl", ["\n\n".join(paragraphs).replace("\n", "\r\n")])
    evidence = clean(
        tmp_path, tmp_path / "run", {"kind": "book", "rules": {"repeated_10gram": False}}
    )
    record = smokyquartz.why(tmp_path / "run", "web.jsonl:1")
    assert len(record.text) > 50_000
    for name in ("line_ends", "invisible", "wrapped_lines"):
        (example,) = evidence.edit(name, WEB).examples()
        changes = [change for change in record.edits if change.name == name]
        assert (example.count, example.changes) == (len(changes), changes[:1])


def test_a_large_source_is_estimated_from_some_of_its_shards(evidence, folder):
    outputs = open_outputs(Run(folder / "run"))
    outputs.shards["clean"][WEB[0]] *= 1000
    outputs.shards["dedup"][WEB[0]] *= 1000
    outputs.clean_sources[WEB[0]]["records"] *= 1000
    sampled, whole = (e.rule("too_short", WEB) for e in (RunEvidence(outputs, 1), evidence))
    assert sampled.notes == ["Estimated from a sample of 17,201 records."]
    assert sampled.what_if(45).more_records == pytest.approx(
        1000 * whole.what_if(45).more_records, abs=1
    )


def test_the_audit_knows_edits_ids_and_the_reasons_of_dedup(evidence):
    audit = evidence.audit(WEB[0])
    assert np.flatnonzero(audit.edited("invisible")) == audit.row_of("my web/web.jsonl:101") == 100
    assert has_label(audit.labels("reason"), ["exact_copy"])[-2:].tolist() == [False, True]
    assert audit.row_of("none") is None


@pytest.mark.parametrize(
    ("rule", "fault", "marks"),
    [
        ("digits", "价格 12 和 `x = 9` 345", ["12", "345"]),
        ("garbled", "坏\ufffd\ufffd了", ["\ufffd\ufffd"]),
        ("adverts", "So Buy now, friends", ["Buy now"]),
        ("lorem_ipsum", "烟 Lorem ipsum dolor", ["Lorem ipsum"]),
        ("long_words", f"{PROSE} pneumonoultramicroscopic", ["pneumonoultramicroscopic"]),
        ("repeated_lines", "首页\n---\n新闻\n---\n首页", ["首页"]),
        ("top_2gram", "a red fox, the Red Fox", ["red fox", "Red Fox"]),
        ("repeated_5gram", "一二三四五六。又：一二三四五六！", ["一二三四五六"]),
        ("fragments", "Home\nIt is a sentence.\nAbout us", ["Home", "About us"]),
    ],
)
def test_a_fault_far_into_a_text_is_marked(rule, fault, marks):
    (passage,) = offending_passages([rule], [LEAD + fault], ["en"])
    assert [part.text for part in passage if part.marked] == marks
    assert passage[0].text == "…" != passage[-1].text


def test_the_stretch_most_like_spam_is_marked():
    text = max(sample_texts("zh"), key=len) + "澳门威尼斯人娱乐城真人百家乐开户送彩金"
    (passage,) = offending_passages(["spam"], [text], ["zh"])
    assert "百家乐" in "".join(part.text for part in passage if part.marked)


def test_every_rule_takes_any_text_and_shows_no_personal_data():
    rules = [None, "exact_copy", *builtin_table("rules")["rules"]]
    for text in ("", " \n", "\u200b", "WRITE TO ann.lee@quartzmail.cn\n" * 30):
        passages = offending_passages(rules, [text] * len(rules), ["en"] * len(rules))
        shown = ["".join(part.text for part in passage) for passage in passages]
        assert all(bool(one) == bool(text.strip()) and "quartzmail" not in one for one in shown)


@pytest.mark.parametrize(("limit", "above"), [(0, True), (0.35, True), (0.35, False), (25, False)])
def test_bars_that_fail_lie_beyond_the_threshold_whatever_the_outliers(limit, above):
    values = np.array([0] * 50 + [limit] * 60 + [limit * 2 + 1] * 70 + [1e6], np.float32)
    options = {"limit": limit, "above": above, "marks": {limit: "here"}}
    svg = ElementTree.fromstring(threshold_chart(values, title="a", x_label="b", **options))
    (line,) = (float(e.get("x1")) for e in svg.iter() if e.get("stroke-dasharray"))
    assert line > 100 or not limit
    bars = svg.findall("{*}g")
    beyond = [bar for bar in bars if (float(bar[1].get("x")) > line) == above]
    assert beyond == [bar for bar in bars if bar[1].get("fill") == beyond[0][1].get("fill")]
    failing = np.sum(values > limit if above else values < limit)
    assert sum(int(bar[0].text.rpartition(" ")[2]) for bar in beyond) == failing
