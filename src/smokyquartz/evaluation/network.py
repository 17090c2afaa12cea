"""The little that evaluation needs of a network, and our Llama behind it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from smokyquartz.evaluation.requests import Request
from smokyquartz.model.cache import KVCache, to_device, tokens_at_once
from smokyquartz.model.llama import Llama
from smokyquartz.model.partial_attention import working_type
from smokyquartz.model.rows import LlamaRows
from smokyquartz.model.sampling import Rows


class Network(Protocol):
    device: torch.device
    weight_bytes: int
    bytes_per_token: int  # of keys and values
    is_packed: bool  # whether rows of any lengths go together, on one copy of their opening

    def hold(self, opening: list[int]) -> None:
        """Read what all prompts follow from now on."""

    def log_probabilities(self, requests: Sequence[Request]) -> Tensor:
        """Of each token of each continuation, end to end."""

    def start(self, prompts: Sequence[list[int]]) -> tuple[Rows, list[int]]:
        """Rows to decode, and for each the number of steps before its prompt is all read."""


class LlamaNetwork:
    is_packed = True

    def __init__(self, model: Llama) -> None:
        self._opening, self._weight, shape = KVCache(model), model.output_weight, model.shape
        self.device = self._opening.device
        self.weight_bytes = sum(weight.nbytes for weight in model.parameters())
        values = 2 * shape.layers * shape.kv_heads * shape.head_size
        self.bytes_per_token = values * working_type(self._weight).itemsize

    def hold(self, opening: list[int]) -> None:
        self._opening.hold(opening)

    def start(self, prompts: Sequence[list[int]]) -> tuple[Rows, list[int]]:
        return LlamaRows(self._opening, prompts), [0] * len(prompts)

    @torch.inference_mode()
    def log_probabilities(self, requests: Sequence[Request]) -> Tensor:
        """A prompt is read once, with its continuations as branches."""
        rows, branches, places, targets = [], [], [], []
        start = 0
        for prompt, continuations in requests:
            row, branch = list(prompt), [0] * len(prompt)
            for number, tokens in enumerate(continuations, 1):
                at = start + len(row)
                places += [start + len(prompt) - 1, *range(at, at + len(tokens) - 1)]
                row += tokens[:-1]
                branch += [number] * (len(tokens) - 1)
                targets += tokens
            rows.append(row)
            branches.append(branch)
            start += len(row)
        forks = any(branch[-1] > 1 for branch in branches)
        return self._of_targets(
            self._opening.read(rows, branches if forks else None), places, targets
        )

    def _of_targets(self, states: Tensor, places: list[int], targets: list[int]) -> Tensor:
        distinct, which = np.unique(places, return_inverse=True)
        states, weight = states[to_device(distinct, self.device)], self._weight
        parts = torch.split(states, tokens_at_once(self.device) // 4)
        totals = [(part @ weight.T).float().logsumexp(-1) for part in parts]
        # A target's own logit is taken in fp32: rounded to bf16, options would often tie.
        own = to_device(which, self.device)
        logits = torch.linalg.vecdot(
            states[own].float(), weight[to_device(targets, self.device)].float()
        )
        scores: Tensor = logits - torch.cat(totals)[own]
        return scores
