"""Make small files of each format, serve them on loopback, and read them as a build does."""

import io
import json
import re
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow.parquet as pq

from smokyquartz.core.recipe import Source
from smokyquartz.core.schema import RECORDS
from smokyquartz.core.store.digest_cache import DigestCache
from smokyquartz.data.readers.shards import cut_shard, plan_source, read_shard

TEXTS = [
    'She said "yes", twice;\tthen she left.',
    "春眠不觉晓，处处闻啼鸟。\n夜来风雨声，花落知多少。",
    "A backslash \\ and an emoji 🙂 and a line\n\nbreak.",
]
# Model-written, and good enough for every rule to keep.
PROSE = [
    "The harbour empties twice a day, and the boats that were afloat at breakfast lie on the mud "
    "by noon. Visitors tend to find this alarming. The people who work there have built their week "
    "around it, so that nets are mended at low water and nobody plans a wedding without first "
    "looking at the tide table that hangs beside the door of the post office.",
    "港口的海水每天退去两次，早饭时还浮着的小船，到了中午就躺在泥滩上。外地人见了往往吃惊，"
    "本地人却早已照着它安排生活：退潮时修补渔网，涨潮时出海送货，就连挑选办喜事的日子，"
    "也要先去邮局门口看一看那张潮汐表。老人们说，月亮比钟表更守时，从来没有耽误过谁。",
]


def plan(path=None, folder=Path(), **settings):
    if path is not None:
        settings["path"] = list(map(str, path)) if isinstance(path, list) else str(path)
    return plan_source("s", Source(**settings), folder, DigestCache())


def final_shards(planned):
    """List a plan's shards, with the pieces of those that are cut while they are read."""
    pieces = ([p.args for p in cut_shard(s)] if s.max_workers else [s] for s in planned.shards)
    return [shard for shards in pieces for shard in shards]


def read_plan(planned):
    """Read every shard of a plan, and return the records with the plan's summary."""
    shards = final_shards(planned)
    notes = [{} for _ in shards]
    records = []
    for shard, note in zip(shards, notes, strict=True):
        for batch in read_shard(shard, note):
            assert batch.schema == RECORDS
            batch.validate(full=True)
            records += batch.to_pylist()
    return records, planned.summarize(json.loads(json.dumps(notes)))


def read(path=None, **settings):
    return read_plan(plan(path, **settings))[0]


def column(records, name):
    return [record[name] for record in records]


def texts(path=None, **settings):
    return column(read(path, **settings), "text")


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def json_lines(records):
    rows = ({"text": r} if isinstance(r, str) else r for r in records)
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


class Handler(BaseHTTPRequestHandler):
    """Subclasses give `answer`."""

    def do_GET(self):
        self.answer()

    do_HEAD = do_POST = do_GET  # noqa: N815

    def log_message(self, *_):
        pass

    def send(self, body, status=200, headers=(), ranges=False):
        if ranges and (wanted := re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            start, end, size = int(wanted[1]), int(wanted[2] or len(body) - 1), len(body)
            body, status = body[start : end + 1], 206
            headers = {**dict(headers), "Content-Range": f"bytes {start}-{end}/{size}"}
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@contextmanager
def serving(handler):
    """Yields the server's `127.0.0.1:port`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def warc_record(kind, body, media="text/plain"):
    header = (
        f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: http://example.org/\r\n"
        f"Content-Type: {media}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return header.encode() + body + b"\r\n\r\n"


def zipped(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return out.getvalue()


def tarred(members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return out.getvalue()


def as_parquet(table, **options):
    out = io.BytesIO()
    pq.write_table(table, out, **options)
    return out.getvalue()
