"""How long each page of the explorer takes on a large run: `explorer_speed.py DATA WORK`.

The run has a million documents of 400 characters in 200 shards, all in one source. Each is spliced
from real text, as in `trace_speed.py`. No model is trained: a metrics file of made-up losses stands
in for 50,000 steps. Each page is asked for six times, with other arguments where it takes any, once
the server has preloaded the run. Before each of the last requests, that file gains a step.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import numpy as np
import orjson
import pyarrow.parquet as pq
from measure import print_table, read_records
from trace_speed import record_steps

import smokyquartz

SHARDS, SHARD_DOCUMENTS, STEPS, REQUESTS = 200, 5000, 50_000, 6
RECIPE = {
    "sources": {
        "web": {
            "path": "raw",
            "kind": "web",
            "preset": "none",
            "rules": {"too_short": 55, "digits": 0.35, "symbols": 0.1},
            "edits": {"line_ends": True},
        }
    },
    "dedup": {"enabled": False},
    "tokenizer": {"path": "tokenizer"},
    "phases": [
        {"name": "base", "context": 512, "batch_tokens": 2048, "steps": STEPS},
        {"name": "large", "batch_tokens": 2**19, "steps": REQUESTS},  # for its batches alone
    ],
}


def write_text(data: Path, folder: Path) -> None:
    """Write documents of eight pieces of 50 characters, each from a random place in real text."""
    random = np.random.default_rng(0)
    names = ("en_web", "zh_web")
    real = [[r["text"] for r in read_records(data / f"corpus/{n}.jsonl.zst")] for n in names]
    texts = [" ".join(documents) for documents in real]
    folder.mkdir(parents=True)
    for shard in range(SHARDS):
        with (folder / f"{shard:03d}.jsonl").open("wb") as file:
            for row, places in enumerate(random.random((SHARD_DOCUMENTS, 8)).tolist()):
                whole = texts[row % 4 == 0]
                pieces = (whole[(at := int(place * len(whole))) : at + 50] for place in places)
                text = ("\r\n" if row % 10 == 0 else " ").join(pieces)
                url = f"https://site{row}.example/{shard}"
                record = {"id": f"doc-{shard}-{row}", "url": url, "text": text}
                file.write(orjson.dumps(record) + b"\n")


def prepare(data: Path, work: Path) -> None:
    from unittest import mock

    from smokyquartz.data.readers import shards

    if not (work / "raw").exists():
        write_text(data, work / "raw")
        smokyquartz.train_tokenizer(work / "raw/000.jsonl", work / "tokenizer")
    largest = max(file.stat().st_size for file in (work / "raw").iterdir())
    with mock.patch.object(shards, "SHARD_BYTES", largest):
        smokyquartz.build(smokyquartz.parse_recipe(RECIPE, work), work / "run", until="encode")
    record_steps(work / "run")
    smokyquartz.Trail(work / "run").ensure_index()


def requests(run: Path) -> dict[str, Callable[[int], tuple[str, dict]]]:
    """Map each case to a function from a request's number to its page and query."""
    trail = smokyquartz.Trail(run)
    pieces = [trail.batch(None, 1 + 7919 * n).documents for n in range(REQUESTS)]
    longest = [max(batch, key=lambda piece: piece.tokens) for batch in pieces]
    shards = sorted((run / "corpus").glob("*.parquet"))
    texts = [pq.read_table(shards[31 * n], columns=["text"])[0] for n in range(REQUESTS)]
    sentences = [" ".join(text[:100] for text in column[:14].to_pylist()) for column in texts]
    # Half of the words are left out, so that the text is in no document, like a model's output.
    shuffled = [" ".join(text.split()[::2]) for text in sentences]
    common = ["the", "of the", "的", "and", "in a", "我们"]
    signals = ["digits", "symbols", "capitals", "letters", "word_length", "stop_words"]
    rules = ["digits", "symbols", "too_short", "capitals", "short_words", "few_letters"]
    keywords = [
        "city water",
        "中国 经济",
        "people of the world",
        "new time",
        "的 发展",
        "good food",
    ]
    web, seen = {"source": "web"}, {"phase": "base"}

    def passage(n: int) -> dict:
        return {"id": longest[n].id, "at": longest[n].start, "end": longest[n].end}

    return {
        "Corpus: the sources": lambda n: ("corpus", {}),
        "Corpus: a page": lambda n: ("corpus", web | {"start": 150_001 * n}),
        "Corpus: filtered, and sorted by a new signal": lambda n: (
            "corpus",
            web | {"show": "all", "signal": signals[n], "order": "highest", "low": 0},
        ),
        "Corpus: removed, by language and edit": lambda n: (
            "corpus",
            web | {"show": "removed", "language": ["en", "zh"][n % 2], "edit": "line_ends"},
        ),
        "Corpus: a random sample": lambda n: ("corpus", web | {"order": "random", "seed": n}),
        "Corpus: keywords, with a filter": lambda n: (
            "corpus",
            web | {"words": keywords[n], "low": 50},
        ),
        "A rule": lambda n: ("removed", {"rule": rules[n]}),
        "The rule that ranks every score": lambda n: ("removed", {"rule": "top_share"}),
        "A rule, with another threshold": lambda n: (
            "removed",
            {"rule": rules[n], "threshold": 0.1 + n / 20},
        ),
        "An edit": lambda n: ("removed", {"edit": "line_ends", "start": 6 * n}),
        "Trace 1,400 characters of the corpus": lambda n: ("", {"text": sentences[n]}),
        "Trace a text of common words": lambda n: ("", {"text": shuffled[n]}),
        "The same, up to a step": lambda n: (
            "",
            seen | {"text": shuffled[n], "step": 999 + 9000 * n},
        ),
        "Count a common phrase": lambda n: (
            "",
            {"text": common[n], "action": "count", "start": 100 * n},
        ),
        "A record, with a passage": lambda n: ("record", passage(n)),
        "A record, by its own id": lambda n: ("record", {"id": f"doc-{37 * n}-{n}"}),
        "A record, by URL": lambda n: ("record", {"id": f"http://site{n}.example/{29 * n}"}),
        "A record, by file and row": lambda n: ("record", {"id": f"{29 * n:03d}.jsonl:{n + 1}"}),
        "A batch, with a passage": lambda n: ("batch", passage(n) | {"step": 1 + 7919 * n}),
        "A batch of 524,288 tokens": lambda n: ("batch", {"phase": "large", "step": n + 1}),
        "Loss": lambda n: ("loss", {}),
        "Report": lambda n: ("report", {}),
        "In training: Loss": lambda n: ("loss", {}),
        "In training: a batch": lambda n: ("batch", {"step": STEPS - 100 + n}),
        "In training: a trace": lambda n: ("", {"text": shuffled[n]}),
    }


def time_pages(run: Path) -> Iterator[tuple[str, str, str]]:
    metrics = run / "models/base/metrics.jsonl"
    lines, cases = metrics.read_bytes().splitlines(keepends=True), requests(run)
    trained, started = STEPS - 3 * REQUESTS, time.perf_counter()
    with smokyquartz.serve(run, port=0) as explorer:
        explorer._server.preloaded.wait()
        yield "Opening and preloading", "", f"{1000 * (time.perf_counter() - started):,.0f}"
        address = urlsplit(explorer.url)
        for name, request in cases.items():
            milliseconds = []
            for page, query in map(request, range(REQUESTS)):
                if name.startswith("In training"):
                    metrics.write_bytes(b"".join(lines[: (trained := trained + 1)]))
                connection, started = HTTPConnection(address.netloc), time.perf_counter()
                connection.request("GET", f"{address.path}{page}?{urlencode(query)}")
                body = connection.getresponse().read()
                milliseconds.append(1000 * (time.perf_counter() - started))
                assert b'role="alert"' not in body, body.partition(b'role="alert"')[2][:300]
            yield name, f"{statistics.median(milliseconds):.0f}", f"{max(milliseconds):.0f}"


if __name__ == "__main__":
    data, work = map(Path, sys.argv[1:])
    if not (work / "run").exists():
        prepare(data, work)
    print_table(["Page", "Median, ms", "Slowest, ms"], [*time_pages(work / "run")])
