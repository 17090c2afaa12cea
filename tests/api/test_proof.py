"""Proofs: replays without some documents, their controls, and their place in a run."""

import hashlib
import json
import os
import shutil
import signal
from contextlib import suppress

import pytest
from rich.console import Console
from support import edit, metrics, rows

import smokyquartz
from smokyquartz import QuartzError
from smokyquartz.api.proof import judge_effect, prove, replay
from smokyquartz.cli.views.proof import proof_view
from smokyquartz.core.progress import show_progress
from smokyquartz.core.store.run import Run
from smokyquartz.lineage.proofs import Measurement, list_proofs
from smokyquartz.training import loop
from smokyquartz.training.artifacts import read_metrics
from smokyquartz.training.parallel.dims import ParallelDims


def weights(folder):
    return hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()


def by_weights(folder):
    """A measurement that tells any two models apart, and needs no forward pass."""
    return Measurement(int(weights(folder)[:4], 16) / 1000, weights(folder))


def first_read(run, phase, after=0):
    """The ids of the documents that no step before `phase`, or up to its step `after`, read."""
    trail = smokyquartz.Trail(run)
    ids = [row["id"] for row in rows(run / "corpus") if row["split"] == "train"]
    steps = {name: trail.why(name).steps for name in ids}
    return [name for name, s in steps.items() if s and s[0].phase == phase and s[0].step > after]


def run_proof(run, documents, **options):
    return prove(Run(run), documents, {"prompt": "Q"}, by_weights, **options)


@pytest.fixture(scope="module")
def shared_proof(built_run, tmp_path_factory):
    project = shutil.copytree(built_run.parent, tmp_path_factory.mktemp("proof") / "project")
    documents = [piece.id for piece in smokyquartz.batch(built_run, step=2).documents[:3]]
    return project, run_proof(project / "run", documents, controls=2)


@pytest.fixture
def proven(shared_proof, tmp_path):
    return shutil.copytree(shared_proof[0], tmp_path / "project") / "run", shared_proof[1]


@pytest.fixture(scope="module")
def late(built_run):
    return first_read(built_run, "long")


def test_a_replay_with_nothing_masked_gives_the_original_losses_bit_for_bit(project):
    proof = run_proof(run := project / "run", [], controls=0)
    assert proof.replayed_model != proof.model
    assert proof.cost.steps == 34
    assert proof.exact
    assert proof.answer_without == proof.answer
    replayed = read_metrics(run / proof.replayed_folder)
    assert [step["loss"] for step in replayed] == [step["loss"] for step in metrics(run, "long")]


def test_a_proof_replays_every_later_phase_and_leaves_the_models_as_they_are(
    built_run, shared_proof
):
    project, proof = shared_proof
    assert (proof.phase, proof.step, proof.notes) == ("long", 4, [])
    assert (proof.cost.start_phase, proof.cost.start_step, proof.cost.replays) == ("base", 0, 3)
    assert (
        proof.answer == weights(built_run / "models/long") == weights(project / "run/models/long")
    )
    assert len({proof.answer, proof.answer_without, *proof.control_answers}) == 4
    assert proof.control_tokens == pytest.approx([proof.tokens] * 2, rel=0.2)
    assert list_proofs(Run(project / "run")) == [proof]
    before, after = (
        {*run.glob("store/phases/*/checkpoints/*")} for run in (built_run, project / "run")
    )
    assert {path.name for path in before} == {path.name for path in after}


def test_the_replayed_model_has_a_trail_and_can_be_replayed_in_turn(proven, late):
    run, proof = proven
    record = smokyquartz.why(run, proof.documents[0], model=proof.replayed_model)
    assert (record.steps, record.excluded) == ([], ["base", "long"])
    assert smokyquartz.why(run, proof.documents[0]).steps
    assert (
        smokyquartz.verify(run, model=proof.replayed_model, workers=1, progress=False).steps == 34
    )
    generated = smokyquartz.generate(
        run / proof.replayed_folder, record.text[:60], max_tokens=1, trace=True
    )
    assert generated.trace.spans[0].documents[0].excluded == ["base", "long"]
    again = run_proof(run, late[:1], model=proof.replayed_model, controls=0)
    assert again.answer == proof.answer_without != again.answer_without
    assert smokyquartz.why(run, proof.documents[0], model=again.replayed_model).steps == []


def test_a_recipe_that_excludes_the_documents_gives_the_replayed_model(proven):
    run, proof = proven
    recipe = run.parent / "recipe.toml"
    assert not any(s.reason for s in smokyquartz.build(recipe, run, progress=False).stages.values())
    edit(recipe, 'name = "base"', f'name = "base"\nexclude = {proof.documents}')
    smokyquartz.build(recipe, run.parent / "fresh", until="train", progress=False)
    assert weights(run.parent / "fresh/models/long") == proof.answer_without
    stored = {*run.glob("store/phases/*/*/*")}
    smokyquartz.build(recipe, run, retrain=True, until="train", progress=False)
    assert weights(run / "models/long") == proof.answer_without
    assert {*run.glob("store/phases/*/*/*")} == stored
    smokyquartz.gc(run, replays=True, yes=True)
    assert smokyquartz.verify(run, workers=1, progress=False).ok


def test_it_starts_from_the_last_exact_state_and_states_its_cost(project, built_run, late, capsys):
    with show_progress():
        proof = run_proof(project / "run", late[:2], controls=1)
    assert (proof.cost.start_phase, proof.cost.start_step, proof.cost.steps) == ("long", 0, 8)
    assert "from the start of 'long' without 2 documents" in (log := capsys.readouterr().err)
    assert "8 steps, 4.1K tokens" in log
    assert run_proof(project / "run", late[:2], controls=1).cost.steps == 0

    documents = first_read(built_run, "base", after=20)[:2]
    proof = run_proof(project / "run", documents, model="base", controls=0)
    assert (proof.cost.start_step, proof.cost.steps) == (20, 10)
    smokyquartz.gc(project / "run", checkpoints=True, replays=True, yes=True)
    assert weights(replay(Run(project / "run"), documents, model="base")) == proof.answer_without


def test_a_checkpoint_is_replayed_up_to_its_step(proven):
    run, whole = proven
    proof = run_proof(run, whole.documents, model="base", step=10, controls=0)
    assert (proof.step, proof.cost.steps, proof.replayed_folder) == (10, 10, None)
    assert proof.answer != proof.answer_without
    assert proof.tokens <= whole.tokens
    with pytest.raises(QuartzError, match=r"no weights of step 7. .* 10, 20, 30"):
        run_proof(run, whole.documents, model="base", step=7)


def test_a_stopped_proof_resumes(project, shared_proof, monkeypatch):
    train_step, calls = loop.train_step, []

    def stop_at_the_seventh(*arguments):
        calls.append(None)
        if len(calls) == 7:
            os.kill(os.getpid(), signal.SIGTERM)
        return train_step(*arguments)

    monkeypatch.setattr(loop, "train_step", stop_at_the_seventh)
    with suppress(SystemExit):
        run_proof(project / "run", shared_proof[1].documents, controls=0)
    assert len(calls) == 7
    smokyquartz.gc(project / "run", checkpoints=True, yes=True)
    proof = run_proof(project / "run", shared_proof[1].documents, controls=0)
    assert (len(calls), proof.cost.steps) == (34, 27)
    assert proof.answer_without == shared_proof[1].answer_without


def test_several_devices_replay_the_same_batches(project, late):
    run = project / "run"
    proof = run_proof(run, late[:2], controls=0, dims=ParallelDims(devices=2))
    verified = smokyquartz.verify(run, model=proof.replayed_model, workers=1, progress=False)
    assert (verified.ok, verified.steps) == (True, 34)


def test_gc_keeps_replays_until_it_is_asked_and_always_keeps_the_result(proven):
    run, proof = proven
    listed = smokyquartz.gc(run, yes=True)
    assert listed.replay_bytes
    assert not listed.earlier_models
    assert (run / proof.replayed_folder).exists()
    assert smokyquartz.gc(run, replays=True, yes=True).bytes == listed.replay_bytes
    assert not (run / proof.replayed_folder).exists()
    (kept,) = list_proofs(Run(run))
    assert (kept.loss_without, kept.replayed_model) == (proof.loss_without, None)
    assert smokyquartz.verify(run, workers=1, progress=False).ok


@pytest.mark.parametrize("file", ["store/proof/{key}/proof.json", "{replayed_folder}/config.json"])
def test_verify_finds_a_change_to_a_proof(proven, file):
    run, proof = proven
    (path := run / file.format(**vars(proof))).write_text(path.read_text() + " ")
    assert str(path) in smokyquartz.verify(run, workers=1, progress=False).difference


def test_a_copy_leaves_proofs_out_and_erase_deletes_those_about_a_record(proven, tmp_path):
    run, proof = proven
    copied = smokyquartz.copy(run, tmp_path / "copy", progress=False)
    assert "proofs, and the models that they replayed" in copied.left_out
    assert "earlier models" not in copied.left_out
    assert not list_proofs(Run(copied.run))
    assert len(json.loads((copied.run / "run.json").read_text())["trainings"]) == 1
    erased = smokyquartz.erase(run, proof.documents[0], yes=True, workers=1, progress=False)
    assert proof.replayed_model not in [model.key for model in erased.models]
    assert f"store/proof/{proof.key}" in erased.files
    assert not list_proofs(Run(run))


def test_bad_documents_are_refused_before_any_training(project, late):
    with pytest.raises(QuartzError, match="has the id 'zh/none:1'"):
        run_proof(project / "run", [late[0], "zh/none:1"])
    with pytest.raises(QuartzError, match="trained on none of these"):
        run_proof(project / "run", late, model="base")


@pytest.mark.parametrize(
    ("loss_without", "controls", "verdict"),
    [
        (4.0, [1.1, 0.9, 1.0], "raises the loss"),
        (0.2, [1.1, 0.9, 1.0], "lowers the loss"),
        (1.2, [1.1, 0.9, 1.0], "no measurable effect"),
        (1.005, [1.0, 1.0], "no measurable effect"),
        (4.0, [4.1, 3.9, 4.0], "no measurable effect"),
        (4.0, [], "untested"),
    ],
)
def test_an_effect_must_stand_out_from_the_controls(loss_without, controls, verdict):
    assert judge_effect(1.0, loss_without, controls) == verdict


def test_the_view_fits_80_columns(shared_proof):
    console = Console(width=80, record=True)
    console.print(proof_view(shared_proof[1]))
    lines = console.export_text().splitlines()
    assert sum(line.rstrip().endswith("…") for line in lines) == 4
    assert any(line.startswith("No measurable effect") for line in lines)
