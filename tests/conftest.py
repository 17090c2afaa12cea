"""Fixtures for the whole suite."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings
from support import write_project

import smokyquartz
from smokyquartz.core.process import relax_garbage_collector

ROOT = Path(__file__).parent.parent

# The models here are too small for threads, which only wait for each other on a busy machine.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# As the command does. With all that the tests import, a full collection takes a second.
relax_garbage_collector()

# A shell that runs the tests in the background hands down a SIGINT that is ignored.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# Seeded, and with no deadline: the first example pays for compiling its kernel.
settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared_data():
    """Real corpora and format samples, which are not part of the repository."""
    folder = Path(os.environ.get("QUARTZ_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no real data at {folder}; QUARTZ_TEST_DATA names another folder")
    return folder


@pytest.fixture(scope="session")
def only_loopback():
    """The start of a command that runs the rest in a network with nothing but loopback."""
    command = ["unshare", "--net", "--map-root-user"]
    command += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.call([*command, "true"]):
        pytest.skip("no network namespace can be made here")
    return command


@pytest.fixture(scope="session")
def _built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    smokyquartz.build(write_project(folder), folder / "run", progress=False)
    return folder


@pytest.fixture(scope="session")
def built_run(_built):
    """A small finished run of `support.RECIPE`, for tests that only read it."""
    return _built / "run"


@pytest.fixture
def project(_built, tmp_path):
    """A copy to change: `recipe.toml`, its sources in `raw/`, and the finished `run/`."""
    return shutil.copytree(_built, tmp_path / "project")
