"""Worker processes on this machine, and how they end."""

import gc
import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

from smokyquartz import QuartzError
from smokyquartz.core import progress
from smokyquartz.core.workers import Executor, report_progress

LARGE = 2**30  # worth processes


def running(pid):
    command = ["ps", "-o", "stat=", "-p", str(pid)]
    state = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return bool(state) and not state.startswith("Z")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_work_in_the_caller_collects_garbage_less_often_and_restores_the_setting(tmp_path, request):
    request.addfinalizer(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(700)  # Python's default
    before = gc.get_threshold()
    with Executor(1, tmp_path) as executor:
        (during,) = executor.map(lambda _: gc.get_threshold(), [0], [1], "small")
    assert during[0] > before[0]
    assert gc.get_threshold() == before


def test_results_keep_their_order_and_small_work_stays_in_the_caller(tmp_path):
    with Executor(2, tmp_path) as executor:
        sizes = [LARGE * (n % 5 + 1) for n in range(20)]
        results = executor.map(lambda n: (n * n, os.getpid()), range(20), sizes, "squares")
        assert [square for square, _ in results] == [n * n for n in range(20)]
        assert os.getpid() not in {pid for _, pid in results}
        assert executor.map(lambda _: os.getpid(), range(2), [1, 1], "small") == [os.getpid()] * 2
        assert executor.map(abs, [], [], "nothing") == []


@pytest.mark.parametrize("count", [1, 2])
def test_a_running_task_moves_the_bar(tmp_path, monkeypatch, count):
    seen = tmp_path / "seen"
    monkeypatch.setattr(
        progress.Progress, "update", lambda _, done: done == LARGE / 4 and seen.touch()
    )

    def task(fraction):
        report_progress(fraction)
        for _ in range(600):
            if seen.exists():
                return True
            time.sleep(0.05)
        return False

    with Executor(count, tmp_path) as executor:
        assert executor.map(task, [0.25, 0], [LARGE, LARGE], "waiting") == [True, True]


@pytest.mark.parametrize("error", [QuartzError("bad row"), OSError(28, "disk full")], ids=repr)
def test_the_first_error_comes_back_as_it_is_and_ends_the_other_tasks(tmp_path, error):
    def task(fails):
        if not fails:
            (tmp_path / f"{os.getpid()}.pid").touch()
            time.sleep(600)
        while not any(tmp_path.glob("*.pid")):
            time.sleep(0.05)
        raise error

    with pytest.raises(type(error)) as caught:
        Executor(2, tmp_path).map(task, [False, True], [LARGE, LARGE], "failing")
    assert caught.value.args == error.args
    (sleeper,) = tmp_path.glob("*.pid")
    assert not running(sleeper.stem)


def test_a_worker_that_dies_is_named_and_a_rerun_completes(tmp_path):
    with Executor(2, tmp_path) as executor:
        with pytest.raises(QuartzError, match=r"A worker died during 'clean'.*memory"):
            executor.map(signal.raise_signal, [signal.SIGKILL] * 2, [LARGE] * 2, "clean")
        assert executor.map(abs, [-1, -2], [LARGE] * 2, "clean") == [1, 2]


PARENT = """
import os, pathlib, time
from smokyquartz.core.workers import Executor

def task(_):
    pathlib.Path(f"{os.getpid()}.pid").touch()
    time.sleep(600)

Executor(2, pathlib.Path.cwd()).map(task, [0, 1], [2**30] * 2, "sleeping")
"""


def test_workers_end_with_a_parent_that_is_killed(tmp_path):
    command = [sys.executable, "-c", PARENT]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as parent:
        try:
            wait_until(lambda: len([*tmp_path.glob("*.pid")]) == 2)
        finally:
            parent.kill()
    wait_until(lambda: not any(running(file.stem) for file in tmp_path.glob("*.pid")))


def test_no_workers_is_refused(tmp_path):
    with pytest.raises(QuartzError, match="--workers is 0"):
        Executor(0, tmp_path)


def test_ctrl_c_while_workers_start_prints_no_traceback(tmp_path):
    script = f"""
import os, pathlib, signal, threading, time
from smokyquartz.core.workers import Executor, executor

def submit_and_interrupt(self, call, submit=executor._ProcessBackend.submit):
    threading.Timer(0.1, os.killpg, (0, signal.SIGINT)).start()
    executor._ProcessBackend.submit = submit
    return submit(self, call)

executor._ProcessBackend.submit = submit_and_interrupt
try:
    Executor(2, pathlib.Path({str(tmp_path)!r})).map(time.sleep, [60, 60], [{LARGE}] * 2, "waiting")
except KeyboardInterrupt:
    print("stopped")
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, start_new_session=True, check=True)
    assert (done.stdout, done.stderr) == (b"stopped\n", b"")
