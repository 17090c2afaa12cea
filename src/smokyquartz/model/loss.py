"""Cross-entropy that never holds more than a slice of the logits. Targets below 0 have no loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from smokyquartz.model.device import in_working_precision

# On a CPU the slice should stay in the cache. A GPU wants more work in each call.
_LOGITS_AT_ONCE = {"cpu": 2**21, "cuda": 2**28}

CrossEntropy = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """[T] losses, and their gradient with respect to the [T, vocabulary] logits."""
    table = logits.log_softmax(-1, dtype=torch.float32)
    losses = _chosen(table, targets)
    counted = (targets >= 0)[:, None]
    if torch.compiler.is_compiling():  # which fuses a comparison, where a scatter is one more pass
        is_target = torch.arange(table.shape[1], device=table.device) == targets[:, None]
        return losses, ((table.exp() - is_target.float()) * counted).to(logits.dtype)
    table.exp_().scatter_add_(1, targets[:, None].clamp(min=0), -counted.float())
    return losses, table.to(logits.dtype).mul_(counted)


def _chosen(log_probabilities: Tensor, targets: Tensor) -> Tensor:
    losses = -log_probabilities.gather(1, targets[:, None].clamp(min=0))[:, 0]
    return losses.where(targets >= 0, 0)


def _slices(states: Tensor, weight: Tensor) -> list[slice]:
    rows = max(_LOGITS_AT_ONCE.get(states.device.type, 2**24) // len(weight) // 256, 1) * 256
    return [slice(start, start + rows) for start in range(0, len(states), rows)]


@torch.no_grad()
def token_losses(states: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """[T] losses in nats, for measuring."""
    states, weight = in_working_precision(states), in_working_precision(weight)
    return torch.cat(
        [
            _chosen((states[part] @ weight.T).log_softmax(-1, dtype=torch.float32), targets[part])
            for part in _slices(states, weight)
        ]
    )


def summed_loss(
    states: Tensor, weight: Tensor, targets: Tensor, measure: CrossEntropy = cross_entropy
) -> Tensor:
    """The sum of the losses, for training."""
    loss: Tensor = _SummedLoss.apply(states, weight, targets, measure)  # type: ignore[no-untyped-call]
    return loss


class _SummedLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each slice of logits is at hand."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, targets: Tensor, measure: CrossEntropy
    ) -> Tensor:
        total = states.new_zeros((), dtype=torch.float32)
        state_gradient = torch.empty_like(states)
        weight_gradient = torch.zeros_like(weight, dtype=torch.float32)
        states, weight = in_working_precision(states), in_working_precision(weight)
        for part in _slices(states, weight):
            losses, logit_gradient = measure(states[part] @ weight.T, targets[part])
            total += losses.sum()
            state_gradient[part] = logit_gradient @ weight
            weight_gradient += logit_gradient.T @ states[part]
        ctx.save_for_backward(state_gradient, weight_gradient)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor, None, None]:
        state_gradient, weight_gradient = ctx.saved_tensors
        return state_gradient * scale, weight_gradient * scale, None, None
