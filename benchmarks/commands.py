"""Time every command and its Python function, each in a process of its own.

python benchmarks/commands.py SHAPES [--commands clean,why] [--shapes tiny,huge]

SHAPES is the folder that `shapes.py` makes. Unless both options are given, every command runs on
`tiny`, those that read raw files on each shape, and those that need a run on `mixed`.
Run `quartz demo` once before, so that only the first column includes compiling.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from measure import print_table

SAMPLE = Path(str(files("smokyquartz") / "sample"))
SHAPES = ["tiny", "huge", "files", "long", "short", "mixed"]
SLOW_SECONDS = 15  # a command that takes longer is not run again from Python

# What no implementation could do without, as Python.
FLOORS = {
    "Arrow": "import numpy, pyarrow.parquet",
    "torch": "import torch",
    "SHA-256": """import hashlib, pathlib, numpy, pyarrow.parquet
for path in filter(pathlib.Path.is_file, pathlib.Path('raw').rglob('*')):
    hashlib.file_digest(path.open('rb'), 'sha256')""",
}


class Case(NamedTuple):
    """It runs in a folder that holds `raw/`, `recipe.toml` and `run/`, and may write `out/`."""

    command: str | None
    function: str
    floor: str = "Arrow"


TEXT = "The function returns the number of elements in the list, or an error. 如果没有指定文件"
READING = {
    "init": Case("init raw --out out/recipe.toml", "init('raw', 'out/recipe.toml')"),
    "inspect": Case("inspect raw", "inspect('raw')"),
    "clean": Case("clean raw --out out", "clean('raw', 'out')", "SHA-256"),
    "iter_clean": Case(None, "iter_clean('raw')", "SHA-256"),
}
ON_A_RUN = {
    "plan": Case("plan recipe.toml", "plan('recipe.toml')"),
    "build": Case("build recipe.toml --out run", "build('recipe.toml', 'run')", "SHA-256"),
    "build-again": Case("build recipe.toml --out run", "build('recipe.toml', 'run')"),
    "generate": Case("generate run The", "generate('run', 'The')", "torch"),
    "chat": Case("chat run Hi --max-tokens 100", "chat('run', 'Hi', max_tokens=100)", "torch"),
    "eval": Case(
        "eval run --task questions.jsonl:cloze --out out",
        "evaluate('run', 'questions.jsonl:cloze', out='out')",
        "torch",
    ),
    "leakage": Case(
        "leakage run --task questions.jsonl --no-loss",
        "leakage('run', 'questions.jsonl', loss=False)",
    ),
    "trace": Case(f"trace run '{TEXT}'", f"trace('run', '{TEXT}')"),
    "search": Case("search run function list", "search('run', 'function list')"),
    "attribute": Case(
        "attribute run --prompt The --text ' function'",
        "attribute('run', 'The', ' function')",
        "torch",
    ),
    "compare": Case("compare run@base run@chat", "compare(['run@base', 'run@chat'])", "torch"),
    "why": Case("why run chat.jsonl:3", "why('run', 'chat.jsonl:3')"),
    "batch": Case("batch run --step 3", "batch('run', step=3)"),
    "verify": Case("verify run", "verify('run')", "SHA-256"),
    "report": Case("report run --out out/page.html", "report('run', 'out/page.html')"),
    "serve": Case("serve run --port 0", "serve('run', port=0).close()"),
    "export": Case(
        "export run --format megatron --out out", "export('run', 'out', format='megatron')"
    ),
    "export-gguf": Case(
        "export run --format gguf --out out", "export('run', 'out', format='gguf')"
    ),
    "copy": Case("copy run out", "copy('run', 'out')"),
    "erase": Case("erase run chat.jsonl:3", "erase('run', 'chat.jsonl:3')"),
    "gc": Case("gc run", "gc('run')"),
    "tokenizer-split": Case(f"tokenizer split run '{TEXT}'", f"split_text('run', '{TEXT}')"),
    "tokenizer-compare": Case("tokenizer compare raw -t run", "compare_tokenizers(['run'], 'raw')"),
}
# These are builds under other names, so by default they run on `tiny` alone.
WHOLE_BUILDS = {
    "tokenizer-train": Case(
        "tokenizer train raw --out out --english 300 --chinese 600 --code 0",
        "train_tokenizer('raw', 'out', english=300, chinese=600, code=0)",
    ),
    "ablate": Case(
        "ablate recipe.toml --out out --without dedup --seeds 2",
        "ablate('recipe.toml', 'out', without='dedup', seeds=2)",
        "torch",
    ),
    "demo": Case("demo --out out", "demo('out')", "torch"),
}
CASES = READING | ON_A_RUN | WHOLE_BUILDS
# The first commands that a user runs, and those with kernels of their own.
TIMED_COLD = {"demo", "inspect", "clean", "trace", "leakage"}

RECIPE = """
sources.raw.path = "raw"
sources.chat.path = "chat.jsonl"
tokenizer = {{ english = {budget}, chinese = {budget}, code = 0 }}
model = {{ layers = 2, hidden = 64, heads = 2 }}
[[phases]]
context = 128
batch_tokens = 1024
steps = 10
mix = {{ raw = 1 }}
[[phases]]
name = "chat"
steps = 2
mix = {{ chat = 1 }}
"""


class Timing(NamedTuple):
    seconds: float
    peak_mb: float  # of the largest process

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_mb:.0f} MB"


def timed(arguments: list[str], folder: Path, **variables: str) -> Timing:
    with tempfile.TemporaryFile() as errors:
        started = time.monotonic()
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=errors,
        )
        if serves := "serve" in arguments:  # timed until it gives its address
            process.stdout.readline()
            process.terminate()
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status and not serves:
            errors.seek(0)
            sys.exit(f"{shlex.join(arguments)} failed:\n{errors.read().decode()}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Timing(time.monotonic() - started, peak / 1e6)


def as_command(case: Case) -> list[str]:
    return ["-m", "smokyquartz", *shlex.split(case.command)]


def as_function(case: Case) -> list[str]:
    call = f"smokyquartz.{case.function}"
    return ["-c", f"import smokyquartz\n{call if case.command else f'for _ in {call}: pass'}"]


def prepare(folder: Path, shapes: Path, shape: str) -> None:
    (folder / "recipe.toml").write_text(RECIPE.format(budget=600 if shape == "tiny" else 4000))
    for name in ("chat.jsonl", "questions.jsonl"):
        shutil.copy(SAMPLE / name, folder)
    if shape == "tiny":
        (folder / "raw").mkdir()
        for name in ("zh_web.jsonl", "en_web.jsonl"):
            shutil.copy(SAMPLE / name, folder / "raw")
    else:
        (folder / "raw").symlink_to((shapes / shape).absolute())


def row(name: str, shape: str, folder: Path) -> list[object]:
    case = CASES[name]

    def afresh(arguments: list[str], **variables: str) -> Timing:
        shutil.rmtree(folder / ("run" if name == "build" else "out"), ignore_errors=True)
        return timed(arguments, folder, **variables)

    if name in ON_A_RUN and name not in ("plan", "build") and not (folder / "run").exists():
        timed(as_command(CASES["build"]), folder)
    cold = command = function = None
    if shape == "tiny" and name in TIMED_COLD:
        with tempfile.TemporaryDirectory() as cache:
            cold = afresh(as_command(case), NUMBA_CACHE_DIR=cache)
    if case.command:
        command = afresh(as_command(case))
    if not command or command.seconds < SLOW_SECONDS:
        function = afresh(as_function(case))
    floor = timed(["-c", FLOORS[case.floor]], folder)
    timings = [each or "" for each in (cold, command, function)]
    return [name, *timings, f"{floor.seconds:.1f} s ({case.floor})"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="SHAPES")
    parser.add_argument("--commands", help=", ".join(CASES))
    parser.add_argument("--shapes", help=", ".join(SHAPES))
    given = parser.parse_args()
    for shape in given.shapes.split(",") if given.shapes else SHAPES:
        usual = {"tiny": CASES, "mixed": ON_A_RUN}.get(shape, READING)
        asked = given.commands.split(",") if given.commands else usual
        with tempfile.TemporaryDirectory() as scratch:
            prepare(Path(scratch), given.folder, shape)
            rows = [row(n, shape, Path(scratch)) for n in asked if given.shapes or n in usual]
        if rows:
            print_table([f"on {shape}", "nothing compiled", "command", "Python", "floor"], rows)


if __name__ == "__main__":
    main()
