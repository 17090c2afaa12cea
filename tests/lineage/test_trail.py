"""Planted sentences, through a run with repeats, a change of mix and a chat phase."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from support import edit, metrics, quartz, quartz_output, rows, sample_texts, write_jsonl

import smokyquartz
from smokyquartz import QuartzError, Trail
from smokyquartz.core.store.run import Run
from smokyquartz.data.cleaning import stage as cleaning
from smokyquartz.lineage.index import stage as indexing
from smokyquartz.tokens.tokenizer.engine import Tokenizer

RECIPE = """
sources.zh = { path = "zh.jsonl", kind = "verbatim" }
sources.en = { path = "en/*.jsonl", kind = "verbatim" }
sources.code = { path = "code.jsonl", kind = "code" }
sources.talk = { path = "talk.jsonl" }
validation.share = 0.05
tokenizer = { english = 200, chinese = 200, code = 50 }
model = { layers = 1, hidden = 16, heads = 2 }

[[phases]]
context = 64
batch_tokens = 1024
steps = 20
mix = { en = 1, zh = 1, code = 1 }
changes = [{ step = 9, mix = { en = 2, zh = 3, code = 2 } }]

[[phases]]
name = "long"
context = 128
steps = 12

[[phases]]
name = "chat"
steps = 2
mix = { talk = 1 }
"""
PLANTED = {
    "zh/zh.jsonl:3": "紫色的长颈鹿𠮷在子夜悄悄修理第九座灯塔的齿轮",
    "en/b.jsonl:2": "Seven violet giraffes quietly repaired the ninth lighthouse",
    "code/code.jsonl:4": "giraffe_count += lighthouse.gears[9] << violet",
    "talk/talk.jsonl:5": "The keeper of lighthouse 4 is a giraffe",
}
ZH, EN, CODE, SAID = PLANTED.values()


def openings(name, length):
    return [text[:length] for text in sample_texts(name) if text[300:]][:8]


def module(number):
    return "".join(f"def scale_{number}_{n}(x):\n    return x * {n + number}\n" for n in range(9))


def planted(texts, row, sentence):
    texts[row - 1] = f"{texts[row - 1][:100]}\n{sentence}\n{texts[row - 1][100:]}"
    return texts


def conversation(number):
    turns = {"user": "Who?", "assistant": f"The keeper of lighthouse {number} is a giraffe"}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    write_jsonl(folder / "zh.jsonl", planted(openings("zh", 220), 3, ZH))
    english = planted(openings("en", 700), 6, EN)
    write_jsonl(folder / "en/a.jsonl", english[:4])
    write_jsonl(folder / "en/b.jsonl", english[4:])
    write_jsonl(folder / "code.jsonl", planted([*map(module, range(8))], 4, CODE))
    write_jsonl(folder / "talk.jsonl", map(conversation, range(12)))
    (folder / "recipe.toml").write_text(RECIPE)

    def in_threes(batches):
        return (batch[at : at + 3] for batch in batches for at in range(0, len(batch), 3))

    # Each shard has several row groups, and each of those is a segment.
    with (
        mock.patch.object(cleaning, "_coalesce_batches", in_threes),
        mock.patch.object(indexing, "SEGMENT_BYTES", 1),
    ):
        smokyquartz.build(folder / "recipe.toml", folder / "run", progress=False)
    return folder / "run"


@pytest.fixture(scope="module")
def trail(run):
    return Trail(run)


@pytest.fixture(scope="module")
def batches(trail):
    lengths = {"base": 20, "long": 12, "chat": 2}
    return [
        trail.batch(phase, step + 1, raw=True)
        for phase in lengths
        for step in range(lengths[phase])
    ]


@pytest.fixture(scope="module")
def corpus(run):
    return {row["id"]: row for row in rows(run / "corpus")}


def holding(batches, record, start=-1, end=10**9):
    return [
        (batch.phase, batch.step)
        for batch in batches
        if any(d.id == record and d.start < end and start < d.end for d in batch.documents)
    ]


def pairs(steps):
    return [(step.phase, step.step) for step in steps]


def test_a_batch_is_the_text_of_the_tokens_that_were_trained_on(run, batches, corpus):
    tokenizer = Tokenizer(run / "tokenizer/tokenizer.json")
    for batch in batches[:32]:
        ids = smokyquartz.Batches(run, batch.phase)[batch.step - 1]["targets"].flatten().tolist()
        assert batch.metrics["loss"] == metrics(run, batch.phase)[batch.step - 1]["loss"]
        for document in batch.documents:
            document_ids, ids = ids[: document.tokens], ids[document.tokens :]
            spelt = b"".join(map(tokenizer.token_bytes, document_ids))
            assert document.text == corpus[document.id]["text"][document.start : document.end]
            assert spelt in document.text.encode()
            assert len(document.text) - len(spelt.decode(errors="ignore")) <= 2
        assert not ids


@pytest.mark.parametrize("record", PLANTED)
def test_a_planted_sentence_traces_to_its_row_and_its_steps(trail, batches, corpus, record):
    sentence = PLANTED[record]
    span = trail.trace(f"zzz {sentence} qqq").spans[0]
    (hit,) = span.documents
    assert (span.text, span.start, span.count) == (sentence, 4, 1)
    assert (hit.id, f"{hit.source}/{hit.file}:{hit.row}", hit.exact) == (record, record, True)
    assert corpus[record]["text"][hit.start : hit.end] == hit.match == sentence
    assert pairs(hit.steps) == holding(batches, record, hit.start, hit.end)
    assert len(hit.steps) > 1
    assert {step.phase for step in hit.steps} == (
        {"chat"} if "talk" in record else {"base", "long"}
    )
    assert pairs(trail.why(record).steps) == holding(batches, record)


def test_every_passage_has_exactly_the_steps_that_hold_it(trail, batches, corpus):
    cut_by_a_window = 0
    for row in corpus.values():
        for at in range(0, len(row["text"]), 90):
            for span in trail.trace(row["text"][at : at + 40], spans=1).spans:
                for hit in span.documents:
                    assert pairs(hit.steps) == holding(batches, hit.id, hit.start, hit.end)
                    assert hit.split == "train" or not hit.steps
                    cut_by_a_window += set(pairs(hit.steps)) != set(
                        holding(batches, hit.id, hit.start, hit.start + 1)
                    )
    assert cut_by_a_window
    assert any(row["split"] == "validation" for row in corpus.values())


@pytest.mark.parametrize("step", [1, 2, 3, 5])
def test_a_checkpoint_has_seen_only_what_its_batches_held(trail, batches, corpus, step):
    reached = {}
    for document in (part for batch in batches[:step] for part in batch.documents):
        reached[document.id] = max(reached.get(document.id, 0), document.end)
    seen = " ".join(corpus[record]["text"][:end] for record, end in reached.items())
    (span,) = trail.count("的", step=step, documents=99).spans
    assert span.count == seen.count("的")
    assert all(len(hit.steps) > 0 and hit.steps[-1].step <= step for hit in span.documents)
    assert (trail.trace(EN, step=step).spans[0].text == EN) == (EN in seen)


def test_a_batch_is_masked_unless_it_is_asked_for_raw(trail, batches):
    raw = next(b for b in batches if any("@example.com" in d.text for d in b.documents))
    shown = "".join(document.text for document in trail.batch(raw.phase, raw.step).documents)
    assert "<EMAIL>" in shown
    assert "@example.com" not in shown


def test_a_chat_phase_counts_only_from_its_own_steps(trail):
    counts = [trail.count(SAID, phase=phase).spans[0].count for phase in ("long", "chat")]
    assert counts == [0, 1]


def test_while_training_the_steps_are_those_so_far_and_a_skipped_one_is_marked(run, tmp_path):
    first, *_, last = Trail(run).count(EN, phase="base").spans[0].documents[0].steps
    run = shutil.copytree(run, tmp_path / "run")
    lines = metrics(run)[: last.step - 1]
    lines[first.step - 1] |= {"loss": None, "skipped": True}
    shutil.rmtree(run / "store/phases")
    shutil.rmtree(run / "models")
    with (opened := Run(run)).locked(), opened.open_live("models/base/metrics.jsonl") as file:
        file.write("".join(json.dumps(line) + "\n" for line in lines) + '{"step": ')
    steps = Trail(run).count(EN).spans[0].documents[0].steps
    assert (steps[0].step, steps[0].skipped, last in steps) == (first.step, True, False)
    assert Trail(run).batch("base", last.step).metrics is None
    assert f"{first.step} (skipped)" in quartz_output("trace", run, EN)


def test_an_earlier_model_is_traced_through_its_own_inputs(run, tmp_path):
    project = shutil.copytree(run.parent, tmp_path / "project")
    run, before = project / "run", Trail(run)
    key = Run(run).last_phases["long"]
    edit(project / "en/b.jsonl", "violet giraffes", "orange walruses")
    smokyquartz.build(project / "recipe.toml", run, until="encode", retrain=True, progress=False)
    assert [model.key for model in smokyquartz.gc(run, yes=True).earlier_models].count(key) == 1

    assert smokyquartz.trace(run, EN, count=True, progress=False).spans[0].count == 0
    earlier = Trail(run, key[:8])
    assert earlier.trace(EN) == before.trace(EN)
    assert earlier.why("b.jsonl:2") == before.why("b.jsonl:2")
    assert earlier.batch("long", 2) == before.batch("long", 2)
    assert not earlier.why("talk.jsonl:5").steps  # the chat phase came after that model
    with pytest.raises(QuartzError, match=key):
        Trail(run, "nothing")


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda trail: trail.batch("bsae", 1), "Did you mean 'base'"),
        (lambda trail: trail.batch(None, 21), "steps 1 to 20"),
        (lambda trail: trail.trace("a", step=0), "steps 1 to 20"),
        (lambda trail: trail.trace("a", spans=0), "1 span or more"),
        (lambda trail: trail.count("++"), "no letter or digit"),
        (lambda trail: trail.why("zh.jsonl:99"), "An id looks like zh/zh.jsonl:1"),
    ],
)
def test_a_mistake_is_named(trail, ask, message):
    with pytest.raises(QuartzError, match=message):
        ask(trail)


def test_the_commands_give_their_json_and_import_no_torch(run):
    script = """if True:
        import sys
        from smokyquartz.cli.app import app
        run, text = sys.argv[1:]
        asked = ["trace", text], ["batch", "--step=2"], ["why", "zh.jsonl:3"]
        for words in *asked, ["verify"], ["gc"]:
            for form in [], ["--json"]:
                app([words[0], run, *words[1:], *form], standalone_mode=False)
        assert "torch" not in sys.modules"""
    printed = subprocess.check_output([sys.executable, "-c", script, run, ZH], text=True)
    trace, batch, story, verdict, garbage = (
        json.loads(line) for line in printed.split("\n") if line.startswith('{"')
    )
    assert trace["spans"][0].keys() >= {"text", "start", "end", "count", "documents"}
    assert trace["spans"][0]["documents"][0]["steps"][0].keys() >= {"phase", "step"}
    assert batch["documents"][0].keys() >= {"id", "start", "end", "text"}
    assert (story["row"], verdict["ok"], verdict["steps"], garbage["unused"]) == (3, True, 34, [])
    assert "not that it caused" in printed


def test_an_endless_text_is_refused_without_being_read_to_its_end(built_run):
    with Path("/dev/zero").open("rb") as endless:
        result = quartz("trace", built_run, "-", stdin=endless, timeout=120)
    assert "takes up to 20,000 characters" in result.stderr
