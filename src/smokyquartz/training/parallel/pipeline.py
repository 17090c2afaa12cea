"""The order of a stage's forward and backward passes: one of each in turn (1F1B).

`torch.distributed.pipelining` wants one shape for all micro-batches, and packed conversations
differ in length. Here every stage reads the batch, so each knows the shape that it will receive.
"""

from collections import deque
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from smokyquartz.training.parallel.team import Team

# From a micro-batch's number, and the states of the stage before if there is one.
Forward = Callable[[int, Tensor | None], Tensor]


def forward_only(team: Team, sizes: list[tuple[int, int]], forward: Forward) -> Iterator[Tensor]:
    """The last stage's outputs. `sizes` are those of each micro-batch's states."""
    for number in range(len(sizes)):
        output = forward(number, _from_before(team, sizes, number, None))
        team.trade(team.stage + 1, output, None)
        if team.is_last:
            yield output


def forward_and_backward(
    team: Team, sizes: list[tuple[int, int]], forward: Forward, hold: Callable[[bool], None]
) -> Tensor:
    """Add up gradients, and give the sum of the losses, which the last stage's `forward` returns.

    A stage runs ahead by one micro-batch for each stage after it, and holds no more activations
    than those. Before each backward pass, `hold` is told whether another will follow.
    """
    ahead, count = team.layout.pipeline - 1 - team.stage, len(sizes)
    waiting: deque[tuple[Tensor | None, Tensor]] = deque()
    total = torch.zeros((), device=team.device)
    states = _from_before(team, sizes, 0, None)
    for tick in range(count + ahead):
        output = None
        if tick < count:
            output = forward(tick, states)
            waiting.append((states, output))
        if tick < ahead:
            team.trade(team.stage + 1, output, None)
            states = _from_before(team, sizes, tick + 1, None)
            continue
        earlier_states, earlier_output = waiting.popleft()
        if team.is_last:
            total += earlier_output.detach()
        gradient = None if team.is_last else earlier_output.new_empty(earlier_output.shape)
        team.trade(team.stage + 1, output, gradient)
        hold(tick < count + ahead - 1)
        torch.autograd.backward(earlier_output, gradient)
        states = _from_before(team, sizes, tick + 1, earlier_states)
    return total


def _from_before(
    team: Team, sizes: list[tuple[int, int]], number: int, answered: Tensor | None
) -> Tensor | None:
    """Take a micro-batch's states from the stage before, and give it the gradient of `answered`."""
    if team.is_first:
        return None
    states = None
    if number < len(sizes):
        states = torch.empty(sizes[number], dtype=team.dtype, device=team.device).requires_grad_()
    team.trade(team.stage - 1, None if answered is None else answered.grad, states)
    return states
