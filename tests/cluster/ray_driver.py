"""Build `recipe.toml` on a Ray cluster, where the last host hangs half way through deduplication.

Then use the cluster as a program does that has its own connection, and print what was seen.
"""

import json
import os
import socket
import sys
import time
from functools import partial
from pathlib import Path

import ray

import smokyquartz
from smokyquartz.core.workers import Executor

address, stalled, map_tasks = sys.argv[1], Path("stalled").absolute(), Executor.map


def stall(function, task):
    """On the last host, do the task and hang until the host is lost. Others wait for that."""
    result = function(task)
    if socket.gethostname() == "n3":
        stalled.touch()
        time.sleep(3600)
    while not stalled.exists():
        time.sleep(0.05)
    return result


def map_stalling(self, function, tasks, sizes, label):
    function = partial(stall, function) if label == "buckets" else function
    return map_tasks(self, function, tasks, sizes, label)


def fail(_):
    raise smokyquartz.QuartzError("a mistake in a shard")


Executor.map = map_stalling
smokyquartz.build("recipe.toml", "ray", until="encode", cluster=address)
outcome = {"left connected": ray.is_initialized()}

os.environ["OTHER_SECRET"] = "not for the nodes"
ray.init(address)
outcome["lost"] = [node["NodeManagerHostname"] for node in ray.nodes() if not node["Alive"]]
with Executor(None, Path.cwd(), address) as executor:
    outcome["other secrets"] = executor.map(os.getenv, ["OTHER_SECRET"], [1], "reading")
    try:
        executor.map(fail, [0], [1], "failing")
    except smokyquartz.QuartzError as error:
        outcome["error"] = str(error)
outcome["kept own connection"] = ray.is_initialized()
print(json.dumps(outcome))
