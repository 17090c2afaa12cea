import json
import pickle
import struct
import subprocess
import sys
from collections import Counter
from itertools import chain

import numpy as np
import pyarrow.parquet as pq
import pytest
from chat_support import messages, write_talk
from support import decode, edit, metrics, quartz, rows, sample_texts, write_jsonl

from smokyquartz import Batches, QuartzError, build, clean, export
from smokyquartz.tokens.shards import PackedBatch, batch_digest
from smokyquartz.tokens.tokenizer.engine import Tokenizer


def test_json_lines_hold_each_document_under_its_split(built_run, tmp_path):
    result = export(built_run, tmp_path / "out", progress=False)
    written = [
        json.loads(line) | {"split": name.split("/")[0]}
        for name in result.files
        for line in (result.folder / name).read_bytes().splitlines()
    ]
    assert {row["id"]: row for row in written} == {r["id"]: r for r in rows(built_run / "corpus")}
    assert sum(result.documents.values()) == len(written)


def megatron_documents(folder):
    """By id, the split and the text."""
    tokenizer = Tokenizer(folder / "tokenizer/tokenizer.json")
    found = {}
    for file in folder.glob("*/*.idx"):
        index = file.read_bytes()
        magic, version, code, count, documents = struct.unpack_from("<9sQBQQ", index)
        assert (magic, version, code, documents) == (b"MMIDIDX\0\0", 1, 8, count + 1)
        lengths = np.frombuffer(index, "<i4", count, 34)
        pointers, firsts = np.split(np.frombuffer(index, "<i8", -1, 34 + 4 * count), [count])
        assert firsts.tolist() == list(range(count + 1))
        tokens = np.fromfile(file.with_suffix(".bin"), "<u2")
        table = pq.read_table(file.with_suffix(".parquet")).to_pylist()
        for row, length, pointer in zip(table, lengths, pointers, strict=True):
            assert (row["start"] * 2, row["end"] - row["start"]) == (pointer, length)
            assert tokens[row["end"] - 1] == tokenizer.eos_id
            found[row["id"]] = (
                file.parent.name,
                decode(tokenizer, tokens[row["start"] : row["end"]].tolist()),
            )
    return found


def test_megatron_files_lead_from_each_position_to_its_document(built_run, tmp_path):
    export(built_run, tmp_path, format="megatron", progress=False)
    found = megatron_documents(tmp_path)
    corpus = rows(built_run / "corpus")
    assert found == {row["id"]: (row["split"], row["text"]) for row in corpus}


def test_a_cleaned_corpus_is_encoded_with_any_tokenizer_and_left_as_it_was(built_run, tmp_path):
    for name in ("en", "zh"):
        write_jsonl(tmp_path / name / "a.jsonl", sample_texts(name))
    clean([tmp_path / "en", tmp_path / "zh"], run := tmp_path / "run", workers=1, progress=False)
    before = sorted(run.rglob("*"))
    with pytest.raises(QuartzError, match="--tokenizer"):
        export(run, out := tmp_path / "out", format="megatron", progress=False)
    done = export(run, out, tokenizer=built_run, progress=False)
    assert megatron_documents(out) == {
        r["id"]: (r["split"], r["text"]) for r in rows(run / "corpus")
    }
    assert sorted(path.name for path in out.iterdir()) == ["tokenizer", "train", "validation"]
    assert sorted(run.rglob("*")) == before
    sizes = {f"train/{n}": (out / f"train/{n}.bin").stat().st_size // 2 for n in ("en", "zh")}
    assert done.tokens["train"] == (total := sum(sizes.values()))
    assert done.weights == pytest.approx({n: size / total for n, size in sizes.items()}, rel=1e-3)


def test_the_weights_for_megatron_are_the_first_mix(built_run, tmp_path):
    shares = Batches(built_run).phase.source_shares
    weights = export(built_run, tmp_path, format="megatron", progress=False).weights
    assert weights == pytest.approx({f"train/{s}": share for s, share in shares.items()}, rel=0.01)


def test_an_export_that_is_killed_as_its_files_appear_can_be_run_again(built_run, tmp_path):
    script = """import os, sys, pathlib, smokyquartz
rename = pathlib.Path.rename
pathlib.Path.rename = lambda *paths: (rename(*paths), os._exit(9))
smokyquartz.export(*sys.argv[1:], progress=False)"""
    assert subprocess.call([sys.executable, "-c", script, built_run, tmp_path]) == 9
    assert len([*tmp_path.glob("[!.]*")]) == 1
    export(built_run, tmp_path, progress=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["train", "validation"]


def test_megatron_gets_no_conversation_since_it_would_learn_the_prompts(tmp_path):
    talks = [{"messages": messages(f"Is stone {n} heavy?", "It is.")} for n in range(5)]
    texts = sample_texts("en")[:5]
    write_jsonl(tmp_path / "mixed.jsonl", chain(*zip(talks, texts, strict=True)))
    write_talk(tmp_path)
    recipe, run = tmp_path / "recipe.toml", tmp_path / "run"
    recipe.write_text('sources.talk.path = "raw/talk.jsonl"\n')
    build(recipe, run, until="encode", workers=1, progress=False)
    with pytest.raises(QuartzError, match="only conversations"):
        export(run, tmp_path / "out", format="megatron", progress=False)

    edit(recipe, "\n", '\nsources.mixed = {path = "mixed.jsonl", kind = "verbatim"}')
    build(recipe, run, until="encode", workers=1, progress=False)
    said = quartz("export", run, "--format", "megatron", "--out", tmp_path / "out").stdout
    assert said.split()[-3:-1] == ["--data-path", "1"]
    assert f"{len(rows(run / 'corpus')) - 5} conversations are left out" in said
    found = {name: text for name, (_, text) in megatron_documents(tmp_path / "out").items()}
    assert found == {f"mixed/mixed.jsonl:{2 * n}": text for n, text in enumerate(texts, 1)}


@pytest.mark.parametrize("form", ["jsonl", "megatron"])
def test_near_duplicates_of_held_out_documents_are_not_exported(tmp_path, form):
    texts = [text for text in sample_texts("en") if len(text) > 800]
    write_jsonl(tmp_path / "a.jsonl", texts + [f"{text} Reposted." for text in texts])
    recipe = 'sources.a = {path = "a.jsonl", kind = "verbatim"}\ndedup.enabled = false'
    (tmp_path / "recipe.toml").write_text(recipe)
    build(tmp_path / "recipe.toml", tmp_path / "run", until="encode", progress=False)
    splits = Counter(row["split"] for row in rows(tmp_path / "run/corpus"))
    assert splits.pop("withheld") > 0
    assert export(tmp_path / "run", tmp_path / "out", format=form).documents == splits


def test_an_export_never_mixes_with_other_files_or_stale_tokens(project):
    with pytest.raises(QuartzError, match="not empty"):
        export(project / "run", project / "raw")
    edit(project / "recipe.toml", "share = 0.1", "share = 0.2")
    build(project / "recipe.toml", project / "run", until="dedup", retrain=True, progress=False)
    with pytest.raises(QuartzError, match=r"'tokenizer' of .* is out of date.* --tokenizer"):
        export(project / "run", project / "out", format="megatron")
    assert not list((project / "out").iterdir())


@pytest.mark.parametrize("format", ["jsonl", "megatron"])
def test_an_export_masks_the_names_of_sources_and_files(built_run, tmp_path, format):
    texts = sample_texts("en")
    inputs = {
        name: write_jsonl(tmp_path / f"cv_{name}.jsonl", texts[start : start + 3])
        for start, name in ((0, "ann@mailhost.org"), (3, "bob@mailhost.org"))
    }
    clean(inputs, tmp_path / "run", preset="none", progress=False)
    tokenizer = built_run if format == "megatron" else None
    result = export(tmp_path / "run", tmp_path / "out", tokenizer=tokenizer, progress=False)
    tables = [pq.read_table(file).to_pylist() for file in result.folder.glob("*/*.parquet")]
    lines = [file.read_text() for file in result.folder.glob("*/*.jsonl")]
    assert len(tables + lines) == 2
    assert "<EMAIL>" in str(tables + lines)
    assert "mailhost" not in str([result.files, result.weights, tables, lines])


@pytest.mark.parametrize("phase", ["base", "long"])
def test_the_data_set_gives_the_batches_that_were_trained_on(built_run, phase):
    def packed(batch):
        flat = {key: value.flatten().numpy() for key, value in batch.items()}
        starts = np.flatnonzero(flat["position_ids"] == 0)
        return PackedBatch(
            flat["input_ids"], flat["targets"], np.diff([*starts, len(flat["targets"])])
        )

    ranks = [Batches(built_run, phase, rank=rank, world_size=2) for rank in (0, 1)]
    ranks[1] = pickle.loads(pickle.dumps(ranks[1]))
    digests = [batch_digest(map(packed, step)) for step in zip(*ranks, strict=True)]
    assert digests == [line["batch_digest"] for line in metrics(built_run, phase)]
    assert ranks[0][0]["input_ids"].shape == {"base": (4, 64), "long": (1, 256)}[phase]
