"""The data stages on a Ray cluster whose head runs no task."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cluster.hosts import ADDRESSES, TESTS, eventually
from data.dedup.corpora import prose, public_files, tangle
from support import QUARTZ, rows, write_jsonl

import smokyquartz

HEAD = f"{ADDRESSES['n1']}:6379"
# A task on a silent host runs again only when its connection times out, by default in minutes.
KEEPALIVE = {f"RAY_grpc_client_keepalive_{name}_ms": "30000" for name in ("time", "timeout")}
RECIPE = """
dedup.memory_gb = 0.002  # so that each step has several tasks
sources.a = { path = "a", kind = "verbatim" }
sources.b = { path = "b", preset = "basic", functions = ["rules.py:shout"] }
sources.c = { path = "c", preset = "none", edits = { frequent_lines = true } }
tokenizer = { english = 100, chinese = 0, code = 0 }
"""
# The first process that runs this rule dies of it.
RULES = """
import os, pathlib, signal

def shout(document):
    if (fuse := pathlib.Path({fuse!r})).exists():
        fuse.unlink(missing_ok=True)
        os.kill(os.getpid(), signal.SIGKILL)
    return document.text.upper()
"""
REMOTE_RECIPE = """
sources.hub = { hub = "lab/set", config = "zh", kind = "verbatim" }
sources.path = { path = "hf://datasets/lab/set/en/*.parquet", kind = "verbatim" }
sources.store = { path = "s3://lab/raw/*.jsonl", kind = "verbatim" }
"""


@pytest.fixture
def head(hosts):
    pytest.importorskip("ray")
    head, *others = hosts
    token = head.run("ray", "get-auth-token", "--generate")
    for host in hosts:
        host.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token} | KEEPALIVE
    options = ["--num-cpus=0", "--object-store-memory=100000000", "--include-dashboard=false"]
    head.run("ray", "start", "--head", f"--node-ip-address={head.address}", *options)
    join = [sys.executable, TESTS / "cluster/ray_node.py", HEAD]
    for host, node in [(h, h.start(*join, h.address, stdout=subprocess.PIPE)) for h in others]:
        assert node.stdout.readline() == "joined\n", host.log.read_text()
    return head


def token_files(run):
    """By their place in the store, so the keys are compared too."""
    paths = run.glob("store/encode-part/*/*/*")
    return {str(path.relative_to(run)): path.read_bytes() for path in paths}


def test_a_cluster_that_loses_a_process_and_a_host_agrees_with_one_worker(head, hosts, tmp_path):
    records = tangle(0, 1200)
    for number in range(8):
        write_jsonl(tmp_path / "ab"[number % 2] / f"{number}.jsonl", records[number::8])
    write_jsonl(tmp_path / "c/0.jsonl", [f"{prose(n)}\nFollow our site." for n in range(300)])
    (tmp_path / "recipe.toml").write_text(RECIPE)
    (fuse := tmp_path / "fuse").touch()
    (tmp_path / "rules.py").write_text(RULES.format(fuse=str(fuse)))

    script = TESTS / "cluster/ray_driver.py"
    driver = head.start(sys.executable, script, HEAD, stdout=subprocess.PIPE)
    eventually(lambda: (tmp_path / "stalled").exists() or driver.poll() is not None)
    hosts[2].lose()
    printed = driver.communicate(timeout=600)[0]
    assert driver.returncode == 0, head.log.read_text()
    assert json.loads(printed) == {
        "left connected": False,
        "lost": ["n3"],
        "other secrets": [None],
        "error": "a mistake in a shard",
        "kept own connection": True,
    }
    assert not fuse.exists()
    assert not any("our site" in row["text"] for row in rows(tmp_path / "ray/corpus"))
    assert {r["source"] for r in rows(tmp_path / "ray/corpus") if r["text"].isupper()} == {"b"}

    alone = tmp_path / "alone"
    smokyquartz.build(tmp_path / "recipe.toml", alone, until="encode", workers=1)
    assert public_files(alone) == public_files(tmp_path / "ray")
    assert token_files(alone) == token_files(tmp_path / "ray")
    assert sum(map(len, token_files(alone).values())) > 100_000


def test_other_hosts_read_the_hub_and_s3_with_the_credentials_of_the_command(head, s3, tmp_path):
    with (tmp_path / "sent").open("w") as sent:
        hub = [TESTS / "cluster/private_hub.py", head.address, "hf_secret"]
        head.start(sys.executable, *hub, stdout=sent)
    head.wait_for_port(8000)
    write_jsonl(tmp_path / "raw/0.jsonl", ["from the store"])
    upload = "import s3fs; s3fs.S3FileSystem().put('raw/0.jsonl', 'lab/raw/0.jsonl')"
    head.run(sys.executable, "-c", upload, **s3)
    (tmp_path / "recipe.toml").write_text(REMOTE_RECIPE)
    build = [*QUARTZ, "build", "recipe.toml", "--out", "run", "--until", "dedup", "--cluster", HEAD]
    variables = s3 | {"HF_ENDPOINT": f"http://{head.address}:8000"}

    head.run(*build, status=1, **variables)
    assert "hf auth login" in head.log.read_text()
    # Where `hf auth login` keeps it, in a home that no other host has.
    head.run(
        "sh", "-c", "mkdir -p ~/.cache/huggingface; echo hf_secret >~/.cache/huggingface/token"
    )
    head.run(*build, **variables)

    texts = {(row["source"], row["text"]) for row in rows(tmp_path / "run/corpus")}
    assert texts >= {("hub", "fifth"), ("path", "english"), ("store", "from the store")}
    readers = {line.split()[0] for line in (tmp_path / "sent").read_text().splitlines()}
    assert readers - {head.address}
    for secret in ("hf_secret", s3["AWS_SECRET_ACCESS_KEY"]):
        head.run("grep", "-rlF", "-D", "skip", secret, "run", "/run/tmp/ray/", status=1)


def test_a_wrong_token_an_unshared_folder_and_other_code_are_explained(head, tmp_path):
    write_jsonl(tmp_path / "raw.jsonl", [prose(0)])
    clean = [*QUARTZ, "clean", "raw.jsonl", "--cluster", HEAD, "--out"]
    head.run(*clean, "run", status=1, RAY_AUTH_TOKEN="wrong")
    assert re.search(r"Error: Cannot join the Ray cluster.*token", head.log.read_text())
    head.run(*clean, "/run/tmp/run", status=1)
    assert re.search(r"Error: A node cannot run .* n[23] cannot see /run/tmp", head.log.read_text())
    package = shutil.copytree(Path(smokyquartz.__file__).parent, tmp_path / "other/smokyquartz")
    (package / "addition.py").write_text("ADDED = True")
    head.run(*clean, "run", status=1, PYTHONPATH=str(package.parent))
    assert re.search(r"n[23] has other code of Smoky Quartz", head.log.read_text())
    assert "Traceback" not in head.log.read_text()
