"""The training loop in whole builds: it learns, resumes exactly, and frees its memory."""

import gc
import weakref

import pytest
from support import RECIPE, edit, metrics, write_project

from smokyquartz import QuartzError, build
from smokyquartz.training import checkpoints, loop


class StoppedError(Exception):
    pass


def stop_after(patch, module, name, calls):
    """Let a function be called this many times, and then fail."""
    function, left = getattr(module, name), iter(range(calls))

    def counted(*arguments):
        if next(left, None) is None:
            raise StoppedError
        return function(*arguments)

    patch.setattr(module, name, counted)


def weights(run):
    return (run / "models/long/model.safetensors").read_bytes()


def test_the_loss_falls_and_the_next_phase_starts_from_there(built_run):
    base, long = metrics(built_run), metrics(built_run, "long")
    assert [line["step"] for line in base + long] == [*range(1, 31), *range(1, 5)]
    assert max(base[-1]["loss"], long[0]["loss"]) < base[0]["loss"] - 0.5


def test_thirty_steps_equal_eleven_nine_and_ten_across_an_epoch(tmp_path, monkeypatch):
    longer = RECIPE.replace("batch_tokens = 512", "batch_tokens = 1024")
    build(write_project(tmp_path, longer), unbroken := tmp_path / "unbroken", progress=False)
    recipe = write_project(tmp_path, longer + "[monitoring]\ncheckpoint_steps = 1")
    for steps in (11, 9, 10):
        with monkeypatch.context() as patch:
            stop_after(patch, loop, "train_step", steps)
            with pytest.raises(StoppedError):
                build(recipe, tmp_path / "run", progress=False)
    stages = build(recipe, tmp_path / "run", progress=False).stages
    trained = stages["train"].facts["phases"]["base"]["tokens"]
    assert any(n > stages["encode"].facts["sources"][s]["tokens"] for s, n in trained.items())
    assert metrics(tmp_path / "run") == metrics(unbroken)
    assert weights(tmp_path / "run") == weights(unbroken)


@pytest.mark.parametrize("damage", [False, True])
def test_a_broken_save_falls_back_to_the_last_full_checkpoint(
    tmp_path, built_run, monkeypatch, damage
):
    recipe = write_project(tmp_path, RECIPE + "[monitoring]\ncheckpoint_steps = 10")
    with monkeypatch.context() as patch:
        stop_after(patch, checkpoints, "save_tensors", 5)  # the third has one file of two
        with pytest.raises(StoppedError):
            build(recipe, tmp_path / "run", progress=False)
    if damage:
        saved = (tmp_path / "run/store").glob("phases/*/checkpoints/*/model.safetensors")
        newest = max(saved, key=lambda file: file.stat().st_mtime_ns)
        newest.write_bytes(newest.read_bytes()[:-3])
    stop_after(monkeypatch, loop, "train_step", 34 - (10 if damage else 20))
    build(recipe, tmp_path / "run", progress=False)
    assert metrics(tmp_path / "run") == metrics(built_run)
    assert weights(tmp_path / "run") == weights(built_run)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("learning_rate = 0.01", "learning_rate = 1e30", "'base' diverged by step 6"),
        ("steps = 4", "steps = 4\nlearning_rate = 1e30", "'long' diverged"),
        ("hidden = 32", "hidden = 1_048_576", r"takes about [\d,.]+ GB"),
    ],
)
def test_training_that_cannot_succeed_stops(project, old, new, message):
    edit(project / "recipe.toml", old, new)
    with pytest.raises(QuartzError, match=message):
        build(project / "recipe.toml", project / "run", retrain=True, progress=False)


def test_a_phase_leaves_no_weights_on_the_device_for_the_next(project, monkeypatch):
    edit(project / "recipe.toml", "steps = 4", "steps = 1")
    make, held = loop.build_optimizer, []

    def noting(model, *settings):
        held.extend(map(weakref.ref, model.parameters()))
        return make(model, *settings)

    monkeypatch.setattr(loop, "build_optimizer", noting)
    gc.disable()  # it runs when objects are many, however much memory they hold
    try:
        build(project / "recipe.toml", project / "run", until="train", retrain=True, recompute=True)
        assert {weight() is None for weight in held} == {True}
    finally:
        gc.enable()
