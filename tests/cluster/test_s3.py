"""Sources and copies on a real S3 server, which is on another host and asks for keys."""

import sys

from cluster.hosts import eventually
from support import QUARTZ, rows

import smokyquartz

COUNT_FILES = [sys.executable, "-c", "import s3fs; print(len(s3fs.S3FileSystem().find('lab')))"]


def test_a_copy_that_loses_its_host_is_resumed_and_read_back(hosts, s3, built_run, tmp_path):
    server, lost, other = hosts
    upload = [*QUARTZ, "copy", built_run, "s3://lab/first"]
    download = [*QUARTZ, "copy", "s3://lab/first", "back"]
    lost.limit_rate("100kbit")
    lost.start(*upload, **s3)
    eventually(lambda: int(server.run(*COUNT_FILES, **s3)) > 2)
    lost.lose()
    other.run(*download, status=1, **s3)
    assert "holds an unfinished copy" in other.log.read_text()

    other.run(*upload, **s3)
    other.run(*download, **s3)
    assert smokyquartz.verify(tmp_path / "back").ok
    assert rows(tmp_path / "back/corpus") == rows(built_run / "corpus")

    source = ["s3://lab/first/corpus/*.parquet", "--kind", "verbatim"]
    other.run(*QUARTZ, "clean", *source, "--out", "read", **s3)
    sent, read = (rows(run / "corpus") for run in (built_run, tmp_path / "read"))
    assert sorted(row["text"] for row in read) == sorted(row["text"] for row in sent)


def test_a_wrong_key_is_told_from_a_wrong_name(hosts, s3):
    host, clean = hosts[1], [*QUARTZ, "clean", "s3://lab/none.jsonl", "--out", "run"]
    host.run(*clean, status=1, **s3 | {"AWS_SECRET_ACCESS_KEY": "wrong"})
    host.run(*clean, status=1, **s3)
    wrong_key, wrong_name = host.log.read_text().splitlines()
    assert "403" in wrong_key
    assert "FileNotFound" in wrong_name
