"""Every layout against one process, in whole builds by real processes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import RECIPE, metrics, sample_texts, write_jsonl, write_project

from smokyquartz import build
from smokyquartz.core.store.run import Run
from smokyquartz.training.artifacts import find_checkpoints
from smokyquartz.training.plan import open_train_plan

BASE = RECIPE[: RECIPE.index("[[phases]]")].replace("layers = 2", "layers = 4")
PHASE = '[[phases]]\nname = "base"\nlearning_rate = 0.01\n'
TEXT = "mix = { en = 4.5, code = 0.5, zh = 5 }\n"
FIRST = f'[[phases]]\nname = "first"\n{TEXT}context = 64\nbatch_tokens = 256\nsteps = 1\n'
RECIPES = {
    # Six rows in micro-batches of two leave one of two data-parallel ranks idle for a pass.
    "plain": f'{BASE}{PHASE}{TEXT}optimizer = "adamw"\ncontext = 64\n'
    "batch_tokens = 384\nsteps = 10",
    # Rows of odd lengths, targets with no loss, an embedding that two stages share, and QK-norm.
    "chat": f'{BASE}tie_embeddings = true\nfamily = "qwen3"\n{PHASE}optimizer = "muon"\n'
    "context = 128\nbatch_tokens = 640\nsteps = 6\nmix = { talk = 1 }",
    "thirty": f"{BASE}{PHASE}{TEXT}context = 128\nbatch_tokens = 1024\nsteps = 30",
    "lora": f'{BASE}{FIRST}{PHASE}trainable = "lora"\nlora_rank = 3\nsteps = 4',
    "embeddings": f'{BASE}tie_embeddings = true\n{FIRST}{PHASE}trainable = "embeddings"\nsteps = 4',
    "both": f'{BASE}{FIRST}{PHASE}trainable = "lora+embeddings"\nsteps = 4',
}
OFTEN = {"resident": False}  # gathering weights in each micro-batch
LAYOUTS = {
    "FSDP2": ("plain", 2, {"micro_batch": 2}),
    "FSDP2, short of memory": ("plain", 2, {"micro_batch": 2, "recompute": True, **OFTEN}),
    "replicas alone": ("plain", 2, {"replicas": 2}),
    "pipeline": ("plain", 4, {"pipeline": 4}),
    "sequence": ("plain", 4, {"sequence": 4}),
    "pipeline x FSDP2": ("plain", 6, {"pipeline": 3}),
    "pipeline x uneven FSDP2": ("chat", 6, {"pipeline": 2, **OFTEN}),
    "pipeline x sequence": ("chat", 4, {"pipeline": 2, "sequence": 2, "recompute": True}),
    "hybrid x sequence": ("chat", 4, {"replicas": 2, "sequence": 2, "micro_batch": 2, **OFTEN}),
}
FROZEN_LAYOUTS = {
    # The rank is 3, so one of the four shards of each A is empty.
    "LoRA, FSDP2 x sequence": ("lora", 4, {"sequence": 2, "micro_batch": 1, **OFTEN}),
    "LoRA, pipeline x FSDP2": ("lora", 4, {"pipeline": 2, "recompute": True}),
    "embeddings, with a frozen stage": ("embeddings", 6, {"pipeline": 3}),
}


def write_conversations(file):
    words = " ".join(sample_texts("en")).split()
    turns = (
        [" ".join(words[at + n : at + n + 2 + at % 7]) for n in (0, 9)] for at in range(0, 1800, 18)
    )
    roles = ("user", "assistant")
    messages = ([{"role": r, "content": t} for r, t in zip(roles, ts, strict=True)] for ts in turns)
    write_jsonl(file, [{"messages": turns} for turns in messages])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    write_project(folder)
    write_conversations(folder / "raw/talk.jsonl")
    for name, recipe in RECIPES.items():
        talk = '[sources.talk]\npath = "raw/talk.jsonl"\nkind = "chat"\n'
        (folder / f"{name}.toml").write_text(talk + recipe)
    build(folder / "plain.toml", folder / "encoded", until="encode", progress=False)

    def case(out, recipe, ranks=1, options=None, **more):
        if not (folder / out).exists():
            shutil.copytree(folder / "encoded", folder / out)
        return dict(recipe=f"{recipe}.toml", out=out, ranks=ranks, options=options or {}, **more)

    cases = [
        *(case(name, name) for name in RECIPES),
        *(case(name, *layout) for name, layout in (LAYOUTS | FROZEN_LAYOUTS).items()),
        case("moved both", "both", 2, stop=3),
        case("moved both", "both", 2, {"pipeline": 2}),
        case("both in bf16", "both", 2, env={"QUARTZ_FP32": "0"}),
        case("moved", "thirty", 4, {"replicas": 2}, stop=11),
        case("moved", "thirty", 2, {"pipeline": 2}, stop=9),
        case("moved", "thirty"),
        case("moved tied", "chat", 2, stop=2),
        case("moved tied", "chat", 2, {"pipeline": 2}, stop=2),
        case("moved tied", "chat", 2, {"sequence": 2}),
        case("poisoned", "plain", 4, {"pipeline": 2}, poison=4),
        case("poisoned alone", "plain", poison=4),
    ]
    (folder / "builds.json").write_text(json.dumps(cases))
    script = [sys.executable, Path(__file__).with_name("many_builds.py"), "builds.json"]
    subprocess.run(script, cwd=folder, env=os.environ | {"QUARTZ_FP32": "1"}, check=True)
    return folder


def figures(run):
    """Every number that the run recorded of its loss, by a name that says where."""
    values = {}
    for line in metrics(run):
        values |= {f"{line['step']} {key}": line.get(key) for key in ("loss", "gradient_norm")}
        bands = {band["start"]: band for band in line.get("loss_by_position", [])}
        for name, scores in (line.get("validation", {}) | bands).items():
            values |= {f"{line['step']} {name} {key}": value for key, value in scores.items()}
    return values


def assert_same_training(run, reference):
    assert figures(run) == pytest.approx(figures(reference), abs=1e-4)
    ours, theirs = ([line["batch_digest"] for line in metrics(r)] for r in (run, reference))
    assert ours == theirs
    ours, theirs = (load_file(r / "models/base/model.safetensors") for r in (run, reference))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_matches_one_process_at_every_step(runs, layout):
    assert len(metrics(runs / layout)) == {"plain": 10, "chat": 6}[LAYOUTS[layout][0]]
    assert metrics(runs / layout)[-1]["validation"]
    assert_same_training(runs / layout, runs / LAYOUTS[layout][0])


@pytest.mark.parametrize("layout", FROZEN_LAYOUTS)
def test_a_layout_with_frozen_weights_matches_one_process(runs, layout):
    assert_same_training(runs / layout, runs / FROZEN_LAYOUTS[layout][0])


def test_lora_resumes_under_another_layout(runs):
    assert_same_training(runs / "moved both", runs / "both")


def test_fsdp2_shards_frozen_weights_in_bf16_beside_trained_ones_in_fp32(runs):
    ours, exact = ([line["loss"] for line in metrics(runs / n)] for n in ("both in bf16", "both"))
    assert ours == pytest.approx(exact, abs=0.03)


def test_thirty_steps_equal_eleven_nine_and_ten_on_other_layouts_across_an_epoch(runs):
    assert_same_training(runs / "moved", runs / "thirty")
    stages = build(runs / "thirty.toml", runs / "moved", until="train", progress=False).stages
    trained = stages["train"].facts["phases"]["base"]["tokens"]
    assert any(n > stages["encode"].facts["sources"][s]["tokens"] for s, n in trained.items())
    run = Run(runs / "moved")
    saved = find_checkpoints(run.store, open_train_plan(run).keys["base"])
    writers = {
        artifact.facts["step"]: len(list(artifact.folder.glob("model*"))) for artifact in saved
    }
    assert (writers[10], writers[20], writers[30]) == (2, 2, 1)


def test_tied_embeddings_and_muon_resume_under_a_pipeline(runs):
    assert_same_training(runs / "moved tied", runs / "chat")


def test_a_nan_on_one_rank_is_skipped_by_all_and_leaves_the_weights_intact(runs):
    assert [line["step"] for line in metrics(runs / "poisoned") if line.get("skipped")] == [4]
    assert_same_training(runs / "poisoned", runs / "poisoned alone")
