"""The explorer's background attribution."""

import atexit
import subprocess
import sys

from smokyquartz.reporting.explorer.attribution_jobs import AttributionJobs

PROGRAM = """
import threading, torch
from smokyquartz.core import progress
from smokyquartz.reporting.explorer.attribution_jobs import AttributionJobs, AttributionQuery

started = threading.Event()

def attribute(query):
    try:
        with progress.track("attribute", 1) as bar:
            while True:
                torch.ones(200, 200) @ torch.ones(200, 200)
                bar.update(0)
                started.set()
    finally:
        print("stopped")

AttributionJobs(None, lambda *_: attribute).start(AttributionQuery("base", False, "a", "b"))
started.wait()
"""


def test_a_job_under_way_stops_cleanly_when_python_ends():
    command = [sys.executable, "-c", PROGRAM]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "stopped\n", "")


def test_reopening_a_run_adds_no_exit_hook():
    hooks = atexit._ncallbacks()
    AttributionJobs(None, print)
    assert atexit._ncallbacks() == hooks
