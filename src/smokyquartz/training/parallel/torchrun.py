"""Under torchrun, the first process builds the run. The rest wait for its orders to train."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from smokyquartz.store.files import Json
from smokyquartz.store.run import Run
from smokyquartz.training.course import open_course
from smokyquartz.training.order import Order

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_AS_LONG_AS_IT_TAKES = timedelta(days=20)  # the first may have a corpus to clean
_order_numbers = itertools.count()


class Job(NamedTuple):
    rank: int
    local_rank: int
    devices: int
    nodes: int


def torchrun_job() -> Job | None:
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE")
    return Job(*(int(os.environ[n]) for n in names)) if os.environ.keys() >= set(names) else None


@contextmanager
def leading() -> Iterator[None]:
    """However the block ends, the others are told that no more orders will come."""
    _rendezvous()
    try:
        yield
    finally:
        _next_board().set("order", "")


def lead(job: Job, run: Run, order: Order, report: Callable[[Json], None]) -> None:
    board = _next_board()
    board.set("order", order.dumps())
    take_part(run.folder, order, job.rank, job.local_rank, board, report)


def follow(job: Job, folder: Path) -> None:
    while True:
        board = _next_board()
        board.wait(["order"], _AS_LONG_AS_IT_TAKES)
        if not (order := board.get("order")):
            return
        take_part(folder, Order.loads(order), job.rank, job.local_rank, board, lambda _: None)


def take_part(
    folder: Path,
    order: Order,
    rank: int,
    local_rank: int,
    board: "Store",
    report: Callable[[Json], None],
) -> None:
    """Be one process of a team. All that it needs beyond the order is in the run's folder."""
    import torch

    from smokyquartz.model.device import best_device
    from smokyquartz.training.loop import train
    from smokyquartz.training.parallel.team import Team

    run, device = Run(folder), best_device()
    device = torch.device("cuda", local_rank) if device.type == "cuda" else device
    course = open_course(run)
    with Team(device, order.layout, rank, board).connected() as team:
        train(course, order, run.store, team, report)


def _next_board() -> "Store":
    from torch._C._distributed_c10d import PrefixStore

    return PrefixStore(f"quartz {next(_order_numbers)}", _rendezvous())


@cache
def _rendezvous() -> "Store":
    from torch.distributed.rendezvous import rendezvous

    store: Store = next(rendezvous("env://"))[0]
    return store
