"""Rank the documents that a model was trained on by their influence on its loss on some text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from smokyquartz.api.generation import Messages, parse_messages
from smokyquartz.api.proof import prove as prove_effect
from smokyquartz.core import progress
from smokyquartz.core.corpus import corpus_shards
from smokyquartz.core.errors import QuartzError
from smokyquartz.core.locate import parse_run_phase, user_path
from smokyquartz.core.progress import show_progress
from smokyquartz.core.recipe.training import ScoringConfig
from smokyquartz.core.store.run import Run
from smokyquartz.data.readers.chat import Turn
from smokyquartz.evaluation.influence.queries import Query, QueryEncoder, load_task
from smokyquartz.evaluation.influence.scorer import InfluenceModel, TokenLogOdds, default_budget
from smokyquartz.evaluation.model_files import saved_model_folders
from smokyquartz.evaluation.prompt_codec import PromptCodec
from smokyquartz.lineage.attribution import InfluenceSums, resolve_documents
from smokyquartz.lineage.candidates import Draw, TrainedText, pack_windows
from smokyquartz.lineage.exposure import Exposure, StepRef
from smokyquartz.lineage.index.stage import IndexPart, find_index, open_index
from smokyquartz.lineage.proofs import Measurement
from smokyquartz.lineage.provenance import Provenance
from smokyquartz.lineage.results import Attribution
from smokyquartz.lineage.trace import MAX_TRACE_CHARACTERS
from smokyquartz.lineage.trail import Trail
from smokyquartz.model.device import explain_out_of_memory
from smokyquartz.tokens.shards import DocSlice, PackedBatch, read_slices
from smokyquartz.training.artifacts import SavedWeights, find_saved_weights
from smokyquartz.training.parallel.dims import ParallelDims, ParallelOptions
from smokyquartz.training.plan import write_model_configs
from smokyquartz.training.trainable import Trainable

ANSWER_TOKENS = 32
_MIN_BUDGET = 1024
# The Fisher matrix is estimated on an eighth of the budget, and within these bounds.
_MIN_FISHER_TOKENS, _MAX_FISHER_TOKENS = 2**13, 2**17
_STARTED = (
    "What model.start had already learnt is not scored, and some document always ranks first. "
    "--prove tests whether the answer came from these."
)

_explain_memory = partial(
    explain_out_of_memory,
    "attributing, which takes about 16 bytes for each parameter",
    "Free it of other programs, or use a device with more memory.",
)


class Attributor:
    """One model of a run, kept loaded with its Fisher matrix to answer many queries.

    The arguments are those of `attribute`. It writes to the run only a proof, and a missing index
    if the run is larger than the budget.
    """

    def __init__(
        self,
        run: str | PathLike[str],
        *,
        phase: str | None = None,
        step: int | None = None,
        model: str | None = None,
        budget: int | None = None,
        seed: int = 0,
    ) -> None:
        if budget is not None and budget < _MIN_BUDGET:
            raise QuartzError(f"--budget is {budget:,}. Give {_MIN_BUDGET:,} tokens or more.")
        if named := parse_run_phase(fspath(run)):
            run, phase, step = named.run.folder, phase or named.phase, step or named.step
        self._provenance, self._seed = Provenance(Run(user_path(run)), model), seed % 2**63
        exposure = Exposure(self._provenance)
        until, self._weights = _find_checkpoint(self._provenance.run, exposure, phase, step)
        self._trained = TrainedText(exposure, until)
        self._config = exposure.plan.model_config(self._trained.plans[-1])
        with TemporaryDirectory() as folder:
            write_model_configs(exposure.plan, self._trained.plans[-1], Path(folder))
            codec = PromptCodec(Path(folder), ScoringConfig(chat=False))
        self._tokenizer, self._encoder = codec.tokenizer, QueryEncoder(codec, self._trained.window)
        self._budget = budget or default_budget(self._config)
        self._shared_odds: list[NDArray[np.float32]] = []  # of the windows that all queries score

    def attribute(
        self,
        prompt: str | Messages = "",
        text: str | None = None,
        *,
        task: str | PathLike[str] | None = None,
        subjects: str | Sequence[str] = (),
        item: int | None = None,
        data: str | PathLike[str] | None = None,
        file: str | PathLike[str] | None = None,
        documents: int = 10,
        against: int = 0,
        max_tokens: int = ANSWER_TOKENS,
        prove: bool = False,
        controls: int = 3,
        **parallel: Unpack[ParallelOptions],
    ) -> Attribution:
        """Rank the documents for one query. The arguments are those of `attribute`."""
        if min(documents - prove, against, controls, max_tokens - 1) < 0:
            raise QuartzError(
                "Give 0 or more to --documents, --against and --controls, and 1 or more to "
                "--max-tokens, and to --documents with --prove."
            )
        if [bool(prompt or text), task is not None, file is not None].count(True) != 1:
            raise QuartzError("Give one thing to explain: --prompt and --text, --task, or --file.")
        if task is None and (subjects or item is not None or data is not None):
            raise QuartzError("--subjects, --item and --data go with --task.")
        dims, (context, text) = ParallelDims.from_options(parallel), _split_reply(prompt, text)
        with _explain_memory():
            if name := task if file is None else f"{fspath(file)}:bpb":
                loaded = load_task(fspath(name), subjects, item, data)
                query = self._encoder.task_query(*loaded, self._budget // 2, self._seed)
            else:
                text = self._answer(self._model, context, max_tokens) if text is None else text
                query = self._encoder.text_query(context, text)
            result = self._rank(query, documents, against)
        if not prove:
            return result
        if not (ids := [document.id for document in result.documents]):
            raise QuartzError("No document lowers this loss, so there is nothing to prove.")

        @_explain_memory()
        def measure(folder: Path) -> Measurement:
            model = InfluenceModel(folder, self._config)
            answer = self._answer(model, context, max_tokens) if context else None
            return Measurement(model.mean_loss(query.sequences), answer)

        del self._model  # The replays need the device's memory.
        torch.cuda.empty_cache()
        phase, step = self._trained.until
        proof = prove_effect(
            *(self._provenance.run, ids, query.description, measure),
            model=self._trained.exposure.plan.phase_keys()[phase],
            step=step,
            controls=controls,
            seed=self._seed,
            dims=dims,
        )
        return replace(result, proof=proof)

    def _rank(self, query: Query, documents: int, against: int) -> Attribution:
        if not query.sequences:
            raise QuartzError("The text to explain, or the model's answer, is empty. Give --text.")
        sums = self._score(query)
        best, worst = sums.ranked(documents), sums.ranked(against, against=True)
        shards = corpus_shards(self._provenance.artifact("dedup"))
        hits = resolve_documents([*best, *worst], self._trained, shards, self._tokenizer)
        return Attribution(
            query=query.description,
            checkpoint="{}:{}".format(*self._trained.until),
            loss=self._model.mean_loss(query.sequences),
            documents=hits[: len(best)],
            against=hits[len(best) :],
            sources=sums.sources(),
            coverage=sums.coverage(),
            notes=query.notes + [_STARTED] * bool(self._trained.exposure.plan.training.model.start),
        )

    def _answer(self, model: InfluenceModel, context: str | list[Turn], max_tokens: int) -> str:
        generate = partial(model.generate, count=max_tokens, vocab_size=self._tokenizer.vocab_size)
        return self._encoder.answer(context, generate)

    def _score(self, query: Query) -> InfluenceSums:
        """Score the windows that all queries share and, on a large run, this one's matches."""
        if not self._model.is_fitted:
            self._fit()
        shared, draws = self._shared
        matches = list[DocSlice]()
        if draws:
            words = query.words[:MAX_TRACE_CHARACTERS]
            matches = self._trained.matching_windows(self._index, words, self._budget // 2)
        moved, step_size = self._model.step_against(query.sequences)
        windows, known = [*shared, *matches], len(self._shared_odds)
        total = sum(window.length for window in [*windows[known:], *windows])
        with progress.track("attribute", total, "tokens") as bar:
            before = [
                *self._shared_odds,
                *self._log_odds(self._model.token_log_odds, windows[known:], bar),
            ]
            after = [*self._log_odds(moved, windows, bar)]
        self._shared_odds = before[: len(shared)]
        scores = {
            window: np.subtract(new, old, dtype=np.float64) / step_size
            for window, new, old in zip(windows, after, before, strict=True)
        }
        return InfluenceSums(self._trained, scores, matches if draws else shared, draws)

    def _fit(self) -> None:
        """Estimate the Fisher matrix of the weights that any phase so far has trained."""
        tokens = min(self._budget, sum(self._trained.source_tokens.values())) // 8
        tokens = min(max(tokens, _MIN_FISHER_TOKENS), _MAX_FISHER_TOKENS)
        windows = [draw.window for draw in self._trained.sample(tokens, self._seed) if draw.window]
        if not windows:
            raise QuartzError("Nearly all that this model was trained on is erased or excluded.")
        phases = [Trainable.of(plan) for plan in self._trained.plans]
        with progress.track("curvature", sum(w.length for w in windows), "tokens") as bar:
            self._model.fit(
                self._batches(windows, bar),
                layers=any(phase.layers or phase.lora_rank for phase in phases),
                embeddings=any(phase.embeddings for phase in phases),
                seed=self._seed,
            )

    def _log_odds(
        self, token_log_odds: TokenLogOdds, windows: Sequence[DocSlice], bar: progress.Progress
    ) -> Iterator[NDArray[np.float32]]:
        """Yield the log-odds against each window's tokens."""
        for batch in self._batches(windows, bar):
            yield from np.split(token_log_odds(batch), np.cumsum(batch.lengths[:-1], dtype=int))

    def _batches(
        self, windows: Sequence[DocSlice], bar: progress.Progress
    ) -> Iterator[PackedBatch]:
        bos_id = self._trained.exposure.plan.tokenizer.facts["begin"]
        for group in pack_windows(windows, self._model.batch_tokens):
            yield (batch := read_slices(group, bos_id))
            bar.update(bar.done + len(batch.inputs))

    @cached_property
    def _model(self) -> InfluenceModel:
        """The weights load last, so that other mistakes show at once."""
        run, plan, phase = (
            self._provenance.run,
            self._trained.exposure.plan,
            self._trained.plans[-1],
        )
        with TemporaryDirectory() as scratch:
            _, weights = saved_model_folders(run, plan, phase, self._weights.folder, Path(scratch))
            return InfluenceModel(weights, self._config)

    @cached_property
    def _shared(self) -> tuple[list[DocSlice], list[Draw]]:
        """The windows that every query scores and, if they are a sample, its draws."""
        if sum(self._trained.source_tokens.values()) <= self._budget:
            return self._trained.all_windows(), []
        draws = self._trained.sample(self._budget // 2, self._seed + 1)
        return [*dict.fromkeys(draw.window for draw in draws if draw.window)], draws

    @cached_property
    def _index(self) -> list[IndexPart]:
        run, model = self._provenance.run, self._provenance.model
        Trail(run.folder, model.key if model else None).ensure_index()
        index = find_index(run.store, self._provenance.artifact("dedup"))
        assert index
        return open_index(index)


def attribute(
    run: str | PathLike[str],
    prompt: str | Messages = "",
    text: str | None = None,
    *,
    task: str | PathLike[str] | None = None,
    subjects: str | Sequence[str] = (),
    item: int | None = None,
    data: str | PathLike[str] | None = None,
    file: str | PathLike[str] | None = None,
    documents: int = 10,
    against: int = 0,
    budget: int | None = None,
    max_tokens: int = ANSWER_TOKENS,
    phase: str | None = None,
    step: int | None = None,
    model: str | None = None,
    prove: bool = False,
    controls: int = 3,
    seed: int = 0,
    progress: bool = True,
    **parallel: Unpack[ParallelOptions],
) -> Attribution:
    """Rank a model's training documents by their influence on the loss of `text` after `prompt`.

    `prompt` is a string, or a conversation as `chat` takes it. With no `text`, it is the model's
    greedy answer, of up to `max_tokens`. In their place, give a `task` with any `subjects` and
    `item`, or a `file` of held-out text. `against` lists documents that raise the loss.

    A run of more than `budget` tokens is scored in part. `phase` and `step` name a checkpoint, and
    `model` is the key of a model in the store. `prove` replays the training without the
    `documents`, and without random ones in `controls` more replays, on the layout that `parallel`
    gives. For many queries, keep an `Attributor`.
    """
    with show_progress(progress):
        attributor = Attributor(run, phase=phase, step=step, model=model, budget=budget, seed=seed)
        return attributor.attribute(
            prompt,
            text,
            task=task,
            subjects=subjects,
            item=item,
            data=data,
            file=file,
            documents=documents,
            against=against,
            max_tokens=max_tokens,
            prove=prove,
            controls=controls,
            **parallel,
        )


def _find_checkpoint(
    run: Run, exposure: Exposure, phase: str | None, step: int | None
) -> tuple[StepRef, SavedWeights]:
    """Find the weights of a step. The default is the last that were saved, of a phase or of all."""
    if phase is None and step is None:
        phases = exposure.phases[::-1]
    else:
        phases = [exposure.resolve_step(phase, step).phase]
    for name in phases:
        saved = {w.step: w for w in find_saved_weights(run.store, exposure.plan.keys[name])}
        if step and step not in saved:
            raise QuartzError(
                f"The phase '{name}' kept no checkpoint of step {step:,}. Give --step one of "
                f"these: {', '.join(map(str, saved)) or 'none yet'}."
            )
        if saved:
            return StepRef(name, step or max(saved)), saved[step or max(saved)]
    raise QuartzError(f"{run.folder} has no such model or checkpoint yet. Run `quartz build`.")


def _split_reply(prompt: str | Messages, text: str | None) -> tuple[str | list[Turn], str | None]:
    """Parse a conversation. If it ends with the assistant's reply, that is the text."""
    if isinstance(prompt, str):
        return prompt, text
    *turns, last = parse_messages(prompt)
    if last.role != "assistant":
        return [*turns, last], text
    if text is not None or not turns:
        raise QuartzError(
            "Give a user's message, and one reply: as the last message, or as --text."
        )
    return turns, last.content
