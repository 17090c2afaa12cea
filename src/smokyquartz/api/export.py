"""Hand a run's corpus, its tokens or one of its checkpoints over to other programs."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path

import orjson

from smokyquartz.corpus import CorpusShard, corpus_shards, only
from smokyquartz.errors import QuartzError, suggestion, writing_to
from smokyquartz.progress import shown, track
from smokyquartz.reporting.cards import add_cards
from smokyquartz.schema import CORPUS, TRAIN, VALIDATION
from smokyquartz.store.run import Run
from smokyquartz.tokens.megatron import write_megatron
from smokyquartz.tokens.shards import token_shards
from smokyquartz.training.course import open_course
from smokyquartz.training.history import checkpoints_of
from smokyquartz.training.metrics import METRICS_FILE
from smokyquartz.workers import Workers

_FORMATS = ("jsonl", "megatron", "model")
_UNFINISHED = ".unfinished-"
_SPLITS = (TRAIN, VALIDATION)  # withheld documents are in neither


@dataclass(frozen=True)
class Export:
    folder: Path
    documents: dict[str, int]  # by split, of a corpus or its tokens
    files: list[str]
    phase: str | None = None  # of a model
    step: int | None = None
    conversations_left_out: int = 0  # by `megatron`, which has no loss mask


def export(
    run: str | PathLike[str],
    out: str | PathLike[str],
    *,
    format: str | None = None,
    phase: str | None = None,
    step: int | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Export:
    """Fill the new folder `out`: with `train/` and `validation/`, as `jsonl` or for `megatron`.

    Or as a Llama folder, with the `model` of a kept checkpoint: by default the last one of the last
    phase that has any. Without `format`, a `phase` or a `step` means `model`, and neither `jsonl`.
    """
    names_a_checkpoint = phase is not None or step is not None
    format, out = format or ("model" if names_a_checkpoint else "jsonl"), Path(out)
    if format not in _FORMATS:
        raise QuartzError(f"There is no format '{format}'. {suggestion(format, _FORMATS)}")
    if names_a_checkpoint and format != "model":
        raise QuartzError(f"--phase and --step choose a model. Leave them out for '{format}'.")
    opened, documents, left_out = Run(Path(run)), {}, 0
    with shown(progress), writing_to(out), _appearing_whole(out) as staging:
        if format == "model":
            phase, step = _write_model(opened, phase, step, staging)
        elif format == "jsonl":
            documents = _write_jsonl(workers, opened, staging)
        else:
            documents, left_out = _write_megatron(opened, staging)
    files = sorted(path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file())
    return Export(out, documents, files, phase, step, left_out)


@contextmanager
def _appearing_whole(out: Path) -> Iterator[Path]:
    """Out of sight until it is whole, so that half an export cannot be taken for one."""
    if out.is_file() or any(not path.name.startswith(_UNFINISHED) for path in out.glob("*")):
        raise QuartzError(f"{out} is not empty. Give --out a new folder.")
    out.mkdir(parents=True, exist_ok=True)
    for left_by_a_kill in out.iterdir():
        shutil.rmtree(left_by_a_kill)
    with tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=out) as scratch:
        yield (staging := Path(scratch, "export"))
        for path in staging.glob("*"):
            path.rename(out / path.name)


def _file_name(source: str) -> str:
    """A run from elsewhere can give a source any name."""
    return source.replace("/", "_")


def _write_model(run: Run, phase: str | None, step: int | None, out: Path) -> tuple[str, int]:
    course = open_course(run)
    plans = course.schedule.plans if phase is None else [course.schedule.plan(phase)]
    saved = {plan.name: checkpoints_of(run.store, course.keys[plan.name]) for plan in plans}
    found = [(p, e) for p in plans for e in saved[p.name] if step in (None, e.facts["step"])]
    if not found:
        kept = "; ".join(
            f"'{name}' has {', '.join(str(e.facts['step']) for e in entries) or 'none'}"
            for name, entries in saved.items()
        )
        raise QuartzError(
            f"{run.folder} has no such checkpoint. Of the steps that are kept, {kept}. "
            "monitoring.keep_steps says which ones a build keeps."
        )
    if step is not None and len({plan.name for plan, _ in found}) > 1:
        raise QuartzError(f"More than one phase has kept step {step}. Say which with --phase.")
    from smokyquartz.training.finish import write_llama_folder  # which imports torch

    plan, checkpoint = found[-1]
    write_llama_folder(course, plan, checkpoint.folder, out)
    shutil.copyfile(checkpoint.folder / METRICS_FILE, out / METRICS_FILE)
    add_cards(run, plan.name, checkpoint.facts["step"], out)
    return plan.name, checkpoint.facts["step"]


def _write_jsonl(worker_count: int | None, run: Run, out: Path) -> dict[str, int]:
    shards = corpus_shards(run.entry("dedup"))
    tasks, sizes = list(enumerate(shards)), [shard.size for shard in shards]
    with Workers(worker_count, out.parent) as workers:
        counts = list(workers.map(partial(_shard_to_jsonl, out), tasks, sizes, "export"))
    return {split: sum(written[split] for written in counts) for split in _SPLITS}


def _shard_to_jsonl(out: Path, task: tuple[int, CorpusShard]) -> Counter[str]:
    number, shard = task
    name = _file_name(f"{shard.source}-{number:05d}.jsonl")
    written: Counter[str] = Counter()
    for documents in shard.read([column for column in CORPUS.names if column != "split"]):
        for split in _SPLITS:
            if rows := only(documents, split).drop_columns("split").to_pylist():
                (out / split).mkdir(parents=True, exist_ok=True)
                with (out / split / name).open("ab") as file:
                    file.writelines(orjson.dumps(r, option=orjson.OPT_APPEND_NEWLINE) for r in rows)
                written[split] += len(rows)
    return written


def _write_megatron(run: Run, out: Path) -> tuple[dict[str, int], int]:
    """Gives the documents of each split, and the conversations that are left out."""
    encoded, corpus = run.entry("encode"), corpus_shards(run.entry("dedup"))
    shutil.copytree(run.entry("tokenizer").folder / "tokenizer", out / "tokenizer")
    written = dict.fromkeys(_SPLITS, 0)
    with track(
        "export", sum(s["tokens"] for s in encoded.facts["sources"].values()), "tokens"
    ) as bar:
        for split in _SPLITS:
            for source, shards in token_shards(encoded, split).items():
                # Megatron cannot map an empty file.
                if filled := [(s, corpus[s.number]) for s in shards if any(s.streams)]:
                    written[split] += write_megatron(out / split / _file_name(source), filled)
                bar.update(min(bar.done + sum(s.tokens for s in shards), bar.total))
    stored = sum(part.facts[split]["documents"] for part in encoded.parts for split in _SPLITS)
    if (left_out := stored - sum(written.values())) and left_out == stored:
        raise QuartzError(
            "This run has only conversations, and Megatron's format has no mask to keep the loss "
            "on the replies. `smokyquartz.Batches` gives their tokens with that mask."
        )
    return written, left_out
