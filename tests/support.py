"""Small things that tests of every stage need."""

import json
import subprocess
import sys
import sysconfig
from importlib.resources import files
from pathlib import Path

import pyarrow.parquet as pq

QUARTZ = [sys.executable, "-m", "smokyquartz"]

RECIPE = """
[sources.zh]
path = "raw/zh.jsonl"

[sources.en]
path = "raw/en.jsonl"

[sources.code]
path = "raw/code.jsonl"
kind = "code"

[validation]
share = 0.1

[tokenizer]
english = 300
chinese = 400
code = 100

[model]
layers = 2
hidden = 32
heads = 4
kv_heads = 2

[[phases]]
name = "base"
context = 64
batch_tokens = 512
steps = 30
learning_rate = 0.01
mix = { en = 4.5, code = 0.5, zh = 5 }

[[phases]]
name = "long"
context = 256
rope_base = 500_000
steps = 4
"""


def quartz(*arguments, **options):
    """Run the command as a user does."""
    return subprocess.run(
        [*QUARTZ, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )


def quartz_output(*arguments, input=None):
    """Return what the command prints. It runs in this process, which saves seconds of imports."""
    from typer.testing import CliRunner

    from smokyquartz.cli.app import app

    return CliRunner().invoke(app, [*map(str, arguments)], input, catch_exceptions=False).stdout


def write_jsonl(path, records):
    """Write dicts as they are, and strings as the field `text`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = ({"text": r} if isinstance(r, str) else r for r in records)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


def rows(folder):
    """The rows of a run's `corpus/`, `removed/` or `audit/`."""
    return pq.read_table(folder).to_pylist()


def sample_texts(name):
    """The texts of the demo's model-written `zh` or `en` pages, or some `code` of this Python."""
    if name == "code":
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[c-f]*.py"))
        return [module.read_text("utf-8")[:6000] for module in modules]
    with files("smokyquartz").joinpath(f"sample/{name}_web.jsonl").open("rb") as lines:
        return [json.loads(line)["text"] for line in lines]


def write_project(folder, recipe=RECIPE):
    for name in ("zh", "en", "code"):
        write_jsonl(folder / "raw" / f"{name}.jsonl", sample_texts(name))
    (folder / "recipe.toml").write_text(recipe)
    return folder / "recipe.toml"


def edit(file, old, new):
    text = file.read_text("utf-8")
    assert old in text
    file.write_text(text.replace(old, new, 1), "utf-8")


def decode(tokenizer, ids):
    return b"".join(map(tokenizer.token_bytes, ids)).decode()


def new_llama(config, seed):
    import torch

    from smokyquartz.model.llama import Llama
    from smokyquartz.training.checkpoints import init_model_weights
    from smokyquartz.training.parallel.context import ParallelContext

    init_model_weights(model := Llama(config), None, seed, ParallelContext(torch.device("cpu")))
    return model


def metrics(run, phase="base"):
    """Each step's record, less its timing."""
    lines = (run / "models" / phase / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) | {"tokens_per_second": None, "mfu": None} for line in lines]
