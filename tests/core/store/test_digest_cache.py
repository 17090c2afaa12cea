"""The tables of `memo.json`, and the entries that earlier releases wrote in their place."""

import json
import os
import shutil
from functools import partial

from smokyquartz.core.store import digest_cache
from smokyquartz.core.store.digest_cache import DigestCache, file_stamp


def test_a_file_takes_few_bytes_however_long_its_folder_is(tmp_path):
    (raw := tmp_path / ("raw" * 60)).mkdir()
    cache = DigestCache(memo := tmp_path / "memo.json")
    for number in range(200):
        (file := raw / f"{number}.txt").write_text(str(number))
        cache.record_location(f"s/{file.name}", cache.digest(file), str(file))
    cache.save()
    assert memo.stat().st_size < 200 * 130


def test_only_the_first_hashing_of_a_large_file_is_announced(tmp_path, monkeypatch):
    monkeypatch.setattr(digest_cache, "_LONG_READ_BYTES", 3)
    for name in ("ab", "abc", "abcd"):
        (tmp_path / name).write_text(name)
    cache, calls = DigestCache(), []
    for names in (["ab"], ["abc", "abcd"], ["abc"]):
        with cache.on_long_read(partial(calls.append, names)):
            for name in names:
                cache.digest(tmp_path / name)
    assert calls == [["abc", "abcd"]]


def test_each_version_of_a_file_is_located_also_in_a_copied_project(tmp_path):
    name, cache = os.fsdecode(b"caf\xe9.txt"), DigestCache(tmp_path / "a/run/memo.json")
    cache.record_location("s/x.txt", "1" * 64, str(tmp_path / "a/old/x.txt"))
    cache.record_location("s/x.txt", "2" * 64, str(tmp_path / "a/new/x.txt"))
    cache.record_location("s/caf\\xe9.txt", "3" * 64, str(tmp_path / "a" / name))
    cache.save()
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b/new").mkdir()
    (tmp_path / "b/new/x.txt").touch()
    copied = DigestCache(tmp_path / "b/run/memo.json")
    assert copied.location("s/x.txt", "1" * 64) == tmp_path / "a/old/x.txt"
    assert copied.location("s/x.txt", "2" * 64) == tmp_path / "b/new/x.txt"
    assert copied.location("s/caf\\xe9.txt", "3" * 64) == tmp_path / "a" / name
    assert copied.location("s/x.txt", "4" * 64) is None


def test_an_earlier_memo_keeps_its_digests_and_places(tmp_path, monkeypatch):
    (file := tmp_path / "a b.txt").write_text("text")
    entries = {
        f"sha256 {file}": [file_stamp(file), "5" * 64],
        f"place s/a b.txt {'5' * 64}": ["", ["a b.txt", "/gone/a b.txt"]],
    }
    (memo := tmp_path / "memo.json").write_text(json.dumps(entries))
    monkeypatch.setattr(digest_cache, "digest_file", None)
    for _ in ("as it was", "converted"):
        cache = DigestCache(memo)
        assert cache.digest(file) == "5" * 64
        assert cache.location("s/a b.txt", "5" * 64) == file
        cache.save()
        assert "sha256" not in memo.read_text()
