"""Continue a text token by token, with a cache of keys and values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from smokyquartz.model.cache import KVCache
from smokyquartz.model.llama import Llama

_PREFILL_TOKENS = 512  # a long prompt goes in by parts, so that memory stays linear in its length


@dataclass(frozen=True)
class Sampler:
    vocabulary: int  # the tokenizer's: a model's table may be padded beyond it
    temperature: float
    top_p: float
    generator: torch.Generator

    def choose(self, logits: Tensor) -> int:
        logits = logits[: self.vocabulary].cpu().double()
        if self.temperature == 0:
            return int(logits.argmax())
        chances, tokens = (
            ((logits - logits.max()) / self.temperature).softmax(-1).sort(descending=True)
        )
        chances[chances.cumsum(-1) - chances >= self.top_p] = 0
        return int(tokens[torch.multinomial(chances, 1, generator=self.generator)])


@torch.inference_mode()
def continuation(
    model: Llama, prompt: Sequence[int], count: int, sampler: Sampler
) -> Iterator[int]:
    """The next `count` tokens. Each is computed only when it is asked for."""
    device = model.output_weight.device
    cache, fed, waiting = KVCache(len(prompt) + count), 0, list(prompt)
    for _ in range(count):
        for part in torch.split(torch.tensor(waiting, device=device), _PREFILL_TOKENS):
            states = model(part, torch.arange(fed, fed + len(part), device=device), cache)
            fed += len(part)
        waiting = [sampler.choose(model.output_weight @ states[-1])]
        yield waiting[0]
