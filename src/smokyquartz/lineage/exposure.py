"""Work out which training steps saw each document, down to the byte.

Nothing is logged for each document during training: the steps are recomputed from the deterministic
data schedule, and `metrics.jsonl` tells how far training got.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.schema import TRAIN
from smokyquartz.core.store.facts import StepMetrics
from smokyquartz.core.text.kernel import Offsets, UInt8Array, kernel
from smokyquartz.lineage.index.stage import IndexPart
from smokyquartz.lineage.provenance import Provenance
from smokyquartz.lineage.results import TrainingStep
from smokyquartz.tokens.encode import TOKEN_SIZES_FILE
from smokyquartz.tokens.schedule import is_excluded
from smokyquartz.tokens.shards import CONVERSATION_STREAM, TOKENS_FILE, TokenShard, token_shards
from smokyquartz.tokens.tokenizer.engine import Tokenizer, tokenizer_file
from smokyquartz.training.artifacts import METRICS_FILE, find_checkpoints, find_finished_models
from smokyquartz.training.plan import open_train_plan

_BLOCK = 1024  # tokens between stored byte offsets


class StepRef(NamedTuple):
    """A point in training: the end of one step of a phase."""

    phase: str
    step: int

    def __str__(self) -> str:
        return f"{self.phase}:{self.step}"


class TrainingDocument(NamedTuple):
    """A document of the training split."""

    shard: int  # of the corpus
    number: int  # among that shard's training documents
    text: UInt8Array


class TokenOffsets:
    """Converts between token positions and byte offsets in one document.

    The offsets are sums of the tokens' sizes in bytes, so the text is not encoded again unless
    those sizes fail to add up to its length.
    """

    def __init__(
        self,
        tokens: NDArray[Any],
        text: UInt8Array,
        sizes: Offsets,
        tokenizer: Callable[[], Tokenizer],
    ) -> None:
        self._tokens, self._sizes, self._end = tokens, sizes, len(text)
        self._starts = self._block_starts()
        added = int(self._starts[-1]) - len(text)
        if added == 1 and tokenizer().token_bytes(int(tokens[0])).startswith(b" "):
            self._starts -= 1  # the tokenizer added a prefix space, as Llama 2's does
        elif added:
            self._tokens = np.arange(len(tokens), dtype=np.int32)
            self._sizes = _sizes_by_encoding(text, tokenizer())
            self._starts = self._block_starts()

    def _block_starts(self) -> Offsets:
        starts = np.zeros(len(self._tokens) // _BLOCK + 2, np.int64)
        _sum_block_sizes(self._tokens, self._sizes, starts)
        return starts

    def _token_starts(self, block: int) -> Offsets:
        sizes = self._sizes[self._tokens[block * _BLOCK : (block + 1) * _BLOCK]]
        return np.cumsum(np.append(self._starts[block], sizes))

    def byte_of(self, token: int) -> int:
        """Return the byte offset at which a token starts."""
        return min(max(int(self._token_starts(token // _BLOCK)[token % _BLOCK]), 0), self._end)

    def token_of(self, byte: int) -> int:
        """Return the position of the token that holds a byte."""
        block = int(np.searchsorted(self._starts, byte, "right")) - 1
        return block * _BLOCK + int(np.searchsorted(self._token_starts(block), byte, "right")) - 1


class Exposure:
    """What a model was trained on, and at which steps."""

    def __init__(self, provenance: Provenance) -> None:
        model = provenance.model
        self._run = provenance.run
        self.plan = open_train_plan(provenance.run, model.training if model else None)
        if (
            "train" in provenance.cache_keys
            and provenance.training["phases"] != self.plan.phase_keys()
        ):
            raise QuartzError(
                "The stage 'train' was not made from these tokens as this release plans them, so "
                "its batches cannot be reconstructed. Use the release that trained it."
            )
        names = [plan.name for plan in self.plan.schedule.plans]
        self.phases = names[: names.index(model.phase) + 1] if model else names
        self._shards = {
            shard.number: (source, shard)
            for source, shards in token_shards(self.plan.encoded, TRAIN).items()
            for shard in shards
        }
        self._sizes = np.load(self.plan.encoded.folder / TOKEN_SIZES_FILE)
        self._tokenizer = cache(partial(Tokenizer, tokenizer_file(self.plan.tokenizer)))
        self._offsets = lru_cache(256)(TokenShard.offsets)
        self._metric_lines = cache(self._read_metric_lines)
        self.seen_limits = lru_cache(2**14)(self._seen_limits)

    def refresh(self) -> None:
        """Forget how far training had got, so that the steps trained since then count."""
        self._metric_lines.cache_clear()
        vars(self).pop("last_step", None)

    def _read_metric_lines(self, phase: str) -> list[bytes]:
        """Read a phase's `metrics.jsonl`, which has a line for each trained step."""
        run, key = self._run, self.plan.phase_keys()[phase]
        files = [
            model.folder / name
            for model in find_finished_models(run.store, key)
            for name in model.files
            if name.endswith(f"/{METRICS_FILE}")
        ]
        if not files:
            saved = find_checkpoints(run.store, self.plan.keys[phase])[-1:]
            files = [checkpoint.folder / METRICS_FILE for checkpoint in saved]
            live = run.folder / "models" / phase / METRICS_FILE
            files += [live] if run.last_phases.get(phase) == key and live.exists() else []
        return max((file.read_bytes().split(b"\n")[:-1] for file in files), key=len, default=[])

    def trained_steps(self, phase: str) -> int:
        """Return how many steps of a phase have been trained."""
        return len(self._metric_lines(phase))

    def metrics(self, phase: str, step: int) -> StepMetrics | None:
        """Return a step's metrics, or None if it has not been trained."""
        if step > len(lines := self._metric_lines(phase)):
            return None
        with suppress(ValueError):
            if isinstance(metrics := json.loads(lines[step - 1]), dict):
                return cast("StepMetrics", metrics)
        raise QuartzError(f"Line {step:,} of the {METRICS_FILE} of '{phase}' is damaged.")

    @cached_property
    def last_step(self) -> StepRef | None:
        """The last step that was trained."""
        trained = [StepRef(phase, self.trained_steps(phase)) for phase in self.phases]
        return next((ref for ref in reversed(trained) if ref.step), None)

    def resolve_phase(self, name: str | None) -> str:
        """Check a phase's name. The default is the first phase."""
        name = self.plan.schedule.plan(self.phases[0] if name is None else name).name
        if name not in self.phases:
            raise QuartzError(f"That model ends with '{self.phases[-1]}', before '{name}' starts.")
        return name

    def resolve_step(self, phase: str | None, step: int | None) -> StepRef:
        """Check that a step has been trained. The default is the phase's last trained step."""
        phase = self.resolve_phase(phase)
        if not (trained := self.trained_steps(phase)):
            raise QuartzError(
                f"No step of '{phase}' has been trained. Leave out --phase and --step."
            )
        if step is not None and not 1 <= step <= trained:
            raise QuartzError(f"The phase '{phase}' has trained the steps 1 to {trained}.")
        return StepRef(phase, step or trained)

    def steps(
        self, document: TrainingDocument, until: StepRef, span: tuple[int, int] | None = None
    ) -> list[TrainingStep]:
        """List the steps up to `until` that trained on a document, or on the bytes in `span`."""
        source, shard = self._shards[document.shard]
        tokens: Iterable[int] = ()
        if span and (offsets := self.token_offsets(document)):
            tokens = offsets.token_of(span[0]), offsets.token_of(span[1] - 1) + 1
        phases = self.phases[: self.phases.index(until.phase)]
        last_steps = {phase: self.trained_steps(phase) for phase in phases} | {
            until.phase: until.step
        }
        visits = self.plan.schedule.visits(source, shard, document.number, *tokens)
        return [
            TrainingStep(phase, step, "skipped" in (self.metrics(phase, step) or {}))
            for phase, step in dict.fromkeys(visit[:2] for visit in visits)
            if step <= last_steps.get(phase, 0)
        ]

    def excluding_phases(self, document: TrainingDocument) -> list[str]:
        """List the phases that read a document's source, and mask its loss."""
        source, shard = self._shards[document.shard]
        return [
            plan.name
            for plan in map(self.plan.schedule.plan, self.phases)
            if is_excluded(plan, source, shard, document.number) and source in plan.source_shares
        ]

    def token_offsets(self, document: TrainingDocument) -> TokenOffsets | None:
        """Return a document's token offsets, or None if it is erased or is a conversation."""
        _, shard = self._shards[document.shard]
        start, end = offsets = self._offsets(shard)[document.number : document.number + 2]
        if not len(document.text) or shard.stream_numbers(offsets)[0] == CONVERSATION_STREAM:
            return None
        file_offset = start * np.dtype(shard.dtype).itemsize
        tokens = np.fromfile(
            shard.folder / TOKENS_FILE, shard.dtype, end - start, offset=file_offset
        )
        return TokenOffsets(tokens, document.text, self._sizes, self._tokenizer)

    def _seen_limits(self, part: IndexPart, until: StepRef) -> Offsets:
        """For each document of a segment, find the byte offset up to which it was trained on."""
        source, shard = self._shards[part.shard]
        first = part.first_training_number
        numbers = slice(first, first + len(part.training_documents))
        seen = self.plan.schedule.seen_tokens(source, shard, *until)[numbers]
        lengths, starts = np.diff(self._offsets(shard))[numbers], part.segment.starts
        limits, complete = starts[:-1].copy(), part.training_documents[seen == lengths]
        limits[complete] = starts[complete + 1]
        for partial_number in np.flatnonzero((seen > 0) & (seen < lengths)).tolist():
            number = part.training_documents[partial_number]
            document = TrainingDocument(
                part.shard, first + partial_number, part.segment.document(number)
            )
            if offsets := self.token_offsets(document):
                limits[number] += offsets.byte_of(int(seen[partial_number]))
        return limits


@kernel
def _sum_block_sizes(tokens: NDArray[Any], sizes: Offsets, starts: Offsets) -> None:
    """Fill `starts` with the byte offset of each block of tokens."""
    for block in range(len(starts) - 1):
        total = starts[block]
        for token in tokens[block * _BLOCK : (block + 1) * _BLOCK]:
            total += sizes[np.uint32(token)]
        starts[block + 1] = total


def _sizes_by_encoding(text: UInt8Array, tokenizer: Tokenizer) -> Offsets:
    """Find each token's size by encoding again: for text that was normalized, or has unknowns."""
    import tokenizers

    aligner = tokenizers.Tokenizer.from_str(tokenizer.file.read_text("utf-8-sig"))
    aligner.no_truncation()
    aligner.no_padding()
    aligner.encode_special_tokens = True
    offsets = aligner.encode(str(text.data, "utf-8"), add_special_tokens=False).offsets
    characters = np.append(np.flatnonzero(text & 0xC0 != 0x80), len(text))
    starts = np.maximum.accumulate(characters[[0, *(start for start, _ in offsets[1:])]])
    return np.diff(starts, append=[len(text), len(text)])  # the EOS token has no text
