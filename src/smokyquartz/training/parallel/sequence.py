"""Sequence parallelism (Ulysses): each device has some of a row's tokens.

For attention, they trade those for all the tokens of some heads. So any `Attend` works unchanged.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from smokyquartz.model.llama import Attend


def across_devices(attend: Attend, group: dist.ProcessGroup) -> Attend:
    devices = group.size()

    def by_heads(x: Tensor) -> Tensor:
        """[T / devices, heads, D] to [T, heads / devices, D]."""
        if (copies := devices // math.gcd(x.shape[1], devices)) > 1:  # too few keys to go round
            x = x.repeat_interleave(copies, 1)
        return _swap(torch.unflatten(x, 1, (devices, -1)).transpose(0, 1), group).flatten(0, 1)

    def shared(layer: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mixed = attend(layer, by_heads(q), by_heads(k), by_heads(v))
        return _swap(torch.unflatten(mixed, 0, (devices, -1)), group).transpose(0, 1).flatten(1, 2)

    return shared


def _swap(parts: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Part n goes to device n, and that one's part for this device takes its place."""
    swapped: Tensor = _Swap.apply(parts, group)  # type: ignore[no-untyped-call]
    return swapped


class _Swap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, swapped = group, parts.new_empty(parts.shape)
        dist.all_to_all_single(swapped, parts.contiguous(), group=group)
        return swapped

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _swap(gradient, ctx.group), None
