"""`recipes/slurm.sbatch`, and the script of `docs/cluster.md`, under a real Slurm."""

import os
import re

import pytest
from cluster.hosts import TESTS, eventually
from cluster.training import assert_same_training, steps_done
from data.dedup.corpora import public_files
from support import edit, write_project

# A requeued job waits for `cred_expire`. Each node claims a GPU for Slurm, and trains on its CPU.
SLURM_CONF = """
ClusterName=test
SlurmctldHost=n1
SlurmUser=root
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd
AuthInfo=cred_expire=30
MessageTimeout=60
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SlurmdTimeout=60
GresTypes=gpu
NodeName=n[1-3] CPUs=1 RealMemory=4000 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
"""
SBATCH = ["sbatch", "--parsable", "--nodes=2", "--gpus-per-node=1", "--cpus-per-task=1"]
SBATCH += [TESTS.parent / "recipes/slurm.sbatch", "recipe.toml", "run"]


@pytest.fixture
def login(hosts, require, tmp_path):
    """Slurm on every host. The first also has the controller, and is where jobs are submitted."""
    require("slurmctld", "slurmd", "sbatch", "munged", packages="slurm-wlm and munge")
    (tmp_path / "slurm.conf").write_text(SLURM_CONF)
    (tmp_path / "gres.conf").write_text("Name=gpu File=/dev/null\n")
    (tmp_path / "munge.key").write_bytes(os.urandom(32))
    for host in hosts:
        host.environment["SLURM_CONF"] = str(tmp_path / "slurm.conf")
        host.run("mkdir", "/run/munge", "/run/slurmctld", "/run/slurmd")
        private = ["--log-file=/run/munge/log", "--seed-file=/run/munge/seed"]
        host.run("munged", "--force", f"--key-file={tmp_path}/munge.key", *private)
        if host is hosts[0]:
            host.start("slurmctld", "-D")
            host.wait_for_port(6817)
        host.start("slurmd", "-D")
    eventually(lambda: hosts[0].run("sinfo", "--noheader", "--format=%D %t") == "3 idle\n")
    return hosts[0]


class Job:
    def __init__(self, login, *command):
        self._login, self.id = login, login.run(*command).strip()
        self.output = login.folder / f"slurm-{self.id}.out"

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S+)", self._login.run("scontrol", "show", "job", self.id))[
            1
        ]

    def set_time_limit(self, minutes):
        self._login.run("scontrol", "update", f"JobId={self.id}", f"TimeLimit={minutes}")

    def has_ended(self):
        return self["JobState"] not in ("PENDING", "RUNNING", "COMPLETING")

    def wait(self, state="COMPLETED"):
        """Wait for the job to end in that state, and return what it printed."""
        eventually(self.has_ended)
        assert self["JobState"] == state, self.output.read_text()
        return self.output.read_text()


def test_a_job_that_runs_out_of_time_saves_and_is_requeued(login, untrained, undisturbed):
    login.limit_rate("20mbit")
    job = Job(login, *SBATCH)
    eventually(lambda: steps_done(untrained) >= 11 or job.has_ended())
    login.limit_rate("1mbit")
    job.set_time_limit(10)  # which is when the script asks to be warned
    eventually(lambda: job["JobState"] == "PENDING" or job.has_ended())
    login.limit_rate("10gbit")
    stopped_at = steps_done(untrained)
    assert job["JobState"] == "PENDING", job.output.read_text()
    job.set_time_limit(60)

    printed = job.wait()
    assert f"with {stopped_at} steps saved" in printed
    assert f"train base: resuming after step {stopped_at}\n" in printed
    assert job["Restarts"] == "1"
    assert_same_training(untrained, undisturbed)


def test_a_job_that_loses_a_node_goes_on_with_another(login, hosts, untrained, undisturbed):
    hosts[1].limit_rate("20mbit")
    job = Job(login, *SBATCH)
    eventually(lambda: steps_done(untrained) >= 25 or job.has_ended())
    assert job["NodeList"] == "n[1-2]"
    hosts[1].lose()
    assert re.search(r"train base: resuming after step [1-5]0\n", job.wait())
    assert job["NodeList"] == "n[1,3]"
    assert_same_training(untrained, undisturbed)


def test_a_job_that_fails_is_not_requeued(login, untrained, tmp_path):
    edit(tmp_path / "recipe.toml", "english = 300", "english = 299")
    job = Job(login, *SBATCH)
    assert "--until encode`, without torchrun" in job.wait("FAILED")
    assert job["Restarts"] == "0"


def test_the_documented_script_builds_the_data_on_ray(login, built_run, tmp_path):
    """On one node: `ray start` adds no other while Ray's look-up of a public address is off."""
    pytest.importorskip("ray")
    write_project(tmp_path)
    page = (TESTS.parent / "docs/cluster.md").read_text("utf-8")
    script = re.search(r"(?s)#!/bin/bash.*?(?=```)", page)[0].replace("/shared/runs/first", "run")
    (tmp_path / "data.sbatch").write_text(script)
    login.run("ray", "get-auth-token", "--generate")
    printed = Job(login, "sbatch", "--parsable", "--nodes=1", "data.sbatch").wait()
    assert (tmp_path / "run/corpus").is_dir(), printed
    assert public_files(tmp_path / "run") == public_files(built_run)
