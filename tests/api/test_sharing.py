"""`copy` and `erase`, checked by searching every file of the run for the text and its tokens."""

import json
import shutil
import tarfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import edit, metrics, rows, sample_texts, write_jsonl
from typer.testing import CliRunner

import smokyquartz
from smokyquartz import QuartzError
from smokyquartz.api import sharing
from smokyquartz.cli.app import app
from smokyquartz.lineage.erase_search import _place
from smokyquartz.tokens.tokenizer.engine import Tokenizer

PHRASE = "Zebulon Quillfeather kept a ledger of every violet lantern in the harbour"
LETTER = (
    f"{PHRASE}, and he read it to the town each spring. The people who came to hear him would "
    "bring their own lamps, and they stayed on the pier until the tide had turned. Nobody knew why "
    "he had begun the list, but the children learned it by heart and sang it on the way to school. "
    "When he grew old, his niece took over the work and added a column for the colour of the glass."
)
RECIPE = """
[sources.en]
path = "raw"
functions = ["rules.py:secret"]
block_urls = ["blocked-clinic.org"]
rules = { spam = false }

[validation]
share = 0.1

[tokenizer]
english = 100
chinese = 0
code = 0

[model]
layers = 1
hidden = 16
heads = 2

[monitoring]
checkpoint_steps = 2

[[phases]]
name = "base"
context = 64
batch_tokens = 4096
steps = 4
mix = { en = 1 }
"""
RULES = """
from smokyquartz import Remove

def secret(document):
    if "CONFIDENTIAL" in document.text:
        return Remove("about " + document.text.split()[1])
"""
PRIVATE = [
    "Nightjar",
    "someone@mailhost.org",
    "nobody@mailhost.org",
    "blocked-clinic",
    "Ottoline",
    "only in the near duplicate",
]


def holders(run, *needles):
    """The files that hold one of these strings or byte strings, with Parquet decompressed."""
    needles = [n.encode() if isinstance(n, str) else n for n in needles]
    found = []
    for path in filter(Path.is_file, Path(run).rglob("*")):
        data = path.read_bytes()
        if path.suffix == ".parquet":
            data += json.dumps(pq.read_table(path).to_pylist(), ensure_ascii=False).encode()
        found += [str(path)] * any(needle in data for needle in needles)
    return found


def tokens(run, text):
    ids, _ = Tokenizer(Path(run, "tokenizer/tokenizer.json")).encode_batch([text])
    return np.asarray(ids[:24], "<u2").tobytes()


def build(run="run", **options):
    stages = smokyquartz.build("recipe.toml", run, workers=1, progress=False, **options).stages
    return [name for name, stage in stages.items() if stage.reason]


def verified(run, **options):
    result = smokyquartz.verify(run, workers=1, progress=False, **options)
    assert result.difference is None
    return result


def erase(*records, yes=True):
    return smokyquartz.erase("run", records, yes=yes, workers=1, progress=False)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("sharing"), [t[:700] for t in sample_texts("en")[:16]]
    records = [
        {"text": LETTER, "url": "https://town.org/a", "author": "Ottoline"},
        {"text": LETTER},
        {"text": f"{LETTER} This is only in the near duplicate."},
        {"text": f"CONFIDENTIAL Nightjar {texts.pop()}"},
        {"text": texts.pop(), "url": "https://blocked-clinic.org/b"},
        *texts[1:],
    ]
    write_jsonl(folder / "raw/a.jsonl", records)
    write_jsonl(
        folder / "raw/cv_nobody@mailhost.org.jsonl", [f"Write to someone@mailhost.org. {texts[0]}"]
    )
    (folder / "recipe.toml").write_text(RECIPE)
    (folder / "rules.py").write_text(RULES)
    smokyquartz.build(folder / "recipe.toml", folder / "run", workers=1, progress=False)
    return folder


@pytest.fixture(autouse=True)
def _in_project(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "project"))


def add_phase():
    with Path("recipe.toml").open("a") as recipe:
        recipe.write('[[phases]]\nname = "more"\nsteps = 4\nmix = { en = 1 }\n')


def test_a_copy_holds_nothing_private_and_explains_that(original):
    assert all(holders("run", word) for word in [*PRIVATE, str(original)])
    smokyquartz.copy("run", "copy", progress=False)
    assert holders("copy", *PRIVATE) == []
    assert not holders("copy", str(original), str(Path.cwd()))
    inodes = [{p.stat().st_ino for p in Path(run).rglob("*")} for run in ("run", "copy")]
    assert inodes[0].isdisjoint(inodes[1])
    assert not [*Path("copy").rglob("optimizer.safetensors")]
    assert verified("copy").steps == 4
    trail = smokyquartz.Trail("copy")
    for row in rows("copy/corpus") + rows("copy/removed"):
        record = trail.why(row["id"], raw=True)
        assert (record.rule, record.text) == (row.get("rule"), row.get("text", ""))
        assert "is a copy" in record.left_out
    hit = trail.trace("Write to <EMAIL>").spans[0].documents[0]
    assert trail.why(hit.id).edits[0].name == "mask_email"


@pytest.mark.parametrize("has_urls", [True, False])
def test_a_copy_trains_to_the_same_losses_without_the_raw_files(has_urls):
    smokyquartz.copy("run", "copy", progress=False)
    add_phase()
    build()
    shutil.rmtree("raw")
    if not has_urls:
        edit(Path("recipe.toml"), 'block_urls = ["blocked-clinic.org"]', "")
    assert build("copy")[0] == "train"
    assert metrics(Path("copy"), "more") == metrics(Path("run"), "more")
    verified("copy")


def test_a_copy_takes_a_new_source_and_keeps_its_model():
    smokyquartz.copy("run", "copy", checkpoints=True, progress=False)
    assert [*Path("copy").rglob("optimizer.safetensors")]
    shutil.rmtree("raw")
    before = [row["id"] for row in rows("copy/corpus")]
    turns = [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "Hello."}]
    write_jsonl(Path("chat.jsonl"), [{"messages": turns}])
    edit(
        Path("recipe.toml"),
        "[validation]",
        '[sources.chat]\npath = "chat.jsonl"\nkind = "chat"\n[validation]',
    )
    assert "dedup" in build("copy")
    assert [row["id"] for row in rows("copy/corpus") if row["source"] == "en"] == before
    assert [m["loss"] for m in metrics(Path("copy"))] == [m["loss"] for m in metrics(Path("run"))]


def test_a_copy_is_whole_or_absent_and_overwrites_nothing(monkeypatch):
    for dest in ("raw", "recipe.toml", "run/inside"):
        with pytest.raises(QuartzError, match=r"exists|inside the run"):
            smokyquartz.copy("run", dest)
    before = sorted(Path().iterdir())
    monkeypatch.setattr(sharing, "publish_report", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        smokyquartz.copy("run", "copy", progress=False)
    assert sorted(Path().iterdir()) == before


def test_unmasked_and_removed_text_is_copied_only_on_request():
    edit(Path("recipe.toml"), 'path = "raw"', 'path = "raw"\nmask = false')
    build("plain", until="dedup")
    with pytest.raises(QuartzError, match=r"2 in 'en'.*--unmasked"):
        smokyquartz.copy("plain", "copy", progress=False)
    assert smokyquartz.copy("plain", "copy", unmasked=True, progress=False).unmasked == {"en": 2}
    assert not holders("copy", "Nightjar")
    smokyquartz.copy("run", "whole", audit=True, progress=False)
    assert "Nightjar" in smokyquartz.why("whole", "a.jsonl:4").raw
    verified("whole")


def test_personal_data_in_a_source_name_is_copied_only_on_request():
    edit(Path("recipe.toml"), "[sources.en]", '[sources."notes of ann@mailhost.org"]')
    edit(Path("recipe.toml"), "mix = { en = 1 }", "")
    build("named", until="encode")
    with pytest.raises(QuartzError, match=r"Rename it.*--unmasked"):
        smokyquartz.copy("named", "copy", progress=False)
    smokyquartz.copy("named", "copy", unmasked=True, progress=False)
    verified("copy")


def test_erasing_a_duplicate_removes_its_cluster_from_every_file():
    needles, steps = (
        (PHRASE, tokens("run", LETTER), "Ottoline"),
        smokyquartz.why("run", "a.jsonl:1").steps,
    )
    Path("run/edited/1").mkdir(parents=True)
    shutil.copy("run/corpus/part-00000.parquet", "run/edited/1")
    before, weights = (
        holders("run", *needles),
        Path("run/models/base/model.safetensors").read_bytes(),
    )
    assert steps
    assert any(name.endswith("tokens.bin") for name in before)
    listing = erase("a.jsonl:3", yes=False)
    assert [record.id for record in listing.records] == [f"en/a.jsonl:{n}" for n in (3, 1, 2)]
    assert holders("run", *needles) == before
    shutil.rmtree("raw")
    (model,) = erase("a.jsonl:3").models
    assert (model.phase, model.steps) == ("base", steps)
    assert holders("run", *needles) == []
    assert verified("run").erased_steps == len(steps)
    assert smokyquartz.trace("run", PHRASE, count=True).spans[0].count == 0
    assert "" in [d.text for d in smokyquartz.batch("run", step=steps[0].step).documents]
    assert build() == []
    assert erase("a.jsonl:3").files == []
    add_phase()
    assert build()[0] == "train"
    record = smokyquartz.why("run", "a.jsonl:1")
    assert (record.erased, record.raw, record.steps) == (True, "", steps)
    assert verified("run").erased_steps == len(steps)
    assert Path("run/models/base/model.safetensors").read_bytes() == weights
    smokyquartz.copy("run", "copy", progress=False)
    verified("copy")


def test_a_file_named_in_the_recipe_is_masked_in_a_copy_that_still_builds():
    edit(Path("recipe.toml"), '"raw"', '["raw/a.jsonl", "raw/cv_nobody@mailhost.org.jsonl"]')
    lists = Path("blocked.txt").absolute()
    lists.write_text("other.org\n")
    edit(Path("recipe.toml"), "functions", f'block_lists = ["{lists}"]\nfunctions')
    build("named", until="dedup")
    smokyquartz.copy("named", "copy", progress=False)
    assert holders("copy", *PRIVATE, str(Path.cwd())) == []
    shutil.rmtree("raw")
    assert build("copy", until="encode") == ["tokenizer", "encode"]


def test_a_training_under_way_resumes_and_does_not_train_on_the_erased_tokens():
    for manifest in Path("run/store/phases").glob("*/*/*/manifest.json"):
        if json.loads(manifest.read_text())["facts"]["step"] == 4:
            shutil.rmtree(manifest.parent)
    before = metrics(Path("run"))
    shutil.rmtree("run/models")
    record = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(record | {"current": record["current"][:4]}))
    assert "starts again" in smokyquartz.copy("run", "copy", progress=False).left_out[-1]
    (model,) = erase("a.jsonl:1").models
    assert max(step.step for step in model.steps) <= 2
    assert (smokyquartz.Batches("run")[2]["targets"] == -100).any()
    assert build()[0] == "train"
    assert metrics(Path("run"))[:2] == before[:2]
    assert verified("run").erased_steps == len(model.steps)


def test_a_held_out_document_leaves_an_ablation_and_the_exports():
    smokyquartz.ablate("recipe.toml", "run", without="dedup", seeds=2, workers=1, progress=False)
    row = next(row for row in rows("run/corpus") if row["split"] == "validation")
    needles = max(row["text"].split("\n"), key=len)[:60], tokens("run", row["text"])
    assert any("ablation-held-out" in name for name in holders("run", *needles))
    assert any("ablation/" in line for line in erase(row["id"]).remaining)
    assert holders("run", *needles) == []
    smokyquartz.export("run", "text", workers=1, progress=False)
    assert holders("text", row["id"] + '"') == []
    add_phase()
    assert build()[0] == "train"
    verified("run")


def test_later_builds_keep_it_out_of_a_renamed_and_reordered_file():
    erase("https://town.org/a")
    lines = Path("raw/a.jsonl").read_text().splitlines()
    Path("raw/a.jsonl").unlink()
    Path("raw/b.jsonl").write_text("\n".join(reversed(lines)))
    edit(Path("recipe.toml"), 'path = "raw"', 'path = "raw"\nmask = false')
    with pytest.raises(QuartzError, match="--retrain"):
        build()
    build(retrain=True, until="dedup")
    assert [row["rule"] for row in rows("run/removed")].count("erased") == 3
    assert smokyquartz.why("run", f"b.jsonl:{len(lines)}").erased
    assert holders("run", PHRASE, "Ottoline") == []


@pytest.mark.parametrize("renames", [1, 4, 8, 12, 16, 20])
def test_an_interrupted_erasure_stops_builds_and_is_finished_by_the_same_command(
    renames, monkeypatch
):
    needles, replace, left = (PHRASE, tokens("run", LETTER)), Path.replace, [renames]

    def dying_replace(path, target):
        left[0] -= 1
        if left[0] < 0:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", dying_replace)
        with pytest.raises(KeyboardInterrupt):
            erase("a.jsonl:1")
    with pytest.raises(QuartzError, match="erasure has not finished"):
        build()
    erase("a.jsonl:1")
    assert holders("run", *needles) == []
    verified("run")


def test_an_erasure_that_stops_after_its_rewrites_leaves_no_edited_file(monkeypatch):
    Path("run/edited").mkdir()
    Path("run/edited/notes.txt").write_text(LETTER)
    with monkeypatch.context() as patch:
        patch.setattr(sharing, "_publish", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            erase("a.jsonl:1")
    erase("a.jsonl:1")
    assert holders("run", PHRASE) == []


def test_a_damaged_proof_is_not_passed_over():
    Path("run/store/proof/0").mkdir(parents=True)
    with pytest.raises(QuartzError, match="cannot be searched"):
        erase("a.jsonl:1")


def test_a_run_of_format_1_is_copied_and_erased_with_its_earlier_model(monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "store/runs/format-1.tar.xz") as tar:
        tar.extractall("old", filter="data")
    monkeypatch.chdir("old/project")
    smokyquartz.copy("run", "copy", unmasked=True, progress=False)
    assert verified("copy").steps == 11
    assert "train" not in build("copy")
    documents = [
        smokyquartz.batch("run", phase=p, step=1).documents[0].id for p in ("base", "chat")
    ]
    text = smokyquartz.why("run", documents[0]).text
    needles = text[:30], tokens("run", text)
    result = erase(*documents)
    assert holders("run", *needles) == []
    assert sorted(model.current for model in result.models) == [False, True, True, True]
    for model in result.models:
        assert verified("run", model=model.key).erased_steps
    verified("run")
    assert "train" not in build()


def test_the_commands_print_what_they_did():
    def output(line):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        return result.stdout

    Path("run/notes.txt").write_text(LETTER)
    assert "--yes erases 3 records" in output("erase run a.jsonl:1 --workers 1")
    result = json.loads(output("erase run a.jsonl:1 --yes --json --workers 1"))
    assert (result["erased"], result["users_files"]) == (True, ["notes.txt"])
    assert "Erased; before that, trained on" in output("why run a.jsonl:1")
    assert "Left out:" in output("copy run copy")
    assert "This run is a copy" in output("why copy a.jsonl:4")


def test_a_name_erases_no_record_of_a_file_in_another_folder():
    texts = sample_texts("en")
    write_jsonl(Path("jan/a.jsonl"), [LETTER])
    write_jsonl(Path("data/feb/a.jsonl"), texts[:1])
    for month in ("jan", "data/feb"):
        smokyquartz.clean(month, "months", workers=1, progress=False)

    def named(name):
        return [r.id for r in smokyquartz.erase("months", name, workers=1, progress=False).records]

    assert named("jan/a.jsonl:1") == named(f"{Path.cwd()}/jan/a.jsonl:1") == ["jan/a.jsonl:1"]
    assert named("a.jsonl:1") == named("./data/feb/a.jsonl:1") == ["feb/a.jsonl:1"]
    assert erase("raw/a.jsonl:4", yes=False).records[0].id == "en/a.jsonl:4"
    with pytest.raises(QuartzError, match=r"If you mean feb/a\.jsonl:1"):
        named("march/a.jsonl:1")


def test_erasing_names_a_model_whose_stored_copy_was_deleted():
    shutil.rmtree("run/store/phases")
    assert [model.phase for model in erase("a.jsonl:1").models] == ["base"]
    assert holders("run", PHRASE) == []
    assert build() == []


def test_a_damaged_run_is_refused_before_the_erasure_starts():
    shutil.rmtree("run/store/index")
    with pytest.raises(QuartzError, match="'index' of run is damaged"):
        erase("a.jsonl:1")
    assert build() == ["index"]
    assert erase("a.jsonl:1").erased


@pytest.mark.parametrize("run", ["run", "copy"])
def test_blanked_records_are_not_deduplicated_again(run):
    smokyquartz.copy("run", "copy", progress=False)
    erase("a.jsonl:1")
    Path("raw").rename("elsewhere")
    with pytest.raises(QuartzError, match="Use --redo clean"):
        build(run, redo="dedup")


def test_a_row_is_erased_whatever_text_is_read_from_it():
    def clean(field):
        smokyquartz.clean("pages.jsonl", "pages", text=field, workers=1, progress=False)
        return {row["id"]: row["rule"] for row in rows("pages/removed")}

    fields = ["main", "page", "full"]
    texts = [LETTER, *sample_texts("en")[:2]]
    records = [{f: f"This is the {f} text. {text}" for f in fields} for text in texts]
    write_jsonl(Path("pages.jsonl"), records)
    assert clean("main") == clean("page") == {}
    smokyquartz.erase("pages", "pages.jsonl:1", yes=True, workers=1, progress=False)
    assert holders("pages", PHRASE) == []
    assert clean("full") == {"pages/pages.jsonl:1": "erased"}
    assert holders("pages", PHRASE) == []
    verified("pages")


def test_a_place_follows_a_renamed_file_and_differs_between_files_of_one_hub_revision():
    files = {"a/x.zip": "1" * 64, "b/y.zip": "1" * 64, "c/0.json": "2" * 40, "c/1.json": "2" * 40}
    assert _place("a/x.zip!m.json:3", files) == _place("b/y.zip!m.json:3", files)
    records = ["a/x.zip!m.json:3", "a/x.zip!n.json:3", "c/0.json:3", "c/1.json:3", "c/1.json:4"]
    assert len({_place(record, files) for record in records}) == len(records)
