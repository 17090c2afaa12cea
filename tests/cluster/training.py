"""The training that the tests disturb, and what they compare."""

import support

RECIPE = (
    support.RECIPE.replace("steps = 30", "steps = 60") + "[monitoring]\ncheckpoint_steps = 10\n"
)
BUILD = ["-m", "smokyquartz", "build", "recipe.toml", "--out", "run"]


def steps_done(run):
    log = run / "models/base/metrics.jsonl"
    return log.read_text().count("\n") if log.exists() else 0


def assert_same_training(run, other):
    for phase in ("base", "long"):
        assert support.metrics(run, phase) == support.metrics(other, phase)
        ours, theirs = (r / "models" / phase / "model.safetensors" for r in (run, other))
        assert ours.read_bytes() == theirs.read_bytes()
