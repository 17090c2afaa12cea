"""What a source will have to train on, judged from a sample before it is encoded."""

from pathlib import Path

import numpy as np

from smokyquartz.recipe.reading import SourceReading
from smokyquartz.recipe.rules_of_thumb import BYTES_PER_TOKEN
from smokyquartz.sources.conversations import is_conversation
from smokyquartz.sources.sample import sample_source
from smokyquartz.tokenizer.engine import Tokenizer
from smokyquartz.tokens.mixing import Supply
from smokyquartz.tokens.shards import STREAM_LENGTHS

_SAMPLE_RECORDS, _SAMPLE_BYTES = 1000, 2**22


def plain_supply(size: float, bytes_per_token: float = BYTES_PER_TOKEN) -> Supply:
    """For so many bytes of text, in documents that all count as short."""
    return Supply([int(size / bytes_per_token), *[0] * (len(STREAM_LENGTHS) - 1)])


def sampled_supply(
    name: str, source: SourceReading, folder: Path, kept: int | None, tokenizer: Tokenizer | None
) -> Supply:
    """`kept` is the size of its text in the corpus. That and the tokenizer may not be known yet."""
    sample = sample_source(name, source, folder, _SAMPLE_RECORDS, _SAMPLE_BYTES)
    size, texts = sample.total_bytes if kept is None else kept, sample.records["text"].to_pylist()
    sampled = max(sum(len(text.encode()) for text in texts), 1)
    tokens = len(tokenizer.encode_many(texts)[0]) if tokenizer else 0
    each, times = sampled / tokens if tokens else BYTES_PER_TOKEN, size / sampled
    talks = np.array([len(text.encode()) for text in texts if is_conversation(text)], np.int64)
    lengths = np.resize(talks / each, round(len(talks) * times)).astype(np.int64)
    return plain_supply(max(size - times * talks.sum(), 0), each)._replace(conversations=lengths)
