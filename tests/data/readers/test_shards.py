"""Splitting and grouping files, cache keys, limits, and how much damage stops a build."""

import csv
import gzip
import io
import json
import shutil
import tracemalloc

import pyarrow as pa
import pytest
from reading_support import (
    TEXTS,
    as_parquet,
    column,
    final_shards,
    json_lines,
    plan,
    read,
    read_plan,
    save,
    tarred,
    warc_record,
    zipped,
)

from smokyquartz import QuartzError
from smokyquartz.core.recipe import Source
from smokyquartz.core.store import digest_cache
from smokyquartz.core.store.digest_cache import DigestCache
from smokyquartz.data.readers import batches, shards
from smokyquartz.data.readers.shards import plan_source, read_shard

MANY = [f"{n} {TEXTS[n % 2]} " * 4 + "end" for n in range(150)]
RECORDS = [{"text": text} for text in MANY]
TABLE = pa.table({"text": MANY})
CRAWL = [warc_record(kind, text.encode()) for text in MANY for kind in ("conversion", "metadata")]
MEMBERS = [(f"{n}.txt", text.encode()) for n, text in enumerate(MANY)]


def as_csv():
    out = io.StringIO()
    csv.writer(out).writerows([("n", "text"), *enumerate(MANY)])
    return "\ufeffA title\n" + out.getvalue()


def as_arrow(new_writer):
    out = io.BytesIO()
    with new_writer(out, TABLE.schema) as writer:
        writer.write_table(TABLE, 7)
    return out.getvalue()


FILES = {
    "lines.jsonl": b"\xef\xbb\xbf" + json_lines(MANY).replace(b"\n", b"\n\n"),
    "array.json": json.dumps(RECORDS, indent=1),
    "wrapper.json": json.dumps({"version": 1, "rows": RECORDS}),
    "objects.json": "".join(json.dumps(record, indent=1) for record in RECORDS),
    "table.csv": as_csv(),
    "wiki_00": "".join(f'<doc id="1">\n{text}\n</doc>\n' for text in MANY),
    "table.parquet": as_parquet(TABLE, row_group_size=7, compression=None),
    "file.arrow": as_arrow(pa.ipc.new_file),
    "stream.arrow": as_arrow(pa.ipc.new_stream),
    "crawl.wet": b"".join(CRAWL),
    "crawl.wet.gz": b"".join(map(gzip.compress, CRAWL)),
    "texts.zip": zipped(MEMBERS),
    "texts.tar": tarred(MEMBERS),
    "paragraphs.txt": "\n\n\n".join(MANY),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_split_gives_the_same_records(tmp_path, request, name):
    path = save(tmp_path / name, FILES[name])
    settings = {"format": "paragraphs"} if name == "paragraphs.txt" else {}
    whole = read(path, **settings)
    assert column(whole, "text") == MANY
    request.getfixturevalue("small_shards")
    planned = plan(path, **settings)
    assert len(planned.shards) > 3
    assert read_plan(planned)[0] == whole


PAIRS = [RECORDS[n : n + 2] for n in range(0, len(RECORDS), 2)]
SEVERAL_ARRAYS = {
    "joined by cat": "".join(json.dumps(pair, indent=1) for pair in PAIRS),
    "under keys": json.dumps({f"part {n}": pair for n, pair in enumerate(PAIRS)}),
    "around other keys": json.dumps({"a": RECORDS[:9], "ids": [*range(2000)], "b": RECORDS[9:]}),
}


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("name", SEVERAL_ARRAYS)
def test_json_is_not_split_at_the_end_of_an_array(tmp_path, request, name, compress):
    content = SEVERAL_ARRAYS[name]
    path = save(tmp_path / "a.json", packed(content) if compress else content)
    whole = read_plan(plan(path))
    assert column(whole[0], "text") == MANY
    request.getfixturevalue("small_shards")
    assert len(final_shards(plan(path))) > 3
    assert read_plan(plan(path)) == whole


def packed(content, method="gzip"):
    """Compress with no gain, or pad with zeros, so that a small file is still large."""
    data = content.encode() if isinstance(content, str) else content
    if method == "gzip":
        return gzip.compress(data, 0)
    return pa.compress(data, "zstd", asbytes=True) + bytes(len(data))


@pytest.mark.parametrize("method", ["gzip", "zstd"])
@pytest.mark.parametrize("name", [*list(FILES)[:6], "paragraphs.txt"])
def test_a_compressed_stream_is_cut_where_the_plain_file_is(tmp_path, small_shards, name, method):
    settings = {"format": "paragraphs"} if name == "paragraphs.txt" else {}
    plain = plan(save(tmp_path / "plain" / name, FILES[name]), **settings)
    planned = plan(save(tmp_path / name, packed(FILES[name], method)), **settings)
    pieces = final_shards(planned)
    assert [s.splits[0].span[:4] for s in pieces] == [s.splits[0].span[:4] for s in plain.shards]
    assert all(shard.unpacked for shard in pieces)
    assert read_plan(planned) == read_plan(plain)


@pytest.mark.parametrize("method", ["gzip", "zstd"])
def test_a_crawl_in_one_stream_is_cut_also_where_lengths_are_wrong(tmp_path, request, method):
    crawl = [r.replace(b"Length: ", b"Length: 1") if n % 6 == 2 else r for n, r in enumerate(CRAWL)]
    path = save(tmp_path / "a.wet.gz", packed(b"".join(crawl), method))
    whole = read_plan(plan(path))
    assert column(whole[0], "text") == MANY
    request.getfixturevalue("small_shards")
    assert len(final_shards(plan(path))) > 3
    assert read_plan(plan(path)) == whole


def test_a_piece_has_the_same_batches_wherever_its_bytes_are(tmp_path, small_shards, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_BYTES", 1000)
    piece = final_shards(plan(save(tmp_path / "a.jsonl.gz", packed(json_lines(MANY)))))[1]
    from_memory = list(read_shard(piece))
    assert len(from_memory) > 3
    piece.unpacked.spill(tmp_path)
    assert list(read_shard(piece)) == from_memory
    piece.unpacked.discard()
    assert list(read_shard(piece)) == from_memory


def test_a_compressed_stream_that_ends_early_gives_what_one_reader_gives(tmp_path, request):
    path = save(tmp_path / "a.jsonl.gz", packed(json_lines(MANY))[:-9000])
    whole = read_plan(plan(path, skip_damaged=True))
    request.getfixturevalue("small_shards")
    assert len(final_shards(plan(path))) > 2
    assert read_plan(plan(path, skip_damaged=True)) == whole
    with pytest.raises(QuartzError, match=f"damaged after row {len(whole[0]) - 1}:"):
        read(path)


def test_cutting_a_stream_stops_at_a_record_too_large_to_hold(tmp_path, small_shards):
    path = save(tmp_path / "a.jsonl.gz", packed(json_lines([*MANY, "x" * 50_000, *MANY])))
    planned = plan(path, max_record_mb=0.002)
    *held, rest = final_shards(planned)
    assert held
    assert not rest.unpacked
    records = read_plan(planned)[0]
    assert [r["fault"] or r["text"] for r in records] == [*MANY, "too_large", *MANY]
    assert column(records, "row") == list(range(1, 302))


@pytest.mark.parametrize("name", ["texts.tar", "table.parquet"])
def test_another_compressed_stream_is_one_shard(tmp_path, small_shards, name):
    planned = plan(save(tmp_path / f"{name}.gz", gzip.compress(FILES[name], 0)))
    assert len(final_shards(planned)) == 1
    assert column(read_plan(planned)[0], "text") == MANY


def test_tiny_files_share_shards_and_batches(tmp_path):
    for number in range(500):
        save(tmp_path / f"{number}.txt", "x")
    (shard,) = plan(tmp_path).shards
    assert [len(batch) for batch in read_shard(shard)] == [500]


def test_keys_follow_content_and_settings_but_not_the_place(tmp_path):
    def keys(folder, **settings):
        planned = plan(tmp_path / folder, **settings)
        return planned.settings, planned.inputs, [shard.identity for shard in planned.shards]

    save(tmp_path / "here/a.jsonl", json_lines(TEXTS))
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    before = keys("here")
    assert keys("there") == keys("there", encoding="UTF8") == before
    assert keys("here", kind="code")[2] != before[2]
    save(tmp_path / "here/a.jsonl", json_lines(TEXTS[::-1]))
    assert keys("here")[1] != before[1]
    assert keys("here")[2] != before[2]


def test_a_second_plan_opens_no_file(tmp_path, small_shards, monkeypatch):
    source, memo = Source(path=str(save(tmp_path / "a.jsonl", json_lines(MANY)))), DigestCache()
    first = plan_source("s", source, tmp_path, memo)
    monkeypatch.setattr(shards, "split_file", None)
    monkeypatch.setattr(digest_cache, "digest_file", None)
    assert plan_source("s", source, tmp_path, memo) == first


@pytest.mark.parametrize("now", [json_lines(MANY), b"{half"])
def test_a_file_that_changes_after_its_digest_is_refused(tmp_path, now):
    planned = plan(save(tmp_path / "a.jsonl", json_lines(TEXTS)))
    save(tmp_path / "a.jsonl", now)
    with pytest.raises(QuartzError, match=r"a\.jsonl changed while it was read"):
        read_plan(planned)


def test_limit_counts_records_across_files(tmp_path):
    save(tmp_path / "a.jsonl", json_lines(TEXTS).replace(b"\n", b"\n\n"))
    save(tmp_path / "b.jsonl", json_lines(TEXTS))
    save(tmp_path / "c.jsonl", "never reached")
    assert column(read(tmp_path, limit=4), "text") == [*TEXTS, TEXTS[0]]
    assert column(read(tmp_path, limit=3), "text") == TEXTS


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize(
    ("good", "bad", "stops"), [(20, 10, False), (20, 11, True), (380, 20, False), (379, 20, True)]
)
def test_over_five_percent_and_over_ten_unreadable_stops(tmp_path, request, cut, good, bad, stops):
    if cut:  # the bad ones fill spans of their own
        request.getfixturevalue("small_shards")
    lines = json_lines(["x" * 400] * good) + (b"{" * 900 + b"\n") * bad
    path = save(tmp_path / "a.jsonl", lines)
    if stops:
        with pytest.raises(QuartzError, match=f"has {bad} unreadable.*first is row {good + 1}"):
            read(path)
    records, reading = read_plan(plan(path, skip_damaged=stops))
    assert column(records, "fault") == [None] * good + ["unreadable"] * bad
    assert bool(reading["damaged"]) == stops


def test_a_file_with_no_readable_record_stops(tmp_path):
    save(tmp_path / "a.jsonl", json_lines(TEXTS))
    save(tmp_path / "b.jsonl", "not JSON\n")
    with pytest.raises(QuartzError, match=r"b\.jsonl has no readable record"):
        read(tmp_path)
    assert column(read(tmp_path, skip_damaged=True), "text")[:3] == TEXTS
    with pytest.raises(QuartzError, match="source 's' has no readable record"):
        read(tmp_path / "b.jsonl", skip_damaged=True)


def test_one_bad_byte_is_damage_and_several_rows_are_an_encoding(tmp_path):
    english, chinese = json_lines(["plain"] * 9), '{"text": "春天"}\n'.encode("gb18030")
    assert read(save(tmp_path / "a.jsonl", english + chinese))[-1]["fault"] == "unreadable"
    with pytest.raises(QuartzError, match=r"a\.jsonl is not utf-8 text. Set `encoding`"):
        read(save(tmp_path / "a.jsonl", english + 2 * chinese))


HUGE = "x" * 30_000_000
WITH_HUGE = {
    "a.jsonl": lambda: b"\n" + json_lines(["a", HUGE, "b"]),
    "a.json": lambda: json.dumps(["a", HUGE, "b"]),
    "a.csv": lambda: f'text\na\n"{HUGE}"\nb',
    "a.wet": lambda: b"".join(warc_record("conversion", t.encode()) for t in ("a", HUGE, "b")),
    "a.zip": lambda: zipped([("a.txt", "a"), ("huge.py", HUGE), ("b.txt", "b")]),
}


@pytest.mark.parametrize("name", WITH_HUGE)
def test_a_record_past_the_limit_is_listed_and_never_held(tmp_path, name):
    planned = plan(save(tmp_path / name, WITH_HUGE[name]()), max_record_mb=1)
    read_plan(planned)  # what compiling allocates does not count
    tracemalloc.start()
    records, _ = read_plan(planned)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [r["fault"] or r["text"] for r in records] == ["a", "too_large", "b"]
    assert peak < len(HUGE)


def test_an_empty_first_row_then_a_line_of_fifty_megabytes(tmp_path):
    records = read(save(tmp_path / "a.jsonl", json_lines(["", "x" * 50_000_000, "b"])))
    assert [len(text) for text in column(records, "text")] == [0, 50_000_000, 1]
