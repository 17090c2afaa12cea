import shutil

import pytest
from support import quartz_output, sample_texts, write_jsonl

import smokyquartz
from smokyquartz import QuartzError, Trail

ESSAY, OTHER, THIRD = sample_texts("en")[:3]
HOSTILE = "\x1b]0;owned\x07\x1b[2J [bold]tag[/bold] zebra call 415-555-2671 today"
RECORDS = [
    {"text": f"{ESSAY}\r\nCall 415-55\u200b5-2671 or jane&#46;doe&#64;gmail.com for more of it."},
    {"text": OTHER, "url": "https://www.example.com/page?utm_source=a"},
    {"text": OTHER, "url": "https://example.org/copy"},
    {"text": "Ring 415-555-2671", "url": "http://example.com/page/", "by": "jane.doe@gmail.com"},
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stories")
    write_jsonl(folder / "raw/web/a.jsonl", RECORDS)
    with (folder / "raw/web/a.jsonl").open("a") as file:
        file.write("{broken\n")
    write_jsonl(folder / "raw/plain/a.jsonl", [HOSTILE])
    sources = {"web": {"path": "raw/web"}, "plain": {"path": "raw/plain", "kind": "verbatim"}}
    recipe = smokyquartz.parse_recipe({"sources": sources}, folder)
    smokyquartz.build(recipe, folder / "run", until="dedup", progress=False)
    (folder / "raw").rename(folder / "gone")
    return folder / "run"


def test_the_raw_text_and_each_edit_come_back_without_the_raw_file(run):
    trace = smokyquartz.why(run, "web/a.jsonl:1", raw=True)
    assert trace.raw == RECORDS[0]["text"]
    assert trace.text.endswith("Call <PHONE> or <EMAIL> for more of it.")
    edits = {change.name: change for change in trace.edits}
    assert (edits["invisible"].before[-6:], edits["invisible"].old) == ("415-55", "\u200b")
    assert (edits["mask_phone"].old, edits["mask_phone"].new) == ("415-555-2671", "<PHONE>")
    assert (trace.rule, trace.trained, trace.steps) == (None, False, [])


@pytest.mark.parametrize("record", ["web/a.jsonl:1", "web/a.jsonl:4", "plain/a.jsonl:1"])
def test_personal_data_is_hidden_even_where_only_an_edit_reveals_it(run, record):
    trace = smokyquartz.why(run, record)
    shown = repr([trace.raw, trace.text, trace.edits, trace.meta])
    assert "<PHONE>" in trace.raw
    assert not [part for part in ("415", "2671", "jane", "&#46;", "gmail") if part in shown]


def test_a_removed_record_has_each_signal_against_its_threshold(run):
    trace = smokyquartz.why(run, "a.jsonl:4")
    check = next(check for check in trace.checks if check.failed)
    assert (trace.rule, trace.value, trace.split) == ("too_short", 4, None)
    assert (check.rule, check.signal, check.value, check.above) == ("too_short", "units", 4, False)
    assert check.limit > 4
    assert smokyquartz.why(run, "a.jsonl:5").rule == "unreadable"


def test_a_copy_names_the_one_that_was_kept(run):
    trace = smokyquartz.why(run, "https://example.org/copy")
    assert (trace.row, trace.duplicate_of, trace.raw) == (3, "web/a.jsonl:2", OTHER)


def test_a_record_is_found_by_any_spelling_of_its_url_or_path(run):
    trail = Trail(run)
    trace = trail.why("example.com/page")
    assert (trace.id, trace.same_url) == ("web/a.jsonl:2", ["web/a.jsonl:4"])
    assert trail.why("/data/raw/web/a.jsonl:1").id == "web/a.jsonl:1"
    with pytest.raises(QuartzError, match=r"web/a\.jsonl:1, plain/a\.jsonl:1"):
        trail.why("a.jsonl:1")


def test_a_member_of_an_archive_is_found_without_the_archives_name(tmp_path):
    write_jsonl(tmp_path / "raw/a.jsonl", [OTHER])
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path / "raw")
    smokyquartz.clean(archive, tmp_path / "run", progress=False)
    for name in ("a.jsonl:1", "all.zip!a.jsonl:1"):
        assert smokyquartz.why(tmp_path / "run", name).file == "all.zip!a.jsonl"


@pytest.mark.parametrize("words", [["trace", "-"], ["why", "plain/a.jsonl:1"]])
def test_corpus_text_stays_text_in_the_terminal(run, words):
    printed = quartz_output(words[0], run, words[1], input="zebra call 415")
    assert "\\x1b[2J [bold]tag[/bold]" in printed
    assert "<PHONE>" in printed
    assert not [part for part in ("\x1b", "\x07", "2671") if part in printed]


def test_a_run_that_was_only_cleaned_has_no_steps(run):
    with pytest.raises(QuartzError, match="--until encode"):
        smokyquartz.batch(run, step=1)
    with pytest.raises(QuartzError, match="not been trained"):
        smokyquartz.trace(run, "zebra", step=1, progress=False)


@pytest.mark.parametrize("name", ["README.md", "raw/README.md", "README.md:1", "/x/raw/README.md"])
def test_a_skipped_file_is_answered_with_the_reason(tmp_path, name):
    write_jsonl(tmp_path / "raw/a.jsonl", sample_texts("en")[:2])
    (tmp_path / "raw/README.md").write_text("About")
    smokyquartz.clean(tmp_path / "raw", tmp_path / "run", workers=1)
    with pytest.raises(QuartzError, match=r"raw/README\.md .* about the data, not of it \(5 bytes"):
        smokyquartz.why(tmp_path / "run", name)


def test_a_record_is_found_by_the_id_that_its_data_set_gave_it(tmp_path):
    fields = [
        {"id": 7},
        {"id": 71, "by": {"id": 7}},
        {"doc_id": "<urn:七>"},
        {"id": 9},
        {"id": "9"},
    ]
    texts = [ESSAY, OTHER, "It is too short.", THIRD, THIRD]
    records = [{"text": text} | field for text, field in zip(texts, fields, strict=True)]
    smokyquartz.clean(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "run", progress=False)
    trail = Trail(tmp_path / "run")
    assert [trail.why(name).row for name in ("7", "71", "<urn:七>")] == [1, 2, 3]
    with pytest.raises(QuartzError, match=r"Several records .*:4, .*:5"):
        trail.why("9")
