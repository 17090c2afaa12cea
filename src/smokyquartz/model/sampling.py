"""The one decoding loop: for one streamed text, or for a benchmark's many."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from smokyquartz.errors import QuartzError
from smokyquartz.model.cache import KVCache, to_device, tokens_at_once
from smokyquartz.model.llama import Llama
from smokyquartz.model.rows import LlamaRows

_STEPS_UNSEEN = 8  # on a GPU, which stands idle while the host looks at its tokens
_DROP_AT = 0.75  # dropping finished rows copies the others, so it waits until this share is left


class Rows(Protocol):
    logits: Tensor  # [rows, vocabulary], for each row's next token

    def feed(self, tokens: Tensor) -> None: ...
    def keep(self, rows: list[int]) -> None: ...


@dataclass(frozen=True)
class Sampler:
    vocabulary: int  # the tokenizer's: a model's table may be padded beyond it
    temperature: float = 0
    top_p: float = 1
    generator: torch.Generator = field(default_factory=torch.Generator)

    def choose(self, logits: Tensor) -> Tensor:
        """A token for each row. Draws are made on the CPU, so that a seed means one thing."""
        logits = logits[..., : self.vocabulary]
        if self.temperature == 0:
            return logits.argmax(-1)
        logits = logits.cpu().double()
        scaled = (logits - logits.amax(-1, keepdim=True)) / self.temperature
        refuse_nan(scaled)
        chances, tokens = scaled.softmax(-1).sort(descending=True)
        chances[chances.cumsum(-1) - chances >= self.top_p] = 0
        return tokens.gather(-1, torch.multinomial(chances, 1, generator=self.generator))[..., 0]


def refuse_nan(outputs: Tensor) -> None:
    """Finite weights can still be large enough to overflow."""
    if outputs.isnan().any():
        raise QuartzError("The model's output is not a number. Give one that has not diverged.")


def decode(
    rows: Rows, count: int, sampler: Sampler, is_done: Callable[[int, list[int]], bool]
) -> Iterator[list[list[int]]]:
    """Each row's tokens so far, as they grow to `count`, or a few past what `is_done` accepts."""
    written: list[list[int]] = [[] for _ in range(len(rows.logits))]
    fed = list(range(len(written)))
    going = set(fed)
    unseen: list[Tensor] = []
    for step in range(1, count + 1):
        unseen.append(tokens := sampler.choose(rows.logits))
        if tokens.is_cpu or len(unseen) == _STEPS_UNSEEN or step == count:
            refuse_nan(rows.logits)
            for row, new in zip(fed, torch.stack(unseen, 1).tolist(), strict=True):
                if row in going:
                    written[row] += new
            unseen.clear()
            yield written
            going = {row for row in going if not is_done(row, written[row])}
            if not going or step == count:
                return
            if len(going) <= _DROP_AT * len(fed):
                kept = [at for at, row in enumerate(fed) if row in going]
                rows.keep(kept)
                fed, tokens = sorted(going), tokens[to_device(kept, tokens.device)]
        rows.feed(tokens)


def continuation(
    model: Llama, prompt: Sequence[int], count: int, sampler: Sampler, cache: KVCache | None = None
) -> Iterator[int]:
    """The next `count` tokens, computed as they are asked for.

    With a `cache` that is kept between calls, the start that two prompts share is read once.
    """
    opening = cache or KVCache(model)
    if cache or len(prompt) > tokens_at_once(opening.device):
        opening.hold(prompt[:-1])
    given = 0
    rows = LlamaRows(opening, [prompt[len(opening.tokens) :]])
    for (tokens,) in decode(rows, count, sampler, lambda *_: False):
        yield from tokens[given:]
        given = len(tokens)
