"""The clean stage: its outputs, its cache key and its summary."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cleaning_samples import ARTICLE, ESSAY, FRENCH
from support import quartz, rows, write_jsonl

from smokyquartz import QuartzError, build, undo_edits
from smokyquartz.core.recipe import parse_recipe
from smokyquartz.core.store.digest_cache import DigestCache
from smokyquartz.data.cleaning.cleaner import Cleaner
from smokyquartz.data.cleaning.stage import _coalesce_batches, clean_stage, load_kernels

TEXTS = [f"Share this\n{ARTICLE} Ask ann@lab.org.", ESSAY, f"{FRENCH}\r\n", "Home"]


def recipe(folder, **settings):
    write_jsonl(folder / "raw.jsonl", TEXTS)
    return parse_recipe({"sources": {"web": {"path": "raw.jsonl", **settings}}}, folder)


def test_a_run_explains_every_record_with_no_raw_file(tmp_path):
    run = tmp_path / "run"
    facts = build(recipe(tmp_path), run, until="dedup", progress=False).stages["clean"].facts
    kept = {row["id"]: row["text"] for row in rows(run / "corpus")}
    audit = rows(run / "audit")
    assert [undo_edits(kept.get(row["id"], row["text"]), row["edits"]) for row in audit] == TEXTS
    assert [(r["row"], r["rule"]) for r in rows(run / "removed")] == [
        (3, "language"),
        (4, "few_characters"),
    ]

    rules = json.loads(pq.read_schema(next((run / "audit").iterdir())).metadata[b"rules"])
    too_short = next(rule for rule in rules["web"] if rule["name"] == "too_short")
    assert audit[1][too_short["signal"]] > too_short["chinese_limit"] > too_short["limit"]

    source = facts["sources"]["web"]
    lost = sum(counts["bytes"] for counts in (source["removed"] | source["edits"]).values())
    assert source["bytes"] - lost == source["kept_bytes"] == len("".join(kept.values()).encode())


def test_the_key_follows_thresholds_and_rule_files_and_not_the_folder(tmp_path):
    def cache_key(folder="a", code="def rule(document): pass", **settings):
        parsed = recipe(tmp_path / folder, functions=["rules.py:rule"], **settings)
        (tmp_path / folder / "rules.py").write_text(code)
        return clean_stage(parsed, DigestCache()).cache_key

    first = cache_key()
    assert cache_key("b").key == cache_key(mask=True, license="MIT").key == first.key
    assert "sources.web.rules.spam: unset → 9" in cache_key(rules={"spam": 9}).changes_since(first)
    assert (
        cache_key(code="def rule(document): return False").changes_since(first)
        == "rules.py changed"
    )


def test_verbatim_refuses_rules_that_it_would_ignore(tmp_path):
    with pytest.raises(QuartzError, match=r"sources\.web\.preset: the kind verbatim"):
        clean_stage(recipe(tmp_path, kind="verbatim", preset="c4"), DigestCache())


def test_a_source_that_loses_most_of_its_text_is_called_out(tmp_path):
    raw = write_jsonl(tmp_path / "[b]mixed" / "[b]mixed.jsonl", [FRENCH * 5, ARTICLE])
    printed = " ".join(quartz("clean", raw, "--out", tmp_path / "run").stdout.split())
    assert "[b]mixed lost 66% of its text: language 66%." in printed
    assert "read as" not in printed


def test_the_summary_says_how_a_source_was_read_if_that_is_not_obvious(tmp_path):
    raw = tmp_path / "raw.jsonl"
    raw.write_text(json.dumps({"title": "Kelby", "content": ARTICLE}))
    assert "read as records with `title`" in quartz("clean", raw, "--out", tmp_path / "r").stdout


def test_small_batches_are_joined_in_order_and_one_of_many_lines_is_left_alone():
    texts = ["a", "b", "c\n" * 2**19, "d", "e" * 5 * 2**20, "f" * 5 * 2**20]
    joined = _coalesce_batches(pa.record_batch({"text": [text]}) for text in texts)
    assert [[t[0] for t in batch["text"].to_pylist()] for batch in joined] == [
        *map(list, ["ab", "c", "de", "f"])
    ]


def test_the_call_that_warms_up_a_worker_cleans_a_text(monkeypatch):
    """Nothing waits for that call, so an error in it would go unseen."""
    results, clean = [], Cleaner.clean
    monkeypatch.setattr(Cleaner, "clean", lambda *args: results.append(clean(*args)))
    load_kernels()
    assert [len(result.audit) for result in results] == [1]
