"""Sum the influence of tokens by document and by source, and show where in a document it lies."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smokyquartz.core.corpus import CorpusShard
from smokyquartz.data.readers.chat import Turn, format_conversation
from smokyquartz.lineage.batch import read_training_rows
from smokyquartz.lineage.candidates import Draw, TrainedText
from smokyquartz.lineage.exposure import TrainingDocument
from smokyquartz.lineage.passages import WeightedRanges, best_passages
from smokyquartz.lineage.results import Coverage, InfluentialDocument, SourceInfluence
from smokyquartz.tokens.shards import DocSlice
from smokyquartz.tokens.streams import IntArray
from smokyquartz.tokens.tokenizer.engine import Tokenizer

_MARKED_SHARE = 0.2  # of the influence of a passage's most influential token
_MAX_LOCATED_TOKENS = 256  # of a document; its passage is chosen by these
_REPLY_HEADING = format_conversation([Turn("assistant", "", True)]).encode()


class DocumentInfluence(NamedTuple):
    """The scored tokens of one document."""

    window: DocSlice  # any of its windows
    positions: IntArray
    influences: NDArray[np.float64]
    score: float


class InfluenceSums:
    """The influence of the scored text.

    `scores` has each token's influence if it were the whole of the training. The `chosen` windows
    do not overlap. Whatever they leave out is estimated from the `draws`.
    """

    def __init__(
        self,
        trained: TrainedText,
        scores: Mapping[DocSlice, NDArray[np.float64]],
        chosen: Sequence[DocSlice],
        draws: Sequence[Draw],
    ) -> None:
        self._trained, self._scores, self._chosen, self._draws = trained, scores, chosen, draws
        self._influences = {w: values * trained.token_weights(w) for w, values in scores.items()}
        self._documents = [*map(self._merge, _by_document([*scores]).values())]
        self._documents.sort(key=lambda document: -document.score)

    def ranked(self, count: int, against: bool = False) -> list[DocumentInfluence]:
        """List the documents that lower the loss most or, with `against`, that raise it most."""
        documents = self._documents[::-1] if against else self._documents
        return [d for d in documents[:count] if (d.score < 0 if against else d.score > 0)]

    def coverage(self) -> Coverage:
        """Count what was scored."""
        tokens = sum(len(document.positions) for document in self._documents)
        matched = len(_by_document(self._chosen)) if self._draws else 0
        return Coverage(
            whole=not self._draws,
            documents=len(self._documents),
            tokens=tokens,
            trained_tokens=sum(self._trained.source_tokens.values()) if self._draws else tokens,
            matched_documents=matched,
            sampled_documents=len(self._documents) - matched if self._draws else 0,
        )

    def sources(self) -> list[SourceInfluence]:
        """Sum the chosen windows by source, and add the sample's estimate of the other tokens."""
        trained, chosen = self._trained, _by_document(self._chosen)
        sums = dict.fromkeys(trained.source_tokens, 0.0)
        for window in self._chosen:
            sums[trained.source_of(window)] += self._influences[window].sum()
        # A window is drawn in proportion to its length, so its mean estimates the mean token.
        estimates = {source: np.zeros(max(len(self._draws), 1)) for source in sums}
        for number, (drawn, weight) in enumerate(self._draws):
            if drawn:
                counted = chosen.get((drawn.shard.number, drawn.document), [])
                values = self._scores[drawn] * ~np.isin(_positions([drawn]), _positions(counted))
                estimate = values.mean() * weight * trained.positions
                estimates[trained.source_of(drawn)][number] = estimate
        sources = [
            SourceInfluence(
                source,
                float(sums[source] + values.mean()),
                float(values.std() / len(values) ** 0.5),
            )
            for source, values in estimates.items()
        ]
        return sorted(sources, key=lambda source: -source.score)

    def _merge(self, windows: Sequence[DocSlice]) -> DocumentInfluence:
        """Join a document's windows. A token that several of them have counts once."""
        positions, firsts = np.unique(_positions(windows), return_index=True)
        influences = np.concatenate([self._influences[window] for window in windows])[firsts]
        return DocumentInfluence(windows[0], positions, influences, float(influences.sum()))


def resolve_documents(
    documents: Sequence[DocumentInfluence],
    trained: TrainedText,
    shards: Sequence[CorpusShard],
    tokenizer: Tokenizer,
) -> list[InfluentialDocument]:
    """Give each document its record's id, its redacted passage and its training steps."""
    keys = [(document.window.shard.number, document.window.document) for document in documents]
    rows = {
        (shard, number): row
        for shard, group in groupby(sorted(keys), lambda key: key[0])
        for number, row in read_training_rows(shards[shard], [number for _, number in group])
    }
    texts = [
        TrainingDocument(*key, np.frombuffer(rows[key]["text"].encode(), np.uint8)) for key in keys
    ]
    ranges = [
        WeightedRanges(
            text.text, rows[key]["language"], *_locate(document, text, trained, tokenizer)
        )
        for key, document, text in zip(keys, documents, texts, strict=True)
    ]
    return [
        InfluentialDocument(
            *(rows[key]["id"], document.score, rows[key]["source"], rows[key]["file"]),
            *(rows[key]["row"], passage, trained.exposure.steps(text, trained.until)),
            tokens=len(document.positions),
        )
        for key, document, text, passage in zip(
            keys, documents, texts, best_passages(ranges, _MARKED_SHARE), strict=True
        )
    ]


def _locate(
    document: DocumentInfluence, text: TrainingDocument, trained: TrainedText, tokenizer: Tokenizer
) -> tuple[IntArray, IntArray, NDArray[np.float64]]:
    """Return the bytes and the weights of the tokens that add most to a document's score."""
    weights = document.influences * np.sign(document.score)
    heaviest = np.argsort(-weights, kind="stable")[:_MAX_LOCATED_TOKENS]
    tokens = document.positions[heaviest].tolist()
    if offsets := trained.exposure.token_offsets(text):
        ranges = [(offsets.byte_of(token), offsets.byte_of(token + 1)) for token in tokens]
    else:
        located = dict(_reply_ranges(document, text.text.tobytes(), tokenizer))
        ranges = [located.get(token, (0, 0)) for token in tokens]
    starts, ends = np.array(ranges, np.int64).T
    return starts, ends, weights[heaviest]


def _reply_ranges(
    document: DocumentInfluence, text: bytes, tokenizer: Tokenizer
) -> Iterator[tuple[int, tuple[int, int]]]:
    """Yield the position and the bytes of each token of a conversation's replies.

    The chat template puts other text around the turns than the corpus has, and may rewrite one. So
    each reply's tokens are looked for in order, within its turn.
    """
    shard, offset = document.window.shard, document.window.offset
    count = int(document.positions[-1]) + 1
    ids, has_loss = shard.read(offset, count), shard.loss_mask(offset, count)
    before, *replies = text.split(_REPLY_HEADING)
    at = end = len(before)
    for position in np.flatnonzero(has_loss).tolist():
        if not has_loss[position - 1] and replies:
            at = end + len(_REPLY_HEADING)
            end = at + len(replies.pop(0))
        piece = tokenizer.token_bytes(int(ids[position])).strip()
        if (start := text.find(piece, at, end)) >= 0:
            at = start + len(piece)
            yield position, (start, at)


def _by_document(windows: Sequence[DocSlice]) -> dict[tuple[int, int], list[DocSlice]]:
    groups = defaultdict[tuple[int, int], list[DocSlice]](list)
    for window in windows:
        groups[window.shard.number, window.document].append(window)
    return groups


def _positions(windows: Sequence[DocSlice]) -> IntArray:
    """List the position in their document of each token of some windows."""
    ranges = (np.arange(window.start, window.start + window.length) for window in windows)
    return np.concatenate([np.empty(0, np.int64), *ranges])
