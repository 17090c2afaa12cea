"""What is checked before a task runs on Ray. `tests/cluster` has a real cluster."""

import socket
import sys

import pytest

from smokyquartz import QuartzError
from smokyquartz.core.workers import Executor, executor


@pytest.mark.parametrize("address", ["local", "head", "ray://head:10001", "head:99999"])
def test_what_is_no_address_of_a_running_cluster_is_refused(address):
    with pytest.raises(QuartzError, match="Give the HOST:PORT"):
        executor._check_address(address)


def test_an_address_where_nothing_listens_is_refused():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(QuartzError, match=r"No Ray cluster answers at 127\.0\.0\.1"):
            executor._check_address(f"127.0.0.1:{silent.getsockname()[1]}")


def test_a_node_must_see_the_run_and_have_the_same_code(tmp_path, monkeypatch):
    assert "cannot see" in executor._make_node_check(tmp_path / "elsewhere")()
    check_node = executor._make_node_check(tmp_path)
    assert check_node() is None
    monkeypatch.setattr(executor, "_code_digest", lambda: "of another checkout")
    assert "Install the same commit" in check_node()
    monkeypatch.setattr(executor, "version", lambda _: "0.0.0")
    assert "Install 0.0.0" in executor._make_node_check(tmp_path)()


def test_without_ray_the_extra_is_named_but_only_if_there_is_work(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    workers = Executor(None, tmp_path, "127.0.0.1:1")
    assert workers.map(abs, [], [], "nothing") == []
    with pytest.raises(QuartzError, match=r"smokyquartz\[ray\]"):
        workers.map(abs, [1], [1], "something")
