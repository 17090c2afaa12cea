"""Copies at URLs, in fsspec's memory. `tests/cluster` has a real S3 server."""

import json
import sys

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support import quartz, rows

import smokyquartz
from smokyquartz import QuartzError
from smokyquartz.core.store.permissions import is_private

MEMORY = fsspec.filesystem("memory")


@pytest.fixture
def run(built_run):
    return built_run


@pytest.fixture
def url(tmp_path):
    yield f"memory://{tmp_path.name}/first"
    MEMORY.store.clear()


def fail_after(monkeypatch, method, count):
    """Returns the calls of a method of the store, of which one fails."""
    calls, real = [], getattr(MemoryFileSystem, method)

    def counted(self, *paths):
        calls.append(paths)
        if len(calls) == count:
            raise PermissionError
        return real(self, *paths)

    monkeypatch.setattr(MemoryFileSystem, method, counted)
    return calls


def test_a_copy_goes_to_a_url_and_back_and_both_resume(run, url, tmp_path, monkeypatch):
    uploads, back = fail_after(monkeypatch, "put_file", 12), tmp_path / "back"
    with pytest.raises(QuartzError, match="Cannot write memory://"):
        smokyquartz.copy(run, url, audit=True)
    with pytest.raises(QuartzError, match="an unfinished copy"):
        smokyquartz.copy(url, back)
    before, sent = len(uploads), smokyquartz.copy(run, url, audit=True)
    stored = json.loads(MEMORY.cat(f"{url}/copy.json"))["files"]
    assert len(uploads) - before < len(stored) - 5
    assert sum(MEMORY.size(f"{url}/{name}") for name in stored) == sent.bytes
    with pytest.raises(QuartzError, match="overwrites nothing"):
        smokyquartz.copy(run, url)

    downloads = fail_after(monkeypatch, "get_file", 12)
    with pytest.raises(QuartzError, match="Cannot read memory://"):
        smokyquartz.copy(url, back)
    assert not back.exists()
    assert smokyquartz.copy(url, back).bytes == sent.bytes
    assert len(downloads) == len(stored) + 1
    assert rows(back / "corpus") == rows(run / "corpus")
    assert smokyquartz.verify(back).ok
    assert all(map(is_private, [back / "audit", *(back / "audit").glob("*.parquet")]))
    assert not any(map(is_private, [back, *(back / "corpus").iterdir()]))


def test_damage_foreign_files_and_paths_that_lead_out_are_refused(run, url, tmp_path):
    MEMORY.pipe(f"{url}/notes.txt", b"mine")
    with pytest.raises(QuartzError, match="overwrites nothing"):
        smokyquartz.copy(run, url)
    MEMORY.rm(url, recursive=True)
    smokyquartz.copy(run, url)
    MEMORY.pipe(f"{url}/run.json", MEMORY.cat(f"{url}/run.json").replace(b"1", b"2"))
    with pytest.raises(QuartzError, match=r"run\.json differs from the file that was uploaded"):
        smokyquartz.copy(url, tmp_path / "back")
    listing = json.loads(MEMORY.cat(f"{url}/copy.json"))
    listing["files"]["run.json"]["links"] = ["../outside"]
    MEMORY.pipe(f"{url}/copy.json", json.dumps(listing).encode())
    with pytest.raises(QuartzError, match="leads out of its folder"):
        smokyquartz.copy(url, tmp_path / "back")


def test_the_command_takes_urls(run, tmp_path):
    for source, dest in [(run, f"file://{tmp_path}/sent"), (f"file://{tmp_path}/sent", "back")]:
        assert quartz("copy", source, dest, cwd=tmp_path).returncode == 0
    assert rows(tmp_path / "back/corpus") == rows(run / "corpus")


def test_without_s3fs_the_extra_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    with pytest.raises(QuartzError, match=r"smokyquartz\[s3\]"):
        smokyquartz.copy(run, "s3://lab/first")
