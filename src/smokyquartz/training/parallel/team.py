"""One process's place among those that train together, and how it talks to the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import HashStore, Store  # where their types are
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from smokyquartz.model.device import mixed_precision
from smokyquartz.training.parallel.layout import Layout

_PATIENCE = timedelta(minutes=30)  # for a device that is still compiling, loading or saving


class Team:
    """Ranks count through a row's seats, then the lanes, then the stages.

    So the devices that talk most are neighbours. With the default layout, a process is alone.
    """

    def __init__(
        self,
        device: torch.device,
        layout: Layout | None = None,
        rank: int = 0,
        board: Store | None = None,
    ) -> None:
        self.device, self.layout, self.rank = device, layout or Layout(), rank
        with mixed_precision(device):
            self.dtype = torch.bfloat16 if torch.is_autocast_enabled(device.type) else torch.float32
        self.board = board or HashStore()  # for notes that need no device
        self.stage, place = divmod(rank, self.layout.stage_devices)
        self.lane, self.seat = divmod(place, self.layout.sequence)
        self.replica, self.shard = divmod(place, self.layout.shards)
        self.is_first, self.is_last = self.stage == 0, self.stage == self.layout.pipeline - 1
        self.weight_mesh: DeviceMesh | None = None
        self.row_group: dist.ProcessGroup | None = None
        self._stage_group: dist.ProcessGroup | None = None

    @contextmanager
    def connected(self) -> Iterator["Team"]:
        layout, on_gpu = self.layout, self.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self.device)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            timeout=_PATIENCE,
            world_size=layout.devices,
            rank=self.rank,
            store=self.board,
        )
        sizes = layout.pipeline, layout.stage_devices // layout.shards, layout.shards
        mesh = init_device_mesh(self.device.type, sizes, mesh_dim_names=("stage", "copy", "shard"))
        if layout.stage_devices > 1:
            self.weight_mesh = mesh["copy", "shard"] if sizes[1] > 1 else mesh["shard"]
        if layout.sequence > 1:
            self.row_group, _ = dist.new_subgroups(layout.sequence)  # type: ignore[no-untyped-call]
        if layout.pipeline > 1:
            self._stage_group = mesh.get_group("stage")
            # NCCL wants all of a group in its first call, and a trade is between two.
            dist.all_reduce(torch.zeros(1, device=self.device), group=self._stage_group)
        yield self
        dist.destroy_process_group()  # not after an error, when it could wait for the others

    def sum(self, *values: float) -> list[float]:
        """Over all processes, each of which waits here for the rest."""
        if self.layout.devices == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()

    def trade(self, stage: int, given: Tensor | None, taken: Tensor | None) -> None:
        """Send one and fill the other, with this process's counterpart in that stage."""
        if not 0 <= stage < self.layout.pipeline:
            return
        peer = self.rank + (stage - self.stage) * self.layout.stage_devices
        # As one batch, since a send on its own would block a peer that is sending too.
        if calls := [
            dist.P2POp(call, tensor.detach().contiguous(), peer, self._stage_group)
            for call, tensor in ((dist.isend, given), (dist.irecv, taken))
            if tensor is not None
        ]:
            for work in dist.batch_isend_irecv(calls):
                work.wait()
