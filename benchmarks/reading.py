"""Measure the reading speed of each format against datatrove, the memory for a 2 GB array, and
the speed-up of two workers on one large file.

python benchmarks/reading.py DATA PEERS_PYTHON [--only peers|formats|memory|workers] [--gb 2]
"""

import argparse
import bz2
import csv
import gzip
import html
import io
import json
import lzma
import resource
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections import deque
from pathlib import Path
from statistics import median
from subprocess import PIPE

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
from cleaning_speed import run_command, write_source
from measure import cpu_seconds, megabytes, print_table, read_records

from smokyquartz.core.recipe import Source
from smokyquartz.core.store.digest_cache import DigestCache
from smokyquartz.data.readers.shards import plan_source, read_shard

Records = list[dict[str, str]]
SETS = {
    "English": ["en_web", "en_wiki", "en_qa"],
    "Chinese": ["zh_web", "zh_news", "zh_wiki", "zh_qa"],
    "code": ["code"],
}
SETS["all three"] = [name for names in SETS.values() for name in names]


def load(data: Path, names: list[str]) -> Records:
    records = [r for name in names for r in read_records(data / "corpus" / f"{name}.jsonl.zst")]
    return [{key: r.get(key) or "" for key in ("id", "text", "source", "url")} for r in records]


def json_lines(records: Records, escaped: bool = False) -> bytes:
    return "".join(json.dumps(r, ensure_ascii=escaped) + "\n" for r in records).encode()


def read_seconds(path: Path, repeats: int = 3) -> float:
    """Time reading from planned shards to batches of ids, text, URLs and `meta`."""
    shards = plan_source("s", Source(path=str(path)), Path(), DigestCache()).shards
    return cpu_seconds(lambda: [deque(read_shard(shard), maxlen=0) for shard in shards], repeats)


def compare_with_datatrove(data: Path, python: Path, folder: Path) -> None:
    """The two take turns on each file, so that a busy spell of the machine slows both."""
    command = [python, Path(__file__).with_name("reading_peer.py")]
    rows = []
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env={}) as peer:

        def peer_seconds(path: Path) -> float:
            print(path, file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        for title, names in SETS.items():
            records = load(data, names)
            size = megabytes(record["text"] for record in records)
            for form, path in write_common_forms(records, folder).items():
                timings = [(read_seconds(path, 1), peer_seconds(path)) for _ in range(8)][1:]
                speeds = [f"{size / median(side):.0f}" for side in zip(*timings, strict=True)]
                ratio = median(theirs / ours for ours, theirs in timings)
                rows.append([form, title, *speeds, f"{ratio:.1f}x"])
    header = ["Format", "Text", "MB per CPU-second", "datatrove", "Ratio"]
    print_table(header, sorted(rows, key=lambda row: row[0]))


def write_common_forms(records: Records, folder: Path) -> dict[str, Path]:
    files = {
        "JSON Lines": ("a.jsonl", json_lines(records)),
        "JSON Lines, `\\u` escapes": ("b.jsonl", json_lines(records, escaped=True)),
        "JSON Lines, gzip": ("a.jsonl.gz", gzip.compress(json_lines(records), 3)),
    }
    for name, content in files.values():
        (folder / name).write_bytes(content)
    pq.write_table(pa.Table.from_pylist(records), folder / "a.parquet", row_group_size=1000)
    paths = {form: folder / name for form, (name, _) in files.items()}
    return paths | {"Parquet, snappy": folder / "a.parquet"}


def crawl(records: Records, as_pages: bool) -> bytes:
    members = []
    for record in records:
        kind, media, body = "conversion", "text/plain", record["text"]
        if as_pages:
            kind, media = "response", "application/http; msgtype=response"
            lines = "".join(f"<p>{html.escape(line)}</p>" for line in body.split("\n"))
            body = f"HTTP/1.1 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n\r\n{lines}"
        header = f"WARC/1.0\r\nWARC-Type: {kind}\r\nContent-Type: {media}\r\nContent-Length: "
        whole = f"{header}{len(body.encode())}\r\n\r\n{body}\r\n\r\n"
        members.append(gzip.compress(whole.encode(), 3))
    return b"".join(members)


def write_formats(records: Records, folder: Path) -> None:
    lines = json_lines(records)
    table = io.StringIO()
    csv.writer(table).writerows([records[0].keys(), *(r.values() for r in records)])
    docs = (
        f'<doc id="1" url="u" title="t">\n{html.escape(r["text"], False)}\n</doc>\n'
        for r in records
    )
    files = {
        "jsonl.zst": pa.compress(lines, "zstd", asbytes=True),
        "jsonl.bz2": bz2.compress(lines),
        "jsonl.xz": lzma.compress(lines, preset=0),
        "json": json.dumps(records, ensure_ascii=False, indent=4).encode(),
        "csv": table.getvalue().encode(),
        "doc.txt": "".join(docs).encode(),
        "wet.gz": crawl(records, as_pages=False),
        "warc.gz": crawl(records, as_pages=True),
    }
    for suffix, content in files.items():
        (folder / f"a.{suffix}").write_bytes(content)
    pyarrow.feather.write_feather(pa.Table.from_pylist(records), folder / "a.arrow", "uncompressed")
    (folder / "texts").mkdir()
    with (
        tarfile.open(folder / "texts.tar", "w", format=tarfile.GNU_FORMAT) as tar,
        zipfile.ZipFile(folder / "texts.zip", "w", zipfile.ZIP_DEFLATED) as zip_,
    ):
        for number, record in enumerate(records):
            path = folder / "texts" / f"{number}.txt"
            path.write_text(record["text"], "utf-8")
            tar.add(path, path.name)
            zip_.write(path, path.name)


def other_formats(data: Path, folder: Path) -> None:
    records = load(data, SETS["English"] + SETS["Chinese"])[::2]
    write_formats(records, folder)
    size = megabytes(record["text"] for record in records)
    rows = [[path.name, f"{size / read_seconds(path, 2):.0f}"] for path in sorted(folder.iterdir())]
    print_table([f"{len(records):,} documents, {size:.0f} MB, as", "MB per CPU-second"], rows)


def large_array(data: Path, folder: Path) -> None:
    records = [
        {"title": r["id"], "content": r["text"], "dataType": ""} for r in load(data, ["zh_web"])
    ]
    elements = json.dumps(records, ensure_ascii=False, indent=4)[1:-1].encode()
    with (folder / "a.json").open("wb") as file:
        while file.tell() < 2 * 10**9:
            file.write((b"," if file.tell() else b"[") + elements)
        size = file.tell() + file.write(b"]")
    script = "import sys, reading; reading.read_seconds(reading.Path(sys.argv[1]), 1)"
    subprocess.run([sys.executable, "-c", script, file.name], cwd=Path(__file__).parent, check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print_table(["JSON array", "Peak memory"], [[f"{size / 1e9:.1f} GB", f"{peak / 1e6:.0f} MB"]])


def two_workers(data: Path, folder: Path, gigabytes: float) -> None:
    """Time `quartz build --until clean` on one file, plain and as `gzip` and `zstd` write it."""
    records = load(data, ["zh_web", "en_web"])
    recipe = write_source(folder, records)
    run_command(recipe, 2)  # compiles the kernels
    copies = round(gigabytes * 1e9 / len(json_lines(records)))
    settings = write_source(folder, records, copies=copies).read_text()
    rows, plain = [], folder / "raw.jsonl"
    for program, suffix in [(None, ""), ("gzip", ".gz"), ("zstd", ".zst")]:
        if program:
            subprocess.run([program, "-q", "-k", "-3", plain], check=True)
        recipe.write_text(settings.replace(plain.name, plain.name + suffix))
        one, two = (min(run_command(recipe, count)[0] for _ in range(2)) for count in (1, 2))
        rows.append([program or "plain", f"{one:.1f} s", f"{two:.1f} s", f"{one / two:.2f}x"])
    size = f"One file of {plain.stat().st_size / 1e9:.1f} GB"
    print_table([size, "1 worker", "2 workers", "Speed-up"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("peers_python", type=Path)
    parser.add_argument("--only", choices=["memory", "formats", "peers", "workers"])
    parser.add_argument("--gb", type=float, default=2, help="the size of the file for `workers`")
    args = parser.parse_args()
    parts = {  # memory first: the system gives one peak for all children so far
        "memory": lambda folder: large_array(args.data, folder),
        "formats": lambda folder: other_formats(args.data, folder),
        "peers": lambda folder: compare_with_datatrove(args.data, args.peers_python, folder),
        "workers": lambda folder: two_workers(args.data, folder, args.gb),
    }
    for name in [args.only] if args.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
