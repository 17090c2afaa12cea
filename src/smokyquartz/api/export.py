"""Hand a run's corpus, its tokens or one of its checkpoints over to other programs."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import orjson

from smokyquartz.api.export_megatron import write_data_sets
from smokyquartz.corpus import CorpusShard, corpus_shards, file_name, only
from smokyquartz.errors import QuartzError, suggestion, writing_to
from smokyquartz.progress import shown
from smokyquartz.reporting.cards import add_cards
from smokyquartz.schema import CORPUS, TRAIN, VALIDATION
from smokyquartz.store.entries import Store
from smokyquartz.store.files import read_json, write_json
from smokyquartz.store.run import Run
from smokyquartz.store.stage import Workshop
from smokyquartz.training.course import open_course
from smokyquartz.training.metrics import METRICS_FILE
from smokyquartz.training.saved import checkpoints_of
from smokyquartz.workers import Workers

_FORMATS = ("jsonl", "megatron", "model")
_UNFINISHED, _MOVING = ".unfinished-", "moving.json"
_SPLITS = (TRAIN, VALIDATION)  # withheld documents are in neither


@dataclass(frozen=True)
class Export:
    folder: Path
    files: list[str]
    documents: dict[str, int] = field(default_factory=dict)  # by split, of a corpus or its tokens
    tokens: dict[str, int] = field(default_factory=dict)  # by split
    weights: dict[str, float] = field(default_factory=dict)  # by prefix, for Megatron's --data-path
    conversations_left_out: int = 0  # by `megatron`, which has no loss mask
    phase: str | None = None  # of a model
    step: int | None = None


def export(
    run: str | PathLike[str],
    out: str | PathLike[str],
    *,
    format: str | None = None,
    tokenizer: str | PathLike[str] | None = None,
    phase: str | None = None,
    step: int | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Export:
    """Fill the new folder `out`: with `train/` and `validation/`, as `jsonl` or for `megatron`.

    Or as a Llama folder, with the `model` of a kept checkpoint: by default the last one of the last
    phase that has any. `tokenizer` encodes for `megatron` in place of the run's own. Without
    `format`, that means `megatron`, a `phase` or a `step` means `model`, and none of them `jsonl`.
    """
    format, out = _chosen_format(format, tokenizer is not None, (phase, step)), Path(out)
    opened = Run(Path(run))
    with (
        shown(progress),
        writing_to(out),
        _appearing_whole(out) as staging,
        Workers(workers, staging.parent) as pool,
    ):
        facts: dict[str, Any]
        if format == "model":
            phase, step = _write_model(opened, phase, step, staging)
            facts = {"phase": phase, "step": step}
        elif format == "jsonl":
            facts = {"documents": _write_jsonl(pool, opened, staging)}
        else:
            name = None if tokenizer is None else str(tokenizer)
            scratch = Workshop(Store(staging.parent), pool)
            facts = write_data_sets(opened, name, scratch, staging)._asdict()
    files = sorted(path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file())
    return Export(out, files, **facts)


def _chosen_format(format: str | None, has_tokenizer: bool, checkpoint: tuple[object, ...]) -> str:
    has_checkpoint = any(part is not None for part in checkpoint)
    format = format or ("model" if has_checkpoint else "megatron" if has_tokenizer else "jsonl")
    if format not in _FORMATS:
        raise QuartzError(f"There is no format '{format}'. {suggestion(format, _FORMATS)}")
    if has_checkpoint and format != "model":
        raise QuartzError(f"--phase and --step choose a model. Leave them out for '{format}'.")
    if has_tokenizer and format != "megatron":
        raise QuartzError(f"--tokenizer encodes for Megatron. Leave it out for '{format}'.")
    return format


@contextmanager
def _appearing_whole(out: Path) -> Iterator[Path]:
    """Out of sight until it is whole, so that half an export cannot be taken for one.

    It is made inside `out`, which may be a mount point. So a kill can also come while its files are
    moved up, and their names are noted first for the next export to take them away.
    """
    unfinished = [*out.glob(f"{_UNFINISHED}*")]
    moved = {n for note in out.glob(f"{_UNFINISHED}*/{_MOVING}") for n in read_json(note)["names"]}
    if out.is_file() or any(p not in unfinished and p.name not in moved for p in out.glob("*")):
        raise QuartzError(f"{out} is not empty. Give --out a new folder.")
    out.mkdir(parents=True, exist_ok=True)
    for left_by_a_kill in [*(path for path in out.iterdir() if path.name in moved), *unfinished]:
        shutil.rmtree(left_by_a_kill) if left_by_a_kill.is_dir() else left_by_a_kill.unlink()
    with tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=out) as scratch:
        yield (staging := Path(scratch, "export"))
        names = [path.name for path in staging.glob("*")]
        write_json(Path(scratch, _MOVING), {"names": names})
        for name in names:
            (staging / name).rename(out / name)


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


def _write_jsonl(workers: Workers, run: Run, out: Path) -> dict[str, int]:
    shards = corpus_shards(run.entry("dedup"))
    tasks, sizes = list(enumerate(shards)), [shard.size for shard in shards]
    counts = workers.map(partial(_shard_to_jsonl, out), tasks, sizes, "export")
    return {split: sum(written[split] for written in counts) for split in _SPLITS}


def _shard_to_jsonl(out: Path, task: tuple[int, CorpusShard]) -> Counter[str]:
    number, shard = task
    name = file_name(f"{shard.source}-{number:05d}.jsonl")
    written: Counter[str] = Counter()
    for documents in shard.read([column for column in CORPUS.names if column != "split"]):
        for split in _SPLITS:
            if rows := only(documents, split).drop_columns("split").to_pylist():
                (out / split).mkdir(parents=True, exist_ok=True)
                with (out / split / name).open("ab") as file:
                    file.writelines(orjson.dumps(r, option=orjson.OPT_APPEND_NEWLINE) for r in rows)
                written[split] += len(rows)
    return written
