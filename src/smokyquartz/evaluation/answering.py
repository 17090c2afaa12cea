"""Put a batch of items to a model, and mark its answers."""

import math
from collections.abc import Iterator
from functools import partial

from smokyquartz.evaluation.batch import Batch, ItemResult
from smokyquartz.evaluation.models import Model
from smokyquartz.evaluation.prompts import FewShot, Prompt, long_prompt
from smokyquartz.evaluation.writing import writing_of
from smokyquartz.recipe.evaluate import Protocol
from smokyquartz.tasks.items import LETTERS, Item

_TIE = 1e-5  # nats: the same option in two places may differ by rounding


def answer(model: Model, batch: Batch, protocol: Protocol) -> Iterator[ItemResult]:
    if batch.kind == "text":
        return _bits_per_byte(model, batch)
    keeps_shots = protocol == "lm-eval"
    style = batch.style
    few_shot = FewShot(model, style, batch.title, batch.shots, keeps_shots) if style else None
    if few_shot and batch.items[0].options:
        return _choose(model, batch, few_shot, protocol)
    return _write(model, batch, few_shot, protocol)


def _result(batch: Batch, item: Item, prompt: Prompt) -> partial[ItemResult]:
    return partial(
        ItemResult,
        item.subject,
        item.index,
        prompt=prompt.text,
        references=list(item.answers),
        chance=item.chance,
        shots=prompt.shots,
        dropped_shots=len(batch.shots) - prompt.shots,
        truncated=prompt.truncated,
    )


def _choose(
    model: Model, batch: Batch, few_shot: FewShot, protocol: Protocol
) -> Iterator[ItemResult]:
    prompts, requests = zip(*map(few_shot.choices, batch.items), strict=True)
    # A longer text is less likely for its length alone. lm_eval's `acc` leaves that in.
    by_character = batch.style and not batch.style.letters and protocol == "official"
    for item, prompt, nats in zip(
        batch.items, prompts, model.log_likelihoods(requests), strict=True
    ):
        lengths = [max(len(option), 1) if by_character else 1 for option in item.options]
        scores = [each / length for each, length in zip(nats, lengths, strict=True)]
        best = [at for at, score in enumerate(scores) if score >= max(scores) - _TIE]
        yield _result(batch, item, prompt)(
            score=float(best[0] == item.right),
            prediction=LETTERS[best[0]],
            answer=LETTERS[item.right or 0],
            log_likelihoods=nats,
            tied=len(best) > 1,
        )


def _write(
    model: Model, batch: Batch, few_shot: FewShot | None, protocol: Protocol
) -> Iterator[ItemResult]:
    writing = writing_of(batch.kind, batch.name, batch.items[0].subject, protocol)
    count = min(writing.tokens, model.context // 2)
    room = model.context - count
    cuts_middle, shared = protocol == "official", batch.kind == "narrativeqa"
    prompts = [
        few_shot.prompt(item, room)
        if few_shot
        else long_prompt(model, writing, item, room, cuts_middle, shared)
        for item in batch.items
    ]
    outputs = model.complete([prompt.tokens for prompt in prompts], count, writing.stop)
    for item, prompt, output in zip(batch.items, prompts, outputs, strict=True):
        prediction = writing.parse(output) or None
        yield _result(batch, item, prompt)(
            score=float(writing.mark(prediction, item)) if prediction else 0.0,
            prediction=prediction,
            answer=item.answers[0],
            output=output,
            unparsed=prediction is None,
        )


def _bits_per_byte(model: Model, batch: Batch) -> Iterator[ItemResult]:
    nats = model.losses([item.context for item in batch.items])
    for item, total in zip(batch.items, nats.tolist(), strict=True):
        size = len(item.context.encode())
        yield ItemResult(
            item.subject, item.index, total / math.log(2) / size, item.context, weight=size
        )
