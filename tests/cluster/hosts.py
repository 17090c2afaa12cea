"""Several hosts on one machine: namespaces on a bridge of their own, with no route to the outside.

A host has its own network, name, process ids, home and temporary folder. All else is shared, as on
a cluster with a network file system.
"""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

TESTS = Path(__file__).parent.parent
ADDRESSES = {"n1": "10.0.0.1", "n2": "10.0.0.2", "n3": "10.0.0.3"}
_PATIENCE_SECONDS = 600

# `wait` collects the processes that daemons leave behind, as init would.
_BOOT = """
set -e
hostname "$1"
ip link set lo up
mount --bind "$2" /etc/hosts
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mkdir /run/home /run/tmp
echo '{}' >/run/home/ray_bootstrap_config.yaml
echo ready
exec 3<&0
cat <&3 &
wait
"""


def _environment():
    """Nothing of the user's credentials, and no look-up of addresses outside."""
    kept = {name: os.environ[name] for name in ("LANG", "LD_LIBRARY_PATH") if name in os.environ}
    python_path = [*filter(None, [os.environ.get("PYTHONPATH")]), str(TESTS)]
    return kept | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
        "PYTHONPATH": os.pathsep.join(python_path),
        "HOME": "/run/home",
        "TMPDIR": "/run/tmp",
        "OMP_NUM_THREADS": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def eventually(condition):
    """Wait until the condition gives something true, and return that."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "Waited in vain. Each host has a log in `tmp_path`."
        time.sleep(0.1)
    return result


class Host:
    """Runs commands in `folder`. All end with the host, which ends with this process."""

    def __init__(self, name, folder):
        self.name, self.address, self.folder = name, ADDRESSES.get(name), folder
        self.log, self.environment, self._started = folder / f"{name}.log", _environment(), []
        namespaces = ["--net", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]
        self._init = subprocess.Popen(
            ["unshare", *namespaces, "sh", "-c", _BOOT, "sh", name, folder / "hosts"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.environment,
        )
        assert self._init.stdout.readline() == b"ready\n"
        self.pid = self._init.pid

    def start(self, *command, stdout=None, **variables):
        """Start a command. By default, what it prints goes to the host's log."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--ipc", "--mount"]
        enter += [f"--pid=/proc/{self.pid}/ns/pid_for_children", "env", "-C", self.folder]
        with self.log.open("a") as log:
            process = subprocess.Popen(
                [*enter, *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=stdout or log,
                stderr=log,
                env=self.environment | variables,
                text=True,
            )
        self._started.append(process)
        return process

    def run(self, *command, status=0, **variables):
        """Run a command to its end, check its status unless that is None, and return its stdout."""
        process = self.start(*command, stdout=subprocess.PIPE, **variables)
        printed = process.communicate(timeout=_PATIENCE_SECONDS)[0]
        assert status in (None, process.returncode), printed + self.log.read_text()[-6000:]
        return printed

    def wait_for_port(self, port):
        eventually(lambda: self.run("ss", "-Hltn", f"sport = :{port}"))

    def limit_rate(self, rate):
        """Slow down what this host sends, so that work is still under way on any machine."""
        bucket = ["tbf", "rate", rate, "burst", "16kb", "latency", "9s"]
        self.run("tc", "qdisc", "replace", "dev", "eth0", "root", *bucket)

    def lose(self):
        """Cut the power: no peer is told that a connection has ended."""
        self.run("ip", "link", "set", "eth0", "down")
        self.shut_down()

    def shut_down(self):
        self._init.communicate()  # its input ends, and the kernel kills all the host's processes
        for process in self._started:
            process.wait()


@contextmanager
def network(folder):
    """Yield a host for each of `ADDRESSES`."""
    lines = [f"{ip} {name}\n" for name, ip in ({"localhost": "127.0.0.1"} | ADDRESSES).items()]
    (folder / "hosts").write_text("".join(lines))
    with ExitStack() as stack:
        hosts = []
        for name in ("switch", *ADDRESSES):
            hosts.append(Host(name, folder))
            stack.callback(hosts[-1].shut_down)
        switch, *hosts = hosts
        switch.run("sh", "-ec", "ip link add name bridge0 type bridge; ip link set bridge0 up")
        for host in hosts:
            cable = f"name {host.name} netns {switch.pid} type veth peer name eth0 netns {host.pid}"
            subprocess.run(["ip", "link", "add", *cable.split()], check=True)
            switch.run("ip", "link", "set", "dev", host.name, "master", "bridge0", "up")
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
            host.run("ip", "link", "set", "eth0", "up")
            assert "default" not in host.run("ip", "route")
        yield hosts
