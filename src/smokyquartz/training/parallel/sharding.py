"""Cut a plain Llama down to one device's part: a stage's layers, and rows of their weights."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from smokyquartz.model.llama import Llama
from smokyquartz.model.shape import Shape
from smokyquartz.training.parallel.layout import stage_layers
from smokyquartz.training.parallel.team import Team

_HEAD, _EMBEDDING = "lm_head.weight", "embed_tokens.weight"


def meta_stage(shape: Shape, stage: int, stages: int) -> Llama:
    """It takes no memory. Of tied embeddings, the last stage has a copy as its `lm_head`."""
    with torch.device("meta"):
        model: Any = Llama(shape if stages == 1 else replace(shape, tie_embeddings=False))
    model.shape = shape
    for layer in set(range(shape.layers)) - set(stage_layers(shape, stages)[stage]):
        del model.layers[str(layer)]
    if stage > 0:
        model.embed_tokens = None
    if stage < stages - 1:
        model.norm = None
        del model.lm_head
    llama: Llama = model
    return llama


def place(model: Any, team: Team) -> None:
    """Give a `meta_stage` empty memory on the team's device, for this process's rows alone."""
    if team.layout.recompute:
        for block in model.layers.values():
            block.forward = partial(
                checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False
            )
    if mesh := team.weight_mesh:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import

        # Weights that are used in bf16 can travel in it.
        policy = MixedPrecisionPolicy(team.dtype, torch.float32, cast_forward_inputs=False)
        regather = not team.layout.resident
        for block in model.layers.values():
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=regather)
        # The loss reads the output weight after the forward pass, so the rest stays gathered.
        fully_shard(model, mesh=mesh, reshard_after_forward=False)
    model.to_empty(device=team.device)


def hold_gradients(model: Any, team: Team, hold: bool) -> None:
    """Until a step's last backward pass, weights and gradients travel only to save memory."""
    if team.weight_mesh:
        model.set_is_last_backward(not hold)
        model.set_requires_all_reduce(not hold)
        model.set_requires_gradient_sync(not hold, recurse=bool(team.layout.resident))
        model.set_reshard_after_backward(not hold, recurse=bool(team.layout.resident))


def release_weights(model: Any, team: Team) -> None:
    """After forward passes that no backward pass follows."""
    if team.weight_mesh:
        for module in (model, *model.layers.values()):
            module.reshard()


def own_gradients(model: Llama, team: Team) -> tuple[list[Tensor], list[Tensor]]:
    """This process's rows of each: all of them, and those that are no copy of a tied weight's."""
    gradients = {name: own_rows(weight.grad) for name, weight in model.named_parameters()}
    if model.shape.tie_embeddings and team.is_first != team.is_last:
        gradient = gradients[_EMBEDDING if team.is_first else _HEAD]
        other = torch.empty_like(gradient)
        if gradient.numel():
            team.trade(team.layout.pipeline - 1 - team.stage, gradient, other)
        gradient += other
    originals = [g for name, g in gradients.items() if original_name(model, name) == name]
    return list(gradients.values()), originals


def original_name(model: Llama, name: str) -> str:
    return _EMBEDDING if model.shape.tie_embeddings and name == _HEAD else name


def own_rows(tensor: Any) -> Tensor:
    rows: Tensor = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()
    return rows


def own_range(tensor: Tensor, team: Team) -> slice:
    """Which of the whole tensor's rows `own_rows` are."""
    first = team.shard * -(-len(tensor) // team.layout.shards)
    return slice(first, first + len(own_rows(tensor)))
