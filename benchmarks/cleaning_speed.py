"""Compare the clean stage's speed with datatrove's, and measure how its time and memory scale.

python benchmarks/cleaning_speed.py DATA PEERS_PYTHON [speed|short|memory|length ...]
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cleaning_quality import datatrove
from measure import cpu_seconds, megabytes, print_table, read_records

import smokyquartz

PEER_SHARE = 5  # datatrove is timed on every fifth text
# A child's peak memory starts at its parent's size, so a small process launches the command.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def write_source(folder: Path, records: list[dict], kind: str = "web", copies: int = 1) -> Path:
    """Write a recipe and its JSON Lines file, without the reference answers in `main_text`."""
    fields = ({k: v for k, v in record.items() if k != "main_text"} for record in records)
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in fields).encode()
    with (folder / "raw.jsonl").open("wb") as file:
        file.writelines([lines] * copies)
    (folder / "recipe.toml").write_text(f'[sources.raw]\npath = "raw.jsonl"\nkind = "{kind}"\n')
    return folder / "recipe.toml"


def stage_seconds(recipe: Path, repeats: int = 4) -> float:
    """Time the stage in this process, from the raw file to stored Parquet files and digests."""

    def build() -> None:
        shutil.rmtree(run := recipe.with_name("run"), ignore_errors=True)
        smokyquartz.build(recipe, run, until="clean", workers=1, progress=False)

    return cpu_seconds(build, repeats)


def run_command(recipe: Path, workers: int) -> tuple[float, int]:
    """Run `quartz build`, and return its wall-clock seconds and its peak memory in bytes."""
    shutil.rmtree(run := recipe.with_name("run"), ignore_errors=True)
    options = ["--out", run, "--until", "clean", "--workers", str(workers)]
    command = [sys.executable, "-c", LAUNCHER, sys.executable, "-m", "smokyquartz", "build", recipe]
    started = time.monotonic()
    peak = subprocess.run([*command, *options], check=True, capture_output=True).stdout.split()[-1]
    return time.monotonic() - started, int(peak) * (1 if sys.platform == "darwin" else 1024)


def corpus(data: Path, *names: str) -> list[dict]:
    return [record for name in names for record in read_records(data / f"corpus/{name}.jsonl.zst")]


def speed(data: Path, peers: Path, folder: Path) -> None:
    rows = []
    for name in ("zh_web", "zh_news", "en_web"):
        records = corpus(data, name)
        texts = [record["text"] for record in records]
        mine = megabytes(texts) / stage_seconds(write_source(folder, records))
        sample = texts[::PEER_SHARE]
        theirs = megabytes(sample) / datatrove(peers, sample, name[:2])["seconds"]
        rows.append([name, f"{theirs:.2f}", f"{mine:.1f}", f"{mine / theirs:.0f}x"])
    for name, kind in [
        ("en_wiki", "wiki"),
        ("en_books", "book"),
        ("code", "code"),
    ]:
        records = corpus(data, name)
        size = megabytes(record["text"] for record in records)
        rows.append(
            [name, "", f"{size / stage_seconds(write_source(folder, records, kind)):.1f}", ""]
        )
    print_table(["MB of text per CPU-second", "datatrove", "Smoky Quartz", "ratio"], rows)


def short(data: Path, peers: Path, folder: Path) -> None:
    """Clean the same text cut into documents of three lengths."""
    rows, sizes = [], (200, 500, 5000)
    for name in ("zh_news", "en_wiki"):
        text = "\n".join(record["text"] for record in corpus(data, name)).encode()
        speeds = []
        for size in sizes:
            pieces = (
                text[at : at + size].decode(errors="ignore") for at in range(0, len(text), size)
            )
            recipe = write_source(folder, [{"text": piece} for piece in pieces], copies=3)
            speeds.append(3 * len(text) / 1e6 / stage_seconds(recipe))
        rows.append([name, *(f"{speed:.1f} ({speeds[-1] / speed:.2f}x)" for speed in speeds)])
    print_table(["MB per CPU-second (slow-down)", *(f"{size} bytes" for size in sizes)], rows)


def memory(data: Path, peers: Path, folder: Path) -> None:
    web = corpus(data, "zh_web", "en_web")
    cases = {
        "22 MB of web text": (web, "web", 1),
        "440 MB of web text": (web, "web", 20),
        "one record: 52 MB of short lines": ([{"text": "Home\nab cd.\n" * 4_300_000}], "web", 1),
    }
    rows = []
    for name, source in cases.items():
        _, peak = run_command(write_source(folder, *source), 1)
        rows.append([name, f"{peak / 1e6:.0f} MB"])
    print_table(["one worker on", "peak memory"], rows)


def length(data: Path, peers: Path, folder: Path) -> None:
    stage_seconds(
        write_source(folder, corpus(data, "zh_web")), 1
    )  # a warm-up, which loads the kernels
    rows = []
    for piece in ["a", "中", "1", " ", "\n", "\r", "@", "<", ".", "#", "a\n", "a.", "Home\n"]:
        row = [f"`{json.dumps(piece, ensure_ascii=False)}`"]
        for size in (10**6, 10**7):
            records = [{"text": piece * (size // len(piece.encode()))}]
            kinds = ("web", "wiki", "book", "code")
            row += [f"{max(stage_seconds(write_source(folder, records, k), 1) for k in kinds):.2f}"]
        rows.append(row)
    print_table(["CPU-seconds in the slowest kind, for one text of", "1 MB", "10 MB"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, speed, short, length)}
    for name in sys.argv[3:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(sys.argv[1]), Path(sys.argv[2]), Path(scratch))
