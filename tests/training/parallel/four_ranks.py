"""Build several runs in one launch of four processes, since each takes seconds to import torch.

The processes find each other as under torchrun, but on a socket that is bound to 127.0.0.1.
Usage: four_ranks.py BUILDS.json. Each build has `recipe`, `out`, the `options` of its layout, and
perhaps `alone`, a step after which one process gets SIGTERM (`stop`), or one with a NaN (`poison`).
"""

import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch
import torch._dynamo  # imported before the fork, as the next three are
import torch.distributed.fsdp

import smokyquartz.training.phase
from smokyquartz import build
from smokyquartz.training import loop, validation
from smokyquartz.training.parallel.layout import Layout
from smokyquartz.training.step import train_step

RANKS = 4
validation._SAMPLE_BYTES = 600  # each micro-batch costs the four of them a round of messages


def disturbed_step(case, steps, model, optimizer, parts, rate, team):
    step, is_chosen = next(steps), team.rank == team.layout.devices - 1
    if is_chosen and step == case.get("stop"):
        os.kill(os.getpid(), signal.SIGTERM)
    if not (is_chosen and step == case.get("poison")):
        return train_step(model, optimizer, parts, rate, team)

    def poison(_module, _inputs, output):
        output.register_hook(lambda gradient: gradient * torch.nan)

    with model.norm.register_forward_hook(poison):
        return train_step(model, optimizer, parts, rate, team)


def run(case):
    # No option of a build says that weights are gathered in each micro-batch: memory decides it.
    layout = partial(Layout, resident=case.get("resident"))
    with (
        patch.object(loop, "train_step", partial(disturbed_step, case, count(1))),
        patch.object(smokyquartz.api.build, "Layout", layout),
        suppress(SystemExit),
    ):
        build(case["recipe"], case["out"], progress=False, **case.get("options", {}))


def be_rank(rank, port, cases):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(RANKS),
        GROUP_WORLD_SIZE="1",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_USE_AGENT_STORE="True",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    for case in cases:
        run(case)


def main():
    cases = json.loads(Path(sys.argv[1]).read_text())
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    together = [case for case in cases if not case.get("alone")]
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=be_rank, args=(n, port, together)) for n in range(RANKS)]
    for rank in ranks:
        rank.start()
    try:
        _server = torch.distributed.TCPStore(
            "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
        )
        while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
            multiprocessing.connection.wait(running, 1)
            assert not any(rank.exitcode for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    for case in cases:
        if case.get("alone"):
            run(case)


if __name__ == "__main__":
    main()
