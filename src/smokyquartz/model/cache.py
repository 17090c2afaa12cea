"""The keys and values of a text that a model has read, and many texts that go on from it."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from smokyquartz.model.llama import Llama
from smokyquartz.model.partial_attention import (
    Partial,
    attend_alike,
    attend_within,
    bias_for,
    merged,
    working_type,
)

# (layer, its keys and values for the new tokens: [2, rows, kv_heads, L, D])
Keep = Callable[[str, Tensor], None]


def tokens_at_once(device: torch.device) -> int:
    """On a CPU a pass should stay in the cache. A GPU wants more work in each call."""
    return 1024 if device.type == "cpu" else 16384


def to_device(values: Sequence[int] | NDArray[Any], device: torch.device) -> Tensor:
    """With no wait for the work that the device has yet to do."""
    tensor = torch.as_tensor(values, dtype=torch.int64)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Of the tokens that both start with."""
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


class KVCache:
    """One text: a few-shot prompt, a story, or a conversation so far."""

    def __init__(self, model: Llama) -> None:
        self.model, self.device = model, model.output_weight.device
        self.tokens: list[int] = []
        self._stored: dict[str, Tensor] = {}  # by layer: [2, 1, kv_heads, capacity, D]

    @torch.inference_mode()
    def hold(self, tokens: Sequence[int]) -> None:
        """Make this the text. Only what is new is read, and in parts, so that memory is linear."""
        del self.tokens[common_length(self.tokens, tokens) :]
        if not self.tokens:
            self._stored.clear()

        def keep(layer: str, new: Tensor) -> None:
            stored, past = self._stored.get(layer, new[..., :0, :]), len(self.tokens)
            if stored.shape[-2] < len(tokens):
                stored = F.pad(stored[..., :past, :], (0, 0, 0, len(tokens) - past))
            stored[..., past : past + new.shape[-2], :] = new
            self._stored[layer] = stored

        while part := tokens[len(self.tokens) : len(self.tokens) + tokens_at_once(self.device)]:
            self.read([part], keep=keep)
            self.tokens += part

    @torch.inference_mode()
    def read(
        self,
        rows: Sequence[Sequence[int]],
        branches: Sequence[Sequence[int]] | None = None,
        keep: Keep | None = None,
    ) -> Tensor:
        """The states of the rows' tokens, end to end. Each row goes on from the text by itself.

        `branches` numbers each token. A row starts with a trunk of 0s, and each run of a higher
        number goes on from that trunk by itself.
        """
        lengths = np.array([len(row) for row in rows])
        slots = np.arange(lengths.max())
        # Only attention sees the rows padded, each with copies of its last token.
        places = (lengths.cumsum() - lengths)[:, None] + np.minimum(slots, lengths[:, None] - 1)
        padded = to_device(places, self.device)
        real = to_device(np.flatnonzero(slots < lengths[:, None]), self.device)
        dtype, bias = working_type(self.model.output_weight), None
        positions = real % len(slots)
        if branches:
            branch = to_device(list(chain(*branches)), self.device)[padded]
            seen = branch[:, None, :]
            visible = ((seen == 0) | (seen == branch[:, :, None])).tril()
            bias, positions = bias_for(visible, dtype), visible.sum(-1).flatten()[real] - 1

        def attend(layer: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            queries = q.to(dtype)
            new = torch.stack([k, v]).to(dtype)[:, padded].transpose(2, 3)
            own = attend_within(queries[padded].transpose(1, 2), new[0], new[1], bias)
            flat = (part.transpose(1, 2).flatten(0, 1)[real] for part in own)
            mixed = self.with_text(layer, queries, Partial(*flat))
            if keep:
                keep(layer, new)
            return mixed.to(q.dtype)

        tokens = to_device(list(chain(*rows)), self.device)
        states: Tensor = self.model(tokens, positions + len(self.tokens), attend)
        return states

    def with_text(self, layer: str, q: Tensor, own: Partial) -> Tensor:
        """Add attention to the text to what [T, heads, D] queries took from their own rows."""
        if not self.tokens:
            return own.mixed
        keys, values = self._stored[layer][..., : len(self.tokens), :].unbind()
        text = attend_alike(q.transpose(0, 1)[None], keys, values)
        return merged(own, Partial(*(part[0].transpose(0, 1) for part in text)))
