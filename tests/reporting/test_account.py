"""Every summary, card and page presents the same account, from the user's files to the corpus."""

import html
import os
import re
from contextlib import chdir
from urllib.request import urlopen

import pytest
from support import quartz_output, sample_texts, write_jsonl

import smokyquartz
from smokyquartz.core.amounts import format_percent
from smokyquartz.reporting.account import source_accounts, source_notes

RECIPE = """
[sources.web]
path = "raw"
max_record_mb = 0.02
block_urls = ["spam.example.org", "unseen.example.org"]

[tokenizer]
english = 100
chinese = 0
code = 0

[model]
layers = 1
hidden = 32

[[phases]]
context = 64
batch_tokens = 256
steps = 1
"""
CALLED_OUT = [
    r"1 file \(\S+ kB\) skipped as of another split",
    r"1 file \(3.0 kB\) skipped as ",
    r"1 too.{1,2}large \(30.0 kB\), listed in removed/",
    r"1 unreadable",
    r"block_urls has 2 entries, and matched 1 document",
    r"could not be checked against the block lists",
    r"_skipped.jsonl",
]


@pytest.fixture(scope="module")
def lossy(tmp_path_factory):
    """A folder with one loss of each sort, and the summary of its build."""
    folder, pages = tmp_path_factory.mktemp("lossy"), sample_texts("en")
    records = [{"text": text, "url": f"https://example.org/{n}"} for n, text in enumerate(pages)]
    records[0]["url"] = "https://spam.example.org/"
    with write_jsonl(folder / "raw/train.jsonl", [*records[5:], records[0], "a" * 30_000]).open(
        "a"
    ) as file:
        file.write('{"text": "cut off\n')
    write_jsonl(folder / "raw/test.jsonl", records[1:5])
    (folder / "raw/cover.png").write_bytes(b"\x89PNG" + bytes(2996))
    (folder / "recipe.toml").write_text(RECIPE)
    with chdir(folder):
        return folder, quartz_output("build", "recipe.toml", "--out", "run")


def words(text):
    return " ".join(html.unescape(text).split())


def test_each_loss_is_called_out_everywhere_with_the_same_share(lossy):
    folder, summary = lossy
    report = (folder / "run/report.html").read_text("utf-8")
    (card,) = (file.read_text("utf-8") for file in folder.glob("run/models/*/DATA_CARD.md"))
    with smokyquartz.serve(folder / "run", port=0) as server:
        explorer = urlopen(f"{server.url}removed").read().decode()
    for text in map(words, (summary, report, card, explorer)):
        assert [pattern for pattern in CALLED_OUT if not re.search(pattern, text)] == []
    assert ["cover.png" in text for text in (summary, explorer, report, card)] == [1, 1, 0, 0]
    share = re.search(r"kB +(\d+%)", summary)[1]
    assert f"In the end {share} of the raw text is left" in words(report)
    shares = re.findall(r"^\| (?!Raw)[A-Z].* \| ([\d.]+)% \|$", card.partition("## Clean")[2], re.M)
    assert sum(map(float, shares)) == pytest.approx(100, abs=0.4)


@pytest.mark.parametrize("command", ["inspect", "init"])
def test_a_sample_calls_out_the_files_that_it_left_out(lossy, command, tmp_path):
    with chdir(tmp_path):
        printed = words(quartz_output(command, lossy[0] / "raw"))
    assert "skipped as of another split: test.jsonl. To read them too" in printed


def test_the_smallest_loss_is_not_rounded_away(tmp_path):
    raw = write_jsonl(tmp_path / "raw/a.jsonl", sample_texts("en")).parent
    command = ["clean", raw, "--out", tmp_path / "run", "--kind", "verbatim", "--no-dedup"]
    assert " 100% " in quartz_output(*command)
    (raw / "b.bin").write_bytes(b"\0")
    assert " 99% " in quartz_output(*command)
    assert "100%" not in re.sub(
        "<svg.*?</svg>|<style>(?s:.*)</style>", "", report(tmp_path / "run")
    )
    assert [*map(format_percent, (0.99999, 1))] == ["99.9%", "100.0%"]


def report(run, out=None):
    return smokyquartz.report(run, out).file.read_text("utf-8")


def test_a_run_with_no_account_says_what_its_shares_are_of():
    reading = {"layouts": {}, "skipped": {"settings": [5, "a.cfg"]}, "damaged": {}}
    counts = {"records": 2, "bytes": 9, "kept": 1, "kept_bytes": 9, "kept_scored": 0, "edits": {}}
    source = counts | {"reading": reading, "removed": {"too_large": {"documents": 1, "bytes": 0}}}
    notes = source_notes("a", source, source_accounts({"a": source}, {})["a"])
    assert [note.for_owner() for note in notes] == [
        "a: 5 files skipped as settings: a.cfg and 4 more.",
        "a: 1 too_large, listed in removed/. To read them, raise `max_record_mb`.",
        "a: its shares are of the text that an earlier release read.",
    ]


def test_a_colleague_who_may_not_read_the_audit_gets_the_counts(lossy, tmp_path, monkeypatch):
    run, access = lossy[0] / "run", os.access
    # Root may read any file, whatever its mode.
    monkeypatch.setattr(
        os, "access", lambda path, *a: "audit/" not in str(path) and access(path, *a)
    )
    page = report(run, tmp_path / "page.html")
    assert "No record is quoted" in page
    assert "a page that a block list has" in page
    assert "would change nothing" not in page  # which cannot be told without the audit
    with smokyquartz.serve(run, port=0) as server:
        explorer = urlopen(f"{server.url}removed?rule=blocked_url").read().decode()
    assert "No text to show" in explorer
