"""Build several runs in one launch, since each new process takes seconds to import torch.

Forked processes find each other as under torchrun, but on a socket that is bound to 127.0.0.1.
Usage: many_builds.py BUILDS.json. Each build has `recipe`, `out`, `ranks`, layout `options`,
and perhaps a step at which the last rank gets SIGTERM (`stop`) or a NaN (`poison`), and an `env`.
Those with more ranks are built first.
"""

import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count, groupby
from pathlib import Path
from unittest.mock import patch

import torch
import torch._dynamo  # imported before the fork, as the next three are
import torch.distributed.fsdp

import smokyquartz.training.phase  # noqa: F401
from smokyquartz import build
from smokyquartz.core.process import relax_garbage_collector
from smokyquartz.training import loop, validation
from smokyquartz.training.parallel.dims import ParallelDims
from smokyquartz.training.step import train_step

validation._SAMPLE_BYTES = 600  # each micro-batch costs a round of messages


def disturbed_step(case, steps, model, optimizer, micro_batches, lr, parallel, *more):
    step, is_chosen = next(steps), parallel.rank == parallel.dims.devices - 1
    if is_chosen and step == case.get("stop"):
        os.kill(os.getpid(), signal.SIGTERM)
    if not (is_chosen and step == case.get("poison")):
        return train_step(model, optimizer, micro_batches, lr, parallel, *more)

    def poison(_module, _inputs, output):
        output.register_hook(lambda gradient: gradient * torch.nan)

    with model.norm.register_forward_hook(poison):
        return train_step(model, optimizer, micro_batches, lr, parallel, *more)


def run(case):
    # No option of a build says that weights are gathered in each micro-batch: memory decides it.
    resident, from_options = case["options"].pop("resident", None), ParallelDims.from_options

    def with_resident(*arguments, **keywords):
        return replace(from_options(*arguments, **keywords), resident=resident)

    with (
        patch.object(loop, "peak_flops", lambda _: 1e9),
        patch.object(loop, "train_step", partial(disturbed_step, case, count(1))),
        patch.object(ParallelDims, "from_options", with_resident),
        patch.dict(os.environ, case.get("env", {})),
        suppress(SystemExit),
    ):
        build(case["recipe"], case["out"], until="train", progress=False, **case["options"])


def run_rank(rank, ranks, port, cases):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(ranks),
        GROUP_WORLD_SIZE="1",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_USE_AGENT_STORE="True",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    for case in cases:
        run(case)


def run_together(size, cases):
    listener = socket.create_server(("127.0.0.1", 0))
    port, fork = listener.getsockname()[1], multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(n, size, port, cases)) for n in range(size)]
    # In a process of its own, since one that has started threads cannot safely fork again.
    server = fork.Process(target=serve, args=(listener,))
    try:
        for process in (server, *ranks):
            process.start()
        while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
            multiprocessing.connection.wait(running, 1)
            assert not any(rank.exitcode for rank in ranks)
    finally:
        for process in multiprocessing.active_children():
            process.kill()


def serve(listener):
    port = listener.getsockname()[1]
    _store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.fileno()
    )
    signal.pause()


if __name__ == "__main__":
    relax_garbage_collector()
    builds = sorted(json.loads(Path(sys.argv[1]).read_text()), key=lambda case: -case["ranks"])
    for ranks, cases in groupby(builds, lambda case: case["ranks"]):
        if ranks > 1:
            run_together(ranks, list(cases))
        else:
            for case in cases:
                run(case)
