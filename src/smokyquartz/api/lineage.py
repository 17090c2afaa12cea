"""Query a run (`trace`, `search`, `why`, `batch`), verify it, free space, and restore a corpus."""

import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.locate import user_path
from smokyquartz.core.progress import show_progress
from smokyquartz.core.store.erasures import check_erasures_finished
from smokyquartz.core.store.permissions import explaining_private_files
from smokyquartz.core.store.record import RunRecord
from smokyquartz.core.store.run import Run
from smokyquartz.lineage.corpora import (
    EarlierCorpus,
    earlier_corpora,
    find_corpus_key,
    restore_corpus,
)
from smokyquartz.lineage.gc import (
    check_weights_are_recorded,
    finished_checkpoints,
    forgotten_weights,
    mentioned_addresses,
    trainings_without,
    unused_artifacts,
    without_replays,
)
from smokyquartz.lineage.provenance import Provenance, RecordedModel, recorded_models
from smokyquartz.lineage.results import BatchTrace, KeywordSearch, RecordTrace, TextTrace
from smokyquartz.lineage.trace import check_trace_length
from smokyquartz.lineage.trail import Trail
from smokyquartz.lineage.verify import Verification, verify_run

_ALL_DOCUMENTS = 10_000  # of one span; a common word is in most of a corpus


def trace(
    run: str | PathLike[str],
    text: str,
    *,
    count: bool = False,
    phase: str | None = None,
    step: int | None = None,
    spans: int = 10,
    documents: int | None = None,
    nested: bool = False,
    all_matches: bool = False,
    model: str | None = None,
    build_index: bool = False,
    workers: int | None = None,
    progress: bool = True,
) -> TextTrace:
    """Find the longest and rarest spans of `text` in the corpus, with their documents and steps.

    With `count`, the one span is the whole text. `nested` adds the rare parts of spans that more
    documents have, and `all_matches` every span, with up to 10,000 documents for each. `phase` and
    `step` limit the search to what had been trained on by then. `model` is the key of a model in
    the store. A missing index is built first; above 100 GB of text, only with `build_index`. For
    many texts, keep a `Trail` open.
    """
    check_trace_length(text)  # now, and not after an index has been built
    trail = Trail(run, model)
    if all_matches:
        spans, documents, nested = sys.maxsize, _ALL_DOCUMENTS, True
    options = {} if documents is None else {"documents": documents}
    with show_progress(progress):
        trail.ensure_index(workers, any_size=build_index)
        if count:
            return trail.count(text, phase=phase, step=step, **options)
        return trail.trace(text, phase=phase, step=step, spans=spans, nested=nested, **options)


def search(
    run: str | PathLike[str],
    words: str,
    *,
    documents: int = 10,
    phase: str | None = None,
    step: int | None = None,
    model: str | None = None,
    build_index: bool = False,
    workers: int | None = None,
    progress: bool = True,
) -> KeywordSearch:
    """Rank the corpus's documents for `words` by BM25, with their passages and training steps.

    The other arguments are those of `trace`. For many queries, keep a `Trail` open.
    """
    check_trace_length(words)
    trail = Trail(run, model)
    with show_progress(progress):
        trail.ensure_index(workers, any_size=build_index)
        return trail.search(words, phase=phase, step=step, documents=documents)


def why(
    run: str | PathLike[str], record: str, *, raw: bool = False, model: str | None = None
) -> RecordTrace:
    """Look up one record by id, URL or file:row: its raw text, edits, signals, rule and steps.

    Personal data is masked unless `raw` is set. `model` is the key of a model in the store.
    """
    with explaining_private_files():
        return Trail(run, model).why(record, raw=raw)


def batch(
    run: str | PathLike[str],
    *,
    step: int,
    phase: str | None = None,
    raw: bool = False,
    model: str | None = None,
) -> BatchTrace:
    """Show the text that one step of a phase (the first, by default) takes from each document.

    With `raw`, personal data that the recipe left in the corpus is not masked. `model` is
    the key of a model in the store.
    """
    return Trail(run, model).batch(phase, step, raw=raw)


def verify(
    run: str | PathLike[str],
    *,
    model: str | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Verification:
    """Check the digest of every file from the raw data to the scores, and of every step's batch.

    The result names the first thing that differs. `model` is the key of a model in the store.
    """
    provenance = Provenance(Run(user_path(run)), model)
    if not provenance.cache_keys:
        raise QuartzError(f"No build has finished in {run}, so there is nothing to verify yet.")
    with show_progress(progress), explaining_private_files():
        return verify_run(provenance, workers)


@dataclass(frozen=True)
class GcResult:
    """The stored outputs that nothing uses, and the earlier models and corpora that stay."""

    unused: list[str]  # paths in the run
    bytes: int
    kinds: dict[str, int]  # those bytes, by the kind of artifact
    deleted: bool
    earlier_models: list[RecordedModel]  # they stay, with all their inputs
    earlier_corpora: list[EarlierCorpus]  # they stay, since no build can make them again
    checkpoint_bytes: int  # of finished phases, which `checkpoints` would free as well
    forgets: bool  # whether a model or a corpus is among the unused
    replay_bytes: int = 0  # of the models that proofs replayed, which `replays` would free as well


def gc(
    run: str | PathLike[str],
    *,
    yes: bool = False,
    checkpoints: bool = False,
    replays: bool = False,
    model: str | None = None,
    corpus: str | None = None,
    forget: bool = False,
) -> GcResult:
    """List what neither the run nor any model in its store uses. With `yes`, delete it.

    `checkpoints` adds the checkpoints of finished phases. `model`, the key of an earlier one, adds
    its weights and checkpoints, and the inputs that nothing else uses. `corpus` adds an earlier
    corpus whose raw files are gone, or "all" of them. Deleting those two takes `forget` as well.
    `replays` adds the models that proofs replayed. The proofs' results stay.
    """
    forgets = model is not None or corpus is not None
    if (yes or forget) and forget != forgets:
        raise QuartzError(
            "To delete an earlier model or corpus, give --model KEY or --corpus KEY, with "
            "--forget --yes."
        )
    target = Run(user_path(run))
    target.check_exists()
    with show_progress(), ExitStack() as locks:
        if yes:
            locks.enter_context(target.locked())
            locks.enter_context(target.side_store())
        check_erasures_finished(target.store)
        check_weights_are_recorded(target)
        trainings = (
            target.record["trainings"] if model is None else trainings_without(target, model)
        )
        built = without_replays(trainings)
        trainings = built if replays else trainings
        record = target.record | {"trainings": trainings}
        corpora = _kept_corpora(target, record, corpus)
        unused = [*forgotten_weights(target, trainings)]
        unused += unused_artifacts(target, record, (a for c in corpora for a in c.addresses))
        sizes = {address: target.store.size(address) for address in unused}
        replayed = {*forgotten_weights(target, built)} - {*unused}
        replay_bytes = sum(map(target.store.size, replayed))
        surplus = {
            address: target.store.size(address)
            for address in finished_checkpoints(target, trainings, check=yes and checkpoints)
        }
        kinds = Counter[str]()
        for address, size in (sizes := sizes | surplus if checkpoints else sizes).items():
            kinds["checkpoints" if address in surplus else address.partition("/")[0]] += size
            if yes:
                target.store.delete(address)
        if yes:
            target.update_record(trainings=trainings)
            if replaced := record.get("corpora"):
                kept = {key: c for key, c in replaced.items() if f"clean/{key}" not in sizes}
                target.update_record(corpora=kept)
    kept_keys = {key for training in built[:-1] for key in training["phases"].values()}
    earlier = [
        m for m in recorded_models(target) if m.key in kept_keys - {*target.last_phases.values()}
    ]
    return GcResult(
        unused=[f"store/{address}" for address in sizes],
        bytes=kinds.total(),
        kinds=dict(kinds),
        deleted=yes,
        earlier_models=earlier,
        earlier_corpora=corpora,
        checkpoint_bytes=0 if checkpoints else sum(surplus.values()),
        forgets=forgets,
        replay_bytes=replay_bytes,
    )


def _kept_corpora(run: Run, record: RunRecord, forgotten: str | None) -> list[EarlierCorpus]:
    """List the corpora that stay only since no build can make them again, less the forgotten."""
    in_use = {*mentioned_addresses(record)}
    key = None if forgotten in (None, "all") else find_corpus_key(run, str(forgotten))
    if f"clean/{key}" in in_use:
        raise QuartzError(
            f"The corpus {key} is the run's present one, or a model or an ablation was made from "
            "it. Give one that `quartz gc` lists."
        )
    corpora = [] if forgotten == "all" else earlier_corpora(run)
    return [c for c in corpora if c.key != key and c.addresses[0] not in in_use]


@dataclass(frozen=True)
class RestoredCorpus:
    """The new run that holds an earlier corpus."""

    run: Path
    stages: list[str]
    documents: int


def restore(run: str | PathLike[str], corpus: str, out: str | PathLike[str]) -> RestoredCorpus:
    """Make the new run `out` of an earlier corpus in `run`'s store, which is left as it is.

    `corpus` is its key, as `gc` lists it. The files are hard links where that is possible.
    """
    source, target = Run(user_path(run)), Run(user_path(out))
    source.check_exists()
    check_erasures_finished(source.store)
    key = find_corpus_key(source, corpus)
    if target.record["stages"] or "ablation" in target.record:
        raise QuartzError(f"{out} is a run already. Give --out a new folder.")
    stages = restore_corpus(source, key, target)
    stage, count = ("dedup", "documents") if "dedup" in stages else ("clean", "kept")
    documents = sum(counts[count] for counts in stages[stage].facts["sources"].values())
    return RestoredCorpus(user_path(out), [*stages], documents)
