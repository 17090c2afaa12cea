"""Export a run's corpus as JSON Lines, its tokens for Megatron, or a checkpoint as a model."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Final, NamedTuple

import orjson
import pyarrow as pa
import pyarrow.compute as pc

from smokyquartz.api.export_model import (
    HubUpload,
    find_checkpoint,
    write_gguf_export,
    write_hf_export,
)
from smokyquartz.core.corpus import CorpusShard, corpus_shards, filter_split, source_file_name
from smokyquartz.core.errors import QuartzError, suggestion, writing_to
from smokyquartz.core.locate import find_model, parse_run_phase, user_path
from smokyquartz.core.progress import show_progress, track
from smokyquartz.core.recipe.training import TrainingConfig
from smokyquartz.core.schema import CORPUS, TRAIN, VALIDATION
from smokyquartz.core.store.artifacts import (
    Store,
    TokenizerArtifact,
)
from smokyquartz.core.store.digest_cache import DigestCache
from smokyquartz.core.store.erasures import read_erasures
from smokyquartz.core.store.files import read_json, write_json
from smokyquartz.core.store.outputs import check_output
from smokyquartz.core.store.record import is_run
from smokyquartz.core.store.run import Run
from smokyquartz.core.store.stage import StageContext
from smokyquartz.core.workers import Executor
from smokyquartz.data.cleaning.redaction import mask_ids, mask_name, mask_names
from smokyquartz.data.readers.files import distinct_names
from smokyquartz.tokens.encode import encode_stage
from smokyquartz.tokens.megatron import write_megatron
from smokyquartz.tokens.mixing import resolve_mix
from smokyquartz.tokens.shards import token_shards
from smokyquartz.tokens.tokenizer.engine import TOKENIZER_FOLDER, find_tokenizer
from smokyquartz.tokens.tokenizer.stage import pretrained_tokenizer_stage

# By a model's format. The first is the default.
_DTYPES = {"model": ("f32", "bf16"), "gguf": ("f16", "q8_0", "bf16", "f32")}
_FORMATS = ("jsonl", "megatron", *_DTYPES)
_UNFINISHED, _MOVING = ".unfinished-", "moving.json"
_SPLITS: Final = (TRAIN, VALIDATION)  # withheld documents are in neither


@dataclass(frozen=True)
class Export:
    """The files that an export wrote, and their counts."""

    folder: Path
    files: list[str]
    documents: dict[str, int] = field(default_factory=dict)  # by split, of a corpus or its tokens
    tokens: dict[str, int] = field(default_factory=dict)  # by split
    weights: dict[str, float] = field(default_factory=dict)  # by prefix, for Megatron's --data-path
    conversations_left_out: int = 0  # by `megatron`, which has no loss mask
    phase: str | None = None  # of a run's model
    step: int | None = None
    url: str | None = None  # of the Hub repository that it was pushed to


def export(
    run: str | PathLike[str],
    out: str | PathLike[str],
    *,
    format: str | None = None,
    tokenizer: str | PathLike[str] | None = None,
    phase: str | None = None,
    step: int | None = None,
    dtype: str | None = None,
    push: str | None = None,
    public: bool = False,
    workers: int | None = None,
    progress: bool = True,
) -> Export:
    """Fill the new folder `out` with a run's corpus (`jsonl`), tokens (`megatron`) or model.

    A model is a Hugging Face folder (`model`) or a `gguf` file, with its weights in `dtype`. It is
    that of a kept checkpoint: by default the last one of the last phase that has any. `run` can
    name one as `RUN@PHASE` or `RUN@PHASE:STEP`, and for `gguf` can also be a model's folder or Hub
    name. `push` names a Hub repository to upload it to, which is private unless `public`.
    `tokenizer` encodes for `megatron` in place of the run's own.

    Without `format`, a model's options mean `model`, `tokenizer` means `megatron`, and none of them
    `jsonl`.
    """
    if named := parse_run_phase(fspath(run)):
        if phase not in (None, named.phase) or (named.step and step not in (None, named.step)):
            raise QuartzError(f"{run} is not the checkpoint of --phase and --step. Give one.")
        run, phase = named.run.folder, named.phase
        step = step if named.step is None else named.step
    model_options = {"--phase": phase, "--step": step, "--dtype": dtype, "--push": push}
    format, out = _choose_format(format, tokenizer is not None, model_options), user_path(out)
    dtype = _choose_dtype(format, dtype)
    if public and push is None:
        raise QuartzError("--public is for an upload. Name the repository with --push.")
    is_folder = format == "gguf" and (phase, step) == (None, None) and not is_run(user_path(run))
    source = find_model(str(run)) if is_folder else Run(user_path(run))
    upload = None if push is None else HubUpload(push, public)
    with (
        show_progress(progress),
        writing_to(out),
        _staged_export(out) as staging,
        Executor(workers, staging.parent) as executor,
    ):
        facts: dict[str, Any] = {}
        if isinstance(source, Path):
            write_gguf_export(source, dtype, staging)
        elif format in _DTYPES:
            checkpoint = find_checkpoint(source, phase, step)
            (write_gguf_export if format == "gguf" else write_hf_export)(checkpoint, dtype, staging)
            facts = {"phase": checkpoint.phase.name, "step": checkpoint.step}
        elif format == "jsonl":
            facts = {"documents": _write_jsonl(executor, source, staging)}
        else:
            name = None if tokenizer is None else str(tokenizer)
            scratch = StageContext(Store(staging.parent), executor)
            facts = _write_megatron(source, name, scratch, staging)._asdict()
        if upload:  # if it fails, `out` stays empty, so that the same command can be run again
            facts["url"] = upload.push(staging)
    files = sorted(path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file())
    return Export(out, files, **facts)


def _choose_format(
    format: str | None, has_tokenizer: bool, model_options: Mapping[str, object]
) -> str:
    given = [option for option, value in model_options.items() if value is not None]
    format = (format or ("model" if given else "megatron" if has_tokenizer else "jsonl")).lower()
    if format not in _FORMATS:
        raise QuartzError(f"There is no format '{format}'. {suggestion(format, _FORMATS)}")
    if given and format not in _DTYPES:
        raise QuartzError(f"{given[0]} is for a model. Leave it out for '{format}'.")
    if has_tokenizer and format != "megatron":
        raise QuartzError(f"--tokenizer encodes for Megatron. Leave it out for '{format}'.")
    return format


def _choose_dtype(format: str, dtype: str | None) -> str:
    dtypes = _DTYPES.get(format, _DTYPES["model"])
    if (dtype := (dtype or dtypes[0]).lower()) not in dtypes:
        choices = "; ".join(f"{name} takes {', '.join(each)}" for name, each in _DTYPES.items())
        raise QuartzError(
            f"--format {format} has no --dtype {dtype}. Of the formats, {choices}."
            + " For fewer bits, export gguf in f16 and run llama-quantize." * dtype.startswith("q")
        )
    return dtype


@contextmanager
def _staged_export(out: Path) -> Iterator[Path]:
    """Yield a hidden staging folder, and move its files into `out` once they are complete.

    It is made inside `out`, which may be a mount point. A kill can therefore come while the files
    are being moved, so their names are recorded first for the next export to remove them.
    """
    unfinished = [*out.glob(f"{_UNFINISHED}*")]
    moved = {n for note in out.glob(f"{_UNFINISHED}*/{_MOVING}") for n in read_json(note)["names"]}
    if out.is_file() or any(p not in unfinished and p.name not in moved for p in out.glob("*")):
        raise QuartzError(f"{out} is not empty. Give --out a new folder.")
    out.mkdir(parents=True, exist_ok=True)
    for leftover in [*(path for path in out.iterdir() if path.name in moved), *unfinished]:
        shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
    with tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=out) as scratch:
        yield (staging := Path(scratch, "export"))
        names = [path.name for path in staging.glob("*")]
        for name in names:  # a file may have been put there during the export
            check_output(out / name, "--out")
        write_json(Path(scratch, _MOVING), {"names": names})
        for name in names:
            (staging / name).rename(out / name)


def _write_jsonl(executor: Executor, run: Run, out: Path) -> dict[str, int]:
    shards = corpus_shards(run.artifact("dedup"))
    tasks, sizes = list(enumerate(shards)), [shard.size for shard in shards]
    write = partial(_shard_to_jsonl, out, bool(read_erasures(run.store)))
    counts = executor.map(write, tasks, sizes, "export")
    return {split: sum(written[split] for written in counts) for split in _SPLITS}


def _shard_to_jsonl(out: Path, has_erasures: bool, task: tuple[int, CorpusShard]) -> Counter[str]:
    number, shard = task
    name = source_file_name(f"{mask_name(shard.source)}-{number:05d}.jsonl")
    written: Counter[str] = Counter()
    for documents in shard.read([column for column in CORPUS.names if column != "split"]):
        if has_erasures:  # an erased document keeps its row, with an empty text
            documents = documents.filter(pc.not_equal(documents["text"], ""))
        public = _mask_names(documents)
        for split in _SPLITS:
            if rows := filter_split(public, split).drop_columns("split").to_pylist():
                (out / split).mkdir(parents=True, exist_ok=True)
                with (out / split / name).open("ab") as file:
                    file.writelines(orjson.dumps(r, option=orjson.OPT_APPEND_NEWLINE) for r in rows)
                written[split] += len(rows)
    return written


def _mask_names(documents: pa.Table) -> pa.Table:
    """Mask personal data in the ids and in the names of sources and files."""
    for column, mask in (("id", mask_ids), ("source", mask_names), ("file", mask_names)):
        values = documents[column].cast(pa.string())
        distinct = values.unique()
        masked = pa.array(mask(distinct.to_pylist()), pa.string())
        position = documents.schema.get_field_index(column)
        documents = documents.set_column(
            position, column, masked.take(pc.index_in(values, distinct))
        )
    return documents


class _MegatronExport(NamedTuple):
    documents: dict[str, int]  # by split
    tokens: dict[str, int]  # by split
    weights: dict[str, float]  # by the prefix of each training set
    conversations_left_out: int


def _write_megatron(
    run: Run, name: str | None, scratch: StageContext, out: Path
) -> _MegatronExport:
    """Write Megatron's indexed data sets. Missing tokens are encoded in `scratch`, not the run."""
    corpus = run.artifact("dedup")
    tokenizer = _export_tokenizer(run, name, scratch)
    stage = encode_stage(corpus, tokenizer)
    encoded = run.store.find(stage.cache_key)
    # The stored tokens of an erased document are zeros, and Megatron has no mask to skip them.
    if not encoded or any(p.facts[split].get("erased") for p in encoded.parts for split in _SPLITS):
        encoded = stage.find_or_make(scratch.store, scratch.executor)
    (out / TOKENIZER_FOLDER).mkdir(parents=True)
    for file in tokenizer.files:
        shutil.copyfile(tokenizer.folder / file, out / file)
    texts, shards = (
        corpus_shards(corpus),
        {s: token_shards(encoded, s) for s in (TRAIN, VALIDATION)},
    )
    sizes = {
        split: {
            source: sum(sum(shard.streams) for shard in source_shards)
            for source, source_shards in by_source.items()
        }
        for split, by_source in shards.items()
    }
    documents, tokens = dict.fromkeys(shards, 0), {s: sum(sizes[s].values()) for s in sizes}
    masked = distinct_names([("", source_file_name(mask_name(s))) for s in sizes[TRAIN]], "-")
    stems = dict(zip(sizes[TRAIN], masked, strict=True))
    with track("export", sum(tokens.values()), "tokens") as bar:
        for split in shards:
            for source, source_shards in shards[split].items():
                # Megatron cannot map an empty file.
                if filled := [
                    (shard, texts[shard.number]) for shard in source_shards if any(shard.streams)
                ]:
                    documents[split] += write_megatron(out / split / stems[source], filled)
                bar.update(bar.done + sizes[split][source])
    stored = sum(part.facts[split]["documents"] for part in encoded.parts for split in _SPLITS)
    if (left_out := stored - sum(documents.values())) and left_out == stored:
        raise QuartzError(
            "This run has only conversations, and Megatron's format has no mask to keep the loss "
            "on the replies. `smokyquartz.Batches` gives their tokens with that mask."
        )
    weights = {f"{TRAIN}/{stems[s]}": w for s, w in _blend_weights(run, sizes[TRAIN]).items()}
    return _MegatronExport(documents, tokens, weights, left_out)


def _export_tokenizer(run: Run, name: str | None, scratch: StageContext) -> TokenizerArtifact:
    if name is not None:
        stage = pretrained_tokenizer_stage(find_tokenizer(name, Path.cwd()), DigestCache())
        return stage.find_or_make(scratch.store, scratch.executor)
    try:
        return run.artifact("tokenizer")
    except QuartzError as error:
        raise QuartzError(
            f"{error} Or name a tokenizer with --tokenizer: a run, a folder, a tokenizer.json or "
            "a Hub name."
        ) from error


def _blend_weights(run: Run, tokens: dict[str, int]) -> dict[str, float]:
    """Compute Megatron's blend: the first phase's mix if it is recorded, else natural shares."""
    sizes = {source: max(count, 1) for source, count in tokens.items()}  # an empty one is dropped
    shares: dict[str, float] = dict(sizes)
    if (groups := run.record.get("groups", {})).keys() == tokens.keys():
        phase = TrainingConfig.model_validate(run.record["training"]).phases[0]
        mix = resolve_mix(phase.name, phase.mix, phase.within or {}, groups, sizes)
        shares = {source: share for group in mix for source, share in group.items()}
    mixed_sources = [source for source, count in tokens.items() if count and source in shares]
    total = sum(shares[source] for source in mixed_sources)
    return {source: float(f"{shares[source] / total:.4g}") for source in mixed_sources}
