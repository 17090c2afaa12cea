"""The keys and values of the tokens that a model has already read."""

import torch
from torch import Tensor

from smokyquartz.model.attention import attention


class KVCache:
    """Causal attention for one text that arrives in parts, of `capacity` tokens at most."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._stored: dict[str, Tensor] = {}  # by layer: [2, capacity, kv_heads, D]
        self._lengths: dict[str, int] = {}

    def __call__(self, layer: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if layer not in self._stored:
            self._stored[layer] = k.new_empty(2, self._capacity, *k.shape[1:])
        past = self._lengths.get(layer, 0)
        end = self._lengths[layer] = past + len(q)
        keys, values = self._stored[layer][:, :end].unbind()
        keys[past:], values[past:] = k, v
        if past == 0 or len(q) == 1:
            return attention(q, keys, values, None, causal=past == 0)
        visible = torch.ones(len(q), end, dtype=torch.bool, device=q.device).tril(past)
        return attention(q, keys, values, visible, causal=False)
