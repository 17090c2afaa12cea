"""Expose a run's batches as a PyTorch `Dataset`, for a training loop of your own."""

from functools import partial
from os import PathLike

import numpy as np
import torch
from torch.utils.data import Dataset

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.locate import user_path
from smokyquartz.core.store.run import Run
from smokyquartz.tokens.shards import NO_LOSS, read_slices
from smokyquartz.training.plan import open_train_plan

_IGNORE_INDEX = -100  # of torch's `cross_entropy`


class Batches(Dataset[dict[str, torch.Tensor]]):
    """The batches of one phase (the first, by default) of a run that is built to `encode`.

    Item `i` is step `i + 1`. It holds `input_ids`, `targets` (the next token at each position) and
    `position_ids`, which restart at each document. Each is [rows, context], with this `rank`'s
    share of the step's rows. A target of -100 has no loss, as in the padding of a row of
    conversations.
    """

    def __init__(
        self,
        run: str | PathLike[str],
        phase: str | None = None,
        *,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        source_run = Run(user_path(run))
        train_plan = open_train_plan(source_run)
        self._schedule = train_plan.schedule
        self.phase = self._schedule.plan(phase or train_plan.training.phases[0].name)
        if not 0 <= rank < world_size or self.phase.rows_per_step % world_size:
            raise QuartzError(
                f"A step has {self.phase.rows_per_step} rows. Give a world_size that divides "
                "that, and a rank below it."
            )
        self._bos_id, self._rows = (
            train_plan.tokenizer.facts["begin"],
            slice(rank, None, world_size),
        )
        self._reopen = partial(Batches, source_run.folder, phase, rank=rank, world_size=world_size)

    def __len__(self) -> int:
        return self.phase.steps

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        step = range(1, len(self) + 1)[index]
        rows = self._schedule.rows(self.phase.name, step, self._rows)
        inputs, targets, positions = np.zeros((3, len(rows), self.phase.context), np.int64)
        for number, slices in enumerate(rows):
            packed = read_slices(slices, self._bos_id)
            padding = self.phase.context - len(packed.inputs)
            inputs[number] = np.append(packed.inputs, np.full(padding, self._bos_id))
            targets[number] = np.append(packed.targets, np.full(padding, NO_LOSS))
            positions[number] = np.append(packed.positions(), np.arange(padding))
        targets[targets == NO_LOSS] = _IGNORE_INDEX
        arrays = {"input_ids": inputs, "targets": targets, "position_ids": positions}
        return {key: torch.from_numpy(array) for key, array in arrays.items()}

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle by path, so that a data loader's workers open the run for themselves."""
        return self._reopen, ()
