"""Real Ray, torchrun, Slurm and S3 on several hosts. `make test-cluster` runs these tests."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from cluster.hosts import network
from cluster.training import BUILD, RECIPE
from support import write_project

import smokyquartz


@pytest.fixture(scope="session")
def require():
    """Skips unless these programs are installed, and hosts can be made."""

    def require(*programs, packages):
        if not all(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in programs):
            pytest.skip(f"needs {packages}")

    require("unshare", "nsenter", "ip", "ss", "tc", packages="util-linux and iproute2")
    if os.geteuid() or subprocess.call(["unshare", "--net", "--mount", "true"]):
        pytest.skip("needs root, with the right to make namespaces")
    return require


@pytest.fixture
def hosts(require, tmp_path):
    with network(tmp_path) as hosts:
        yield hosts


@pytest.fixture(scope="session")
def _encoded(require, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoded")
    smokyquartz.build(write_project(folder, RECIPE), folder / "run", until="encode", progress=False)
    return folder


@pytest.fixture
def untrained(_encoded, tmp_path):
    """A run that is built as far as `encode`, beside its recipe in the hosts' folder."""
    return shutil.copytree(_encoded, tmp_path, dirs_exist_ok=True) / "run"


@pytest.fixture(scope="session")
def undisturbed(_encoded, tmp_path_factory):
    """That run, trained by two hosts with nothing in their way."""
    folder = shutil.copytree(_encoded, tmp_path_factory.mktemp("undisturbed"), dirs_exist_ok=True)
    torchrun = ["torchrun", "--nnodes=2", "--master-addr=n1"]
    with network(folder) as (first, second, _):
        second.start(*torchrun, "--node-rank=1", *BUILD)
        first.run(*torchrun, "--node-rank=0", *BUILD)
    return folder / "run"


@pytest.fixture
def s3(hosts, require, tmp_path):
    """SeaweedFS on the first host, with the bucket `lab`. Gives the variables that open it."""
    pytest.importorskip("s3fs")
    require("weed", packages="SeaweedFS")
    keys = {"accessKey": "lab-key", "secretKey": "lab-secret"}
    user = {"name": "lab", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (tmp_path / "s3.json").write_text(json.dumps({"identities": [user]}))
    options = ["-s3", "-s3.config=s3.json", "-master.telemetry=false", "-dir=/run/tmp"]
    options += ["-master.volumeSizeLimitMB=64", "-volume.max=32", f"-ip={hosts[0].address}"]
    hosts[0].start("sh", "-c", 'exec weed server "$@" 2>weed.log', "sh", *options)
    hosts[0].wait_for_port(8333)
    variables = {
        "AWS_ACCESS_KEY_ID": keys["accessKey"],
        "AWS_SECRET_ACCESS_KEY": keys["secretKey"],
        "AWS_ENDPOINT_URL": f"http://{hosts[0].address}:8333",
    }
    hosts[0].run(sys.executable, "-c", "import s3fs; s3fs.S3FileSystem().mkdir('lab')", **variables)
    return variables
