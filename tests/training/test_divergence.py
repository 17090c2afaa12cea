import math
import random
import re
from dataclasses import replace

import pytest
from support import RECIPE, edit, metrics, write_project

from smokyquartz import build, gc, report, verify
from smokyquartz.tokens.phases import PhasePlan, PhaseSegment
from smokyquartz.training import loop
from smokyquartz.training.divergence import DivergedError, DivergenceMonitor

VOCABULARY = 50_000  # an untrained model's loss is 10.8
PLAN = PhasePlan("base", 64, 4096, 400, [{"a": 1.0}], 1.0, 1e4, 1e-3, 10)
NEW_MIX = replace(PLAN, changes=[PhaseSegment(201, 1e-3, [{"b": 1.0}])])


def follow(data, damage=lambda step: 0, plan=PLAN, targets=4096, held_out=3.0, resume=0):
    """Step n's loss is `data(n) + damage(n)`: what its batch costs, and what the weights add.

    Gives the step of the verdict with its last good step, the steps that may not be saved, and
    the number of extra forward passes.
    """
    history, unsaved, passes = [], [], []

    def batch_loss(step):
        passes.append(step)
        return data(step) + damage(len(history) + 1), targets

    for step in range(1, plan.steps + 1):
        if step in (1, resume + 1):
            monitor = DivergenceMonitor(plan, VOCABULARY, history, batch_loss)
        loss = data(step) + damage(step)
        history.append({"step": step, "loss": loss, "validation": {"a": {"loss": held_out}}})
        if math.isnan(loss):
            history[-1] |= {"loss": None, "skipped": True}
        if verdict := monitor.check(history):
            return (step, verdict["good_step"]), unsaved, len(passes)
        if step % 10 == 0 and not monitor.may_save():
            unsaved.append(step)
    return None, unsaved, len(passes)


def falling(step):
    return 2.5 + 8.3 * math.exp(-step / 20)


def test_a_healthy_phase_costs_one_forward_pass():
    assert follow(falling) == (None, [], 1)


@pytest.mark.parametrize("resume", [0, 150, 200])
@pytest.mark.parametrize("rise", [3, 1000])  # the first stays below an untrained model's loss
def test_a_loss_that_stays_high_stops_and_is_not_saved(rise, resume):
    verdict, unsaved, _ = follow(falling, lambda step: rise * (step > 205), resume=resume)
    assert (verdict, unsaved) == ((225, 204), [210, 220])


def test_a_slow_climb_does_not_become_the_baseline():
    (step, good), _, _ = follow(falling, lambda step: max(step - 200, 0) / 50)
    assert 240 < good < 260  # where it was 1 nat above its best
    assert step < 360


def test_a_loss_above_an_untrained_models_stops_with_no_large_rise():
    assert follow(lambda _: 10.8, lambda step: 1.0 * (step > 3))[0] == (23, 2)


@pytest.mark.parametrize("spike", [50, math.nan])
def test_one_spike_is_tolerated(spike):
    assert follow(falling, lambda step: spike if step == 205 else 0)[:2] == (None, [])


def test_a_spike_that_recovers_only_costs_its_checkpoints():
    assert follow(falling, lambda step: 6 * (205 < step < 218))[:2] == (None, [210])


@pytest.mark.parametrize("hard", [range(200, 201), range(200, 300), range(390, 401)])
def test_hard_data_is_not_divergence(hard):
    assert follow(lambda step: 14 if step in hard else falling(step))[:2] == (None, [])


def test_a_new_mix_starts_a_new_baseline():
    def data(step):
        return falling(step) if step <= 200 else 13 - step / 400

    assert follow(data, plan=NEW_MIX) == (None, [], 2)
    assert follow(data, lambda step: 5 * (step > 300), NEW_MIX)[0] == (320, 299)


@pytest.mark.parametrize("last_good", [195, 200])
def test_a_new_mix_does_not_hide_bad_weights(last_good):
    verdict = follow(falling, lambda step: 4 * (step > last_good), NEW_MIX)[0]
    assert verdict == (last_good + 20, last_good - 1)


@pytest.mark.parametrize("seed", range(5))
def test_small_noisy_batches_are_tolerated(seed):
    """Like single conversations: some have no target, some are trivial, and some are hard."""
    draw = random.Random(seed)
    losses = [0.05, *(draw.choice([0, 0.1, 1, 4, 9]) * draw.random() for _ in range(400))]
    verdict = follow(lambda step: losses[step - 1], lambda _: draw.random(), targets=8)
    assert verdict[:2] == (None, [])


@pytest.mark.parametrize(("steps", "last_good"), [(1, 1), (4, 1), (4, 4), (400, 395)])
def test_a_phase_does_not_end_with_bad_weights(steps, last_good):
    plan = replace(PLAN, steps=steps)
    verdict = follow(lambda _: 3, lambda step: 4 * (step > last_good), plan)[0]
    assert verdict == (steps, last_good - 1)


@pytest.mark.parametrize(
    ("held_out", "verdict"), [(15, None), (90, (400, 399)), (None, (400, 399))]
)
def test_an_overfitted_held_out_loss_passes_and_an_absurd_one_does_not(held_out, verdict):
    assert follow(falling, held_out=held_out)[0] == verdict


ONE_PHASE = RECIPE[: RECIPE.index('[[phases]]\nname = "long"')].replace("512", "256")
BLOWS_UP = ONE_PHASE.replace("steps = 30", "steps = 60") + (
    "[[phases.changes]]\nstep = 16\nlearning_rate = 30\n"
)


def stopped(recipe, **options):
    with pytest.raises(DivergedError) as caught:
        build(recipe, recipe.parent / "run", progress=False, **options)
    return str(caught.value)


def follows_the_advice(recipe, message):
    run = recipe.parent / "run"
    build(recipe, run, progress=False, retrain="--retrain" in message)
    assert metrics(run)[-1]["loss"] < metrics(run)[0]["loss"]
    assert "diverged" not in (run / "report.html").read_text()


def test_a_build_stops_stays_stopped_reports_and_resumes_as_it_says(tmp_path, monkeypatch):
    recipe, run = write_project(tmp_path, BLOWS_UP), tmp_path / "run"
    message = stopped(recipe)
    assert "'base' diverged by step 36" in message
    assert "last good checkpoint is that of step 15." in message
    assert "--retrain" not in message
    assert "diverged by step 36" in (run / "report.html").read_text()
    before = metrics(run)
    assert max(line["loss"] for line in before) > 100
    assert [file.name for file in (run / "models/base").iterdir()] == ["metrics.jsonl"]

    with monkeypatch.context() as patch:
        patch.delattr(loop, "train_step")
        assert stopped(recipe) == message
    assert metrics(run) == before
    assert report(run).divergence == message.splitlines()[0]
    gc(run)
    assert verify(run).ok
    for page in (
        report(run).file.read_text(),
        report(run, tmp_path / "page.html").file.read_text(),
    ):
        assert "diverged by step 36" in page
        assert "Training loss" in page

    assert "table with step = 16" in message
    edit(recipe, "learning_rate = 30", message.splitlines()[-1])
    follows_the_advice(recipe, message)
    assert metrics(run)[:15] == before[:15]


def test_a_table_from_the_message_resumes_from_a_checkpoint_that_is_still_there(
    tmp_path, monkeypatch
):
    """Every step is due to be saved, and only the last two checkpoints are kept."""
    settings = "[monitoring]\ncheckpoint_steps = 1\nkeep_steps = 1000\n"
    recipe, train_step = write_project(tmp_path, settings + ONE_PHASE), loop.train_step
    steps = iter(range(1, 31))
    with monkeypatch.context() as patch:
        patch.setattr(
            loop,
            "train_step",
            lambda model, optimizer, micro_batches, lr, *rest: train_step(
                model, optimizer, micro_batches, 30.0 if next(steps) >= 8 else lr, *rest
            ),
        )
        message = stopped(recipe)
    assert "last good checkpoint is that of step 7." in message
    assert "--retrain, which abandons the checkpoint of step 8" in message
    recipe.write_text(recipe.read_text() + message.split("\n\n")[1])
    follows_the_advice(recipe, message)
    assert metrics(tmp_path / "run")[7]["change"] == {"learning_rate": 0.0033}


@pytest.mark.parametrize(("steps", "share"), [(1, 0), (4, 0.1)])
def test_a_short_phase_that_blows_up_gives_no_model(tmp_path, steps, share):
    recipe = write_project(tmp_path, ONE_PHASE.replace("steps = 30", f"steps = {steps}"))
    edit(recipe, "learning_rate = 0.01", "learning_rate = 30")
    edit(recipe, "share = 0.1", f"share = {share}")
    message = stopped(recipe)
    assert "no good checkpoint" in message
    assert not [*tmp_path.glob("run/**/*.safetensors"), *tmp_path.glob("run/**/README.md")]
    edit(recipe, "learning_rate = 30", message.splitlines()[-1])
    build(recipe, tmp_path / "run", progress=False)
    assert (tmp_path / "run/models/base/README.md").exists()


def test_a_final_lr_above_the_new_peak_is_lowered_too(tmp_path):
    rates = "learning_rate = 30\nfinal_learning_rate = 3"
    recipe = write_project(tmp_path, ONE_PHASE.replace("learning_rate = 0.01", rates))
    message = stopped(recipe)
    edit(recipe, rates, message.split("\n\n")[1])
    follows_the_advice(recipe, message)


def test_a_phase_with_no_finite_gradient_still_has_a_report(tmp_path):
    recipe = write_project(tmp_path, ONE_PHASE.replace("= 0.01", "= 1e30"))
    assert "no longer finite" in stopped(recipe)
    assert "no longer finite" in report(tmp_path / "run").file.read_text()


@pytest.mark.parametrize("layout", [{}, {"pipeline": 2}, {"sequence": 2}])
def test_all_ranks_stop_together(tmp_path, layout):
    message = stopped(write_project(tmp_path, BLOWS_UP), devices=2, **layout)
    assert "diverged by step 36" in message
    assert "last good checkpoint is that of step 15." in message
    now = float(re.search(r"to ([\d,.]+), where", message)[1].replace(",", ""))
    assert 0.2 < now / metrics(tmp_path / "run")[-1]["loss"] < 5
