"""Prompts that share an opening, and grow side by side, a token at a time."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from smokyquartz.model.cache import KVCache, to_device, tokens_at_once
from smokyquartz.model.partial_attention import Partial, attend_alike, bias_for, working_type

_LEAST_ROOM = 32  # tokens. Most answers end long before their limit, so room grows as it is needed.


def runs_within(lengths: Sequence[int], most: int) -> Iterator[slice]:
    """Neighbours that, padded to their longest, have at most `most` tokens; or else one alone."""
    start, longest = 0, 0
    for at, length in enumerate(lengths):
        if at > start and max(longest, length) * (at + 1 - start) > most:
            yield slice(start, at)
            start, longest = at, 0
        longest = max(longest, length)
    if lengths:
        yield slice(start, len(lengths))


class LlamaRows:
    @torch.inference_mode()
    def __init__(self, opening: KVCache, prompts: Sequence[Sequence[int]]) -> None:
        """Each prompt has a token or more, which follow the opening."""
        self._opening, self._model, device = opening, opening.model, opening.device
        self._lengths = [len(prompt) for prompt in prompts]  # before the first step
        self._ends, self._steps = to_device(self._lengths, device), 0
        self._stored: dict[str, Tensor] = {}  # by layer: [2, rows, kv_heads, capacity, D]
        last = []
        for run in runs_within(self._lengths, tokens_at_once(device)):
            states = opening.read(prompts[run], keep=partial(self._keep, run))
            last.append(states[to_device(np.cumsum(self._lengths[run]) - 1, device)])
        self.logits = F.linear(torch.cat(last), self._model.output_weight)

    def _keep(self, run: slice, layer: str, new: Tensor) -> None:
        if layer not in self._stored:
            _, _, heads, _, size = new.shape
            capacity = max(self._lengths) + _LEAST_ROOM
            self._stored[layer] = new.new_zeros(2, len(self._lengths), heads, capacity, size)
        self._stored[layer][:, run, :, : new.shape[-2]] = new

    @torch.inference_mode()
    def feed(self, tokens: Tensor) -> None:
        """Add a token to each row."""
        device, dtype = self._opening.device, working_type(self._model.output_weight)
        self._steps += 1
        longest, ends = max(self._lengths) + self._steps, self._ends
        rows, bias = torch.arange(len(ends), device=device), None
        if min(self._lengths) < max(self._lengths):
            bias = bias_for(torch.arange(longest, device=device) <= ends[:, None, None], dtype)

        def attend(layer: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            stored, queries = self._stored[layer], q.to(dtype)
            if stored.shape[-2] < longest:
                stored = self._stored[layer] = F.pad(stored, (0, 0, 0, self._steps))
            stored[:, rows, :, ends] = torch.stack([k, v], 1).to(dtype)
            keys, values = stored[..., :longest, :].unbind()
            own = attend_alike(queries[:, :, None], keys, values, bias)
            own = Partial(*(part[:, :, 0] for part in own))
            return self._opening.with_text(layer, queries, own).to(q.dtype)

        states = self._model(tokens.to(device), ends + len(self._opening.tokens), attend)
        self.logits, self._ends = F.linear(states, self._model.output_weight), ends + 1

    @torch.inference_mode()
    def keep(self, rows: list[int]) -> None:
        """Drop the other rows."""
        kept = to_device(rows, self._opening.device)
        self._lengths, self._ends = [self._lengths[row] for row in rows], self._ends[kept]
        for layer, stored in self._stored.items():
            self._stored[layer] = stored[:, kept]
