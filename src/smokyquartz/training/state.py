"""One process's part of the model and of the optimizer: filled from files, and copied for them.

Files name whole tensors and cut them only by rows, so any layout reads what any other wrote.
"""

from pathlib import Path

import torch
from torch import Tensor

from smokyquartz.model.folder import check_finite, folder_name, open_weights
from smokyquartz.model.llama import Llama
from smokyquartz.model.tensors import StoredTensors
from smokyquartz.training.first_weights import new_weight, unrounded
from smokyquartz.training.parallel.sharding import original_name, own_range, own_rows
from smokyquartz.training.parallel.team import Team

_MODEL, _OPTIMIZER = "model", "optimizer"


def fill_first_weights(model: Llama, start: Path | None, seed: int, team: Team) -> None:
    """From the Llama folder `start`, or else drawn anew. Only one is held whole at a time."""
    stored = start and open_weights(start, model.shape)
    for label, weight in model.named_parameters():
        name = original_name(model, label)
        if start and stored:
            whole = unrounded(stored.read(folder_name(name)), seed, name)
            check_finite(whole, folder_name(name), start)
        else:
            whole = new_weight(model.shape, seed, name, weight.shape)
        own_rows(weight).copy_(whole[own_range(weight, team)])


def fill_weights(model: Llama, folder: Path, team: Team) -> None:
    """From a checkpoint, or the model of the phase before."""
    stored = open_weights(folder, model.shape)
    for label, weight in model.named_parameters():
        name = folder_name(original_name(model, label))
        own_rows(weight).copy_(stored.read(name, own_range(weight, team)))


def fill_optimizer(
    optimizer: torch.optim.Optimizer, model: Llama, checkpoint: Path, team: Team
) -> None:
    stored = StoredTensors(sorted(filter(is_optimizer_file, checkpoint.iterdir())))
    weights = {original_name(model, name): weight for name, weight in model.named_parameters()}
    for label, size in stored.sizes.items():
        name, key = label.split(":")
        if (weight := weights.get(name)) is None:  # another stage's
            continue
        if size:
            value = torch.empty_like(weight)
            own_rows(value).copy_(stored.read(label, own_range(weight, team)))
        else:
            value = stored.read(label).to(team.device)
        optimizer.state[weight][key] = value


def snapshot(
    model: Llama, optimizer: torch.optim.Optimizer, team: Team
) -> dict[str, dict[str, Tensor]]:
    """By file name, a copy in the host's memory of what this process is to write."""
    if team.replica:
        return {}
    weights, moments = {}, {}
    for name, weight in model.named_parameters():
        if original_name(model, name) == name:
            weights[folder_name(name)] = _copy(weight)
            for key, value in optimizer.state[weight].items():
                moments[f"{name}:{key}"] = _copy(value)
    if team.device.type == "cuda":
        torch.cuda.synchronize()
    ending = f"-rank-{team.rank:05d}.safetensors" if team.layout.devices > 1 else ".safetensors"
    return {_MODEL + ending: weights, _OPTIMIZER + ending: moments}


def is_optimizer_file(file: Path) -> bool:
    return file.name.startswith(_OPTIMIZER)


def _copy(tensor: Tensor) -> Tensor:
    return own_rows(tensor).to("cpu", non_blocking=True, copy=True)
