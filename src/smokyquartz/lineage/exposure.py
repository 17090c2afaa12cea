"""What a model has been trained on: by step, and to the byte of each document."""

import json
from collections.abc import Iterable
from functools import cache, cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from smokyquartz.errors import QuartzError
from smokyquartz.index.reader import Part
from smokyquartz.lineage.origin import Origin
from smokyquartz.lineage.placing import Placing
from smokyquartz.lineage.results import Step
from smokyquartz.schema import TRAIN
from smokyquartz.store.files import Json
from smokyquartz.text.kernel import Bytes, Offsets
from smokyquartz.tokenizer.engine import Tokenizer, tokenizer_file
from smokyquartz.tokens.encode import SIZES_FILE
from smokyquartz.tokens.shards import CONVERSATIONS, TOKENS_FILE, TokenShard, token_shards
from smokyquartz.training.course import open_course
from smokyquartz.training.metrics import METRICS_FILE
from smokyquartz.training.saved import checkpoints_of, finished_models


class Moment(NamedTuple):
    """The end of a step."""

    phase: str
    step: int


class Document(NamedTuple):
    """One of the training split."""

    shard: int  # of the corpus
    number: int  # among that shard's training documents
    text: Bytes


class Exposure:
    def __init__(self, origin: Origin) -> None:
        model = origin.model
        self._run = origin.run
        self.course = open_course(origin.run, model.training if model else None)
        if "train" in origin.specs and origin.training["phases"] != self.course.phase_keys():
            raise QuartzError(
                "The stage 'train' was not made from these tokens as this release plans them, so "
                "its steps cannot be told. Use the release that trained it."
            )
        names = [plan.name for plan in self.course.schedule.plans]
        self.phases = names[: names.index(model.phase) + 1] if model else names
        self._shards = {
            shard.number: (source, shard)
            for source, own in token_shards(self.course.encoded, TRAIN).items()
            for shard in own
        }
        self._sizes = np.load(self.course.encoded.folder / SIZES_FILE)
        self._tokenizer = cache(partial(Tokenizer, tokenizer_file(self.course.tokenizer)))
        self._offsets = lru_cache(256)(TokenShard.offsets)
        self._lines = cache(self._read_lines)
        self.seen_limits = lru_cache(2**14)(self._seen_limits)

    def _read_lines(self, phase: str) -> list[bytes]:
        """One for each step that was trained."""
        run, key = self._run, self.course.phase_keys()[phase]
        files = [
            model.folder / name
            for model in finished_models(run.store, key)
            for name in model.files
            if name.endswith(f"/{METRICS_FILE}")
        ]
        if not files:
            saved = checkpoints_of(run.store, self.course.keys[phase])[-1:]
            files = [checkpoint.folder / METRICS_FILE for checkpoint in saved]
            live = run.folder / "models" / phase / METRICS_FILE
            files += [live] if run.last_phases.get(phase) == key and live.exists() else []
        return max((file.read_bytes().split(b"\n")[:-1] for file in files), key=len, default=[])

    def trained_steps(self, phase: str) -> int:
        return len(self._lines(phase))

    def metrics(self, phase: str, step: int) -> Json | None:
        lines = self._lines(phase)
        return json.loads(lines[step - 1]) if step <= len(lines) else None

    @cached_property
    def last(self) -> Moment | None:
        """The last step that was trained."""
        trained = [Moment(phase, self.trained_steps(phase)) for phase in self.phases]
        return next((moment for moment in reversed(trained) if moment.step), None)

    def phase(self, name: str | None) -> str:
        """The first, by default."""
        name = self.course.schedule.plan(self.phases[0] if name is None else name).name
        if name not in self.phases:
            raise QuartzError(f"That model ends with '{self.phases[-1]}', before '{name}' starts.")
        return name

    def moment(self, phase: str | None, step: int | None) -> Moment:
        """With no step, the last of the phase."""
        phase = self.phase(phase)
        if not (trained := self.trained_steps(phase)):
            raise QuartzError(
                f"No step of '{phase}' has been trained. Leave out --phase and --step."
            )
        if step is not None and not 1 <= step <= trained:
            raise QuartzError(f"The phase '{phase}' has trained the steps 1 to {trained}.")
        return Moment(phase, step or trained)

    def steps(
        self, document: Document, until: Moment, span: tuple[int, int] | None = None
    ) -> list[Step]:
        """Those that trained on any part of a document, or of these of its bytes."""
        source, shard = self._shards[document.shard]
        tokens: Iterable[int] = ()
        if span and (placing := self.placing(document)):
            tokens = placing.token_of(span[0]), placing.token_of(span[1] - 1) + 1
        phases = self.phases[: self.phases.index(until.phase)]
        lasts = {phase: self.trained_steps(phase) for phase in phases} | {until.phase: until.step}
        visits = self.course.schedule.visits(source, shard, document.number, *tokens)
        return [
            Step(phase, step, "skipped" in (self.metrics(phase, step) or {}))
            for phase, step in dict.fromkeys(visit[:2] for visit in visits)
            if step <= lasts.get(phase, 0)
        ]

    def placing(self, document: Document) -> Placing | None:
        """None for a conversation, which a step takes whole."""
        _, shard = self._shards[document.shard]
        start, end = offsets = self._offsets(shard)[document.number : document.number + 2]
        if shard.stream_numbers(offsets)[0] == CONVERSATIONS:
            return None
        at = start * np.dtype(shard.dtype).itemsize
        tokens = np.fromfile(shard.folder / TOKENS_FILE, shard.dtype, end - start, offset=at)
        return Placing(tokens, document.text, self._sizes, self._tokenizer)

    def _seen_limits(self, part: Part, until: Moment) -> Offsets:
        """For each document of a segment, the byte up to which it had been trained on."""
        source, shard = self._shards[part.shard]
        own = slice(part.first, part.first + len(part.training))
        seen = self.course.schedule.seen(source, shard, *until)[own]
        lengths, starts = np.diff(self._offsets(shard))[own], part.segment.starts
        limits, whole = starts[:-1].copy(), part.training[seen == lengths]
        limits[whole] = starts[whole + 1]
        for begun in np.flatnonzero((seen > 0) & (seen < lengths)).tolist():
            number = part.training[begun]
            document = Document(part.shard, part.first + begun, part.segment.document(number))
            if placing := self.placing(document):
                limits[number] += placing.byte_of(int(seen[begun]))
        return limits
